"""sort, argsort, lexsort and unique give jax.numpy's values, types and errors."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.compilations import counting_compilations
from tests.support.modes import MODES
from tests.support.reference import assert_same, assert_same_bits, random_bits
from tests.support.tiers import quick_first

RNG = np.random.default_rng(0)
SPECIAL = np.float32([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40, -1e-40, 1, 2, -1])
GRID = RNG.choice(SPECIAL, (7, 50))


def check(name, *args, **keywords):
    ours, theirs = (getattr(module, name)(*args, **keywords) for module in (jaxcompact, jnp))
    assert_same_bits(ours, theirs)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


@pytest.mark.parametrize("name", ["sort", "argsort"])
@pytest.mark.parametrize("axis", quick_first([-1, 0, None], [0]))
@pytest.mark.parametrize("descending", [False, True])
def test_the_order_of_nans_zeros_and_subnormals(name, axis, descending):
    check(name, GRID, axis, descending=descending)


DTYPES = ["complex64", "int4", "float8_e4m3fn", "float8_e4m3fnuz", "bfloat16", "float16", "bool"]


@pytest.mark.parametrize("dtype", quick_first(DTYPES, ["complex64"]))
@pytest.mark.usefixtures("on_the_cpu")  # On a GPU, XLA fails on a stable sort of int4.
def test_dtypes(dtype):
    x = random_bits((600,), jnp.dtype(dtype))
    check("argsort", x)
    numbers = x[~np.asarray(jnp.isnan(x))]
    check("sort", numbers, stable=True)
    check("unique", numbers, return_counts=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sort", "argsort", "unique"])
@pytest.mark.parametrize(
    "x", [np.zeros((0, 3)), np.zeros((3, 0)), np.ones((1, 1)), "weak"], ids=str
)
def test_edge_shapes_and_weak_types(name, x):
    check(name, jnp.full((2, 300), 2.0) if isinstance(x, str) else x, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int16", "uint32", "float32"])
def test_the_dtype_of_the_indices(dtype):
    check("argsort", GRID.ravel(), descending=True, dtype=dtype)


@pytest.mark.parametrize("case", quick_first([(1, -1), (3, 0), (40, 1)], [(3, 0)]), ids=str)
def test_lexsort(case):
    count, axis = case
    keys = RNG.choice(SPECIAL, (count, 20, 30))
    keys[1:-1] = keys[1:-1] > 1
    expected = jnp.lexsort(keys, axis)
    for given in keys, [*keys[:-1], keys[-1].astype(jnp.bfloat16)]:
        assert_same(jaxcompact.lexsort(given, axis), expected)
    assert_same(jaxcompact.lexsort(keys, axis, batch_size=2), expected)


@pytest.mark.slow
def test_lexsort_of_scalars_and_of_complex_numbers():
    check("lexsort", np.arange(3))
    check("lexsort", (np.complex64([1j, -1j, 1, 0]), np.int32([1, 1, 0, 1])))
    keys = RNG.choice(SPECIAL, (2, 300, 2)).view(np.complex64)[..., 0]
    check("lexsort", keys)
    check("lexsort", list(keys))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Wrapped:
    array: jax.Array

    def __jax_array__(self):
        return jnp.asarray(self.array)


def test_pytrees_that_stand_for_arrays():
    major, minor = np.int32([1, 0, 1]), np.int32([5, 4, 3])
    check("lexsort", [Wrapped(minor), Wrapped(major)])
    keys, values = jaxcompact.sort_by((Wrapped(major), Wrapped(minor)), minor)
    assert_same([keys[0], values], [np.int32([0, 1, 1]), np.int32([4, 3, 5])])
    assert_same(jaxcompact.sort_by(Wrapped(minor))[0], minor[::-1])
    assert "jaxcompact_sort" in jaxcompact.explain(
        lambda: jaxcompact.unique(Wrapped(major), size=2)
    )


@pytest.mark.parametrize("length, size", [(0, None), (0, 2), (2, 0)])
def test_an_empty_unique_does_not_grow_with_its_slices(length, size):
    def program_length(width):
        run = lambda: jaxcompact.unique(np.zeros((width, length)), axis=1, size=size, fill_value=1)
        return len(str(jax.make_jaxpr(run)()))

    assert program_length(800) < 1.2 * program_length(160)


def test_unique_of_no_slices_with_many_elements():
    assert jaxcompact.unique(jnp.zeros((100_000, 0)), axis=1).shape == (100_000, 0)
    assert jaxcompact.unique(jnp.zeros((0, 0)), axis=1).shape == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (2, 3)], ids=str)
@pytest.mark.parametrize("size, fill", [(None, None), (0, None), (0, 7), (2, 7)])
def test_unique_of_nothing_and_of_size_0(shape, size, fill):
    check("unique", jnp.full(shape, 2.0), True, True, True, 1, size=size, fill_value=fill)


@pytest.mark.parametrize("size", quick_first([None, 3, 500, 0], [None, 500]))
@pytest.mark.parametrize("axis", quick_first([None, 1], [None]))
def test_unique(size, axis):
    x = GRID if axis is None else GRID[:2]
    check("unique", x, True, True, True, axis, size=size)
    check("unique", x, axis=axis, return_counts=True, equal_nan=False, size=size, fill_value=7)


@pytest.mark.slow
def test_each_subset_of_uniques_results_and_a_fill_for_each_column():
    rows = RNG.integers(0, 3, (300, 2), np.int32)
    for flags in itertools.product([False, True], repeat=3):
        check("unique", rows[:, 0], *flags)
    with jax.numpy_rank_promotion("allow"):
        check("unique", rows, axis=0, size=12, fill_value=np.float32([-1, -2]))


@pytest.mark.slow
def test_unique_with_a_fill_is_strongly_typed_and_takes_an_array_as_its_axis():
    check("unique", jnp.full(3, 2.0), size=3, fill_value=0)
    check("unique", np.eye(2), axis=np.array(1))


@pytest.mark.slow
def test_the_gradient_of_unique_reaches_each_first_occurrence():
    for size in None, 2:
        total = lambda x, size=size: jaxcompact.unique(x, size=size).sum()
        assert_same(jax.grad(total)(np.float32([2, 1, 2])), np.float32([1, 1, 0]))


@pytest.mark.slow
def test_unique_compiles_nothing_for_a_new_count():
    draw = lambda most: jnp.asarray(RNG.integers(0, most, 5000, np.int32))
    jaxcompact.unique(draw(100), return_counts=True)
    x = draw(200)
    with counting_compilations() as compiled:
        jaxcompact.unique(x, return_counts=True)
    assert not compiled


BAD = {
    "a list": lambda m: m.sort([3, 1]),
    "a scalar": lambda m: m.argsort(jnp.ones(())),
    "an axis": lambda m: m.sort(GRID, 2),
    "kind": lambda m: m.sort(GRID, kind="stable"),
    "order": lambda m: m.argsort(GRID, order="x"),
    "no keys": lambda m: m.lexsort(()),
    "two shapes": lambda m: m.lexsort((GRID, GRID[0])),
    "unique of a list": lambda m: m.unique([1, 2]),
    "unique's axis": lambda m: m.unique(GRID, axis=2),
    "two axes": lambda m: m.unique(GRID, axis=(0, 1)),
    "no size": lambda m: jax.jit(m.unique)(GRID),
    "a traced size": lambda m: jax.jit(lambda n: m.unique(GRID, size=n))(3),
    "nothing to pad with": lambda m: m.unique(GRID[:0], size=3),
    "no slice to pad with": lambda m: m.unique(GRID[:0], axis=0, size=3),
    "no stacked keys": lambda m: m.lexsort(GRID[:0]),
    "a list as a key": lambda m: m.lexsort([[1, 2]]),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_gets_jnps_error(name):
    with pytest.raises((TypeError, ValueError)) as theirs:
        BAD[name](jnp)
    with pytest.raises(theirs.type) as ours:
        BAD[name](jaxcompact)
    assert str(ours.value).splitlines()[0] == str(theirs.value).splitlines()[0]


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_under_jaxs_strict_modes(mode):
    x = RNG.integers(0, 99, 600).astype(np.float32)
    on_device, order = jax.device_put(x), np.int32(x.argsort(stable=True))
    with MODES[mode]():
        found = [getattr(jaxcompact, name)(on_device) for name in ("sort", "argsort", "unique")]
        found += [jaxcompact.lexsort([on_device]), jaxcompact.sort_by(on_device, on_device)[1]]
    assert_same(found, [x[order], order, np.unique(x), order, x[order]])
