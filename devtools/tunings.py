"""Other tunings, to compare with the default ones."""

from jaxcompact._backends.gpu import GpuBackend
from jaxcompact._backends.gpu.tuning import GpuTuning
from jaxcompact._core.options import Options

# For each number, a call in the cost report that it steers, and the values to try.
SWEEP = {
    "most_tiles_to_sum": ("mask, auto, 0.5", (0, 1024)),
    "scan_tile_threads": ("scan, auto", (128, 256, 512)),
    "scan_registers_per_run": ("scan, auto", (8, 16)),
    "scan_threads_wanted": ("scan, outer axis", (1 << 16, 1 << 18, 1 << 19)),
    "short_rows_in_vectors": ("rows of 1,000, 0.5", (False, True)),
    "columns_per_sweep": ("values and indices, 0.5", (1, 2)),
    "tile": ("mask, auto, 0.5", (4096, 8192, 16384)),
    "lookback_tile": ("mask, lookback, 0.5", (4096, 8192, 16384)),
    "lookback_staged_tile": ("compact by a predicate, lookback, 0.5", (0, 4096, 8192)),
    "longest_pause_ns": ("scan, lookback, float32", (0, 256, 1024)),
    "scan_panel_radix": ("scan, lookback, outer axis", (2, 4, 8)),
}


def tuned(knob, value):
    """The default options, but for the counts' tile or one field of the GPU's `GpuTuning`."""
    if knob == "tile":
        return Options(tile=value)
    gpu = GpuBackend(GpuTuning(**{knob: value}))
    return Options(candidates=tuple(gpu if b.name == gpu.name else b for b in Options().backends))
