"""Pallas (Mosaic GPU) kernels for NVIDIA GPUs.

This file and the `*_plans` decide what runs. A plan imports its kernel only when it runs, so that a
change in Pallas can't break `import jaxcompact`. The kernels are built in layers: `thread`,
`block`, and then `compaction`, `scan`, `counting_sort` and `segment_reduce`.
"""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from jaxcompact._backends.gpu import compaction_plans, scan_plans, support
from jaxcompact._backends.gpu.compaction_plans import CompactionPlan, Counting, folds_the_count
from jaxcompact._backends.gpu.grouping_plans import check_keys, plan_group, plan_segments
from jaxcompact._backends.gpu.tuning import ALIGNMENT, GpuTuning
from jaxcompact._backends.pallas import PallasBackend
from jaxcompact._compaction.scatter import Expand, OnlyTotal, Scatter
from jaxcompact._compaction.tile_count import Counted, Flags, TileCount
from jaxcompact._core.plans import Backend, Call, LeftToXla, Plan, Planners, Refusal, with_tuning
from jaxcompact._core.types import ceil_div
from jaxcompact._grouping.group_by import Group
from jaxcompact._grouping.segments import SegmentReduce
from jaxcompact._operators.directions import Direction
from jaxcompact._operators.operator import NamedScan
from jaxcompact._operators.reader import named_operator
from jaxcompact._operators.unrolling import unroll
from jaxcompact._scans.block_scan import SumCounts
from jaxcompact._scans.description import NOTHING_TO_SCAN, BlockScan, not_scalar
from jaxcompact._sorting.primitive import Sort
from jaxcompact._sorting.top_k import TopK

# What `explain` prints for a TileCount or SumCounts whose work the scatter or expand kernel does.
# Such a call still traces its plain XLA code, but nothing reads the results, so XLA removes it.
_FOLDED = "folded into the scatter or expand"


def _kernel(path: str, *first: Any) -> Callable[..., list[Array]]:
    """Like `functools.partial` of the function at "module:name", which is imported when called."""
    return lambda *rest: pkgutil.resolve_name(f"{__name__}.{path}")(*first, *rest)


def _plan_tile_count(call: TileCount, tuning: GpuTuning) -> Plan[TileCount]:
    tiles = ceil_div(call.flags.x.shape[-1], call.tile)
    if folds_the_count(call, tiles, call.flags.is_moved, tuning):
        return Plan(call.portable_plan().run, _FOLDED)
    plan = CompactionPlan(tuning, call.tile, why_mask_first=support.predicate_obstacle(call.flags))
    count = _kernel("compaction.tile_count:tile_count", plan)
    return Plan(lambda call: count(call.flags, call.dtype), plan.counting.value, plan.misses)


def _plan_sum_counts(call: SumCounts, tuning: GpuTuning) -> Plan[SumCounts] | Refusal:
    if folds_the_count(call, call.counts.shape[-1], call.moves_tested, tuning):
        return Plan(call.portable_plan().run, _FOLDED)
    scan = _plan_cumsum(call, call.counts.shape, call.counts.dtype, tuning)
    if isinstance(scan, Refusal):
        return scan
    return Plan(lambda call: scan.run(call.counts), scan.form)


def _plan_cumsum(
    call: Call, shape: tuple[int, ...], dtype: Any, tuning: GpuTuning
) -> Plan[Any] | Refusal:
    """Plans the cumsum of the counts that `call` makes. Its `run` takes counts, not a call."""
    counts: Any = jax.ShapeDtypeStruct(shape, dtype)
    cumsum, along = named_operator(NamedScan.CUMSUM, counts.dtype), Direction(len(shape) - 1)
    of_counts = BlockScan(cumsum, [counts], [], along, algorithm=call.algorithm)
    if isinstance(scan := _plan_scan(of_counts, tuning), Refusal):
        return scan
    return Plan(lambda counts: scan.run(dataclasses.replace(of_counts, leaves=[counts])), scan.form)


def _plan_scan(call: BlockScan, tuning: GpuTuning) -> Plan[BlockScan] | Refusal:
    axis = call.direction.axis
    if not call.is_scalar:
        return _plan_array_scan(call, tuning)
    if refusal := support.check_scan(call.operator, call.shape, axis):
        return refusal
    if call.shape[axis] == 1 and not call.inits:
        return NOTHING_TO_SCAN
    plan = scan_plans.plan_scan(call, tuning)
    return Plan(_kernel("scan:block_scan", plan), plan.description)


