"""The vector kernels' plans. What they refuse goes to the CPU backend."""

import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxcompact._backends.calls import (
    ArrayScan,
    BlockScan,
    Call,
    ColumnCall,
    Expand,
    Scatter,
    TileCount,
)
from jaxcompact._backends.interface import Backend, NextIsBest, Plan, Refusal
from jaxcompact._backends.shared_masks import searching_once
from jaxcompact._backends.simd import calls
from jaxcompact._backends.simd.tuning import SimdTuning

_TOO_SMALL = NextIsBest("so small a call is faster without a kernel")
_NO_SCANS = NextIsBest("the vector kernels have no scans")


class SimdBackend(Backend):
    name = "simd"
    platform = "cpu"
    hardware = "a CPU"

    def __init__(self, tuning: SimdTuning | None = None) -> None:
        self.tuning = tuning or SimdTuning()

    def is_enabled(self, backend_option: str, simd_option: bool) -> bool:
        return simd_option and backend_option == "auto"

    def check_installed(self) -> None:
        if not importlib.util.find_spec("llvmlite"):
            raise ImportError(
                "options(simd=True) and JAXCOMPACT_SIMD=1 need llvmlite. Install jaxcompact with "
                'its extra "simd": in a clone, that is pip install ".[simd]".'
            )

    def plan_on(
        self, devices: Sequence[Any] | None, call: Call, backend_option: str
    ) -> Plan[Any] | Refusal:
        if devices is None:
            return Refusal("an exported program can't take the vector kernels along")
        self.check_installed()
        answer = self.plan(call)
        if isinstance(answer, Refusal):
            return answer
        # Imported here, so that the package imports without llvmlite.
        from jaxcompact._backends.simd.runtime.library import why_xla_refuses

        return why_xla_refuses(self.tuning.cpu) or answer

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount] | Refusal:
        if math.prod(call.flags.x.shape) <= self.tuning.few_elements:
            return _TOO_SMALL
        form = "mask by XLA, then kernel" if call.flags.test else "kernel"
        return Plan(functools.partial(calls.tile_count, self.tuning), form)

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal:
        if not call.sums_tile_counts:
            return _NO_SCANS
        if call.shape[-1] == 1:
            return Plan(lambda call: list(call.leaves), "nothing to scan")
        return Plan(functools.partial(calls.sum_counts, self.tuning), "kernel")

    def plan_array_scan(self, call: ArrayScan) -> Refusal:
        return _NO_SCANS

    def plan_scatter(self, call: Scatter) -> Plan[Scatter] | Refusal:
        if self._is_small(call):
            return _TOO_SMALL
        has_values = any(column.values is not None for column in call.columns)
        if has_values and self._suits_a_gather(call):
            find_and_gather = functools.partial(calls.scatter_and_gather, self.tuning)
            return searching_once(Plan(find_and_gather, "kernel, then XLA's gather"), call)
        return Plan(functools.partial(calls.scatter, self.tuning), "kernel")

    def plan_expand(self, call: Expand) -> Plan[Expand] | Refusal:
        if self._is_small(call):
            return _TOO_SMALL
        if self._suits_a_gather(call):
            return NextIsBest("XLA's gather moves these values faster")
        return Plan(functools.partial(calls.expand, self.tuning), "kernel")

    def _is_small(self, call: ColumnCall) -> bool:
        batch = call.counted.batch
        widest = max(math.prod(column.fill.shape[len(batch) :]) for column in call.columns)
        elements = math.prod(batch) * max(calls.mask_length(call), call.size * widest)
        return elements <= self.tuning.few_elements

    def _suits_a_gather(self, call: ColumnCall) -> bool:
        """Whether XLA's gather should move the values. Kernels can't address sub-byte dtypes."""
        flags, tuning = calls.mask_length(call), self.tuning
        is_packed = any(jax.dtypes.itemsize_bits(c.fill.dtype) < 8 for c in call.columns)
        keeps_few = flags >= call.size * tuning.flags_per_gathered_slot
        shares_a_short_mask = bool(call.copied_axes) and flags <= tuning.few_shared_flags
        return is_packed or call.is_transposed or keeps_few or shares_a_short_mask
