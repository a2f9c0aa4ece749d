"""The vector kernels' plans. What they refuse goes to the CPU backend."""

import functools
import importlib.util
import math
from typing import Any

import jax

from jaxcompact._backends.interface import (
    ArrayScan,
    Backend,
    BlockScan,
    Call,
    Expand,
    Move,
    Plan,
    Refusal,
    Scatter,
    TileCount,
)
from jaxcompact._backends.shared_masks import searching_once
from jaxcompact._backends.simd import calls
from jaxcompact._backends.simd.tuning import Tuning
from jaxcompact._core.named_scans import NamedScan

_TOO_SMALL = Refusal("so small a call is faster without a kernel")
_NO_SCANS = Refusal("the vector kernels have no scans")


class SimdBackend(Backend):
    name = "simd"
    merit = "the vector kernels are turned on"
    platform = "cpu"
    hardware = "a CPU"
    is_simd = True

    def __init__(self, tuning: Tuning | None = None) -> None:
        self.tuning = tuning or Tuning()

    def check_installed(self) -> None:
        if not importlib.util.find_spec("llvmlite"):
            raise ImportError(
                "options(simd=True) and JAXCOMPACT_SIMD=1 need llvmlite. Install jaxcompact with "
                'its extra "simd": in a clone, that is pip install ".[simd]".'
            )

    def plan(self, call: Call) -> Plan[Any] | Refusal:
        answer = super().plan(call)
        if isinstance(answer, Refusal):
            return answer
        # Only now, so that the package imports without llvmlite.
        from jaxcompact._backends.simd.runtime.library import why_xla_refuses

        return Refusal(reason) if (reason := why_xla_refuses(self.tuning.cpu)) else answer

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount] | Refusal:
        if math.prod(call.flags.x.shape) <= self.tuning.few_elements:
            return _TOO_SMALL
        remarks = ["XLA tests the elements first"] if call.flags.test else []
        return Plan(functools.partial(calls.tile_count, self.tuning), remarks)

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal:
        if call.operator.named is not NamedScan.TILE_COUNTS:
            return _NO_SCANS
        if call.shape[-1] == 1:
            return Plan(lambda call: list(call.leaves), ["a single tile takes no kernel"])
        return Plan(functools.partial(calls.sum_counts, self.tuning))

    def plan_array_scan(self, call: ArrayScan) -> Refusal:
        return _NO_SCANS

    def plan_scatter(self, call: Scatter) -> Plan[Scatter] | Refusal:
        if self._is_small(call):
            return _TOO_SMALL
        has_values = any(column.values is not None for column in call.columns)
        if has_values and (reason := self._reason_to_gather(call)):
            find_and_gather = functools.partial(calls.scatter_and_gather, self.tuning)
            remark = f"XLA gathers the values by its indices, as {reason}"
            return searching_once(Plan(find_and_gather, [remark]), call)
        return Plan(functools.partial(calls.scatter, self.tuning))

    def plan_expand(self, call: Expand) -> Plan[Expand] | Refusal:
        if self._is_small(call):
            return _TOO_SMALL
        if reason := self._reason_to_gather(call):
            return Refusal(reason)
        return Plan(functools.partial(calls.expand, self.tuning))

    def _is_small(self, call: Move) -> bool:
        batch = call.counted.batch
        widest = max(math.prod(column.fill.shape[len(batch) :]) for column in call.columns)
        elements = math.prod(batch) * max(calls.mask_length(call), call.size * widest)
        return elements <= self.tuning.few_elements

    def _reason_to_gather(self, call: Move) -> str | None:
        """Why XLA is to move the values, or None."""
        flags = calls.mask_length(call)
        if any(jax.dtypes.itemsize_bits(column.fill.dtype) < 8 for column in call.columns):
            return "values of under 8 bits are packed"
        if call.is_transposed:
            return "a kernel would need the values transposed"
        if flags >= call.size * self.tuning.flags_per_gathered_slot:
            return "few of them are wanted"
        if call.copied_axes and flags <= self.tuning.few_shared_flags:
            return "short rows share one mask"
        return None
