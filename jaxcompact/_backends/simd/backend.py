"""The vector kernels' plans. What they refuse goes to the CPU backend."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcompact._backends.calls import (
    ArrayScan,
    BlockScan,
    Call,
    ColumnCall,
    Expand,
    Scatter,
    SegmentReduce,
    TileCount,
)
from jaxcompact._backends.interface import Backend, NextIsBest, Plan, Refusal, Switches
from jaxcompact._backends.memory_order import in_memory_order
from jaxcompact._backends.segments import (
    check_dtypes_suit_a_loop,
    run_on_segments,
    widened_operator,
)
from jaxcompact._backends.shared_masks import searching_once
from jaxcompact._backends.simd import compaction, loading
from jaxcompact._backends.simd.launch import nbytes
from jaxcompact._backends.simd.scan_choice import check_scan_shapes
from jaxcompact._backends.simd.scan_passes import (
    VectorScan,
    choose_cut,
    run_scan_passes,
)
from jaxcompact._backends.simd.segment_passes import choose_lanes, run_segment_passes
from jaxcompact._backends.simd.support import check_operator, check_predicate
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.jax_compat import is_newer_than_tested
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import half_float_widening, needs_compensation
from jaxcompact._operators.unrolling import unroll

_TOO_SMALL = NextIsBest("so small a call is faster without a kernel")
_TURN_ON = 'To turn them on, install the extra "simd" and set JAXCOMPACT_SIMD=1 or simd=True.'


class SimdBackend(Backend):
    name = "simd"
    platform = "cpu"
    hardware = "a CPU"

    def __init__(self, tuning: SimdTuning | None = None) -> None:
        self.tuning = tuning or SimdTuning()

    def is_enabled(self, switches: Switches) -> bool:
        is_on = loading.has_run_on_this_system() if switches.simd is None else switches.simd
        return is_on and switches.backend == "auto"

    def why_off(self, call: Call, switches: Switches) -> Refusal | None:
        if switches.backend != "auto" or isinstance(self.plan(call), Refusal):
            return None
        if switches.simd is False:
            return Refusal("the vector kernels are off", _TURN_ON)
        return Refusal("the vector kernels start off on any system but x86-64 Linux", _TURN_ON)

    def demand(self, must_load: bool) -> None:
        """Registers the handler at once, so that a saved executable finds it.

        JAX may put a registration off until its backend starts, which would then fail if XLA
        refused the handler. So on an untested JAX, the backend must start first.
        """
        if not must_load:
            return None if is_newer_than_tested() else loading.load_while_importing(self.tuning.cpu)
        if is_newer_than_tested():
            jax.devices("cpu")
        if refusal := loading.why_kernels_cannot_load(self.tuning.cpu):
            why = f"{refusal.reason}. {refusal.advice}"
            raise ImportError(f"simd=True and JAXCOMPACT_SIMD=1 can't be honoured: {why}")

    def plan_on(
        self, devices: Sequence[Any] | None, call: Call, switches: Switches
    ) -> Plan[Any] | Refusal:
        if devices is None:
            return Refusal("an exported program can't take the vector kernels along")
        if switches.simd:
            self.demand(must_load=True)
        if isinstance(answer := self.plan(call), Refusal):
            return answer
        if isinstance(
            refusal := loading.why_kernels_cannot_load(self.tuning.cpu), loading.UnsupportedJax
        ):
            loading.warn_once(refusal)
        return refusal or answer

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount] | Refusal:
        shape = call.flags.x.shape
        if math.prod(shape) <= self.tuning.few_elements or shape[-1] <= self.tuning.tiny_row:
            return _TOO_SMALL
        if not call.is_stored:
            return NextIsBest("XLA packs the flags as it computes them, and stores no mask")
        refusal = call.flags.test and check_predicate(call.flags.test)
        return refusal or Plan(functools.partial(compaction.tile_count, self.tuning), "kernel")

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal:
        if not call.sums_tile_counts:
            plan = lambda call: self._plan_scan(call, call.operator, [x.shape for x in call.leaves])
            return in_memory_order(plan, call)
        if call.shape[-1] == 1:
            return _TOO_SMALL
        return Plan(functools.partial(compaction.sum_counts, self.tuning), "kernel")

    def plan_array_scan(self, call: ArrayScan) -> Plan[ArrayScan] | Refusal:
        unrolled = unroll(call.step, call.direction.axis)
        if isinstance(unrolled, str):
            return Refusal(f"the vector kernels can't unroll the operator: {unrolled}")
        rank = unrolled.batch_rank
        shapes = [*(x.shape[:rank] for x in call.leaves), *((1,) * rank for _ in call.closed_over)]
        return self._plan_scan(call, unrolled.operator, shapes)

    def _plan_scan(
        self, call: BlockScan | ArrayScan, operator: Operator, shapes: Sequence[tuple[int, ...]]
    ) -> Plan[Any] | Refusal:
        tuning, axis, shape = self.tuning, call.direction.axis, np.broadcast_shapes(*shapes)
        if math.prod(shape) <= tuning.few_scanned_elements or shape[axis] <= tuning.tiny_axis:
            return _TOO_SMALL
        operator = operator.widened(half_float_widening(operator))
        if refusal := check_operator(operator):
            return refusal
        if needs_compensation(operator, shape[axis]):
            return NextIsBest("only XLA's loop corrects the rounding of a long float64 sum")

        def described(call: BlockScan | ArrayScan) -> VectorScan:
            closed_over = call.closed_over if isinstance(call, ArrayScan) else []
            return VectorScan.of(operator, [*call.leaves, *closed_over], shapes, call)

        if refusal := check_scan_shapes(scan := described(call), tuning):
            return refusal
        is_cut = choose_cut(scan, tuning).pieces > 1
        run = lambda call: run_scan_passes(described(call), tuning)
        return Plan(run, "kernel, in stretches" if is_cut else "kernel")

    def plan_segment_reduce(self, call: SegmentReduce) -> Plan[SegmentReduce] | Refusal:
        shape, operator, tuning = call.leaves[0].shape, widened_operator(call), self.tuning
        if math.prod(shape) <= tuning.few_scanned_elements:
            return _TOO_SMALL
        if refusal := check_dtypes_suit_a_loop(call) or check_operator(operator):
            return refusal
        columns, segments = math.prod(shape[call.axis + 1 :]), call.offsets.shape[-1] - 1
        if (lanes := choose_lanes(columns)) is None or columns > tuning.most_segment_columns:
            return NextIsBest("XLA's loop is faster on so few or so many columns")
        is_tiny = call.length <= segments * tuning.tiny_segment
        if lanes == 1 and is_tiny and segments < tuning.few_segments:
            return NextIsBest("one fusion is faster on a batch of a few tiny segments")
        reduce = functools.partial(run_segment_passes, operator, lanes, tuning)
        return Plan(functools.partial(run_on_segments, reduce), "kernel")

    def plan_total(self, call: Scatter) -> Refusal:
        return _TOO_SMALL

    def plan_scatter(self, call: Scatter) -> Plan[Scatter] | Refusal:
        if self._is_small(call):
            return _TOO_SMALL
        has_values = any(column.values is not None for column in call.columns)
        computes_dropped_rows = not call.values_are_stored and call.size < compaction.mask_length(
            call
        )
        if has_values and (computes_dropped_rows or self._suits_a_gather(call)):
            if compaction.mask_length(call) <= self.tuning.short_gathered_row:
                return NextIsBest("one fusion gathers from so short a row, and stores no index")
            find_and_gather = functools.partial(compaction.scatter_and_gather, self.tuning)
            return searching_once(Plan(find_and_gather, "kernel, then XLA's gather"), call)
        return Plan(functools.partial(compaction.scatter, self.tuning), "kernel")

    def plan_expand(self, call: Expand) -> Plan[Expand] | Refusal:
        if self._is_small(call):
            return _TOO_SMALL
        fills = (column.fill for column in call.columns)
        widest = max(
            math.prod(x.shape[len(call.counted.batch) :]) * x.dtype.itemsize for x in fills
        )
        if self._suits_a_gather(call) or widest > self.tuning.widest_expanded_bytes:
            return NextIsBest("XLA's gather moves these values faster")
        # A backward pass has no flags. XLA has stored its forward values, which are as large.
        is_computed = not call.values_are_stored and call.counted.flags is not None
        if (
            is_computed
            and sum(nbytes(c.values) for c in call.columns) > self.tuning.most_computed_bytes
        ):
            return NextIsBest("XLA's gather computes the values, and stores none")
        return Plan(functools.partial(compaction.expand, self.tuning), "kernel")

    def _is_small(self, call: ColumnCall) -> bool:
        batch = call.counted.batch
        widest = max(math.prod(column.fill.shape[len(batch) :]) for column in call.columns)
        flags = compaction.mask_length(call)
        searched = flags // self.tuning.flags_per_searched_element
        elements = math.prod(batch) * max(searched, call.size * widest)
        return elements <= self.tuning.few_elements or flags <= self.tuning.tiny_row

    def _suits_a_gather(self, call: ColumnCall) -> bool:
        """Whether XLA's gather should move the values. Kernels can't address sub-byte dtypes."""
        flags, tuning = compaction.mask_length(call), self.tuning
        is_packed = any(jax.dtypes.itemsize_bits(c.fill.dtype) < 8 for c in call.columns)
        is_sparse = flags >= call.size * tuning.shared_flags_per_slot
        searches_once = bool(call.copied_axes) and (is_sparse or flags <= tuning.few_shared_flags)
        return is_packed or call.is_transposed or searches_once
