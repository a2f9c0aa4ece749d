"""The GPU backend's plans.

Each plan imports its kernel only when it runs, so that a change in Pallas can't break
`import jaxcompact`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from jaxcompact._backends.calls import BlockScan, Expand, Group, Scatter, TileCount
from jaxcompact._backends.gpu import support
from jaxcompact._backends.gpu.compaction_plans import (
    CompactionPlan,
    Counting,
    folds_the_count,
    plan_count,
    plan_move,
)
from jaxcompact._backends.gpu.grouping_plans import GroupPlan, plan_group
from jaxcompact._backends.gpu.hardware import ALIGNMENT
from jaxcompact._backends.gpu.scan_plans import ScanPlan, plan_scan
from jaxcompact._backends.gpu.tuning import GpuTuning
from jaxcompact._backends.interface import Backend, Plan, Refusal
from jaxcompact._backends.pallas import PallasBackend
from jaxcompact._backends.portable import tile_count as portable
from jaxcompact._backends.portable.block_scan import sum_counts
from jaxcompact._core.directions import Direction
from jaxcompact._core.lengths import ceil_div
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.reader import named_operator

# A folded step builds no kernel. Its portable code has no readers, so XLA drops it as dead code.
_FOLDED = "folded into the scatter or expand"


class GpuBackend(PallasBackend):
    name = "gpu"
    platform = "cuda"
    hardware = "an NVIDIA GPU"
    algorithms = Backend.algorithms | {"lookback"}
    alignments: ClassVar[Mapping[str, int]] = {"gpu": ALIGNMENT}

    def __init__(self, tuning: GpuTuning | None = None) -> None:
        self.tuning = tuning or GpuTuning()

    def check_devices(self, devices: Sequence[Any], insisted: bool) -> Refusal | None:
        return support.check_devices(devices, insisted)

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount]:
        if folds_the_count(call, ceil_div(call.flags.x.shape[-1], call.tile), self.tuning):
            return Plan(portable.tile_count, _FOLDED)
        plan = plan_count(call, self.tuning)
        return Plan(functools.partial(_tile_count, plan), plan.counting.value, plan.misses)

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal:
        if call.sums_tile_counts and folds_the_count(call, call.shape[-1], self.tuning):
            return Plan(sum_counts, _FOLDED)
        axis = call.direction.axis
        if refusal := support.check_scan(call.operator, call.shape, axis):
            return refusal
        if call.shape[axis] == 1 and not call.inits:
            return Plan(lambda call: call.only_kept(call.leaves), "nothing to scan")
        plan = plan_scan(call, self.tuning)
        return Plan(functools.partial(_block_scan, plan), plan.description)

    def plan_scatter(self, call: Scatter) -> Plan[Scatter]:
        plan = plan_move(call, self.tuning)
        return Plan(functools.partial(_scatter, plan), plan.counting.value, plan.misses)

    def plan_expand(self, call: Expand) -> Plan[Expand]:
        plan = plan_move(call, self.tuning)
        return Plan(functools.partial(_expand, plan), plan.counting.value, plan.misses)

    def plan_total(self, call: Scatter) -> Plan[Scatter]:
        if plan_move(call, self.tuning).counting is Counting.SEPARATE:
            return super().plan_total(call)
        return Plan(lambda call: [call.counted.total], "only the total, counted by XLA")

    def plan_group(self, call: Group) -> Plan[Group] | Refusal:
        plan = plan_group(call, self.tuning)
        if isinstance(plan, Refusal):
            return plan
        counts: Any = jax.ShapeDtypeStruct(plan.counts_shape, np.int32)
        cumsum = named_operator(NamedScan.CUMSUM, counts.dtype)
        of_counts = BlockScan(cumsum, [counts], [], Direction(axis=1), algorithm=call.algorithm)
        scan = self.plan_block_scan(of_counts)
        if isinstance(scan, Refusal):
            return scan
        add_up = lambda counts: scan.run(dataclasses.replace(of_counts, leaves=[counts]))[0]
        return Plan(functools.partial(_group, plan, add_up), "counting sort")


def _tile_count(plan: CompactionPlan, call: TileCount) -> list[Array]:
    from jaxcompact._backends.gpu.compaction.tile_count import tile_count

    return tile_count(plan, call.flags, call.dtype)


def _block_scan(plan: ScanPlan, call: BlockScan) -> list[Array]:
    from jaxcompact._backends.gpu.scan.block_scan import block_scan

    return block_scan(plan, call)


def _scatter(plan: CompactionPlan, call: Scatter) -> list[Array]:
    from jaxcompact._backends.gpu.compaction.scatter import scatter

    return scatter(plan, call)


def _expand(plan: CompactionPlan, call: Expand) -> list[Array]:
    from jaxcompact._backends.gpu.compaction.expand import expand

    return expand(plan, call)


def _group(plan: GroupPlan, scan: Callable[[Array], Array], call: Group) -> list[Array]:
    from jaxcompact._backends.gpu.grouping.sort import counting_sort

    return counting_sort(plan, scan, call)
