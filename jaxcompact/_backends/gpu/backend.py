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

from jaxcompact._backends.calls import (
    ArrayScan,
    BlockScan,
    Expand,
    Group,
    Partition,
    Scatter,
    TileCount,
)
from jaxcompact._backends.gpu import support
from jaxcompact._backends.gpu.compaction_plans import (
    CompactionPlan,
    Counting,
    folds_the_count,
    plan_count,
    plan_move,
)
from jaxcompact._backends.gpu.grouping_plans import GroupPlan, check_keys, plan_group
from jaxcompact._backends.gpu.hardware import ALIGNMENT
from jaxcompact._backends.gpu.scan_plans import ScanPlan, plan_scan
from jaxcompact._backends.gpu.small_arrays import as_arrays, as_block_scan, block_scan_types
from jaxcompact._backends.gpu.tuning import GpuTuning
from jaxcompact._backends.interface import Backend, Plan, Refusal, not_scalar
from jaxcompact._backends.masks import Counted, Flags
from jaxcompact._backends.pallas import PallasBackend
from jaxcompact._backends.portable import tile_count as portable
from jaxcompact._backends.portable.block_scan import sum_counts
from jaxcompact._core.directions import Direction
from jaxcompact._core.lengths import ceil_div
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.reader import named_operator
from jaxcompact._operators.unrolling import unroll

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

    def plan_array_scan(self, call: ArrayScan) -> Plan[ArrayScan] | Refusal:
        unrolled = unroll(call.step, call.direction.axis)
        if isinstance(unrolled, str):
            return not_scalar(f"{call.why_not_scalar}, and it can't be unrolled, as {unrolled}")
        scan = self.plan_block_scan(block_scan_types(unrolled, call))
        if isinstance(scan, Refusal):
            return scan
        run = lambda call: as_arrays(unrolled, call, scan.run(as_block_scan(unrolled, call)))
        return Plan(run, scan.form)

    def plan_scatter(self, call: Scatter) -> Plan[Scatter]:
        plan = plan_move(call, self.tuning)
        return Plan(functools.partial(_scatter, plan), plan.counting.value, plan.misses)

    def plan_expand(self, call: Expand) -> Plan[Expand]:
        plan = plan_move(call, self.tuning)
        return Plan(functools.partial(_expand, plan), plan.counting.value, plan.misses)

    def plan_total(self, call: Scatter) -> Plan[Scatter] | Refusal:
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

    def plan_partition(self, call: Partition) -> Plan[Partition] | Refusal:
        if refusal := check_keys(call, self.tuning):
            return refusal
        *batch, length = call.keys.shape
        counts: Any = jax.ShapeDtypeStruct((*batch, ceil_div(length, call.tile)), call.dtype)
        cumsum = named_operator(NamedScan.CUMSUM, call.dtype)
        of_counts = BlockScan(cumsum, [counts], [], Direction(len(batch)), algorithm=call.algorithm)
        scan, plan = self.plan_block_scan(of_counts), CompactionPlan(self.tuning, call.tile)
        if isinstance(scan, Refusal):
            return scan

        def run(call: Partition) -> list[Array]:
            words, counts = _tile_count(plan, TileCount(Flags(call.keys), call.dtype))
            (ends,) = scan.run(dataclasses.replace(of_counts, leaves=[counts]))
            return _partition(plan, Counted(words, ends), call)

        return Plan(run, "tile count, block scan and a partition")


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


def _partition(plan: CompactionPlan, counted: Counted, call: Partition) -> list[Array]:
    from jaxcompact._backends.gpu.compaction.partition import partition

    return partition(plan, counted, call)
