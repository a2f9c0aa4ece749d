"""The primitives that reduce segments, repeat slices, and add up a slice's copies.

The last operand of each is integers, the offsets or the counts. Its leading axes are a batch, and
are the first axes of the other operands. Any further axes before `axis` share it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.calls import SegmentReduce
from jaxcompact._backends.gathering import over_batch
from jaxcompact._core.broadcasts import with_rank
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import ShapedArray, register_batching
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.types import full_position, is_key, result_type, x64_if_needed
from jaxcompact._dispatch.options import Options, current_options
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.program import at_least_float32
from jaxcompact._operators.reader import named_operator, operator_with_resets
from jaxcompact._operators.tree_scan import scan_widened
from jaxcompact._primitives.block_scan import block_scan
from jaxcompact._primitives.planned import PlannedPrimitive
from jaxcompact._primitives.repeat import ends_of_slices, repeat_indices
from jaxcompact._primitives.rules import batch_at
from jaxcompact._primitives.segment_scan import reduce_by_scan, rows_between, valid_offsets
from jaxcompact._primitives.shardwise import ComposedPrimitive, ShardwisePrimitive
from jaxcompact._primitives.take import take

# Up to this many copies of the average slice, a CPU adds them fastest by XLA's serial scatter.
_FEW_COPIES = 6


def reduce_segments(
    operator: Operator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    offsets: Array,
    axis: int = 0,
    **params: Any,
) -> list[Array]:
    """The leaves have one shape, with a row or more, and so have the inits. Offsets may be bad."""
    return segment_reduce_p.apply(*leaves, *inits, offsets, operator=operator, axis=axis, **params)


def spread_over_rows(
    x: Array, offsets: Array, length: int, axis: int = 0, options: Options | None = None
) -> Array:
    """Each segment's value at each of its rows, and zeros at the rows outside all segments."""
    zeros = full_position(x, 0, axis)
    with current_options(options or current_options.value), x64_if_needed(offsets.dtype):
        counts = rows_between(valid_offsets(offsets, length), length)
        return repeat_slices(jnp.concatenate([zeros, x, zeros], axis), counts, length, axis)


def repeat_slices(x: Array, counts: Array, total: int, axis: int) -> Array:
    """The counts come from `limited_counts`."""
    if is_key(x):  # A primitive's lowering would need rules for their dtype.
        return _gather_slices(x, counts, total=total, axis=axis)[0]
    return repeat_slices_p.apply(x, counts, total=total, axis=axis)[0]


def _unpack(*operands: Any, operator: Operator, axis: int, **params: Any) -> SegmentReduce:
    count = len(operator.dtypes)
    return SegmentReduce(
        operator, operands[:count], operands[count:-1], operands[-1], axis, **params
    )


def _by_block_scans(call: SegmentReduce, options: Options) -> list[Array]:
    def reduce_widened(
        offsets: Array, wide: Operator, leaves: Sequence[Array], inits: Sequence[Array]
    ) -> list[Array]:
        def scan(leaves: Sequence[Array], resets: Array) -> list[Array]:
            flagged, kept = [*leaves, with_rank(resets, leaves[0].ndim)], range(len(leaves))
            return block_scan(operator_with_resets(wide), flagged, [], Direction(0), kept)

        # A segment's own product may leave the range where that with the init doesn't.
        starts_from_inits = wide.is_product and not call.inits_are_ones
        return reduce_by_scan(scan, wide.combine, leaves, inits, offsets, starts_from_inits)

    def of_one_member(leaves: Sequence[Array], inits: Sequence[Array], offsets: Array) -> Any:
        """A total of half floats must meet the init before it is rounded."""
        reduce = functools.partial(reduce_widened, offsets)
        return scan_widened(reduce, call.operator, leaves, inits)

    reduce: Callable[..., list[Array]] = of_one_member
    batch_axes = call.offsets.ndim - 1
    for _ in range(batch_axes, call.axis):
        reduce = jax.vmap(reduce, (0, 0, None))
    with current_options(options):
        offsets = valid_offsets(call.offsets, call.length)
        return over_batch(reduce, batch_axes)(call.leaves, call.inits, offsets)


