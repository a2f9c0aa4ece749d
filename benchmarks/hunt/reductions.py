"""Draws a reduction of segments, and spells it with jaxcompact, with jax.ops and with scans."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from benchmarks.harness.race import OURS
from benchmarks.hunt.jobs import Job, log_uniform, pick
from benchmarks.hunt.scans import KINDS, SERIAL

SPREADS = "even", "short", "skewed"
_REFERENCE = "lax.scan, on mended offsets"
_IN_JAX_OPS = {"cumsum": jax.ops.segment_sum, "cummax": jax.ops.segment_max}


def draw_offsets(rng, spread, rows, segments=None):
    """By default segments have 256 rows if even, and on average 4 if short and 64 if skewed."""
    segments = segments or max(rows // {"even": 256, "short": 4, "skewed": 64}[spread], 1)
    if spread == "even":
        lengths = np.ones(segments)
    elif spread == "short":
        lengths = rng.exponential(size=segments)
    else:  # By Zipf's law, so that the longest has about a fifth of all rows.
        lengths = rng.permutation(np.arange(1, segments + 1) ** -1.2)
    return np.int32(np.insert(np.rint(rows * lengths.cumsum() / lengths.sum()), 0, 0))


def draw_reduction(rng, elements):
    name = pick(
        rng, ["cumsum", "cumsum", "cumsum", "cumprod", "cummax", "argmax", "pairs", "softmax"]
    )
    kind, spread = KINDS[name], pick(rng, SPREADS)
    row = (log_uniform(rng, 2, 1024),) if rng.random() < 0.4 else ()
    rows, dtype = max(elements // max(row, default=1), 2), jnp.dtype(pick(rng, kind.dtypes))
    count = max(rows // log_uniform(rng, 2, 3000), 1)
    init = list(kind.identity)

    def arrays():
        ends = draw_offsets(rng, spread, rows, count)[1:]
        return [*kind.leaves(rng, (rows, *row), dtype), ends]

    def ours(*leaves):
        return jaxcompact.segment_reduce(
            kind.combine, list(leaves[:-1]), _offsets(leaves[-1]), init=init
        )

    def by_ids(x, ends):
        ids = jnp.repeat(jnp.arange(count), jnp.diff(_offsets(ends)), total_repeat_length=rows)
        wide = x.astype(np.float32) if dtype == jnp.bfloat16 else x  # or else a sum would stall
        found = _IN_JAX_OPS[name](wide, ids, count, indices_are_sorted=True).astype(dtype)
        return [jnp.maximum(found, jnp.asarray(init[0], dtype)) if name == "cummax" else found]

    spellings = {OURS: ours, SERIAL: functools.partial(_serially, kind)}
    # If a batch shares only half of the ends, they may decrease. Ours then raises them like this.
    spellings[_REFERENCE] = lambda *xs: _serially(kind, *xs[:-1], lax.cummax(xs[-1]))
    spellings |= {"jax.ops": by_ids} if name in _IN_JAX_OPS else {}
    label = f"segment_reduce, as {name}, of {dtype}{[rows, *row]} in {count} {spread} segments"
    return Job(label, spellings, arrays, _REFERENCE, rounds=True)


def _offsets(ends):
    return jnp.pad(ends, (1, 0))


def _serially(kind, *arrays):
    """A lax.scan that starts anew at each segment, and a gather of the segments' last results."""
    *leaves, ends = arrays
    wide = [x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in leaves]
    init = [jnp.full_like(x[0], value) for x, value in zip(wide, kind.identity, strict=True)]

    def step(carry, flagged):
        is_start, row = flagged
        left = [jnp.where(is_start, *cases) for cases in zip(init, carry, strict=True)]
        return (list(kind.combine(left, row)),) * 2

    is_start = jnp.zeros(len(leaves[0]), bool).at[ends].set(True, mode="drop")
    _, results = lax.scan(step, init, (is_start, wide))
    is_empty = jnp.diff(_offsets(ends)) == 0
    return [
        jnp.where(is_empty.reshape(-1, *[1] * start.ndim), start, y[ends - 1]).astype(x.dtype)
        for x, y, start in zip(leaves, results, init, strict=True)
    ]
