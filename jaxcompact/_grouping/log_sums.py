"""`segment_reduce` by logaddexp, relative to each segment's maximum, as in `cumlogsumexp`."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import broadcast_alike, choose
from jaxcompact._core.resets import where_flagged
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.program import at_least_float32
from jaxcompact._operators.reader import named_operator
from jaxcompact._primitives.segment_reduce import reduce_segments, spread_over_rows
from jaxcompact._primitives.segment_scan import is_outside, valid_offsets
from jaxcompact._scans.log_sums import relative_weight

Tree = TypeVar("Tree")


@jax.jit
def log_of_sums(values: Array, init: Array, offsets: Array) -> Array:
    length, wide = values.shape[0], at_least_float32(values.dtype)
    offsets = valid_offsets(offsets, length)
    nothing = lax.full_like(values, -np.inf, wide)
    (x,) = where_flagged(is_outside(offsets, length), [nothing], [values.astype(wide)])

    def reduce(named: NamedScan, rows: Array, inits: Array) -> Array:
        return reduce_segments(named_operator(named, rows.dtype), [rows], [inits], offsets)[0]

    peak = reduce(NamedScan.CUMMAX, *lax.stop_gradient((x.real, init.astype(wide).real)))
    start = broadcast_alike(init.astype(wide), peak)[0]
    terms, peaks = (x, start), (spread_over_rows(peak, offsets, length), peak)
    # Terms that equal the maximum are counted apart, so that log1p keeps the others' last digits.
    ties = [(y == p.astype(wide)).astype(wide) for y, p in zip(terms, peaks, strict=True)]
    others = map(jnp.subtract, map(relative_weight, terms, peaks), ties)
    excess = reduce(NamedScan.CUMSUM, *others) + (reduce(NamedScan.CUMSUM, *ties) - 1)
    is_void = excess == -1
    logarithm = peak.astype(wide) + jnp.log1p(choose(is_void, np.zeros((), wide), excess))
    results = choose(is_void, np.asarray(-np.inf, wide), logarithm)
    return where_flagged(offsets[1:] == offsets[:-1], [start], [results])[0].astype(values.dtype)
