"""The CPU backend's plans."""

import functools

from jaxcompact._backends.calls import (
    ArrayScan,
    BlockScan,
    Expand,
    Group,
    Repeat,
    Scatter,
    SegmentReduce,
    TileCount,
)
from jaxcompact._backends.cpu import repeat, scatter
from jaxcompact._backends.cpu.block_scan import plan_scan
from jaxcompact._backends.cpu.group import beats_a_sort, counting_sort
from jaxcompact._backends.cpu.probe import why_loops_are_slow
from jaxcompact._backends.cpu.segment_reduce import plan_segment_reduce
from jaxcompact._backends.cpu.tile_count import tile_count
from jaxcompact._backends.interface import Backend, NextIsBest, Plan, Refusal
from jaxcompact._backends.memory_order import in_memory_order
from jaxcompact._backends.portable.backend import PortableBackend
from jaxcompact._backends.shared_masks import distinct_masks, searching_once
from jaxcompact._core.jax_compat import WIDE_LOOPS

_PORTABLE = PortableBackend()


class CpuBackend(Backend):
    name = "cpu"
    platform = "cpu"
    hardware = "a CPU"

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount]:
        return Plan(tile_count, "fusions")

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal:
        """A compaction has too few tile counts to justify the compile time of a loop."""
        if call.sums_tile_counts:
            return _PORTABLE.plan_block_scan(call)
        return in_memory_order(plan_scan, call)

    def plan_scatter(self, call: Scatter) -> Plan[Scatter] | Refusal:
        rows, row_words = distinct_masks(call), call.counted.words.shape[-1]
        gathers = any(column.values is not None for column in call.columns)
        if scatter.suits_a_fusion(rows, row_words, gathers) or (
            scatter.has_short_rows(row_words) and why_loops_are_slow()
        ):
            return searching_once(Plan(scatter.in_one_fusion, "one fusion"), call)
        if refusal := why_loops_are_slow():
            return refusal
        passes = scatter.choose_passes(rows, row_words, call.size)
        form = f"loop, {passes[0].description} per step"
        return searching_once(Plan(functools.partial(scatter.in_loops, passes), form), call)

    def plan_expand(self, call: Expand) -> Plan[Expand]:
        """XLA runs the portable expand as fusions on every core, which no loop can match."""
        return _PORTABLE.plan_expand(call)

    def plan_array_scan(self, call: ArrayScan) -> Plan[ArrayScan] | Refusal:
        return plan_scan(call)

    def plan_group(self, call: Group) -> Plan[Group] | Refusal:
        if not beats_a_sort(call):
            return NextIsBest("there are more groups than keys")
        return why_loops_are_slow() or Plan(counting_sort, "counting sort")

    def plan_repeat(self, call: Repeat) -> Plan[Repeat] | Refusal:
        if not WIDE_LOOPS:
            return NextIsBest("this JAX would interpret the loop")
        copies = repeat.choose_copies(call)
        run = functools.partial(repeat.in_loops, copies)
        return why_loops_are_slow() or Plan(run, f"loop, {copies} copies per step")

    def plan_segment_reduce(self, call: SegmentReduce) -> Plan[SegmentReduce] | Refusal:
        return plan_segment_reduce(call)
