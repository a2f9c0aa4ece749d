"""The primitives that reduce segments, repeat slices, and add up a slice's copies.

A sum of segments and a repeat are linear, and each is the other's transpose. The last operand of
each primitive is an integer array, the offsets or the counts. Its leading axes are batch axes,
which the other operands have too. If those have further axes before `axis`, the same integers apply
all along them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core import broadcasts, rules, types
from jaxcompact._core.auto_mesh.splits import Labels, along
from jaxcompact._core.broadcasts import choose, over_batch, where_flagged, with_rank
from jaxcompact._core.checkify import jvp_that_shows_nans
from jaxcompact._core.exact import take
from jaxcompact._core.jax_compat import ShapedArray, ad, jet_of, register_batching, register_jet
from jaxcompact._core.options import Options, current_options
from jaxcompact._core.plans import Call, Decomposition, Plan
from jaxcompact._core.primitive import ComposedPrimitive, PlannedPrimitive, ShardwisePrimitive
from jaxcompact._core.rules import Series
from jaxcompact._core.types import at_least_float32, full_position, result_type
from jaxcompact._grouping.offsets import (
    ends_of_slices,
    is_outside,
    repeat_indices,
    rows_between,
    segment_starts_p,
)
from jaxcompact._operators.directions import Combine, Direction
from jaxcompact._operators.operator import NamedScan, Operator
from jaxcompact._operators.reader import named_operator, operator_with_resets
from jaxcompact._scans.block_scan import block_scan
from jaxcompact._scans.description import scan_widened

# On a CPU, `_sum_slices` (a repeat's gradient) uses XLA's scatter-add up to this mean repeat count.
# Above it, a reduction of segments is faster.
_FEW_COPIES = 6


@dataclasses.dataclass(frozen=True)
class SegmentReduce(Call):
    """Reduces each segment along `axis` of the leaves, which all have one shape.

    The leading axes of `offsets` are batch axes, which the leaves have too. Any further axes of the
    leaves before `axis` use the same offsets.
    """

    operator: Operator
    leaves: Sequence[Array]
    inits: Sequence[Array]  # each leaf's init, whose `axis` has length 1 or one entry per segment
    offsets: Array
    axis: int
    inits_are_ones: bool = False  # whether every init is known at trace time to be 1

    @property
    def length(self) -> int:
        return self.leaves[0].shape[self.axis]

    def portable_plan(self) -> Plan["SegmentReduce"]:
        return Decomposition(_by_block_scans, "a scan with resets, and a gather")


def reduce_segments(
    operator: Operator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    offsets: Array,
    axis: int = 0,
    **params: Any,
) -> list[Array]:
    """Binds segment_reduce. Needs valid offsets, a row or more, and one shape for all leaves.

    The inits must all have one shape too.
    """
    return segment_reduce_p.apply(*leaves, *inits, offsets, operator=operator, axis=axis, **params)


def spread_over_rows(
    x: Array, offsets: Array, length: int, axis: int = 0, options: Options | None = None
) -> Array:
    """Each segment's value at each of its rows, and zeros at the rows outside all segments."""
    zeros = full_position(x, 0, axis)
    with current_options(options or current_options.value), types.x64_if_needed(offsets.dtype):
        counts = rows_between(offsets, length)
        return repeat_slices(jnp.concatenate([zeros, x, zeros], axis), counts, length, axis)


def repeat_slices(x: Array, counts: Array, total: int, axis: int) -> Array:
    """Repeats `x` along `axis` to length `total`. `counts` must come from `limited_counts`."""
    # PRNG keys skip the primitive, whose lowering has no rules for their dtype.
    if types.is_key(x):
        return _gather_slices(x, counts, total=total, axis=axis)[0]
    return repeat_slices_p.apply(x, counts, total=total, axis=axis)[0]


def _unpack(*operands: Any, operator: Operator, axis: int, **params: Any) -> SegmentReduce:
    count = len(operator.dtypes)
    return SegmentReduce(
        operator, operands[:count], operands[count:-1], operands[-1], axis, **params
    )


