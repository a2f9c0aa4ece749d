"""The calls to time. Each function makes one, for about `n` elements."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from benchmarks.hunt.reductions import draw_offsets
from benchmarks.suites.scans import compose
from benchmarks.suites.segments import sum_segments


class Workload(NamedTuple):
    args: tuple
    expected: np.ndarray
    ours: Callable
    with_jnp: Callable
    in_cub: str | None = None  # the function in cub.cu that does the same
    limit: float = 0  # which that takes, if it tests the elements itself
    key_bits: int = 0  # which it takes if it sorts


@functools.lru_cache(maxsize=1)
def _uniform(n):
    return np.random.default_rng(n).random(n, np.float32)


def _steps(n, dtype):
    """Their running sums stay small, and so are exact in float32 in any order."""
    return np.random.default_rng(n).integers(-9, 10, n, np.int8).astype(dtype)


def _hits(mask):
    return np.flatnonzero(mask).astype(np.int32)


def mask(n, share):
    flags = _uniform(n) < share
    found = _hits(flags)
    calls = (functools.partial(m.flatnonzero, size=found.size) for m in (jaxcompact, jnp))
    return Workload((flags,), found, *calls, "flagged_indices")


def predicate(n, share):
    x, below = _uniform(n), lambda v: v < share
    found = _hits(below(x))
    ours = functools.partial(jaxcompact.findall, below, size=found.size)
    with_jnp = lambda x: jnp.flatnonzero(below(x), size=found.size)
    return Workload((x,), found, ours, with_jnp, "indices_below", share)


def _gather(flags, x, size):
    """Faster than jnp.compress, which sorts."""
    return x[jnp.flatnonzero(flags, size=size)]


def values(n, share):
    x = _uniform(n)
    kept = x[x < share]
    calls = (functools.partial(fn, size=kept.size) for fn in (jaxcompact.compress, _gather))
    return Workload((x < share, x), kept, *calls, "flagged_values")


def values_below(n, share):
    x = _uniform(n)
    kept = x[x < share]
    ours = lambda x: jaxcompact.compact(lambda v: v < share, x, size=kept.size).values
    with_jnp = lambda x: _gather(x < share, x, kept.size)
    return Workload((x,), kept, ours, with_jnp, "values_below", share)


def cumsum(n, dtype):
    x = _steps(n, dtype)
    return Workload((x,), x.cumsum(dtype=dtype), jaxcompact.cumsum, jnp.cumsum, f"sum_{dtype}")


def values_and_indices(n, share):
    """The values at odd indices are negated, so that one result needs both."""
    x = _uniform(n)
    found = _hits(x < share)
    join = lambda kept, indices: jnp.where(indices % 2 == 0, kept, -kept)

    def ours(flags, x):
        kept = jaxcompact.compact(flags, x, size=found.size)
        return join(kept.values, kept.indices)

    def with_jnp(flags, x):
        indices = jnp.flatnonzero(flags, size=found.size)
        return join(x[indices], indices)

    return Workload((x < share, x), np.where(found % 2 == 0, x[found], -x[found]), ours, with_jnp)


def recurrence(n, dtype):
    """With decays of 1 and -1, a state is a sum of the drives so far, each with a sign."""
    decay, drive = np.where(_uniform(n) < 0.5, 1, -1).astype(dtype), _steps(n, dtype)
    signs = decay.cumprod()
    with_lax = lambda *pair: jax.lax.associative_scan(compose, pair)[1]
    states = signs * (signs * drive).cumsum()
    return Workload((decay, drive), states, jaxcompact.linear_recurrence, with_lax)


def matrix_products(n, side):
    """Each matrix rolls the rows by some steps, so a product rolls them by the sum."""
    steps = (side * _uniform(n)[: n // side**2]).astype(np.int32)
    rolls = np.stack([np.roll(np.eye(side, dtype=np.float32), k, 0) for k in range(side)])
    calls = (functools.partial(m.associative_scan, jnp.matmul) for m in (jaxcompact, jax.lax))
    return Workload((rolls[steps],), rolls[steps.cumsum() % side], *calls)


def padded(n, share):
    """With room for every element. CUB writes no padding, so it has no part in this."""
    flags = _uniform(n) < share
    found = _hits(flags)
    calls = (functools.partial(m.flatnonzero, size=n) for m in (jaxcompact, jnp))
    return Workload((flags,), np.pad(found, (0, n - found.size)), *calls)


def rows(n, length):
    flags = _uniform(n)[: n - n % length].reshape(-1, length) < 0.5
    counts = flags.sum(1, keepdims=True)
    size = int(counts.max())
    found = np.zeros((len(flags), size), np.int32)
    found[np.arange(size) < counts] = _hits(flags) % length
    calls = (jax.vmap(functools.partial(m.flatnonzero, size=size)) for m in (jaxcompact, jnp))
    return Workload((flags,), found, *calls)


def cumsum_along(n, shape, axis):
    """`shape` has a -1 for the length that makes up `n`."""
    x = _steps(n - n % -np.prod(shape), "float32").reshape(shape)
    calls = (functools.partial(m.cumsum, axis=axis) for m in (jaxcompact, jnp))
    return Workload((x,), x.cumsum(axis), *calls)


def expand(n, share):
    x = _uniform(n)
    flags = x < share
    with_jnp = lambda flags, kept: jnp.where(flags, kept[jnp.cumsum(flags) - 1], 0)
    return Workload((flags, x[flags]), x * flags, jaxcompact.expand, with_jnp)


def compress_gradient(n, share):
    x = _uniform(n)
    flags = x < share
    size = int(flags.sum())

    def gradient(keep):
        return jax.grad(lambda flags, x: (keep(flags, x, size=size) ** 2).sum(), argnums=1)

    return Workload((flags, x), 2 * x * flags, gradient(jaxcompact.compress), gradient(_gather))


def cumsum_gradient(n, dtype):
    weights = _steps(n, dtype)

    def gradient(module):
        return lambda weights: jax.grad(lambda x: (module.cumsum(x) * weights).sum())(weights)

    return Workload((weights,), weights[::-1].cumsum()[::-1], gradient(jaxcompact), gradient(jnp))


def group_by(n, num_groups):
    keys = (num_groups * _uniform(n)).astype(np.uint8)  # which NumPy sorts quickly
    ours = lambda keys: jaxcompact.group_by(keys, num_groups=num_groups).indices
    order, bits = np.int32(keys.argsort(stable=True)), (num_groups - 1).bit_length()
    return Workload((np.int32(keys),), order, ours, jnp.argsort, "sort_pairs", key_bits=bits)


def partition(n, share):
    flags = _uniform(n) < share
    ours = lambda flags: jaxcompact.group_by(flags, num_groups=2).indices
    order = np.concatenate([_hits(~flags), _hits(flags)])
    return Workload((flags,), order, ours, jnp.argsort, "partition_indices")


def run_lengths(n, share):
    """`share` of the keys start a run."""
    keys = (_uniform(n) < share).cumsum(dtype=np.int32)
    lengths = np.int32(np.bincount(keys - keys[0]))
    ours = lambda keys: jaxcompact.run_lengths(keys, size=lengths.size).lengths
    with_jnp = lambda keys: jnp.unique(keys, size=lengths.size, return_counts=True)[1]
    return Workload((keys,), lengths, ours, with_jnp, "run_lengths")


def repeat(n, mean_count):
    x = _uniform(n)[: n // mean_count]
    counts = np.int32(x * (2 * mean_count + 1))
    total = int(counts.sum())
    calls = (functools.partial(m.repeat, total_repeat_length=total) for m in (jaxcompact, jnp))
    return Workload((x, counts), x.repeat(counts), *calls)


def segment_sums(n, kind):
    offsets = draw_offsets(np.random.default_rng(n), kind, n)
    return _segment_sums(_steps(n, "float32"), offsets)._replace(in_cub="segmented_sum")


def segment_sums_of_rows(n, columns):
    """With 16 rows to a segment on average, as a graph network has edges to a node."""
    x = _steps(n - n % columns, "float32").reshape(-1, columns)
    return _segment_sums(x, draw_offsets(np.random.default_rng(n), "short", len(x), len(x) // 16))


def _segment_sums(x, offsets):
    count, sums = offsets.size - 1, np.diff(np.insert(x.cumsum(0), 0, 0, 0)[offsets], axis=0)

    def with_jnp(x, offsets):
        ids = jnp.repeat(jnp.arange(count), jnp.diff(offsets), total_repeat_length=len(x))
        # On a GPU, XLA's scatter for sorted ids is the faster one for long segments and for rows.
        return jax.ops.segment_sum(x, ids, count, indices_are_sorted=x.size >= 32 * count)

    return Workload((x, offsets), sums, sum_segments, with_jnp)
