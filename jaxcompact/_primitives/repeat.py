"""The primitive that repeats each slice's index by the slice's count. It has no derivative."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.calls import Repeat
from jaxcompact._backends.gathering import over_batch
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.types import index_dtype, result_type
from jaxcompact._dispatch.options import Options
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.reader import named_operator, operator_from
from jaxcompact._primitives.block_scan import block_scan
from jaxcompact._primitives.planned import PlannedPrimitive
from jaxcompact._primitives.rules import batch_on_leading_axes


def repeat_indices(counts: Array, total: int) -> Array:
    """For each of `total` positions, the index of the slice it copies. The last slice pads."""
    # This avoids min and max, since jet's rules for those fail on integers.
    counts = jnp.where(counts > jnp.zeros_like(counts), counts, jnp.zeros_like(counts))
    unsigned = jnp.dtype(f"uint{8 * index_dtype().itemsize}")
    counts, limit = counts.astype(unsigned), jnp.asarray(total, unsigned)
    is_last = lax.iota(index_dtype(), counts.shape[0]) == counts.shape[0] - 1
    counts = jnp.where((counts > limit) | is_last, limit, counts).astype(index_dtype())
    return repeat_p.apply(counts, total=total)[0]


def _by_block_scans(call: Repeat, options: Options) -> list[Array]:
    """A position's slice is the number of slices that end at that position or before it."""
    dtype, axis = call.counts.dtype, call.counts.ndim - 1
    scan = functools.partial(block_scan, inits=[], direction=Direction(axis), options=options)
    # The sums saturate at the total, and adding two of them can't overflow an unsigned dtype.
    counts = call.counts.astype(f"uint{8 * dtype.itemsize}")
    add_up_to = lambda left, right: [lax.min(left[0] + right[0], counts.dtype.type(call.total))]
    (ends,) = scan(operator_from(add_up_to, [counts.dtype]), [counts])

    def count_endings(ends: Array) -> Array:
        return jnp.zeros(call.total, dtype).at[ends].add(1, mode="drop", indices_are_sorted=True)

    return scan(named_operator(NamedScan.CUMSUM, dtype), [over_batch(count_endings, axis)(ends)])


def _abstract_eval(counts: ShapedArray, *, total: int, **_: Any) -> list[ShapedArray]:
    return [result_type(counts, total, counts.dtype)]


repeat_p = PlannedPrimitive("repeat", _abstract_eval, Repeat, _by_block_scans)
batch_on_leading_axes(repeat_p)