def _by_block_scans(call: SegmentReduce) -> list[Array]:
    def reduce_widened(
        offsets: Array, wide: Operator, leaves: Sequence[Array], inits: Sequence[Array]
    ) -> list[Array]:
        def scan(leaves: Sequence[Array], resets: Array) -> list[Array]:
            flagged, kept = [*leaves, with_rank(resets, leaves[0].ndim)], range(len(leaves))
            return block_scan(operator_with_resets(wide), flagged, [], Direction(0), kept)

        # Multiply the init into a product's first row, since the rows' product alone might overflow
        # or underflow where the product with the init doesn't.
        starts_from_inits = wide.is_product and not call.inits_are_ones
        return reduce_by_scan(scan, wide.combine, leaves, inits, offsets, starts_from_inits)

    def of_one_member(leaves: Sequence[Array], inits: Sequence[Array], offsets: Array) -> Any:
        """Reduces one batch member. Half floats stay widened until the init is combined too."""
        reduce = functools.partial(reduce_widened, offsets)
        return scan_widened(reduce, call.operator, leaves, inits)

    reduce: Callable[..., list[Array]] = of_one_member
    batch_axes = call.offsets.ndim - 1
    for _ in range(batch_axes, call.axis):
        reduce = jax.vmap(reduce, (0, 0, None))
    return over_batch(reduce, batch_axes)(call.leaves, call.inits, call.offsets)


def _differentiable_reduction(*operands: Array, options: Options, **params: Any) -> list[Array]:
    with current_options(options):
        return _by_block_scans(_unpack(*operands, **params))


def _gather_slices(x: Array, counts: Array, *, total: int, axis: int) -> list[Array]:
    return [_take_slices(x, repeat_indices(counts, total), axis)]


def _take_slices(x: Array, indices: Array, axis: int) -> Array:
    batch_axes = indices.ndim - 1
    gather = functools.partial(take, axis=axis - batch_axes, indices_are_sorted=True)
    return over_batch(gather, batch_axes)(x, indices)


def _sum_slices(copies: Array, counts: Array, *, total: int, axis: int) -> list[Array]:
    """The transpose of a repeat: adds up the copies of each of its `total` source slices."""

    def by_segments(copies: Array, counts: Array) -> Array:
        ends = jnp.minimum(ends_of_slices(counts), copies.shape[axis])
        offsets = jnp.concatenate([full_position(ends, 0, -1), ends], -1)
        add, zeros = named_operator(NamedScan.CUMSUM, copies.dtype), full_position(copies, 0, axis)
        return reduce_segments(add, [copies], [zeros], offsets, axis)[0]

    def by_scatter(copies: Array, counts: Array) -> Array:
        # Sum in float64, since a long serial sum stops growing in float32.
        with jax.enable_x64(True):
            wide = np.result_type(at_least_float32(copies.dtype), np.float64)
            shape = result_type(jax.typeof(copies), total, wide, axis).shape
            indices = repeat_indices(counts, copies.shape[axis])
            gather = functools.partial(_take_slices, indices=indices, axis=axis)
            scatter = jax.linear_transpose(gather, jax.ShapeDtypeStruct(shape, wide))
            return scatter(copies.astype(wide))[0].astype(copies.dtype)

    lengths = copies.shape[axis], total
    if any(map(types.is_symbolic, lengths)) or copies.shape[axis] > _FEW_COPIES * total:
        return [by_segments(copies, counts)]
    return [lax.platform_dependent(copies, counts, cpu=by_scatter, default=by_segments)]


def _types_of_reductions(*avals: ShapedArray, options: Options, **params: Any) -> list[ShapedArray]:
    call, segments = _unpack(*avals, **params), avals[-1].shape[-1] - 1
    return [result_type(x, segments, x.dtype, call.axis) for x in avals[: len(call.leaves)]]


