"""Programs around a call that XLA treats in its own way on a GPU, with NumPy's results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from jaxcompact._core.plans import TILE
from jaxcompact._selfcheck.operations import Check


def _steps(shape):
    """Small integers, which sum exactly in any order."""
    return np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32)


def _padded(found, size):
    return np.pad(found, (0, size))[:size]


def on_slices(length=1_000_000):
    """XLA would hand a kernel these slices and updates as unaligned offsets.

    It does so where their size is a multiple of 256 bytes, as `length` must be.
    """
    x = _steps(1025)
    yield Check("cumsum of a slice", lambda x: jaxcompact.cumsum(x[1:]), (x,), x[1:].cumsum())

    def store(x, out):
        return lax.dynamic_update_slice(out, jaxcompact.cumsum(x), [1])

    stored = np.concatenate([x[:1], x[1:].cumsum()])
    yield Check("cumsum into an update", store, (x[1:], x), stored)

    x = _steps(length + 1)
    find = lambda x: jaxcompact.findall(lambda v: v > 0, x[1:], size=length)
    yield Check("findall in a slice", find, (x,), _padded(np.flatnonzero(x[1:] > 0), length))
    changes = lambda x: jaxcompact.compress(x[1:] != x[:-1], x[1:], size=length)
    yield Check("compress of a slice", changes, (x,), _padded(x[1:][x[1:] != x[:-1]], length))

    def store_hits(x, out):
        return lax.dynamic_update_slice(out, jaxcompact.findall(x, size=1024), [3])

    expected = np.pad(np.flatnonzero(x)[:1024], (3, 5))
    yield Check("findall into an update", store_hits, (x, np.zeros(1032, np.int32)), expected)


def in_loops():
    """Windows that start anywhere, and buffers that a loop uses again."""
    x, window, steps = _steps(2 * TILE + 5), 2 * TILE, 5

    def window_sums(x):
        def step(k, out):
            sums = jaxcompact.cumsum(lax.dynamic_slice(x, [k], [window]))
            return lax.dynamic_update_slice(out, sums, [k * (window + 1)])

        return lax.fori_loop(0, steps, step, jnp.zeros(steps * (window + 1), x.dtype))

    sums = [np.pad(x[k : k + window].cumsum(), (0, 1)) for k in range(steps)]
    yield Check("cumsum of windows in a loop", window_sums, (x,), np.concatenate(sums))

    def first_hits(x):
        find = lambda k: jaxcompact.findall(lax.dynamic_slice(x, [k], [window]), size=TILE)
        return lax.map(find, jnp.arange(steps))

    hits = [np.flatnonzero(x[k : k + window])[:TILE] for k in range(steps)]
    yield Check("findall of windows in a loop", first_hits, (x,), np.stack(hits))


def gradients():
    x, weights = _steps(2 * TILE + 5), _steps(2 * TILE + 5)[::-1].copy()
    of_sums = jax.grad(lambda x, weights: (jaxcompact.cumsum(x) * weights).sum())
    yield Check("cumsum (gradient)", of_sums, (x, weights), weights[::-1].cumsum()[::-1])
    of_expand = jax.grad(lambda rows, x, w: (jaxcompact.expand(x > 0, rows) * w).sum())
    yield Check("expand (gradient)", of_expand, (x, x, weights), _padded(weights[x > 0], x.size))


def roundings():
    """Rounded, 0.3 * 10 is 3. In a fused multiply-add it is not, and XLA:CPU uses those."""
    x = np.float32(np.arange(21) / 10)
    test = lambda v: v * 10 - 3 == 0
    ours = lambda x: jaxcompact.findall(test, x, size=2, fill_value=-1)
    yield Check("findall (rounding)", ours, (x,), np.array([3, -1]))
    latest = functools.partial(jaxcompact.associative_scan, lambda a, b: jnp.where(test(b), b, a))
    yield Check("associative_scan (rounding)", latest, (x,), np.where(x >= x[3], x[3], 0))
