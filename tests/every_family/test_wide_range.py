"""Regrouping never takes a result out of range: it is finite wherever a serial loop's is.

The one exception is a loop that stays finite only because it has underflowed to zero, and so has
lost a value that would have overflowed later.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support import backends
from tests.support.meshes import MESHES, make_mesh, shard
from tests.support.reference import assert_same
from tests.support.tiers import SLOW, SWEEP, each_backend

EXACT = np.longdouble  # Its range is wide enough for every product here.
IN_RANGE = np.finfo(np.float32).max / 16  # Nearer to the edge, rounding decides.
# Each scan's step on NumPy's numbers, its identity, and its function for `segment_reduce`.
STEPS = {
    "cumsum": (np.add, 0, jnp.add),
    "cumprod": (np.multiply, 1, jnp.multiply),
    "cummax": (np.maximum, -np.inf, jnp.maximum),
    "cummin": (np.minimum, np.inf, jnp.minimum),
    "cumlogsumexp": (np.logaddexp, -np.inf, jnp.logaddexp),
    "linear_recurrence": (lambda h, a, b: a * h + b, 0, None),
}
REDUCTIONS = [name for name, (*_, fn) in STEPS.items() if fn]
PRODUCTS = "cumprod", "linear_recurrence"


def build_on_a_mesh(kind, fn, *args):
    """Every argument's last axis is sharded four ways."""
    mesh = make_mesh(4, kinds=MESHES[kind])

    def run(*args):
        with jax.set_mesh(mesh):
            sharded = (shard(mesh, x, *[None] * (x.ndim - 1), "i") for x in args)
            return jax.device_get(jax.jit(fn)(*sharded))

    return run


ON_ONE_DEVICE = [
    *each_backend(gpu=SLOW),
    pytest.param(backends.build_lookback, id="lookback", marks=[pytest.mark.gpu, *SWEEP]),
]
EVERYWHERE = ON_ONE_DEVICE + [
    pytest.param(functools.partial(build_on_a_mesh, kind), id=kind, marks=SLOW)
    for kind in ("explicit", "auto")
]
everywhere = pytest.mark.parametrize("build", EVERYWHERE)
on_one_device = pytest.mark.parametrize("build", ON_ONE_DEVICE)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def extreme_numbers(rng, shape):
    x = 10 ** rng.uniform(-30, 30, shape) * rng.choice([-1, 1], shape)
    special = rng.choice([0, 0, np.inf, -np.inf], shape)
    return np.float32(np.where(rng.random(shape) < 0.2, special, x))


@functools.cache
def draw(name, rows, length, seed=0):
    """A scan's operands. Most draws are repeated until the state stays in range, and so alive."""
    (step, identity, _), rng = STEPS[name], np.random.default_rng(seed)
    count, tries = 1 + (name == "linear_recurrence"), 12
    state, operands = np.full(rows, identity, np.float32), []
    for candidates in extreme_numbers(rng, (length, count, tries, rows)):
        candidates[:, -1] = 1
        size = abs(step(state, *candidates))
        is_tame = (size < 1e35) & ((size > 1e-35) | (state == 0))
        is_tame[0] |= rng.random(rows) < 4 / length
        operands.append(candidates[:, is_tame.argmax(0), np.arange(rows)])
        state = step(state, *operands[-1])
    return list(np.moveaxis(operands, 0, -1))


def serially(name, operands, dtype, resets=None):
    step, identity, _ = STEPS[name]
    states = [np.full(len(operands[0]), identity, dtype)]
    for k, element in enumerate(np.moveaxis(np.asarray(operands, dtype), -1, 0)):
        is_first = k == 0 or (resets is not None and resets[k])
        state = element[-1] if is_first else step(states[-1], *element)
        states.append(np.where(abs(state) < np.finfo(dtype).tiny, 0, state))  # as XLA flushes
    return np.stack(states[1:], -1)


def assert_finite_where_serial(found, serial, exact):
    wanted = np.isfinite(serial) & (abs(exact) < IN_RANGE)
    assert wanted.mean() > 0.1
    assert np.isfinite(found[wanted]).all()
    # Where the loop has lost nothing, the values agree too. A rare sum cancels, and so doesn't.
    is_sound = wanted & np.isclose(serial, exact, 1e-4, 1e-30)
    assert np.isclose(found, exact, 1e-2, 1e-30)[is_sound].mean() > 0.999


def cases(names):
    """A few long rows cross the tiles' edges. Many short ones have more zeros and infinities."""
    params = [
        pytest.param(name, shape, marks=tier, id=f"{name}-{shape}")
        for name in names
        for shape, tier in [((6, 4500), () if name in PRODUCTS else SLOW), ((300, 24), SLOW)]
    ]
    return pytest.mark.parametrize("name, shape", params)