def _label_axes(
    operands: Sequence[ShapedArray], results: Sequence[ShapedArray], *, axis: int, **_: Any
) -> list[Labels]:
    *arrays, offsets = operands
    of_leaf = along(axis, results[0].ndim)
    return [*[of_leaf] * len(arrays), along(-1, offsets.ndim), *[of_leaf] * len(results)]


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
    """The vmap rule. With unbatched offsets or counts, it avoids moving the batch axis to 0."""
    *arrays, integers = operands
    if dims[-1] is None:
        batch_axis = max(integers.ndim - 1, *(dim for dim in dims if dim is not None))
        operands = [*rules.batch_at(batch_axis, arrays, dims[:-1]), integers]
    else:
        batch_axis, operands = 0, rules.batch_at(0, operands, dims)
    results = primitive.bind(*operands, axis=axis + (batch_axis <= axis), **params)
    return results, [batch_axis] * len(results)


def reduce_by_scan(
    scan: Callable[[Sequence[Array], Array], Sequence[Array]],
    combine: Combine,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    offsets: Array,
    starts_from_inits: bool,
) -> list[Array]:
    """Reduces segments by a scan with resets along axis 0, and a gather of each one's last row.

    This works for any operator on any backend, and JAX can differentiate it. The offsets must be
    valid, and `scan(leaves, resets)` must be inclusive.

    With `starts_from_inits`, each init is combined with its segment's first row, as in a serial
    loop. That costs a pass over the leaves, so otherwise the init is combined with the total.
    """
    length = leaves[0].shape[0]
    (resets,) = segment_starts_p.apply(offsets, length=length)
    stops, is_empty = offsets[1:], offsets[1:] == offsets[:-1]
    if starts_from_inits:
        segment_of_row = lambda: repeat_indices(rows_between(offsets, length), length) - 1
        spread = lambda x: take(x, types.clamp_to_index(segment_of_row(), x.shape[0] - 1))
        by_row = [x if x.shape[0] == 1 else spread(x) for x in inits]
        goes_on = ~resets | is_outside(offsets, length)
        _, combined = _combine_with_inits(combine, by_row, leaves, goes_on)
        leaves = where_flagged(goes_on, leaves, combined)
    # Find each segment's last row. An empty segment reads any valid row, and gets its init below.
    lasts = stops - (stops > 0).astype(stops.dtype)
    totals = [take(y, lasts) for y in scan(leaves, resets)]
    combine = (lambda _, totals: list(totals)) if starts_from_inits else combine
    return where_flagged(is_empty, *_combine_with_inits(combine, inits, totals, is_empty))


def _combine_with_inits(
    combine: Combine, inits: Sequence[Array], rows: Sequence[Array], is_discarded: Array
) -> tuple[list[Array], list[Array]]:
    """Returns the inits broadcast to the rows, and `combine(init, row)` for each row."""
    starts = list(map(broadcasts.broadcast_via_float32, inits, rows))
    # This select always picks the inits. Its purpose is to shard them like the rows under vmap,
    # since an operator that calls jnp.stack, for example, needs its operands sharded alike.
    starts = where_flagged(lax.full_like(is_discarded, True), starts, rows)
    return starts, combine(
        *(broadcasts.stop_gradient_where(is_discarded, side) for side in (starts, rows))
    )


def _jvp_of_linear(
    primitive: ShardwisePrimitive, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Any]]:
    results = primitive.bind(*primals, **params)
    if not any(map(rules.has_tangent, tangents)):
        return results, list(map(rules.no_tangent, results))
    moved = primitive.apply(*map(ad.instantiate_zeros, tangents[:-1]), primals[-1], **params)
    return results, moved


