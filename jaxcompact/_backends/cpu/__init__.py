"""XLA loops and fusions, tuned for the CPU.

`loops` says when XLA compiles a loop to native code, and `native` asks XLA whether it did. `scan`
chooses among the forms in `serial_scan` and `wide_scans`.
"""

import functools

from jaxcompact._backends.cpu import compaction
from jaxcompact._backends.cpu.backward_loop import plan_backward_pass
from jaxcompact._backends.cpu.group import beats_a_sort, counting_sort
from jaxcompact._backends.cpu.native import why_loops_are_slow
from jaxcompact._backends.cpu.scan import plan_scan
from jaxcompact._backends.cpu.segment_reduce import plan_segment_reduce
from jaxcompact._backends.cpu.sort import plan_sort
from jaxcompact._backends.cpu.top_k import plan_top_k
from jaxcompact._compaction.gathering import distinct_masks, searching_once
from jaxcompact._compaction.scatter import Expand, OnlyTotal, Scatter
from jaxcompact._compaction.tile_count import TileCount
from jaxcompact._core.plans import Backend, NextIsBest, Plan, Planners, Refusal
from jaxcompact._grouping.group_by import Group
from jaxcompact._grouping.segments import SegmentReduce
from jaxcompact._scans.backward_pass import BackwardPass
from jaxcompact._scans.block_scan import SumCounts
from jaxcompact._scans.description import BlockScan, in_memory_order
from jaxcompact._sorting.primitive import Sort
from jaxcompact._sorting.top_k import TopK


def _plan_scatter(call: Scatter) -> Plan[Scatter] | Refusal:
    rows, row_words = distinct_masks(call), call.counted.words.shape[-1]
    gathers = any(column.values is not None for column in call.columns)
    if compaction.suits_a_fusion(rows, row_words, gathers) or (
        compaction.has_short_rows(row_words) and why_loops_are_slow()
    ):
        return searching_once(Plan(compaction.in_one_fusion, "one fusion"), call)
    if refusal := why_loops_are_slow():
        return refusal
    passes = compaction.choose_passes(rows, row_words, call.size)
    form = f"loop, {passes[0].description} per iteration"
    return searching_once(Plan(functools.partial(compaction.in_loops, passes), form), call)


def _plan_group(call: Group) -> Plan[Group] | Refusal:
    if call.is_partition:
        return NextIsBest("a compaction is faster on booleans")
    if not beats_a_sort(call):
        return NextIsBest("there are more groups than keys")
    return why_loops_are_slow() or Plan(counting_sort, "counting sort")


_PLANNERS: Planners = {
    TileCount: lambda call: Plan(compaction.tile_count, "fusions"),
    SumCounts: SumCounts.portable_plan,  # Tile counts are too few to be worth compiling a loop.
    Scatter: _plan_scatter,
    OnlyTotal: OnlyTotal.portable_plan,
    # The portable expand compiles to fusions that run on every core, which beat a serial loop.
    Expand: Expand.portable_plan,
    BlockScan: functools.partial(in_memory_order, plan_scan),
    BackwardPass: plan_backward_pass,
    Group: _plan_group,
    SegmentReduce: plan_segment_reduce,
    Sort: plan_sort,
    TopK: plan_top_k,
}


class CpuBackend(Backend):
    name = "cpu"
    platform = "cpu"
    hardware = "a CPU"
    planners = _PLANNERS
