"""The portable backend's plans. It refuses nothing."""

from jaxcompact._backends.interface import (
    ArrayScan,
    Backend,
    BlockScan,
    Expand,
    Group,
    Plan,
    Repeat,
    Scatter,
    TileCount,
)
from jaxcompact._backends.portable.count import tile_count
from jaxcompact._backends.portable.expand import expand
from jaxcompact._backends.portable.group import group
from jaxcompact._backends.portable.scan import named_scan, tree_scan
from jaxcompact._backends.portable.scatter import scatter
from jaxcompact._backends.shared_masks import searching_once


class PortableBackend(Backend):
    name = "portable"

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount]:
        return Plan(tile_count)

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan]:
        if 0 in call.shape:
            return Plan(lambda call: call.only_kept(call.leaves))
        if call.operator.scan_in_jax:
            return Plan(named_scan, ["it takes XLA's own scan"])
        return Plan(tree_scan)

    def plan_array_scan(self, call: ArrayScan) -> Plan[ArrayScan]:
        return Plan(ArrayScan.by_tree)

    def plan_scatter(self, call: Scatter) -> Plan[Scatter]:
        return searching_once(Plan(scatter), call)

    def plan_expand(self, call: Expand) -> Plan[Expand]:
        return searching_once(Plan(expand), call)

    def plan_group(self, call: Group) -> Plan[Group]:
        return Plan(group, ["it takes one stable sort"])

    def plan_repeat(self, call: Repeat) -> Plan[Repeat]:
        return call.plan_by_scans()
