"""Loop-free XLA, for every device and case without a tuned path."""

from jaxcompact._backends.portable._count import block_scan, tile_count
from jaxcompact._backends.portable._expand import expand
from jaxcompact._backends.portable._scatter import scatter

__all__ = ["block_scan", "expand", "scatter", "tile_count"]
