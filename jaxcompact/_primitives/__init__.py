"""The primitives. Their operands' leading axes are a shared batch."""

from jaxcompact._primitives._block_scan import block_scan
from jaxcompact._primitives._choice import bypass_primitive
from jaxcompact._primitives._merge import merge
from jaxcompact._primitives._moves import expand, scatter
from jaxcompact._primitives._report import recording_choices
from jaxcompact._primitives._tile_count import count
from jaxcompact._primitives._types import broadcast_sharded, mesh_of, spec_of, varying_axes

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
