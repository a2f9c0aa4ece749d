"""The kernels regroup, but give no worse a result than XLA's serial loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.choices import backends_of, last_path
from tests.support.reference import assert_same_bits
from tests.support.scan_reference import compose
from tests.support.tiers import quick_first

pytestmark = pytest.mark.simd
N = 100_000


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]), jaxcompact.options(simd=True):
        yield


def filled(value, changes, shape=N, dtype=np.float32):
    x = np.full(shape, value, dtype)
    for index, other in changes:
        x[index] = other
    return x


def states(fn, **keywords):
    return lambda *pair: jaxcompact.associative_scan(fn, pair, **keywords)[1]


def guarded_compose(f, g):
    """It decides on a rounded value, so it is computed in float32, and applies its carries."""
    a, b = compose(f, g)
    return jnp.where(f[0] * g[0] == 7, 7, a), b


TWOS, LATE_ONES = filled(2, [(1, 0)]), filled(0, [(slice(-5, None), 1)])
SCANS = {
    "twos after a zero": (jaxcompact.cumprod, TWOS),
    "backwards": (
        functools.partial(jaxcompact.cumprod, reverse=True, exclusive=True),
        TWOS[::-1],
    ),
    "several rows": (
        functools.partial(jaxcompact.cumprod, axis=1),
        np.stack([TWOS * 0 + 1, TWOS, -TWOS, TWOS] * 2),
    ),
    "growth of zeros": (functools.partial(jaxcompact.linear_recurrence, 2.0), filled(0, [])),
    "late ones": (
        functools.partial(jaxcompact.linear_recurrence, 1.1),
        filled(0, [(slice(-5, None), 1)], 1_000_005),
    ),
    "an infinite input": (
        functools.partial(jaxcompact.linear_recurrence, 0.5),
        filled(1, [(9, np.inf)]),
    ),
    "complex growth": (
        functools.partial(jaxcompact.linear_recurrence, 2j, init=0),
        np.complex64(LATE_ONES),
    ),
    "a total that vanishes": (
        jaxcompact.cumprod,
        filled(1, [(0, 1e300), (slice(N // 2 + 9, N // 2 + 11), 1e-200)], dtype=np.float64),
    ),
    "a float64 sum": (
        jaxcompact.cumsum,
        filled(0, [(0, -1e308), (slice(5000, 5002), 1e308)], 10_000, np.float64),
    ),
    "matrices": (
        functools.partial(jaxcompact.associative_scan, jnp.matmul),
        TWOS[:, None, None] * np.eye(2, dtype=np.float32),
    ),
    "a gradient": (jax.grad(lambda b: jaxcompact.linear_recurrence(2.0, b)[5]), filled(0, [])),
}


@pytest.mark.parametrize("name", quick_first(SCANS, ["twos after a zero", "an infinite input"]))
@pytest.mark.usefixtures("native_loops")
def test_a_scan_whose_totals_leave_the_range_is_done_again_serially(name):
    scan, x = SCANS[name]
    with jax.enable_x64(x.dtype == np.float64):
        assert last_path(scan, x) == ("simd", "kernel, in chunks")
        with jaxcompact.options(simd=False):
            serial = jax.jit(scan)(x)
        assert not np.isnan(serial).any()
        np.testing.assert_allclose(jax.jit(scan)(x), serial, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 20])
def test_a_float32_operator_is_mended_and_keeps_its_accurate_results(rows):
    decay, drive = np.tile(TWOS, (rows + 1, 1)), np.tile(LATE_ONES, (rows + 1, 1))
    decay[0], drive[0] = 1, 0.1
    scan = states(guarded_compose, axis=1)
    assert last_path(scan, decay, drive) == ("simd", "kernel, in chunks")
    sums, *others = np.asarray(scan(decay, drive))
    np.testing.assert_allclose(sums, drive[0].cumsum(dtype=np.float64), 2e-5)
    assert all(row[-6:].tolist() == [0, 1, 3, 7, 15, 31] for row in others)


def test_the_serial_pass_copies_no_result():
    compiled = jax.jit(jaxcompact.cumprod).lower(TWOS).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < TWOS.nbytes // 100


REDUCTIONS = {
    "factors that cancel": (jnp.multiply, np.tile(np.float32([16, 1 / 16]), 5000), 1, 1),
    "twos after a zero": (jnp.multiply, TWOS, 1, 0),
    "halves after an infinity": (jnp.multiply, filled(0.5, [(1, np.inf)]), 1, np.inf),
    "a product that vanishes": (jnp.multiply, np.tile(np.float32([2**-99, 2**99]), 5000), 3, 3),
    "terms that cancel": (jnp.add, np.tile(np.float32([2**127, -(2**127)]), 5000), 0, 0),
    "columns": (jnp.multiply, np.tile(TWOS[:9000, None], 8), 1, 0),
}


@pytest.mark.parametrize("name", quick_first(REDUCTIONS, ["factors that cancel"]))
def test_a_subtotal_that_leaves_the_range_is_added_row_by_row(name):
    fn, x, init, expected = REDUCTIONS[name]
    reduce = lambda x: jaxcompact.segment_reduce(fn, x, np.int32([0, len(x)]), init=init)
    assert backends_of(reduce, x) == {"simd"}
    np.testing.assert_array_equal(reduce(x), expected)


@pytest.mark.parametrize(
    "shape", quick_first([(20_011,), (16,), (11,), (70,), (3001, 9)], [(20_011,), (16,)]), ids=str
)
def test_equal_segments_give_the_same_bits_wherever_they_lie(shape):
    rng, copies = np.random.default_rng(0), max(9, 30_000 // shape[0])
    rows = np.float32(rng.normal(size=shape) * 10.0 ** rng.integers(-9, 9, shape))
    x, offsets = np.concatenate([rows[:3], *[rows] * copies]), 3 + shape[0] * np.arange(copies + 1)
    reduce = functools.partial(jaxcompact.segment_reduce, jnp.add, init=0.1)
    assert last_path(reduce, x, offsets)[0] == "simd"
    sums = np.asarray(reduce(x, offsets))
    assert_same_bits(sums, sums[[0] * copies])
    np.testing.assert_allclose(sums[0], rows.sum(0, np.float64) + 0.1, 1e-3)