def _plan_array_scan(call: BlockScan, tuning: GpuTuning) -> Plan[BlockScan] | Refusal:
    unrolled = unroll(call.body, call.direction.axis)
    if isinstance(unrolled, str):
        return not_scalar(f"{call.why_not_scalar}, and it can't be unrolled, as {unrolled}")
    if isinstance(scan := _plan_scan(scan_plans.block_scan_types(unrolled, call), tuning), Refusal):
        return scan
    scalars = lambda call: scan.run(scan_plans.as_block_scan(unrolled, call))
    return Plan(lambda call: scan_plans.as_arrays(unrolled, call, scalars(call)), scan.form)


def _plan_move(call: Scatter | Expand, tuning: GpuTuning) -> Plan[Any]:
    plan = compaction_plans.plan_move(call, tuning)
    path = "compaction.scatter:scatter" if isinstance(call, Scatter) else "compaction.expand:expand"
    return Plan(_kernel(path, plan), plan.counting.value, plan.misses)


def _plan_total(call: OnlyTotal, tuning: GpuTuning) -> Plan[OnlyTotal]:
    plan, counting = call.portable_plan(), compaction_plans.plan_move(call, tuning).counting
    return plan if counting is Counting.SEPARATE else Plan(plan.run, f"{plan.form}, counted by XLA")


def _plan_group(call: Group, tuning: GpuTuning) -> Plan[Group] | Refusal:
    if call.is_partition:
        return check_keys(call, tuning) or _plan_partition(call, tuning)
    if isinstance(plan := plan_group(call, tuning), Refusal):
        return plan
    if isinstance(scan := _plan_cumsum(call, plan.counts_shape, np.int32, tuning), Refusal):
        return scan
    run = _kernel("counting_sort:counting_sort", plan, lambda counts: scan.run(counts)[0])
    return Plan(run, "counting sort")


def _plan_partition(call: Group, tuning: GpuTuning) -> Plan[Group] | Refusal:
    *batch, length = call.keys.shape
    plan, shape = CompactionPlan(tuning, call.tile), (*batch, ceil_div(length, call.tile))
    if isinstance(scan := _plan_cumsum(call, shape, call.dtype, tuning), Refusal):
        return scan
    count = _kernel("compaction.tile_count:tile_count", plan)
    place = _kernel("compaction.partition:partition", plan)

    def run(call: Group) -> list[Array]:
        words, counts = count(Flags(call.keys), call.dtype)
        return place(Counted(words, scan.run(counts)[0]), call)

    return Plan(run, "tile count, block scan and a partition")


def _plan_segment_reduce(call: SegmentReduce, tuning: GpuTuning) -> Plan[SegmentReduce] | Refusal:
    if isinstance(plan := plan_segments(call, tuning), Refusal):
        return plan
    return Plan(_kernel("segment_reduce:segment_reduce", plan), "equal shares of rows and offsets")


_PLANNERS: Planners = {
    TileCount: _plan_tile_count,
    SumCounts: _plan_sum_counts,
    Scatter: _plan_move,
    OnlyTotal: _plan_total,
    Expand: _plan_move,
    BlockScan: _plan_scan,
    Group: _plan_group,
    SegmentReduce: _plan_segment_reduce,
    Sort: lambda call, tuning: LeftToXla("XLA hands a sort to CUB"),
    TopK: lambda call, tuning: LeftToXla("XLA has its own kernels for a top-k"),
}


class GpuBackend(PallasBackend):
    name = "gpu"
    platform = "cuda"
    hardware = "an NVIDIA GPU"
    algorithms = Backend.algorithms | {"lookback"}
    alignments: ClassVar[Mapping[str, int]] = {"gpu": ALIGNMENT}

    def __init__(self, tuning: GpuTuning | None = None) -> None:
        self.tuning = tuning or GpuTuning()
        self.planners = with_tuning(_PLANNERS, self.tuning)

    def check_devices(self, devices: Sequence[Any], insisted: bool) -> Refusal | None:
        return support.check_devices(devices, insisted)
