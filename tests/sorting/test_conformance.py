"""Every backend sorts as NumPy's stable sort does, and keeps every bit of the keys."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.backends import runs_on_a_gpu
from tests.support.choices import choices_of
from tests.support.reference import assert_same, assert_same_bits, random_bits
from tests.support.sort_reference import comparable, order_of, varied_keys
from tests.support.tiers import SLOW, on_compacting_backends, quick_first

LONG = 33_013  # A row this long takes buckets on the vector kernels, and a radix sort without them.
every_build = on_compacting_backends(gpu=SLOW)


@pytest.mark.cpu
@pytest.mark.usefixtures("native_loops")
def test_long_rows_take_a_radix_sort_without_the_vector_kernels():
    with jaxcompact.options(simd=False), jax.default_device(jax.devices("cpu")[0]):
        forms = [choices_of(jaxcompact.argsort, np.zeros(n, "f"))[0].form for n in (3, 300, LONG)]
    assert forms[1:] == ["XLA's sort, on integers", "radix sort"] and forms[0] not in forms[1:]


def sorts(x, axis=-1):
    """The keys alone, the indices alone, and both together, which are three different plans."""
    both = jax.vmap(jaxcompact.sort_by) if x.ndim == 2 and axis == -1 else None
    together = both(x, jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape)) if both else ()
    return jaxcompact.sort(x, axis), jaxcompact.argsort(x, axis), *together


def flushes_subnormals(build):
    """Whether XLA's sort takes subnormal numbers for 0. On a real GPU it doesn't."""
    return not runs_on_a_gpu(build)


def check(build, shape, dtype, axis=-1):
    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        run, index = None, jax.dtypes.canonicalize_dtype(int)
        for x in varied_keys(shape, dtype):
            run = run or build(functools.partial(sorts, axis=axis), x)
            found = run(x)
            flushes = flushes_subnormals(build), False  # `sort_by` never does
            orders = [order_of(x, axis, each).astype(index) for each in flushes]
            expected = [y for order in orders for y in (np.take_along_axis(x, order, axis), order)]
            assert_same_bits(found, tuple(expected[: len(found)]))


@every_build
@pytest.mark.parametrize(
    "dtype", quick_first(["float32", "int32", "float64", "uint64"], ["float32"])
)
def test_long_rows(build, dtype):
    check(build, (2, LONG), dtype)


@pytest.mark.slow
@every_build
@pytest.mark.parametrize("length", [1, 2, 9, 65, 300])
def test_short_rows(build, length):
    check(build, (77, length), "float32")


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", [bool, "int8", "uint16", "uint32", "int64", "float16", jnp.bfloat16]
)
def test_other_dtypes_along_a_middle_axis(build, dtype):
    if dtype in ("float16", jnp.bfloat16) and build.__name__ in ("build_portable", "build_gpu"):
        # XLA's own sort may widen half floats, which quiets a signalling NaN.
        x = next(varied_keys((3, 700, 2), dtype))
        assert_same(
            build(sorts_along_one, x)(x)[1], np.int32(order_of(x, 1, flushes_subnormals(build)))
        )
    else:
        check(build, (3, 700, 2), dtype, axis=1)


sorts_along_one = functools.partial(sorts, axis=1)


@pytest.mark.parametrize("length", quick_first([60, 3001, LONG], [3001]))
def test_several_keys_in_either_direction(build, length):
    rng = np.random.default_rng(0)
    keys = [rng.choice(random_bits((n,), d), length) for n, d in [(3, "int8"), (9, "f"), (5, "I")]]
    rows = random_bits((length, 3), np.float32)
    sort_by = functools.partial(jaxcompact.sort_by, descending=(False, True, False))
    # Ranks can be negated, even those of NaNs.
    ranks = [np.unique(comparable(x, False), return_inverse=True)[1] for x in keys]
    order = np.lexsort([ranks[2], -ranks[1], ranks[0]])
    found = build(sort_by, keys, rows)(keys, rows)
    assert_same_bits(found, ([x[order] for x in keys], rows[order]))


@pytest.mark.parametrize("length", quick_first([5, 3001], [5]))
@pytest.mark.parametrize("dtype", quick_first(["float32", "bfloat16", "float64"], ["float32"]))
def test_sort_by_orders_subnormal_numbers_by_their_value(build, dtype, length):
    ranks = np.resize([0, 1, 0, -2, 1, 3, -1], length)
    keys = (ranks * float(jnp.finfo(dtype).smallest_subnormal)).astype(jnp.dtype(dtype))

    def each_way(keys, ranks):
        rising, falling = (jaxcompact.sort_by(keys, ranks, descending=d)[1] for d in (False, True))
        by_two = jaxcompact.sort_by((keys, -ranks), ranks)[1]
        runs = jaxcompact.run_lengths(jaxcompact.sort_by(keys)[0], size=9)
        return rising, falling[::-1], by_two, runs.count

    with jax.enable_x64(dtype == "float64"):
        *found, count = build(each_way, keys, np.int32(ranks))(keys, np.int32(ranks))
    assert_same(found, [np.int32(np.sort(ranks))] * 3)
    assert count == len(set(ranks))


PAYLOADS = {
    "floats": ("float32", "float32"),
    "narrow": ("int16", bool, jnp.bfloat16, "int8"),
    "64 bits each": ("int64", "float64"),
    "unsigned": ("uint8", "uint32", "float16"),
    "booleans": (bool, "int32"),
    "too wide to pack": ("float32", "int32", "int8"),
}


@pytest.mark.parametrize("name", quick_first(PAYLOADS, ["narrow"]))
def test_payloads_keep_their_bits(build, name):
    keys = next(varied_keys((3001,), PAYLOADS[name][0]))
    values = [random_bits(keys.shape, dtype) for dtype in PAYLOADS[name][1:]]
    with jax.enable_x64("64" in name):
        found, order = (
            build(jaxcompact.sort_by, keys, values)(keys, values),
            order_of(keys, 0, False),
        )
    assert_same_bits(found, (keys[order], [x[order] for x in values]))


@pytest.mark.slow
def test_unique(build):
    x = np.random.default_rng(0).integers(-3000, 3000, LONG, np.int32)
    values, *others = np.unique(x, True, True, True)
    unique = lambda x: jaxcompact.unique(x, True, True, True, size=values.size)
    assert_same(build(unique, x)(x), (values, *map(np.int32, others)))
