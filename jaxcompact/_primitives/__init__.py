"""The primitives. Their operands' leading axes are a shared batch."""

from jaxcompact._primitives._block_scan import block_scan, scan_counts
from jaxcompact._primitives._choice import bypass_primitive, mesh_of, recording_choices
from jaxcompact._primitives._moves import expand, scatter
from jaxcompact._primitives._rules import broadcast_sharded, varying_axes
from jaxcompact._primitives._tile_count import tile_count

__all__ = [
    "block_scan",
    "broadcast_sharded",
    "bypass_primitive",
    "expand",
    "mesh_of",
    "recording_choices",
    "scan_counts",
    "scatter",
    "tile_count",
    "varying_axes",
]