@everywhere
@cases(STEPS)
def test_scans(build, name, shape):
    operands, scan = draw(name, *shape), functools.partial(getattr(jaxcompact, name), axis=1)
    serial, exact = (serially(name, operands, dtype) for dtype in (np.float32, EXACT))
    has_overflowed = np.logical_or.accumulate(abs(exact) >= IN_RANGE, 1)
    exact[has_overflowed & (serial == 0)] = np.inf  # This is the exception.
    assert_finite_where_serial(build(scan, *operands)(*operands), serial, exact)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_in_reverse_with_resets(build, name):
    operands = [np.concatenate(x.reshape(10, 6, 40), -1) for x in draw(name, 60, 40)]
    resets = np.arange(400) % 40 == 0
    scan = lambda resets, *xs: getattr(jaxcompact, name)(*xs, axis=1, reverse=True, resets=resets)
    args = [np.flip(x, -1).copy() for x in (resets, *operands)]
    references = (serially(name, operands, dtype, resets) for dtype in (np.float32, EXACT))
    assert_finite_where_serial(np.flip(build(scan, *args)(*args), -1), *references)


@on_one_device
@cases(REDUCTIONS)
def test_reductions(build, name, shape):
    """Each row is cut into a segment, whose first element is its init, and rows outside it."""
    (x,), (rows, length) = draw(name, *shape), shape
    lasts = np.random.default_rng(0).integers(0, length, rows)
    values = np.concatenate([row[1 : last + 1] for row, last in zip(x, lasts, strict=True)])
    args = values, np.int32([0, *lasts.cumsum()]), x[:, 0]
    reduce = lambda x, offsets, init: jaxcompact.segment_reduce(
        STEPS[name][2], x, offsets, init=init
    )
    references = (serially(name, [x], t)[np.arange(rows), lasts] for t in (np.float32, EXACT))
    assert_finite_where_serial(build(reduce, *args)(*args), *references)


def serial_gradient(name, operands, cotangents, dtype):
    """With respect to the factors. It is infinite wherever one of its own two factors is."""
    factors, states = operands[0], serially(name, operands, dtype)
    before = np.concatenate([np.full_like(states[:, :1], STEPS[name][1]), states[:, :-1]], 1)
    backwards = [np.flip(x, 1) for x in (np.roll(factors, -1, 1), cotangents)]
    after = np.flip(serially("linear_recurrence", backwards, dtype), 1)
    return np.where(np.maximum(abs(before), abs(after)) < IN_RANGE, before * after, np.inf)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("name", PRODUCTS)
def test_gradients_of_scans(build, name):
    operands = draw(name, 300, 24)
    cotangents = np.random.default_rng(0).uniform(1, 2, (300, 24)).astype(np.float32)
    scan = functools.partial(getattr(jaxcompact, name), axis=1)
    gradient = lambda cotangents, *operands: jax.vjp(scan, *operands)[1](cotangents)[0]
    references = (serial_gradient(name, operands, cotangents, t) for t in (np.float32, EXACT))
    args = cotangents, *operands
    assert_finite_where_serial(build(gradient, *args)(*args), *references)


@pytest.mark.slow
@on_one_device
def test_the_gradient_of_a_reduction(build):
    (x,), offsets = draw("cumprod", 300, 8), np.arange(0, 2401, 8, np.int32)
    product = lambda x, at: jaxcompact.segment_reduce(jnp.multiply, x.ravel(), at, init=1)
    gradient = jax.grad(lambda *args: product(*args).sum())
    cotangents = np.broadcast_to(np.arange(8) == 7, x.shape)
    references = (serial_gradient("cumprod", [x], cotangents, t) for t in (np.float32, EXACT))
    assert_finite_where_serial(build(gradient, x, offsets)(x, offsets), *references)


@everywhere
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.complex64, marks=SLOW)])
def test_twos_after_a_zero(build, dtype):
    x = np.full(1000, 2, dtype)
    x[1] = 0
    both = lambda x: (jaxcompact.cumprod(x), jaxcompact.linear_recurrence(2.0, 0 * x))
    assert_same(build(both, x)(x), (x.cumprod(), 0 * x))


@pytest.mark.slow
@everywhere
def test_a_state_outlives_decays_whose_product_underflows(build):
    decay, drive = np.float32([1, 1, 1e-25, 1e-25, 1e10, 1e10, 1e10, 1]), np.eye(8, dtype="f")[0]
    states = build(jaxcompact.linear_recurrence, decay, drive)(decay, drive * 1e30)
    np.testing.assert_allclose(states, 1e30 * np.float64(decay).cumprod(), 1e-5)


@pytest.mark.slow
@on_one_device
def test_an_infinite_state_outlives_decays_whose_product_underflows(build):
    decay, drive = np.full(300, 0.5, np.float32), np.float32([np.inf] + [1] * 299)
    assert np.isposinf(build(jaxcompact.linear_recurrence, decay, drive)(decay, drive)).all()


@pytest.mark.slow
@everywhere
def test_float64_has_its_own_range(build):
    x = np.tile([1e-300, 1e300, 1e300, 1e-300], 250)
    with jax.enable_x64(True):
        np.testing.assert_allclose(build(jaxcompact.cumprod, x)(x), x.cumprod(), 1e-12)


@on_one_device
def test_differentiating_a_reduction_keeps_its_value(build):
    x, offsets = np.full(30, 50, np.float32), np.int32([0, 30])
    product = lambda x: jaxcompact.segment_reduce(jnp.multiply, x, offsets, init=1e-30)[0]
    both = lambda x: (product(x), jax.value_and_grad(product)(x)[0])
    alone, differentiated = build(both, x)(x)
    assert alone == differentiated == pytest.approx(1e-30 * 50.0**30, rel=1e-5)
