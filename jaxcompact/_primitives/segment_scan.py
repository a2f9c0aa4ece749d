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
from jaxcompact._core.types import clamp_to_index, full_position, result_type
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.reader import named_operator
from jaxcompact._primitives.block_scan import block_scan
from jaxcompact._primitives.repeat import repeat_indices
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


def rows_between(offsets: Array, length: int) -> Array:
    """The counts for a `Repeat` of the rows before all segments, each segment, and the others."""
    padding = full_position(offsets, length, -1)
    return jnp.concatenate([offsets[..., :1], jnp.diff(offsets), padding], -1)


def reduce_by_scan(
    scan: Callable[[Sequence[Array], Array], Sequence[Array]],
    combine: Combine,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    offsets: Array,
    starts_from_inits: bool,
) -> list[Array]:
    """Along the first axis. `scan(leaves, resets)` is inclusive, and the offsets are valid.

    If it `starts_from_inits`, each init meets its segment's first row, as in a serial loop. That
    takes a pass over the leaves, so otherwise it meets the segment's total.
    """
    length = leaves[0].shape[0]
    (resets,) = segment_starts_p.apply(offsets, length=length)
    stops, is_empty = offsets[1:], offsets[1:] == offsets[:-1]
    if starts_from_inits:
        segment_of_row = lambda: repeat_indices(rows_between(offsets, length), length) - 1
        spread = lambda x: take(x, clamp_to_index(segment_of_row(), x.shape[0] - 1))
        by_row = [x if x.shape[0] == 1 else spread(x) for x in inits]
        goes_on = ~resets | is_outside(offsets, length)
        leaves = where_flagged(goes_on, leaves, _after(combine, by_row, leaves, goes_on)[1])
    # For an empty segment this is the row before it, or row 0. Its total is discarded below.
    lasts = stops - (stops > 0).astype(stops.dtype)
    totals = [take(y, lasts, indices_are_sorted=True) for y in scan(leaves, resets)]
    combine = (lambda _, totals: list(totals)) if starts_from_inits else combine
    return where_flagged(is_empty, *_after(combine, inits, totals, is_empty))


def _after(
    combine: Combine, inits: Sequence[Array], rows: Sequence[Array], is_discarded: Array
) -> tuple[list[Array], list[Array]]:
    """The inits, broadcast to the rows, and each combined with its row."""
    starts = list(map(broadcast_via_float32, inits, rows))
    # This select changes no value. Under vmap it gives the inits the rows' sharded batch,
    # which a function such as jnp.stack needs alike in all its operands.
    starts = where_flagged(lax.full_like(is_discarded, True), starts, rows)
    return starts, combine(*(stop_gradient_where(is_discarded, side) for side in (starts, rows)))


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
