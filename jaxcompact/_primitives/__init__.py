"""The primitives. Their operands' leading axes are a shared batch."""

from jaxcompact._primitives._block_scan import block_scan
from jaxcompact._primitives._choice import bypass_primitive, mesh_of, recording_choices
from jaxcompact._primitives._merge import merge
from jaxcompact._primitives._moves import expand, scatter
from jaxcompact._primitives._rules import broadcast_sharded, spec_of, varying_axes
from jaxcompact._primitives._tile_count import count

__all__ = [
    "block_scan",
    "broadcast_sharded",
    "bypass_primitive",
    "count",
    "expand",
    "merge",
    "mesh_of",
    "recording_choices",
    "scatter",
    "spec_of",
    "varying_axes",
]
