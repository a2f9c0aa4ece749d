"""The primitive that reduces segments, and the one that repeats slices.

A sum of segments and a repeat are linear, and each is the other's transpose. The last operand of
both is integers, the offsets or the counts. Its leading axes are a batch, and are the first axes of
the other operands. Any further axes before `axis` share it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.calls import SegmentReduce
from jaxcompact._backends.gathering import over_batch
from jaxcompact._core.broadcasts import with_rank
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import ShapedArray, ad, batching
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
from jaxcompact._primitives.segment_scan import reduce_by_scan, valid_offsets
from jaxcompact._primitives.shardwise import ComposedPrimitive, ShardwisePrimitive
from jaxcompact._primitives.take import take
from jaxcompact._primitives.tangents import (
    has_tangent,
    no_tangent,
    results_and_tangents,
    without_zeros,
)


def reduce_segments(
    operator: Operator, leaves: Sequence[Array], inits: Sequence[Array], offsets: Array
) -> list[Array]:
    """Along the first axis, of one row or more. The leaves have one shape; offsets may be bad."""
    return segment_reduce_p.apply(*leaves, *inits, offsets, operator=operator, axis=0)


def repeat_slices(x: Array, counts: Array, total: int, axis: int) -> Array:
    """The counts come from `limited_counts`."""
    if is_key(x):  # A primitive's lowering would need rules for their dtype.
        return _gather_slices(x, counts, total=total, axis=axis)[0]
    return repeat_slices_p.apply(x, counts, total=total, axis=axis)[0]


def _unpack(*operands: Any, operator: Operator, axis: int) -> SegmentReduce:
    count = len(operator.dtypes)
    return SegmentReduce(operator, operands[:count], operands[count:-1], operands[-1], axis)


def _by_block_scans(call: SegmentReduce, options: Options) -> list[Array]:
    def reduce_widened(
        offsets: Array, wide: Operator, leaves: Sequence[Array], inits: Sequence[Array]
    ) -> list[Array]:
        def scan(leaves: Sequence[Array], resets: Array) -> list[Array]:
            flagged, kept = [*leaves, with_rank(resets, leaves[0].ndim)], range(len(leaves))
            return block_scan(operator_with_resets(wide), flagged, [], Direction(0), kept)

        return reduce_by_scan(scan, wide.combine, leaves, inits, offsets)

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
    batch_axes = counts.ndim - 1
    gather = functools.partial(take, axis=axis - batch_axes, indices_are_sorted=True)
    return [over_batch(gather, batch_axes)(x, repeat_indices(counts, total))]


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


def _jvp_of_linear(
    primitive: ShardwisePrimitive, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Any]]:
    results = primitive.bind(*primals, **params)
    if not any(map(has_tangent, tangents)):
        return results, list(map(no_tangent, results))
    moved = primitive.apply(*map(ad.instantiate_zeros, tangents[:-1]), primals[-1], **params)
    return results, moved


def _jvp_of_reduction(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    if params["operator"].is_sum or not any(map(has_tangent, tangents)):
        return _jvp_of_linear(segment_reduce_p, primals, tangents, **params)
    reduce = lambda operands: differentiable_reduction(*operands, **params)
    return results_and_tangents(reduce, primals, without_zeros(tangents))


def _transpose_sum(
    cotangents: Sequence[Any], *operands: Any, operator: Operator, axis: int, options: Options
) -> list[Array | None]:
    """The rows before the first segment and those after the last repeat a slice of zeros."""
    if not operator.is_sum:
        raise NotImplementedError(
            f"A reduction with {operator} is not known to be linear. Use jax.vjp, not "
            "linear_transpose."
        )
    (leaf, init, offsets), (cotangent,) = operands, map(ad.instantiate_zeros, cotangents)
    to_leaf = to_init = None
    if ad.is_undefined_primal(leaf):
        length, zeros = leaf.aval.shape[axis], full_position(cotangent, 0, axis)
        with current_options(options), x64_if_needed(offsets.dtype):
            offsets, padding = valid_offsets(offsets, length), full_position(offsets, length, -1)
            counts = jnp.concatenate([offsets[..., :1], jnp.diff(offsets), padding], -1)
        slices = jnp.concatenate([zeros, cotangent, zeros], axis)
        (to_leaf,) = repeat_slices_p.apply(slices, counts, total=length, axis=axis, options=options)
    if ad.is_undefined_primal(init):
        to_init = cotangent.sum(axis, at_least_float32(cotangent.dtype), keepdims=True)
        to_init = to_init.astype(cotangent.dtype)
    return [to_leaf, to_init, None]


def _transpose_repeat(
    cotangents: Sequence[Any], _: Any, counts: Array, *, total: int, axis: int, options: Options
) -> list[Array | None]:
    if total == 0:  # A reduction needs at least one row.
        return [None, None]
    (cotangent,) = map(ad.instantiate_zeros, cotangents)
    with x64_if_needed(counts.dtype):
        ends = ends_of_slices(counts, options)
        offsets = jnp.concatenate([full_position(ends, 0, -1), ends], -1)
    add, zeros = (
        named_operator(NamedScan.CUMSUM, cotangent.dtype),
        full_position(cotangent, 0, axis),
    )
    sums = segment_reduce_p.apply(
        cotangent, zeros, offsets, operator=add, axis=axis, options=options
    )
    return [*sums, None]


segment_reduce_p = PlannedPrimitive(
    "segment_reduce", _types_of_reductions, _unpack, _by_block_scans
)
batching.primitive_batchers[segment_reduce_p] = functools.partial(_batch, segment_reduce_p)
ad.primitive_jvps[segment_reduce_p] = _jvp_of_reduction
ad.primitive_transposes[segment_reduce_p] = _transpose_sum

repeat_slices_p = ComposedPrimitive("repeat_slices", _type_of_repeat, _gather_slices)
batching.primitive_batchers[repeat_slices_p] = functools.partial(_batch, repeat_slices_p)
ad.primitive_jvps[repeat_slices_p] = functools.partial(_jvp_of_linear, repeat_slices_p)
ad.primitive_transposes[repeat_slices_p] = _transpose_repeat
