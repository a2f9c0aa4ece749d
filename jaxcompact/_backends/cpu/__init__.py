"""XLA loops, for the CPU."""

from jaxcompact._backends.cpu._scan import block_scan, scan_obstacle
from jaxcompact._backends.cpu._scatter import scatter

# XLA runs these as fusions on every core, which a loop could not match.
from jaxcompact._backends.portable import expand, tile_count

__all__ = ["block_scan", "expand", "scan_obstacle", "scatter", "tile_count"]
