"""Plans the passes of a scan on the vector kernels.

With enough slices for the vectors and the threads, one pass scans them side by side. Otherwise the
axis is cut into chunks, which count as slices: one pass finds their totals, a second scans those
into carries, and a third scans each chunk from its carry. The cut depends on the shape alone, so
the results don't depend on the number of threads. XLA runs the passes in turn.

A chunk's total may overflow or vanish though no running result does, as in a product of twos
after a zero. The next carries are then wrong, and a fourth pass scans the slices again, serially.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.simd.launch import Launch
from jaxcompact._backends.simd.scans.block_scan import BlockScanKernel, ElementType, lanes_for
from jaxcompact._backends.simd.scans.layout import Cut, View, batch_lengths, run_pass
from jaxcompact._backends.simd.scans.row_scan import plan_row_scan
from jaxcompact._backends.simd.scans.staging import OUTER_AXES
from jaxcompact._backends.simd.support import TOO_SMALL, check_operator
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.jax_compat import WIDE_LOOPS
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._core.types import at_least_float32
from jaxcompact._operators.directions import Direction
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import (
    half_float_widening,
    in_double_precision,
    needs_compensation,
    why_it_may_stall,
    why_not_widened,
)
from jaxcompact._operators.program import CHEAP
from jaxcompact._operators.unrolling import unroll
from jaxcompact._scans.description import BlockScan, in_memory_order

# The chunk length (1,008) for a scan that must accumulate in float32. A sum of up to 1,024 terms is
# too short to stall. The length is also an odd number of cache lines, so that the chunks in a
# vector's lanes fall into different cache sets.
_SINGLE_PRECISION_CHUNK = 63 * 16
_CACHE_LINE_ELEMENTS = 16  # the float32 elements in a cache line
_LEAST_VECTOR_SLICES = 3  # With fewer slices, `_scan`'s serial repair pass is faster in one lane.


@dataclasses.dataclass(frozen=True)
class VectorScan:
    """A block scan, or an array scan that has been unrolled."""

    operator: Operator  # the scan's operator, widened to the dtypes that the kernel computes in
    arrays: Sequence[Any]  # the input arrays, whose scalars are the operator's leaves
    shapes: Sequence[tuple[int, ...]]  # each array's shape, without the axes within one element
    inits: Sequence[Array]  # each leaf's initial value, of length 1 along the axis; or empty
    direction: Direction
    kept: tuple[int, ...]  # the arrays whose results are wanted
    keeps_its_rounding: bool  # whether each step must round in its own dtype, with no FMA
    may_stall: bool  # whether its float32 steps can't be widened to float64, so a sum may stall
    # Whether the operator is a sum of floats. Such a sum scans a chunk alone and adds the carry
    # last, so that the chunk's last result is exactly the next chunk's carry.
    is_float_sum: bool
    can_overflow_or_underflow: bool  # whether a chunk's total can overflow or underflow
    has_one_lane: bool = False  # whether a pass takes one slice at a time

    @classmethod
    def of(
        cls, written: Operator, shapes: Sequence[tuple[int, ...]], call: BlockScan
    ) -> "VectorScan":
        """`written` is the user's operator, with its half floats widened to float32."""
        is_sum = written.linear_leaf == 0 and jnp.issubdtype(written.dtypes[0], jnp.floating)
        widened = in_double_precision(written, is_long=True)
        return cls(
            operator=widened,
            arrays=[*call.leaves, *call.closed_over],
            shapes=shapes,
            inits=call.inits,
            direction=call.direction,
            kept=call.kept,
            keeps_its_rounding=bool(why_not_widened(written)),
            may_stall=bool(why_it_may_stall(written)),
            is_float_sum=is_sum,
            can_overflow_or_underflow=can_overflow_or_underflow(written, widened),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*self.shapes)

    def one_pass(self) -> BlockScanKernel:
        pairs = zip(self.arrays, self.shapes, strict=True)
        types = (ElementType(at_least_float32(x.dtype), x.size // math.prod(s)) for x, s in pairs)
        scan = BlockScanKernel(
            self.operator,
            tuple(types),
            (),
            self.kept,
            lanes=1,
            exclusive=self.direction.exclusive,
            applies_carry_last=False,
            fuses_products=not self.keeps_its_rounding,
        )
        leaves = [leaf for k in self.kept for leaf in scan.leaves_of(k)]
        return self._carrying(scan, self.operator.leaves_carried(leaves))

    def first_pass(self) -> BlockScanKernel:
        """Finds the chunks' totals, in every leaf that the results read, as carries need them."""
        scan = self.one_pass()
        totals = scan.replace(stored=(), exclusive=False, stores_ends=True)
        return self._carrying(totals, self.operator.leaves_read(scan.carried))

    def last_pass(self) -> BlockScanKernel:
        scan = self.one_pass().replace(stores_ends=self.can_overflow_or_underflow)
        if self.is_float_sum or self.may_stall:
            return self._carrying(scan.replace(applies_carry_last=True), self.first_pass().carried)
        return scan

    def _carrying(self, scan: BlockScanKernel, carried: Sequence[int]) -> BlockScanKernel:
        lanes = 1 if self.has_one_lane else lanes_for(len(carried))
        return scan.replace(carried=tuple(carried), lanes=lanes)

    def of_totals(self, totals: Sequence[Any]) -> "VectorScan":
        """The scan that turns the first pass's totals into the last pass's carries."""
        read, needed = self.first_pass().carried, self.last_pass().carried
        return dataclasses.replace(
            self,
            operator=self.operator.restricted_to(read),
            arrays=totals,
            shapes=[x.shape for x in totals],
            inits=[self.inits[leaf] for leaf in read] if self.inits else [],
            direction=Direction(self.direction.axis, exclusive=True),
            kept=tuple(map(read.index, needed)),
            # The last pass detects wrong carries, so this scan needs no check of its own.
            can_overflow_or_underflow=False,
            # Scan the totals in one lane. Only a scan that `may_stall` has enough for vectors.
            has_one_lane=not self.may_stall,
        )


def plan_scan(call: BlockScan, tuning: SimdTuning) -> Plan[BlockScan] | Refusal:
    return in_memory_order(functools.partial(_plan_scan, tuning=tuning), call)


def _plan_scan(call: BlockScan, tuning: SimdTuning) -> Plan[BlockScan] | Refusal:
    axis, operator, shapes = call.direction.axis, call.operator, [x.shape for x in call.leaves]
    if not call.is_scalar:
        if isinstance(unrolled := unroll(call.body, axis), str):
            return Refusal(f"the vector kernels can't unroll the operator: {unrolled}")
        operator, rank = unrolled.operator, unrolled.batch_rank
        shapes = [*(shape[:rank] for shape in shapes), *((1,) * rank for _ in call.closed_over)]
    shape = np.broadcast_shapes(*shapes)
    if math.prod(shape) <= tuning.few_scanned_elements or shape[axis] <= tuning.tiny_axis:
        return TOO_SMALL
    operator = operator.widened(half_float_widening(operator))
    if refusal := check_operator(operator):
        return refusal
    if row_scan := plan_row_scan(call, tuning):
        return row_scan
    if needs_compensation(operator, shape[axis]):
        return NextIsBest("only XLA's loop corrects the rounding of a long float64 sum")
    if refusal := check_scan_shapes(scan := VectorScan.of(operator, shapes, call), tuning):
        return refusal
    is_cut = choose_cut(scan, tuning).chunks > 1
    for kernel in [scan.one_pass(), *([scan.first_pass(), scan.last_pass()] if is_cut else [])]:
        if refusal := kernel.check_stack():
            return refusal
    run = lambda call: run_scan_passes(VectorScan.of(operator, shapes, call), tuning)
    return Plan(run, "kernel, in chunks" if is_cut else "kernel")


def is_threaded(scan: VectorScan, tuning: SimdTuning) -> bool:
    return math.prod(scan.shape) * len(scan.operator.results) >= tuning.least_threaded_scalars


def choose_cut(scan: VectorScan, tuning: SimdTuning, wants_more_slices: bool = True) -> Cut:
    length, elements = scan.shape[scan.direction.axis], math.prod(scan.shape)
    if scan.may_stall and length > _SINGLE_PRECISION_CHUNK + _CACHE_LINE_ELEMENTS:
        return Cut(length, _SINGLE_PRECISION_CHUNK, length // _SINGLE_PRECISION_CHUNK)
    lanes, slices = scan.one_pass().lanes, elements // length
    is_large = is_threaded(scan, tuning)
    wanted_slices = lanes if is_large else lanes // 2
    if slices >= wanted_slices or not wants_more_slices:
        return _uncut(scan)
    count = min(tuning.most_chunks if is_large else lanes, length // 2)
    chunk = length // count
    # Shorten a long chunk to an odd number of cache lines, so that the chunks in a vector's lanes
    # fall into different cache sets.
    if chunk >= count * _CACHE_LINE_ELEMENTS:
        chunk -= (chunk - _CACHE_LINE_ELEMENTS) % (2 * _CACHE_LINE_ELEMENTS)
    return Cut(length, chunk, count)


def run_scan_passes(scan: VectorScan, tuning: SimdTuning) -> list[Array]:
    dtypes = [scan.arrays[k].dtype for k in scan.kept]
    with jax.enable_x64(True):
        arrays = [x.astype(at_least_float32(x.dtype)) for x in scan.arrays]
        results = _scan(dataclasses.replace(scan, arrays=arrays), tuning)
    return [x.astype(dtype) for x, dtype in zip(results, dtypes, strict=True)]


def _scan(scan: VectorScan, tuning: SimdTuning, wants_more_slices: bool = True) -> list[Array]:
    axis = scan.direction.axis
    cut = choose_cut(scan, tuning, wants_more_slices)
    if cut.chunks == 1:
        return _in_one_pass(Launch(tuning), scan, scan.one_pass())
    totals = _launch(Launch(tuning), scan, scan.first_pass(), cut)
    carries = _scan(scan.of_totals(totals), tuning, wants_more_slices=False)
    shape = [cut.chunks if k == axis else 1 for k in range(len(scan.shape))]
    has_carry = _has_start(scan) | (lax.broadcasted_iota(np.int32, shape, axis) > 0)
    last = scan.last_pass()
    outputs = _launch(Launch(tuning), scan, last, cut, [*carries, has_carry])
    results, ends = outputs[: len(last.stored)], outputs[len(last.stored) :]
    if not scan.can_overflow_or_underflow:
        return results
    # If any carry was wrong, a serial scan repairs the results. A carry is wrong if it differs from
    # the previous chunk's final state. A pass that applies carries last reports non-finite results
    # instead. The repair then replaces only those, as the finite ones are more accurate.
    if last.applies_carry_last:
        is_wrong = ends[0].any()
    else:
        is_wrong = any_carry_is_wrong(scan.operator, carries, ends, axis)
    has_few_slices = math.prod(scan.shape) // cut.length < _LEAST_VECTOR_SLICES
    serial = dataclasses.replace(scan, has_one_lane=has_few_slices).one_pass()
    serial = serial.replace(keeps_finite=last.applies_carry_last)
    return _in_one_pass(Launch(tuning, only_if=is_wrong), scan, serial, results)


def _uncut(scan: VectorScan) -> Cut:
    length = scan.shape[scan.direction.axis]
    return Cut(length, length, 1)


def _has_start(scan: VectorScan) -> Array:
    """Whether slices start from a carry. A float sum adds -0.0, to flush a first subnormal."""
    return jnp.full((1,) * len(scan.shape), bool(scan.inits) or scan.is_float_sum)


def _in_one_pass(
    launch: Launch, scan: VectorScan, kernel: BlockScanKernel, replaced: Sequence[Array] = ()
) -> list[Array]:
    minus_zero = jnp.full((1,) * len(scan.shape), -0.0, np.float32)
    start = lambda leaf: scan.inits[leaf] if scan.inits else minus_zero
    carries = [start(leaf).astype(scan.operator.dtypes[leaf]) for leaf in kernel.carried]
    return _launch(launch, scan, kernel, _uncut(scan), [*carries, _has_start(scan)], replaced)


def _launch(
    launch: Launch,
    scan: VectorScan,
    kernel: BlockScanKernel,
    cut: Cut,
    carries: Sequence[Array] = (),
    replaced: Sequence[Array] = (),
) -> list[Array]:
    """Returns the stored arrays, in the buffers of any that they replace, and then any ends."""
    axis = scan.direction.axis
    view = lambda buffer, k: View(buffer, scan.shapes[k], kernel.arrays[k].width)
    views = [view(launch.operand(scan.arrays[k]), k) for k in kernel.loaded]
    new_result = lambda k: launch.result(scan.arrays[k].shape, kernel.arrays[k].dtype)
    results = (
        map(launch.result_in_place_of, replaced) if replaced else map(new_result, kernel.stored)
    )
    views += map(view, results, kernel.stored)
    ends_shape = (*scan.shape[:axis], cut.chunks, *scan.shape[axis + 1 :])
    for dtype in kernel.dtypes_of_ends:
        views.append(View(launch.result(ends_shape, dtype), ends_shape, dtype.itemsize, True))
    views += [View(launch.operand(x), x.shape, x.dtype.itemsize, per_chunk=True) for x in carries]
    return run_pass(launch, kernel, views, scan.direction, cut)


def check_scan_shapes(scan: VectorScan, tuning: SimdTuning) -> Refusal | None:
    """Which scans are left to XLA because of their shapes."""
    axis, kernel = scan.direction.axis, scan.one_pass()
    batch, length = batch_lengths(scan.shapes, axis), scan.shape[axis]
    if len(batch) > OUTER_AXES:
        return Refusal("the leaves broadcast along too many separate axes", "Transpose them.")
    is_last = math.prod(scan.shape[axis + 1 :]) == 1
    rounds = any(step.rounds for step in scan.operator.steps)
    least_adjacent = tuning.least_filled_lanes * kernel.lanes / (2 if rounds else 1)
    if not is_last and batch[-1] < least_adjacent and scan.operator.names <= CHEAP:
        return NextIsBest("so few slices side by side would not fill a vector")
    longest_fused = tuning.short_axis // (1 if is_last and is_threaded(scan, tuning) else 2)
    if len(kernel.carried) == 1 and length <= longest_fused:
        return NextIsBest("one fusion is faster along so short an axis")
    carried, slices = len(kernel.carried), math.prod(batch)
    if any(carried > most and slices < least for most, least in tuning.slices_for_carried):
        return NextIsBest("XLA's loop is faster on a few slices of large matrices")
    is_cheap = carried == 1 and scan.operator.names <= CHEAP and not scan.may_stall
    is_streamed = WIDE_LOOPS and not is_last and batch[-1] >= tuning.least_streamed_slices
    if is_cheap and is_streamed and not is_threaded(scan, tuning):
        return NextIsBest("XLA's loop streams such rows in vectors too, and from end to end")
    if tuning.overlapped_slices <= slices < kernel.lanes // 2 and not is_threaded(scan, tuning):
        return NextIsBest("XLA's loop is as fast on a few short slices")
    loaded = (leaf for k in kernel.loaded for leaf in kernel.leaves_of(k))
    only_read = len(set(loaded) - set(kernel.carried))
    if only_read > tuning.most_only_read and slices < tuning.many_slices:
        return NextIsBest(
            "XLA's loop is faster on a few slices with a large matrix that it only reads"
        )
    return None


def can_overflow_or_underflow(written: Operator, widened: Operator) -> bool:
    """Whether a chunk's total can. Only a sum that `widened` holds in wider floats is safe."""
    rounding = [step for step in written.steps if step.rounds]
    only_adds = all(step.name in ("add", "sub") for step in rounding)
    has_headroom = all(step.dtype not in widened.dtypes_used for step in rounding)
    return not (only_adds and has_headroom)


def any_carry_is_wrong(
    operator: Operator, carries: Sequence[Array], ends: Sequence[Array], axis: int
) -> Array:
    """Each chunk was scanned serially from its carry, so it must end on the next one's.

    Rounding alone leaves half of the digits alike, unless terms cancel. A false alarm costs time.
    """
    epsilon = max(float(jnp.finfo(step.dtype).eps) for step in operator.steps if step.rounds)
    differ = []
    for carry, end in zip(carries, ends, strict=True):
        given = lax.slice_in_dim(carry, 1, None, axis=axis)
        reached = lax.slice_in_dim(end, 0, -1, axis=axis)
        agree = given == reached
        if jnp.issubdtype(end.dtype, jnp.inexact):
            is_close = abs(given - reached) < math.sqrt(epsilon) * abs(reached)
            agree |= is_close | (jnp.isnan(given) & jnp.isnan(reached))
        differ.append(~agree)
    return functools.reduce(jnp.logical_or, differ).any()
