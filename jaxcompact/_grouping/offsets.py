"""Converts between the segments' offsets, their lengths, and each row's segment."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import over_batch
from jaxcompact._core.histogram import count_each
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.primitive import ComposedPrimitive
from jaxcompact._core.rules import batch_on_leading_axes
from jaxcompact._core.types import clamp_to_index, full_position, result_type
from jaxcompact._operators.directions import Direction
from jaxcompact._operators.operator import NamedScan
from jaxcompact._operators.reader import named_operator, operator_from
from jaxcompact._scans.block_scan import block_scan


def limited_counts(counts: Array, total: int) -> Array:
    """Clamps repeat counts to `[0, total]`. The last becomes `total`, to pad a short result."""
    counts = clamp_to_index(counts, total)
    is_last = lax.iota(counts.dtype, counts.shape[0]) == counts.shape[0] - 1
    return jnp.where(is_last, jnp.asarray(total, counts.dtype), counts)


def repeat_indices(counts: Array, total: int) -> Array:
    """The source index of each of a repeat's `total` outputs. `counts` is from `limited_counts`."""
    return repeat_p.apply(counts, total=total)[0]


def ends_of_slices(counts: Array) -> Array:
    """The cumulative sum of repeat counts along the last axis, saturating in place of wrapping."""
    # Add as unsigned, where two non-negative signed counts can't wrap before they are clamped.
    unsigned = counts.astype(f"uint{8 * counts.dtype.itemsize}")
    most = unsigned.dtype.type(jnp.iinfo(counts.dtype).max)
    add_up_to = lambda left, right: [lax.min(left[0] + right[0], most)]
    operator = operator_from(add_up_to, [unsigned.dtype])
    (ends,) = block_scan(operator, [unsigned], [], Direction(counts.ndim - 1))
    return ends.astype(counts.dtype)


def _number_the_copies(counts: Array, *, total: int) -> list[Array]:
    """Output i's source index is the number of cumulative counts that are at most i."""
    dtype, axis = counts.dtype, counts.ndim - 1
    endings = over_batch(lambda ends: count_each(ends, total), axis)(ends_of_slices(counts))
    cumsum = named_operator(NamedScan.CUMSUM, dtype)
    return block_scan(cumsum, [endings], [], Direction(axis))


def _type_of_indices(counts: ShapedArray, *, total: int, **_: Any) -> list[ShapedArray]:
    return [result_type(counts, total, counts.dtype)]


repeat_p = ComposedPrimitive("repeat", _type_of_indices, _number_the_copies)
batch_on_leading_axes(repeat_p)


def rows_between(offsets: Array, length: int) -> Array:
    """Repeat counts for the rows before the first segment, for each segment, and for the rest.

    The last count is `length`, as in `limited_counts`, so that it covers all the remaining rows.
    """
    padding = full_position(offsets, length, -1)
    return jnp.concatenate([offsets[..., :1], jnp.diff(offsets), padding], -1)


def is_outside(offsets: Array, length: int) -> Array:
    """For each row, whether it lies in no segment."""
    rows = lax.iota(offsets.dtype, length)
    return (rows < offsets[0]) | (rows >= offsets[-1])


def _flag_starts(offsets: Array, *, length: int) -> list[Array]:
    """Flags each segment's first row, and each row outside all segments, for a scan to reset at."""

    def flag(offsets: Array) -> Array:
        # Give each empty segment its own out-of-bounds index, which the scatter drops. All indices
        # are then unique, so a GPU needs no atomics.
        starts = offsets[:-1].astype(f"uint{8 * offsets.dtype.itemsize}")
        unused = jnp.asarray(length, starts.dtype) + lax.iota(starts.dtype, starts.shape[0])
        starts = jnp.where(offsets[:-1] < offsets[1:], starts, unused)
        return is_outside(offsets, length).at[starts].set(True, mode="drop", unique_indices=True)

    return [over_batch(flag, offsets.ndim - 1)(offsets)]


def _type_of_flags(offsets: ShapedArray, *, length: int, **_: Any) -> list[ShapedArray]:
    return [result_type(offsets, length, np.bool_)]


segment_starts_p = ComposedPrimitive("segment_starts", _type_of_flags, _flag_starts)
batch_on_leading_axes(segment_starts_p)
