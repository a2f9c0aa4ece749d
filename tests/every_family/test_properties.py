"""Random shapes, dtypes, arguments and stacks of transformations, against NumPy.

The examples are seeded. Each one compiles, so CI draws few, and `-m sweep` many.
"""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    expanded,
    pad_to,
    random_bits,
    rowwise,
)
from tests.support.scan_reference import serial_scan
from tests.support.tiers import SWEEP, on_compacting_backends

EXAMPLES = [
    pytest.param(4, marks=pytest.mark.slow),
    pytest.param(60, marks=pytest.mark.sweep),
]
DTYPES = st.sampled_from(["bool", "int8", "uint16", "int32", "bfloat16", "float32", "complex64"])
LENGTHS = st.one_of(
    st.integers(0, 70),
    st.builds(int.__add__, st.sampled_from([256, TILE, 2 * TILE]), st.integers(-33, 33)),
)
SHAPES = st.builds(lambda n, rest: [n, *rest], LENGTHS, st.lists(st.integers(1, 3), max_size=2))
# Each turns a function of batched arguments into an equal one.
TRANSFORMATIONS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda fn: lambda *args: jax.lax.cond(jnp.asarray(True), fn, fn, *args),
    "vmap": lambda fn: (
        lambda *args: jax.tree.map(
            lambda y: y[..., 0], jax.vmap(fn, -1, -1)(*(x[..., None] for x in args))
        )
    ),
}


def for_seeded_examples(count, check):
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    hypothesis.seed(count)(settings(hypothesis.given(st.data())(check)))()


def batched(data, fn):
    """`fn` over a first axis, under some transformations."""
    over = data.draw(st.sampled_from(["vmap", "map"]), label="batching")
    fn = jax.vmap(fn) if over == "vmap" else functools.partial(_mapped, fn)
    for name in data.draw(
        st.lists(st.sampled_from(list(TRANSFORMATIONS)), max_size=2), label="stack"
    ):
        fn = TRANSFORMATIONS[name](fn)
    return fn


def _mapped(fn, *args):
    return jax.lax.map(lambda row: fn(*row), args)


def draw_case(data):
    """A random generator, the batch's size, and one member's shape."""
    rng = np.random.default_rng(data.draw(st.integers(0, 999), label="seed"))
    shape = data.draw(SHAPES.flatmap(st.permutations), label="shape")
    return rng, data.draw(st.integers(1, 3), label="batch"), tuple(shape)


def draw_masks(data, rng, shape):
    return rng.random(shape) < data.draw(
        st.sampled_from([0.5, 0.1, 0.002, 0.98]), label="selectivity"
    )


def draw_size(data, length):
    return int(length * data.draw(st.sampled_from([0.6, 0.11, 1.3, 0]), label="share")) + 1


@pytest.mark.parametrize("count", EXAMPLES)
@on_compacting_backends(tpu=SWEEP)
def test_coordinates(build, count):
    def check(data):
        rng, batch, shape = draw_case(data)
        x = draw_masks(data, rng, (batch, *shape)).astype(
            jnp.dtype(data.draw(DTYPES, label="dtype"))
        )
        size, fills = draw_size(data, x[0].size), rng.integers(-9, 9, batch, np.int32)
        find = lambda x, fill: jaxcompact.argwhere(x, size=size, fill_value=fill, return_count=True)
        with jax.enable_x64(data.draw(st.booleans(), label="x64")):
            index = jax.dtypes.canonicalize_dtype(int).type
            rows = lambda x: np.argwhere(x).astype(index)
            expected = rowwise(
                lambda x, f: (pad_to(rows(x), size, f), index(len(rows(x)))), x, fills
            )
            assert_same(build(batched(data, find), x, fills)(x, fills), expected)

    for_seeded_examples(count, check)


@pytest.mark.parametrize("count", EXAMPLES)
@on_compacting_backends(tpu=SWEEP)
def test_values_along_an_axis_and_back(build, count):
    def check(data):
        rng, batch, shape = draw_case(data)
        axis = data.draw(st.integers(-len(shape), len(shape) - 1), label="axis")
        dtype, size = jnp.dtype(data.draw(DTYPES, label="dtype")), draw_size(data, shape[axis])
        masks = draw_masks(data, rng, (batch, shape[axis]))
        args = masks, random_bits((batch, *shape), dtype), random_bits((batch,), dtype, 1)

        def there_and_back(mask, x, fill):
            kept = jaxcompact.compress(mask, x, axis, size=size, fill_value=fill)
            return kept, jaxcompact.expand(mask, jnp.moveaxis(kept, axis, 0), fill_value=fill)

        def reference(mask, x, fill):
            rows = pad_to(np.moveaxis(x, axis, 0)[mask], size, fill)
            return np.moveaxis(rows, 0, axis), expanded(mask, rows, fill)

        # XLA's own loops and branches may move bfloat16 as float32, which alters NaN payloads.
        if dtype == jnp.bfloat16:
            args = (
                masks,
                *(
                    np.where(x.view(np.uint16) & 0x7F80 == 0x7F80, dtype.type(1), x)
                    for x in args[1:]
                ),
            )
        found = build(batched(data, there_and_back), *args)(*args)
        assert_same_bits(found, rowwise(reference, *args))

    for_seeded_examples(count, check)


@pytest.mark.parametrize("count", EXAMPLES)
@on_compacting_backends(tpu=SWEEP)
def test_the_gradient_is_that_of_a_gather(build, count):
    def check(data):
        rng, batch, shape = draw_case(data)
        masks, x = draw_masks(data, rng, (batch, *shape)), rng.random((batch, *shape), np.float32)
        size = draw_size(data, x[0].size)
        keep = batched(data, lambda mask, x: jaxcompact.compact(mask, x, size=size).values)
        gradient = jax.grad(lambda masks, x: (keep(masks, x) ** 2).sum(), 1)
        kept = masks & (masks.reshape(batch, -1).cumsum(1).reshape(masks.shape) <= size)
        assert_same(build(gradient, masks, x)(masks, x), 2 * x * kept)

    for_seeded_examples(count, check)


@pytest.mark.parametrize("count", EXAMPLES)
def test_scans(build, count):
    operations = {"cumsum": np.add, "cumprod": np.multiply, "cummax": np.maximum}

    def check(data):
        rng, batch, shape = draw_case(data)
        name = data.draw(st.sampled_from(list(operations)), label="name")
        dtype = data.draw(st.sampled_from(["int32", "float32", "uint8", "int16"]), label="dtype")
        axis = data.draw(st.integers(0, len(shape) - 1), label="axis")
        reverse, exclusive = data.draw(st.tuples(st.booleans(), st.booleans()), label="direction")
        # Floats stay exact in any order: small integers, or for a product just signs.
        choices = [1, -1] if (name, dtype) == ("cumprod", "float32") else range(-99, 100, 2)
        x = rng.choice(choices, (batch, *shape)).astype(dtype)
        least = -np.inf if dtype == "float32" else np.iinfo(dtype).min
        init = {"cumsum": 0, "cumprod": 1, "cummax": least}[name] if exclusive else None
        expected = serial_scan(operations[name], x, axis + 1, reverse, init, exclusive)
        scan = lambda x: getattr(jaxcompact, name)(x, axis, reverse=reverse, exclusive=exclusive)
        assert_same(build(batched(data, scan), x)(x), expected)

    for_seeded_examples(count, check)
