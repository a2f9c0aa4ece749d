"""XLA loops, for the CPU."""

from jaxcompact._backends.cpu._scatter import scatter

# XLA runs these as fusions on every core, which a loop could not match.
from jaxcompact._backends.portable import block_scan, expand, tile_count

__all__ = ["block_scan", "expand", "scatter", "tile_count"]
