"""Loop-free XLA, for every device and case without a tuned path."""

from jaxcompact._backends.portable._count import prefix_sum, reduce_groups, tile_count
from jaxcompact._backends.portable._expand import expand
from jaxcompact._backends.portable._scan import Combine, block_scan, start_from_init, tree_scan
from jaxcompact._backends.portable._scatter import scatter

__all__ = [
    "Combine",
    "block_scan",
    "expand",
    "prefix_sum",
    "reduce_groups",
    "scatter",
    "start_from_init",
    "tile_count",
    "tree_scan",
]
