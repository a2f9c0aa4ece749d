"""Every backend scans as NumPy does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.reference import assert_same
from tests.support.scan_reference import (
    compose,
    first_argmax,
    odd_maps,
    packed_maps,
    segmented_sum,
    serial_scan,
)
from tests.support.tiers import SLOW, on_backends, quick_first

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

# Each reaches another GPU kernel, with padded lanes and ragged tiles.
SHAPES_AND_AXES = {
    "tiny rows": ((203, 3), 1),
    "rows of a warp": ((37, 32), 1),
    "a warp per row": ((9, 101), 1),
    "a block per row": ((3, 1001), 1),
    "long rows": ((2, 9001), 1),
    "a middle axis": ((3, 21, 13), 1),
    "a long outer axis": ((333, 9), 0),
    "a few long columns": ((5003, 3), 0),
    "one position": ((5, 1), 1),
}
MODES = {
    "plain": {},
    "reverse, exclusive": {"reverse": True, "exclusive": True, "init": True},
    "exclusive": {"exclusive": True, "init": True},
    "reverse, init": {"reverse": True, "init": True},
}


def check_maps(build, shape, axis, dtype=np.int32, init=False, **mode):
    maps = odd_maps(shape, dtype)
    start = odd_maps(shape[:axis] + shape[axis + 1 :], dtype, seed=1) if init else None
    scan = lambda maps, init: jaxcompact.associative_scan(
        compose, maps, axis=axis, init=init, **mode
    )
    expected = serial_scan(compose, maps, axis, init=start, **mode)
    assert_same(build(scan, maps, start)(maps, start), expected)


@pytest.mark.parametrize(
    "case",
    quick_first(SHAPES_AND_AXES, ["tiny rows", "a warp per row", "long rows", "a middle axis"]),
)
@pytest.mark.parametrize(
    "mode",
    [
        "reverse, exclusive",
        slow("reverse, init"),
        *(pytest.param(mode, marks=pytest.mark.sweep) for mode in sorted(MODES)[:2]),
    ],
)
def test_an_operator_that_does_not_commute(build, case, mode):
    check_maps(build, *SHAPES_AND_AXES[case], **MODES[mode])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64])
def test_narrow_and_wide_integers(build, dtype):
    with jax.enable_x64(dtype == np.int64):
        check_maps(build, (2, 601), 1, dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_random_shapes(build, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(2**k) for k in rng.dirichlet([0.5] * 3) * rng.uniform(4, 17))
    check_maps(build, shape, 1, **list(MODES.values())[seed % 4])


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)], ids=str)
def test_empty_arrays(build, shape):
    x = np.zeros(shape, np.float32)
    scan = lambda x: (jaxcompact.cumsum(x, 0, exclusive=True), jaxcompact.cummax(x))
    assert_same(build(scan, x)(x), (x, x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", slow("float64"), slow("bfloat16")])
def test_nan_propagates_through_max_and_min(build, dtype):
    x = np.random.default_rng(0).normal(size=(3, 9001)).astype(jnp.dtype(dtype))
    x[0, 4100] = x[1, 31] = np.nan
    scan = lambda x: (jaxcompact.cummax(x, 1, exclusive=True), jaxcompact.cummin(x, 1, True))
    with jax.enable_x64(dtype == "float64"):
        found = jax.tree.map(np.float64, build(scan, x)(x))
    x = np.float64(x)
    highest = serial_scan(np.maximum, x, 1, init=-np.inf, exclusive=True)
    assert_same(found, (highest, serial_scan(np.minimum, x, 1, reverse=True)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@on_backends(gpu=SLOW)
def test_half_floats_accumulate_in_float32(build, dtype):
    x = np.random.default_rng(0).integers(0, 4, 9001).astype(jnp.dtype(dtype))
    found = build(jaxcompact.cumsum, x)(x)
    assert found.dtype == x.dtype
    assert_same(np.float32(found), np.float32(np.float32(x).cumsum().astype(x.dtype)))


@pytest.mark.parametrize("shape, axis", [((40_000,), 0), ((3000, 9), 0)], ids=str)
def test_float32_sums_are_accurate(build, shape, axis):
    scan = build(lambda x: jaxcompact.cumsum(x, axis), np.zeros(shape, np.float32))
    for x in np.random.default_rng(0).random(shape, np.float32), np.full(shape, 0.1, np.float32):
        np.testing.assert_allclose(scan(x), x.cumsum(axis, np.float64), rtol=3e-6)


def test_complex_products(build):
    z = np.exp(1j * np.random.default_rng(0).normal(size=(2, 601))).astype(np.complex64)
    found = build(lambda z: jaxcompact.cumprod(z, 1), z)(z)
    np.testing.assert_allclose(found, z.cumprod(1, np.complex128), atol=2e-5)


def test_cumlogsumexp(build):
    x = np.random.default_rng(0).normal(0, 30, (4, 70)).astype(np.float32)
    x[1, :3], x[2, 40], x[3, 50] = -np.inf, np.inf, np.nan
    found = build(lambda x: jaxcompact.cumlogsumexp(x, 1), x)(x)
    np.testing.assert_allclose(found, serial_scan(np.logaddexp, np.float64(x), 1), 1e-5, 1e-5)


def last_number(a, b):
    return jnp.where(b != b, a, b)


RNG = np.random.default_rng(0)
SMALL = RNG.integers(-99, 99, (3, 101), np.int32)
OPERATORS = {
    "segmented sum": (segmented_sum, {"start": SMALL > 80, "x": np.float32(SMALL)}),
    "argmax": (first_argmax, (np.int8(SMALL), np.int32(np.indices(SMALL.shape)[1]))),
    "shifts": (packed_maps, odd_maps(SMALL.shape)[0] | 1 << 16),
    "no identity": (last_number, np.where(SMALL > 0, np.nan, SMALL).astype(np.float32)),
    "signed constant": (lambda a, b: jnp.maximum(jnp.where(a < -9, -9, a), b), SMALL),
    "unsigned": (jnp.minimum, SMALL.astype(np.uint32)),
    "xor": (jnp.logical_xor, SMALL > 0),
    "conversions": (lambda a, b: a + b + 0 * (a > b).astype(a.dtype) * -abs(b), np.float32(SMALL)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_operator(build, name):
    fn, elems = OPERATORS[name]
    if name == "signed constant":  # It is associative only from -9 up.
        elems = np.maximum(elems, -9)
    found = build(lambda elems: jaxcompact.associative_scan(fn, elems, axis=1), elems)(elems)
    assert_same(found, jax.jit(lambda x: jax.lax.associative_scan(fn, x, axis=1))(elems))


@on_backends(gpu=SLOW)
def test_the_largest_uint64_as_a_constant(build):
    missing = np.uint64(2**64 - 1)
    x = np.uint64([3, missing, 2**63, missing])
    scan = functools.partial(
        jaxcompact.associative_scan, lambda a, b: jnp.where(b == missing, a, b)
    )
    with jax.enable_x64(True):
        assert_same(build(scan, x)(x), x[[0, 0, 2, 2]])