def _jvp_of_reduction(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    if params["operator"].is_sum or not any(map(rules.has_tangent, tangents)):
        return _jvp_of_linear(segment_reduce_p, primals, tangents, **params)
    results = segment_reduce_p.bind(*primals, **params)
    if params["operator"].named in (NamedScan.CUMMAX, NamedScan.CUMMIN):
        return results, [_mean_over_ties(results[0], primals, tangents, **params)]
    reduce = lambda operands: _differentiable_reduction(*operands, **params)
    return results, rules.tangents_of(reduce, primals, rules.without_zeros(tangents))


def _mean_over_ties(
    extreme: Array,
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    axis: int,
    options: Options,
    **_: Any,
) -> Array:
    """The tangent of a segment's maximum or minimum: the mean over the rows and init that tie."""
    leaf, init, offsets = primals
    wide = at_least_float32(extreme.dtype)
    ties = lambda x, wanted: (x == wanted) | (x != x)
    spread = spread_over_rows(extreme, offsets, leaf.shape[axis], axis, options)
    tied = ties(leaf, spread), ties(*broadcasts.broadcast_alike(init, extreme))

    def add_up(terms: Sequence[Any]) -> Array:
        rows, inits = (choose(*pair, np.zeros((), wide)) for pair in zip(tied, terms, strict=True))
        add = named_operator(NamedScan.CUMSUM, wide)
        return reduce_segments(add, [rows], [inits], offsets, axis, options=options)[0]

    sums = add_up([ad.instantiate_zeros(tangent).astype(wide) for tangent in tangents[:-1]])
    one = np.ones((), wide)
    return (sums / lax.max(add_up([one, one]), one)).astype(extreme.dtype)


def _transpose_sum(
    cotangents: Sequence[Any],
    *operands: Any,
    operator: Operator,
    axis: int,
    options: Options,
    **_: Any,
) -> list[Array | None]:
    if not operator.is_sum:
        raise NotImplementedError(
            f"A reduction with {operator} is not known to be linear. Use jax.vjp, not "
            "linear_transpose."
        )
    (leaf, init, offsets), (cotangent,) = operands, map(ad.instantiate_zeros, cotangents)
    to_leaf = to_init = None
    if ad.is_undefined_primal(leaf):
        to_leaf = spread_over_rows(cotangent, offsets, leaf.aval.shape[axis], axis, options)
    if ad.is_undefined_primal(init):
        shared = [axis] if init.aval.shape[axis] == 1 else []
        to_init = cotangent.sum(shared, at_least_float32(cotangent.dtype), keepdims=True)
        to_init = to_init.astype(cotangent.dtype)
    return [to_leaf, to_init, None]


def _transpose_slices(
    inverse: ShardwisePrimitive, cotangents: Sequence[Any], x: Any, counts: Array, **params: Any
) -> list[Array | None]:
    """A repeat and the sum of its copies are each other's transpose."""
    if params["total"] == 0:  # An empty result has a zero cotangent, and `inverse` may need a row.
        return [None, None]
    (cotangent,), total = map(ad.instantiate_zeros, cotangents), x.aval.shape[params["axis"]]
    return [*inverse.apply(cotangent, counts, **params | {"total": total}), None]


def _jet_of_reduction(primals: Sequence[Array], series: Series, **params: Any) -> Any:
    if not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in primals):
        return rules.constant_jet(segment_reduce_p, primals, series, **params)
    if params["operator"].is_sum:
        return rules.linear_jet(segment_reduce_p, len(primals) - 1, primals, series, **params)
    reduce = lambda *arrays: _differentiable_reduction(*arrays, primals[-1], **params)
    return jet_of(reduce, primals[:-1], series[:-1])


segment_reduce_p = PlannedPrimitive("segment_reduce", _types_of_reductions, _unpack, _label_axes)
register_batching(segment_reduce_p, functools.partial(_batch, segment_reduce_p))
ad.primitive_jvps[segment_reduce_p] = functools.partial(jvp_that_shows_nans, _jvp_of_reduction)
ad.primitive_transposes[segment_reduce_p] = _transpose_sum
register_jet(segment_reduce_p, _jet_of_reduction)

# `repeat_slices_p` has no axis labels (None), so XLA partitions its gather itself. `sum_slices_p`
# needs labels, since before JAX 0.12 XLA's partitioned scatter also adds uneven shards' padding.
repeat_slices_p = ComposedPrimitive("repeat_slices", _type_of_repeat, _gather_slices, None)
sum_slices_p = ComposedPrimitive("sum_slices", _type_of_repeat, _sum_slices, _label_axes)
for _own, _inverse in (repeat_slices_p, sum_slices_p), (sum_slices_p, repeat_slices_p):
    register_batching(_own, functools.partial(_batch, _own))
    ad.primitive_jvps[_own] = functools.partial(_jvp_of_linear, _own)
    ad.primitive_transposes[_own] = functools.partial(_transpose_slices, _inverse)
    register_jet(_own, functools.partial(rules.linear_jet, _own, 1))
