"""The vector kernels' plans. What they refuse goes to the CPU backend."""

import functools
import importlib.util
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
from jaxcompact._backends.interface import Backend, NextIsBest, Plan, Refusal
from jaxcompact._backends.segments import (
    check_dtypes_suit_a_loop,
    run_on_segments,
    widened_operator,
)
from jaxcompact._backends.shared_masks import searching_once
from jaxcompact._backends.simd import compaction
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


def _check_installed() -> None:
    if not importlib.util.find_spec("llvmlite"):
        raise ImportError(
            "options(simd=True) and JAXCOMPACT_SIMD=1 need llvmlite. Install jaxcompact with "
            'its extra "simd": in a clone, that is pip install ".[simd]".'
        )


class SimdBackend(Backend):
    name = "simd"
    platform = "cpu"
    hardware = "a CPU"

    def __init__(self, tuning: SimdTuning | None = None) -> None:
        self.tuning = tuning or SimdTuning()

    def is_enabled(self, backend_option: str, simd_option: bool) -> bool:
        return simd_option and backend_option == "auto"

    def turn_on(self, must_be_installed: bool) -> None:
        """Registers the handler at once, so that a saved executable finds it.

        JAX may put a registration off until its backend starts, which would then fail if XLA
        refused the handler. So on an untested JAX, registering waits for the first call.
        """
        if must_be_installed:
            _check_installed()
        if importlib.util.find_spec("llvmlite") and not is_newer_than_tested():
            self._register()

    def _register(self) -> Refusal | None:
        # Imported here, so that the package imports without llvmlite.
        from jaxcompact._backends.simd.runtime.library import why_xla_refuses

        return why_xla_refuses(self.tuning.cpu)

    def plan_on(
        self, devices: Sequence[Any] | None, call: Call, backend_option: str
    ) -> Plan[Any] | Refusal:
        if devices is None:
            return Refusal("an exported program can't take the vector kernels along")
        _check_installed()
        answer = self.plan(call)
        return answer if isinstance(answer, Refusal) else self._register() or answer

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount] | Refusal:
        shape = call.flags.x.shape
        if math.prod(shape) <= self.tuning.few_elements or shape[-1] <= self.tuning.tiny_row:
            return _TOO_SMALL
        if call.flags.test and (refusal := check_predicate(call.flags.test)):
            run = functools.partial(compaction.tile_count_of_a_mask, self.tuning)
            return Plan(run, "mask by XLA, then kernel", [refusal])
        return Plan(functools.partial(compaction.tile_count, self.tuning), "kernel")

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal:
        if not call.sums_tile_counts:
            return self._plan_scan(call, call.operator, [x.shape for x in call.leaves])
        if call.shape[-1] == 1:
            return Plan(lambda call: list(call.leaves), "nothing to scan")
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
        shape, operator = call.leaves[0].shape, widened_operator(call)
        if math.prod(shape) <= self.tuning.few_scanned_elements:
            return _TOO_SMALL
        if refusal := check_dtypes_suit_a_loop(call) or check_operator(operator):
            return refusal
        lanes = choose_lanes(math.prod(shape[call.axis + 1 :]))
        if lanes is None:
            return NextIsBest("so few columns would not fill a vector")
        reduce = functools.partial(run_segment_passes, operator, lanes, self.tuning)
        return Plan(functools.partial(run_on_segments, reduce), "kernel")

    def plan_scatter(self, call: Scatter) -> Plan[Scatter] | Refusal:
        if self._is_small(call):
            return _TOO_SMALL
        has_values = any(column.values is not None for column in call.columns)
        if has_values and self._suits_a_gather(call):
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
        return Plan(functools.partial(compaction.expand, self.tuning), "kernel")

    def _is_small(self, call: ColumnCall) -> bool:
        batch = call.counted.batch
        widest = max(math.prod(column.fill.shape[len(batch) :]) for column in call.columns)
        flags = compaction.mask_length(call)
        elements = math.prod(batch) * max(flags, call.size * widest)
        return elements <= self.tuning.few_elements or flags <= self.tuning.tiny_row

    def _suits_a_gather(self, call: ColumnCall) -> bool:
        """Whether XLA's gather should move the values. Kernels can't address sub-byte dtypes."""
        flags, tuning = compaction.mask_length(call), self.tuning
        is_packed = any(jax.dtypes.itemsize_bits(c.fill.dtype) < 8 for c in call.columns)
        keeps_few = flags >= call.size * tuning.flags_per_gathered_slot
        shares_a_short_mask = bool(call.copied_axes) and flags <= tuning.few_shared_flags
        return is_packed or call.is_transposed or keeps_few or shares_a_short_mask
