"""Draws a compaction or a grouping, and spells it with jaxcompact and with jax.numpy."""

import math

import jax.numpy as jnp
import numpy as np

import jaxcompact
from benchmarks.harness.race import OURS
from benchmarks.hunt.jobs import Job, log_uniform, numbers, pick, shape_of

_DTYPES = ("float32", "float32", "int32", "bfloat16", "int8", "complex64", "float64")


def _share_and_size(rng, length):
    """The share of the flags that are set, and a size that is usually a little over their count."""
    share = pick(rng, [rng.random(), rng.random(), 1 / log_uniform(rng, 10, 10_000)])
    return share, max(1, min(length, round(length * share * pick(rng, [1.1, 1.1, 0.5, 4]))))


def _rows(rng, elements):
    """A number of rows, the shape of one, and its dtype."""
    row = (log_uniform(rng, 2, 1024),) if rng.random() < 0.3 else ()
    return max(elements // max(row, default=1), 2), row, pick(rng, _DTYPES)


def _flagged(flags, x):
    return flags.reshape(-1, *[1] * (x.ndim - 1))


def _indices(rng, elements):
    shape = shape_of(rng, elements, pick(rng, [1, 1, 2, 3]))
    share, size = _share_and_size(rng, int(np.prod(shape)))
    name = pick(rng, ["nonzero", "flatnonzero", "argwhere", "findall"])
    label = f"{name} of {list(shape)}, {share:.2%} selected, size {size}"
    if name == "findall":
        spellings = {
            OURS: lambda x: jaxcompact.findall(lambda v: v < share, x, size=size),
            "jnp": lambda x: jnp.flatnonzero(x < share, size=size),
        }
        return Job(label, spellings, lambda: [rng.random(shape, np.float32)], "jnp")
    spell = lambda module: lambda mask: getattr(module, name)(mask, size=size)
    spellings = {OURS: spell(jaxcompact), "jnp": spell(jnp)}
    return Job(label, spellings, lambda: [rng.random(shape) < share], "jnp")


def _compress(rng, elements):
    length, row, dtype = _rows(rng, elements)
    share, size = _share_and_size(rng, length)
    name = pick(rng, ["compress", "compact", "compact by a predicate"])

    def ours(mask, x):
        if name == "compact":
            return jaxcompact.compact(mask, x, size=size).values
        if name == "compact by a predicate":
            return jaxcompact.compact(lambda both: both[0], (mask, x), size=size).values[1]
        return jaxcompact.compress(mask, x, 0, size=size)

    def by_gather(mask, x):
        indices = jnp.flatnonzero(mask, size=size, fill_value=length)
        return x.at[indices].get(mode="fill", fill_value=0)

    def by_scatter(mask, x):
        places = jnp.where(mask, jnp.cumsum(mask) - 1, size)
        return jnp.zeros((size, *row), x.dtype).at[places].set(x, mode="drop")

    return Job(
        f"{name} of {dtype}{[length, *row]}, {share:.2%} selected, size {size}",
        {
            OURS: ours,
            "jnp": lambda mask, x: jnp.compress(mask, x, 0, size=size),
            "gather": by_gather,
            "scatter": by_scatter,
        },
        lambda: [rng.random(length) < share, numbers(rng, (length, *row), dtype)],
        "gather",
    )


def _expand(rng, elements):
    length, row, dtype = _rows(rng, elements)
    share, size = _share_and_size(rng, length)
    updates = rng.random() < 0.5
    base = lambda rows, old: old[0] if old else jnp.zeros((length, *row), rows.dtype)

    def by_gather(mask, rows, *old):
        ranks = jnp.cumsum(mask) - 1
        found = rows.at[ranks].get(mode="clip")
        return jnp.where(_flagged(mask & (ranks < size), rows), found, base(rows, old))

    def by_scatter(mask, rows, *old):
        indices = jnp.flatnonzero(mask, size=size, fill_value=length)
        return base(rows, old).at[indices].set(rows, mode="drop")

    def arrays():
        lengths = [size, length] if updates else [size]
        return [rng.random(length) < share, *(numbers(rng, (n, *row), dtype) for n in lengths)]

    ours = lambda mask, rows, old=None: jaxcompact.expand(mask, rows, into=old)
    return Job(
        f"expand of {dtype}{[size, *row]} {'into' if updates else 'to'} {length}, {share:.2%} set",
        {OURS: ours, "gather": by_gather, "scatter": by_scatter},
        arrays,
        "scatter",
    )


def _group_by(rng, elements):
    length, row, dtype = _rows(rng, elements)
    return group_job(rng, length, pick(rng, [None, *[log_uniform(rng, 2, 5000)] * 3]), row, dtype)


def group_job(rng, length, groups, row=(), dtype="float32"):
    """Without a number of groups, the keys are booleans."""
    count = groups or 2

    def ours(keys, x):
        grouped = jaxcompact.group_by(keys, x, num_groups=count)
        return grouped.values, grouped.counts

    def by_sort(keys, x):
        return x[jnp.argsort(keys)], jnp.bincount(keys.astype(int), length=count)

    def arrays():
        keys = rng.integers(count, size=length).astype(np.int32 if groups else bool)
        return [keys, numbers(rng, (length, *row), dtype)]

    label = f"group_by of {dtype}{[length, *row]} into {groups or 'boolean'} groups"
    return Job(label, {OURS: ours, "jnp": by_sort}, arrays, "jnp")


def _run_lengths(rng, elements):
    row = pick(rng, [(), (), (log_uniform(rng, 2, 16),)])
    length = max(elements // math.prod(row), 2)
    return runs_job(rng, length, *_share_and_size(rng, length), row)


def runs_job(rng, length, share, size, row=()):
    def ours(keys):
        runs = jaxcompact.run_lengths(keys, size=size)
        return runs.starts, runs.lengths

    def by_nonzero(keys):
        is_start = jnp.concatenate(
            [jnp.ones(1, bool), (keys[1:] != keys[:-1]).any(range(1, keys.ndim))]
        )
        bounds = jnp.flatnonzero(is_start, size=size + 1, fill_value=length)
        return bounds[:-1], jnp.diff(bounds)

    arrays = lambda: [(rng.random((length, *row)) < share / math.prod(row)).cumsum(0, np.int32)]
    label = f"run_lengths of {[length, *row]}, {share:.2%} starts, size {size}"
    return Job(label, {OURS: ours, "jnp": by_nonzero}, arrays, "jnp")


def _repeat(rng, elements):
    total, row, dtype = _rows(rng, elements)
    length = max(1, round(total / pick(rng, [0.5, 1, 3, 20, 500])))
    spell = lambda module: lambda counts, x: module.repeat(x, counts, 0, total_repeat_length=total)

    def arrays():
        counts = rng.poisson(total / length, length).astype(np.int32)
        return [counts, numbers(rng, (length, *row), dtype)]

    label = f"repeat of {dtype}{[length, *row]} to {total}"
    return Job(label, {OURS: spell(jaxcompact), "jnp": spell(jnp)}, arrays, "jnp")


def draw_compaction(rng, elements):
    kinds = [_indices, _indices, _compress, _compress, _expand, _group_by, _run_lengths, _repeat]
    return pick(rng, kinds)(rng, elements)
