"""Changes a tile size for a while, to compare it with others."""

import contextlib
from unittest import mock

import jax

from jaxcompact._backends import layout
from jaxcompact._backends.gpu import _tuning

# For each constant, a call in the cost report that it steers, and the values to try.
SWEEP = {
    "TILE": ("mask, auto, 0.5", (4096, 8192, 16384)),
    "LOOKBACK_TILE": ("mask, lookback, 0.5", (4096, 8192, 16384)),
    "SCAN_TILE_THREADS": ("scan, lookback", (256, 512, 1024)),
}


@contextlib.contextmanager
def tuned(knob, value):
    """Applies to calls that are traced inside the block, and only to the GPU kernels."""
    jax.clear_caches()
    try:
        with mock.patch.object(layout if knob == "TILE" else _tuning, knob, value):
            yield
    finally:
        jax.clear_caches()
