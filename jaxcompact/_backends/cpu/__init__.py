"""XLA loops, for the CPU."""

from jaxcompact._backends.cpu._scatter import scatter

# XLA runs these as fusions on every core, which a loop could not match.
from jaxcompact._backends.portable import block_scan, tile_count

__all__ = ["block_scan", "scatter", "tile_count"]
