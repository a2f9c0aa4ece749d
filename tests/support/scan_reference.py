"""Operators to scan with, and what a serial scan gives, in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np


def compose(f, g):
    """Of the maps x -> a * x + b. It doesn't commute, and on integers it is exact."""
    return f[0] * g[0], g[0] * f[1] + g[1]


def segmented_sum(a, b):
    return {"start": a["start"] | b["start"], "x": jnp.where(b["start"], b["x"], a["x"] + b["x"])}


def first_argmax(a, b):
    keep = ~(a[0] < b[0])
    return jnp.where(keep, a[0], b[0]), jnp.where(keep, a[1], b[1])


def packed_maps(f, g):
    """`compose` modulo 2**16, with both numbers in one word."""
    factor = jax.lax.shift_right_logical(g, g.dtype.type(16))
    return (f >> 16) * factor << 16 | (factor * f + g) & 0xFFFF


def three_leaves(f, g):
    """The product of two polynomials, up to x**2. Its last leaf reads all three on the left."""
    return f[0] * g[0], f[0] * g[1] + f[1] * g[0], f[0] * g[2] + f[1] * g[1] + f[2] * g[0]


def affine_maps(f, g):
    """`compose` for the maps x -> A @ x + b."""
    return g[0] @ f[0], (g[0] @ f[1][..., None])[..., 0] + g[1]


def weighted_mean(f, g):
    """Of weights and means. Two weights of zero would give NaN."""
    return f[0] + g[0], (f[0] * f[1] + g[0] * g[1]) / (f[0] + g[0])


def sums(a, b):
    return jax.tree.map(jnp.add, a, b)


def odd_maps(shape, dtype=np.int32, seed=0):
    """Odd factors never multiply to 0, so every element matters to every later result."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(seed)
    a, b = rng.integers(limits.min, limits.max, (2, *shape), dtype)
    return np.asarray(a | 1), np.asarray(b)


def serial_scan(fn, elems, axis=0, reverse=False, init=None, exclusive=False):
    """By doubling, which takes few NumPy calls. `init` has the leaves' shapes less `axis`."""
    order = slice(None, None, -1 if reverse else 1)
    each = jax.tree.map
    rows = each(lambda x: np.moveaxis(x, axis, 0)[order], elems)
    length = len(jax.tree.leaves(rows)[0])
    if init is not None:
        first = lambda x, start: np.broadcast_to(np.asarray(start, x.dtype), (1, *x.shape[1:]))
        rows = each(lambda x, start: np.concatenate([first(x, start), x]), rows, init)
    for distance in 2 ** np.arange(length.bit_length()):
        pairs = (each(lambda x, s=s: x[s], rows) for s in (slice(-distance), slice(distance, None)))
        with np.errstate(all="ignore"):
            combined = jax.device_get(fn(*pairs))
        rows = each(lambda x, y, d=distance: np.concatenate([x[:d], y]), rows, combined)
    kept = slice(length) if exclusive or init is None else slice(1, None)
    return each(lambda x: np.moveaxis(x[kept][order], 0, axis), rows)


def latest(test):
    """Keeps the latest element that passes `test`. It is associative, whatever the test."""
    return lambda a, b: jnp.where(test(b), b, a)
