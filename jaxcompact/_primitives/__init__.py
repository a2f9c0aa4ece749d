"""The primitives. Each works along its operands' last axis; leading axes are a shared batch."""

from jaxcompact._primitives._block_scan import block_scan
from jaxcompact._primitives._choice import recording_choices
from jaxcompact._primitives._moves import expand, scatter
from jaxcompact._primitives._tile_count import tile_count

__all__ = ["block_scan", "expand", "recording_choices", "scatter", "tile_count"]
