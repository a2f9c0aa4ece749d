"""The portable backend's plans. It refuses nothing."""

from jaxcompact._backends.calls import ArrayScan, BlockScan, Expand, Group, Scatter, TileCount
from jaxcompact._backends.interface import Backend, Plan
from jaxcompact._backends.portable.block_scan import named_scan, sum_counts, tree_scan
from jaxcompact._backends.portable.expand import expand
from jaxcompact._backends.portable.group import group
from jaxcompact._backends.portable.products import product_scan
from jaxcompact._backends.portable.scatter import scatter
from jaxcompact._backends.portable.tile_count import tile_count
from jaxcompact._backends.shared_masks import searching_once


class PortableBackend(Backend):
    name = "portable"

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount]:
        return Plan(tile_count, "fusions")

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan]:
        if 0 in call.shape:
            return Plan(lambda call: call.only_kept(call.leaves), "nothing to scan")
        if call.sums_tile_counts:
            return Plan(sum_counts, "XLA's scan")
        run, form = (named_scan, "XLA's scan") if call.operator.scan_in_jax else (tree_scan, "tree")
        return Plan(product_scan if call.operator.is_product else run, form)

    def plan_array_scan(self, call: ArrayScan) -> Plan[ArrayScan]:
        return Plan(ArrayScan.by_tree, "tree")

    def plan_scatter(self, call: Scatter) -> Plan[Scatter]:
        return searching_once(Plan(scatter, "XLA's scatter and gather"), call)

    def plan_expand(self, call: Expand) -> Plan[Expand]:
        return searching_once(Plan(expand, "XLA's gather"), call)

    def plan_group(self, call: Group) -> Plan[Group]:
        return Plan(group, "stable sort")
