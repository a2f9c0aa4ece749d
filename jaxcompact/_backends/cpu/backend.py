"""The CPU backend's plans."""

import functools

from jaxcompact._backends.cpu import repeat, scatter
from jaxcompact._backends.cpu.count import tile_count
from jaxcompact._backends.cpu.group import beats_a_sort, counting_sort
from jaxcompact._backends.cpu.loops import WIDE_LOOPS
from jaxcompact._backends.cpu.probe import loop_obstacle
from jaxcompact._backends.cpu.scan import plan_scan
from jaxcompact._backends.interface import (
    ArrayScan,
    Backend,
    BlockScan,
    Expand,
    Group,
    Plan,
    Refusal,
    Repeat,
    Scatter,
    TileCount,
)
from jaxcompact._backends.portable.backend import PortableBackend
from jaxcompact._backends.shared_masks import distinct_masks, searching_once

_PORTABLE = PortableBackend()


class CpuBackend(Backend):
    name = "cpu"
    merit = "it is tuned for XLA on a CPU"
    platform = "cpu"
    hardware = "a CPU"

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount]:
        return Plan(tile_count)

    def plan_expand(self, call: Expand) -> Plan[Expand]:
        """XLA runs the portable one as fusions on every core, which no loop can match."""
        return _PORTABLE.plan_expand(call)

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal:
        return plan_scan(call)

    def plan_array_scan(self, call: ArrayScan) -> Plan[ArrayScan] | Refusal:
        plan = plan_scan(call)
        return plan if isinstance(plan, Refusal) else Plan(plan.run, [*plan.remarks, call.remark])

    def plan_scatter(self, call: Scatter) -> Plan[Scatter] | Refusal:
        rows, row_words = distinct_masks(call), call.counted.words.shape[-1]
        gathers = any(column.values is not None for column in call.columns)
        if scatter.suits_a_fusion(rows, row_words, gathers) or (
            scatter.has_short_rows(row_words) and loop_obstacle()
        ):
            return searching_once(Plan(scatter.in_one_fusion, ["it takes one fusion"]), call)
        if reason := loop_obstacle():
            return Refusal(reason)
        passes = scatter.choose_passes(rows, row_words, call.size)
        remark = f"it takes a loop that stores {passes[0].description} at each step"
        return searching_once(Plan(functools.partial(scatter.in_loops, passes), [remark]), call)

    def plan_group(self, call: Group) -> Plan[Group] | Refusal:
        if reason := loop_obstacle():
            return Refusal(reason)
        if not beats_a_sort(call):
            return Refusal("there are more groups than keys")
        return Plan(counting_sort, ["it takes a counting sort, in loops"])

    def plan_repeat(self, call: Repeat) -> Plan[Repeat]:
        if not WIDE_LOOPS or loop_obstacle():
            return call.plan_by_scans()
        copies = repeat.choose_copies(call)
        remark = f"it takes a loop that stores {copies} copies at each step"
        return Plan(functools.partial(repeat.in_loops, copies), [remark])
