"""Sums of segments, beside jax.ops.segment_sum with its ids ready and NumPy's reduceat."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from benchmarks.harness.race import OURS, Case, Contender, jitted
from benchmarks.hunt.reductions import SPREADS, draw_offsets

_COLUMNS = 48


def sum_segments(x, offsets):
    return jaxcompact.segment_reduce(jnp.add, x, offsets, init=0)


def cases(settings, _peers):
    n = settings.scan_elements // 4
    for shape, kind in itertools.product([(n,), (n // _COLUMNS, _COLUMNS)], SPREADS):
        rng = np.random.default_rng(0)
        x, offsets = np.float32(rng.integers(-9, 10, shape)), draw_offsets(rng, kind, shape[0])
        lengths = np.diff(offsets)
        ids = np.repeat(np.arange(lengths.size, dtype=np.int32), lengths)
        by_ids = functools.partial(
            jax.ops.segment_sum, num_segments=lengths.size, indices_are_sorted=True
        )
        theirs = jitted(by_ids, x, ids)
        # reduceat has no empty segments, so it is spared those, and its result is not checked.
        by_numpy = functools.partial(np.add.reduceat, x, offsets[:-1][lengths > 0])
        peers = {"segment_sum": theirs, "reduceat": Contender(by_numpy, None, on_device=False)}
        label, expected = f"{list(shape)}, {kind}", jax.device_get(theirs.call())
        yield Case(
            "segment_reduce", label, expected, {OURS: jitted(sum_segments, x, offsets), **peers}
        )


def figures(settings):
    return {}
