"""The backend's functions. Importing this imports Pallas."""

from jaxcompact._backends.gpu._count import tile_count
from jaxcompact._backends.gpu._expand import expand
from jaxcompact._backends.gpu._scan import block_scan, lookback_obstacle
from jaxcompact._backends.gpu._scatter import scatter

__all__ = ["block_scan", "expand", "lookback_obstacle", "scatter", "tile_count"]
