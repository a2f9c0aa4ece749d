"""Keys and counts for the tests of grouping, and what NumPy says of them."""

import jax
import numpy as np

from jaxcompact import Grouped, Runs
from tests.support.reference import pad_to


def _as_indices(*arrays):
    return [np.asarray(x, jax.dtypes.canonicalize_dtype(int)) for x in arrays]


def random_keys(shape, num_groups, dtype="int32", seed=0):
    """A few are below 0 or too large."""
    spare = num_groups // 8 + 1
    return np.random.default_rng(seed).integers(-spare, num_groups + spare, shape).astype(dtype)


def varied_keys(shape, num_groups):
    """Even, skewed, sorted both ways, all alike, and all out of range."""
    even, limits = random_keys(shape, num_groups), np.iinfo(np.int32)
    rng = np.random.default_rng(1)
    yield even
    yield (num_groups * rng.random(shape) ** 8).astype(np.int32)
    yield np.sort(even)
    yield np.sort(even)[..., ::-1]
    yield np.full_like(even, num_groups - 1)
    yield rng.choice(np.int32([limits.min, -1, num_groups, 2**16, limits.max]), shape)


def grouped(keys, values, num_groups):
    flat = [int(key) if 0 <= int(key) < num_groups else num_groups for key in keys.ravel().tolist()]
    buckets = np.array(flat, int)
    order, counts = np.argsort(buckets, stable=True), np.bincount(buckets, minlength=num_groups + 1)
    rows = jax.tree.map(lambda x: x.reshape(keys.size, *x.shape[keys.ndim :])[order], values)
    offsets = counts.cumsum() - counts
    return Grouped(rows, *_as_indices(order, np.argsort(order), counts[:-1], offsets))


def random_runs(shape, mean_length, seed=0):
    """The same key comes back in later runs."""
    starts = np.random.default_rng(seed).random(shape) < 1 / mean_length
    return (starts.cumsum(-1) % 5).astype(np.int32)


def runs(keys, size=None, fill=0):
    alike = (keys[1:] == keys[:-1]) | ((keys[1:] != keys[1:]) & (keys[:-1] != keys[:-1]))
    is_start = np.insert(~alike, 0, True)[: keys.size]
    starts = np.flatnonzero(is_start)
    lengths, size = np.diff(starts, append=keys.size), starts.size if size is None else size
    numbers = pad_to(starts, size, keys.size), pad_to(lengths, size, 0), is_start.cumsum() - 1
    return Runs(pad_to(keys[starts], size, fill), *_as_indices(*numbers, starts.size))


def varied_counts(shape):
    """Even, mostly zero, skewed, negative, none at all, and so large that their sum overflows."""
    rng = np.random.default_rng(0)
    even = rng.integers(0, 4, shape, np.int32)
    yield even
    yield 50 * even * (rng.random(shape) < 0.01)
    yield np.minimum(rng.pareto(1, shape) / 4, 10**6).astype(np.int32)
    yield even - 1
    yield 0 * even
    yield np.where(rng.random(shape) < 0.002, np.iinfo(np.int32).max, even)


def repeated(a, counts, total):
    """Along the first axis. It is cut to `total`, or padded with the last slice."""
    ends = np.maximum(counts, 0).cumsum(dtype=np.int64)
    return a[np.minimum(np.searchsorted(ends, np.arange(total), "right"), len(a) - 1)]


def varied_offsets(length, segments):
    """Even, random, skewed, one long among empty ones, with rows outside, all empty, and junk."""
    rng = np.random.default_rng([length, segments])
    draw = lambda low, high: np.sort(rng.integers(low, high + 1, segments + 1, np.int32))
    yield np.int32(np.linspace(0, length, segments + 1))
    yield draw(0, length)
    weights = np.insert(rng.pareto(0.7, segments).cumsum(), 0, 0)
    yield np.int32(length * (weights / weights[-1]))
    yield length * draw(0, 1)
    yield draw(length // 3, 2 * length // 3)
    yield draw(length, length)
    yield draw(-length // 4, 5 * length // 4) + rng.integers(-9, 9, segments + 1, np.int32)


def reduced(fn, values, offsets, init):
    """Pairs neighbours until one row is left. Bad offsets are treated as traced ones are."""
    each, length = jax.tree.map, len(jax.tree.leaves(values)[0])
    bounds = np.maximum.accumulate(np.clip(offsets.astype(np.int64), 0, length))
    counts, inside = np.diff(bounds) + 1, slice(bounds[0], bounds[-1])

    def with_init(x, start):
        starts = np.broadcast_to(np.asarray(start, x.dtype), (len(counts), *x.shape[1:]))
        return np.insert(x[inside], bounds[:-1] - bounds[0], starts, axis=0)

    rows = each(with_init, values, init)
    while counts.max(initial=1) > 1:
        ranks = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        lefts = np.flatnonzero(ranks % 2 == 0)
        is_paired = (ranks + 1 < counts.repeat(counts))[lefts]
        sides = (each(lambda x, k=lefts[is_paired] + side: x[k], rows) for side in (0, 1))
        with np.errstate(all="ignore"):
            combined = jax.device_get(fn(*sides))
        rows = each(lambda x, k=lefts: x[k], rows)
        for x, y in zip(*map(jax.tree.leaves, (rows, combined)), strict=True):
            x[is_paired] = y
        counts = (counts + 1) // 2
    return rows
