"""Reduces segments by a scan with resets and a gather of each segment's last result.

That is right for any operator on any backend, and JAX can differentiate it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.gathering import over_batch
from jaxcompact._core.broadcasts import broadcast_via_float32
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.resets import Combine, stop_gradient_where, where_flagged
from jaxcompact._core.types import result_type
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.reader import named_operator
from jaxcompact._primitives.block_scan import block_scan
from jaxcompact._primitives.rules import batch_on_leading_axes
from jaxcompact._primitives.shardwise import ComposedPrimitive
from jaxcompact._primitives.take import take


def valid_offsets(offsets: Array, length: int) -> Array:
    """Clamps the offsets to `[0, length]`, and raises them to their running maximum."""
    bound = functools.partial(lax.full_like, offsets)
    # This avoids min and max, since jet's rules for those fail on integers.
    offsets = lax.select(offsets < bound(0), bound(0), offsets)
    offsets = lax.select(offsets > bound(length), bound(length), offsets)
    cummax = named_operator(NamedScan.CUMMAX, offsets.dtype)
    return block_scan(cummax, [offsets], [], Direction(offsets.ndim - 1))[0]


def reduce_by_scan(
    scan: Callable[[Sequence[Array], Array], Sequence[Array]],
    combine: Combine,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    offsets: Array,
) -> list[Array]:
    """Along the first axis. `scan(leaves, resets)` is inclusive, and the offsets are valid."""
    (resets,) = segment_starts_p.apply(offsets, length=leaves[0].shape[0])
    stops, is_empty = offsets[1:], offsets[1:] == offsets[:-1]
    # For an empty segment this is the row before it, or row 0. Its total is discarded below.
    lasts = stops - (stops > 0).astype(stops.dtype)
    totals = [take(y, lasts, indices_are_sorted=True) for y in scan(leaves, resets)]
    starts = list(map(broadcast_via_float32, inits, totals))
    # This select changes no value. Under vmap it gives the inits the totals' sharded batch,
    # which a function such as jnp.stack needs alike in all its operands.
    starts = where_flagged(lax.full_like(is_empty, True), starts, totals)
    combined = combine(*(stop_gradient_where(is_empty, side) for side in (starts, totals)))
    return where_flagged(is_empty, starts, combined)


def is_outside(offsets: Array, length: int) -> Array:
    """For each row, whether it lies in no segment."""
    rows = lax.iota(offsets.dtype, length)
    return (rows < offsets[0]) | (rows >= offsets[-1])


def _flag_starts(offsets: Array, *, length: int) -> list[Array]:
    """A row outside all segments is a segment of its own, so that nothing is combined with it."""

    def flag(offsets: Array) -> Array:
        # The empty segments get distinct indices past the end, so a GPU needs no atomics.
        starts = offsets[:-1].astype(f"uint{8 * offsets.dtype.itemsize}")
        unused = jnp.asarray(length, starts.dtype) + lax.iota(starts.dtype, starts.shape[0])
        starts = jnp.where(offsets[:-1] < offsets[1:], starts, unused)
        return is_outside(offsets, length).at[starts].set(True, mode="drop", unique_indices=True)

    return [over_batch(flag, offsets.ndim - 1)(offsets)]


def _abstract_eval(offsets: ShapedArray, *, length: int, **_: Any) -> list[ShapedArray]:
    return [result_type(offsets, length, np.bool_)]


segment_starts_p = ComposedPrimitive("segment_starts", _abstract_eval, _flag_starts)
batch_on_leading_axes(segment_starts_p)