def differentiable_reduction(*operands: Array, options: Options, **params: Any) -> list[Array]:
    return _by_block_scans(_unpack(*operands, **params), options)


def _gather_slices(x: Array, counts: Array, *, total: int, axis: int) -> list[Array]:
    return [_take_slices(x, repeat_indices(counts, total), axis)]


def _take_slices(x: Array, indices: Array, axis: int) -> Array:
    batch_axes = indices.ndim - 1
    gather = functools.partial(take, axis=axis - batch_axes, indices_are_sorted=True)
    return over_batch(gather, batch_axes)(x, indices)


def _sum_slices(copies: Array, counts: Array, *, total: int, axis: int) -> list[Array]:
    """The transpose of a repeat of `total` slices."""

    def by_segments(copies: Array, counts: Array) -> Array:
        ends = ends_of_slices(counts, current_options.value)
        offsets = jnp.concatenate([full_position(ends, 0, -1), ends], -1)
        add, zeros = named_operator(NamedScan.CUMSUM, copies.dtype), full_position(copies, 0, axis)
        return reduce_segments(add, [copies], [zeros], offsets, axis)[0]

    def by_scatter(copies: Array, counts: Array) -> Array:
        with jax.enable_x64(True):  # A float32 sum would stall if one slice had most copies.
            wide = np.result_type(at_least_float32(copies.dtype), np.float64)
            shape = result_type(jax.typeof(copies), total, wide, axis).shape
            indices = repeat_indices(counts, copies.shape[axis])
            gather = functools.partial(_take_slices, indices=indices, axis=axis)
            scatter = jax.linear_transpose(gather, jax.ShapeDtypeStruct(shape, wide))
            return scatter(copies.astype(wide))[0].astype(copies.dtype)

    lengths = copies.shape[axis], total
    if any(map(is_symbolic, lengths)) or copies.shape[axis] > _FEW_COPIES * total:
        return [by_segments(copies, counts)]
    return [lax.platform_dependent(copies, counts, cpu=by_scatter, default=by_segments)]


def _types_of_reductions(*avals: ShapedArray, options: Options, **params: Any) -> list[ShapedArray]:
    call, segments = _unpack(*avals, **params), avals[-1].shape[-1] - 1
    return [result_type(x, segments, x.dtype, call.axis) for x in avals[: len(call.leaves)]]


def _type_of_repeat(x: ShapedArray, _: Any, *, total: int, axis: int, **__: Any) -> list[Any]:
    return [result_type(x, total, x.dtype, axis).update(weak_type=x.weak_type)]


def _batch(
    primitive: ShardwisePrimitive,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    axis: int,
    **params: Any,
) -> tuple[list[Array], list[int]]:
    """If the batch shares the integers, it stays where it is, so that nothing is transposed."""
    *arrays, integers = operands
    if dims[-1] is None:
        batch_axis = max(integers.ndim - 1, *(dim for dim in dims if dim is not None))
        operands = [*batch_at(batch_axis, arrays, dims[:-1]), integers]
    else:
        batch_axis, operands = 0, batch_at(0, operands, dims)
    results = primitive.bind(*operands, axis=axis + (batch_axis <= axis), **params)
    return results, [batch_axis] * len(results)


segment_reduce_p = PlannedPrimitive(
    "segment_reduce", _types_of_reductions, _unpack, _by_block_scans
)
repeat_slices_p = ComposedPrimitive("repeat_slices", _type_of_repeat, _gather_slices)
sum_slices_p = ComposedPrimitive("sum_slices", _type_of_repeat, _sum_slices)
for _primitive in segment_reduce_p, repeat_slices_p, sum_slices_p:
    register_batching(_primitive, functools.partial(_batch, _primitive))
