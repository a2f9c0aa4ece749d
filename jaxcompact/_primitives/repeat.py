"""The primitive that repeats each slice's index by the slice's count. It has no derivative."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.calls import Repeat
from jaxcompact._backends.gathering import over_batch
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.types import clamp_to_index, result_type
from jaxcompact._dispatch.options import Options
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.reader import named_operator, operator_from
from jaxcompact._primitives.block_scan import block_scan
from jaxcompact._primitives.planned import PlannedPrimitive
from jaxcompact._primitives.rules import batch_on_leading_axes


def limited_counts(counts: Array, total: int) -> Array:
    """Any integers, as the counts that a `Repeat` expects. The last slice pads."""
    counts = clamp_to_index(counts, total)
    is_last = lax.iota(counts.dtype, counts.shape[0]) == counts.shape[0] - 1
    return jnp.where(is_last, jnp.asarray(total, counts.dtype), counts)


def repeat_indices(counts: Array, total: int) -> Array:
    """For each of `total` positions, the index of the slice it copies. See `limited_counts`."""
    return repeat_p.apply(counts, total=total)[0]


def ends_of_slices(counts: Array, options: Options) -> Array:
    """The running sums of the counts along the last axis. They saturate in place of wrapping."""
    unsigned = counts.astype(f"uint{8 * counts.dtype.itemsize}")  # Two of these can't overflow.
    most = unsigned.dtype.type(jnp.iinfo(counts.dtype).max)
    add_up_to = lambda left, right: [lax.min(left[0] + right[0], most)]
    operator = operator_from(add_up_to, [unsigned.dtype])
    (ends,) = block_scan(operator, [unsigned], [], Direction(counts.ndim - 1), options=options)
    return ends.astype(counts.dtype)


def _by_block_scans(call: Repeat, options: Options) -> list[Array]:
    """A position's slice is the number of slices that end at that position or before it."""
    dtype, axis = call.counts.dtype, call.counts.ndim - 1

    def count_endings(ends: Array) -> Array:
        return jnp.zeros(call.total, dtype).at[ends].add(1, mode="drop", indices_are_sorted=True)

    endings = over_batch(count_endings, axis)(ends_of_slices(call.counts, options))
    cumsum = named_operator(NamedScan.CUMSUM, dtype)
    return block_scan(cumsum, [endings], [], Direction(axis), options=options)


def _abstract_eval(counts: ShapedArray, *, total: int, **_: Any) -> list[ShapedArray]:
    return [result_type(counts, total, counts.dtype)]


repeat_p = PlannedPrimitive("repeat", _abstract_eval, Repeat, _by_block_scans)
batch_on_leading_axes(repeat_p)
