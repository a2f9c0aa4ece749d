"""Other tunings, to compare with the default ones."""

import functools

from jaxcompact._backends.gpu import GpuBackend
from jaxcompact._backends.gpu.tuning import GpuTuning
from jaxcompact._backends.simd import SimdBackend
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.options import Options

# For each number, a call in the cost report that it steers, and the values to try.
SWEEP = {
    "most_tiles_to_sum": ("mask, auto, 0.5", (0, 1024)),
    "scan_tile_threads": ("scan, long row", (128, 256)),
    "scan_values_per_thread": ("scan, long row", (28, 44, 60)),
    "scan_registers_in_flight": ("scan, long row", (20, 32)),
    "short_rows_in_vectors": ("rows of 1,000, 0.5", (False, True)),
    "columns_per_sweep": ("values and indices, 0.5", (1, 2)),
    "tile": ("mask, auto, 0.5", (4096, 8192, 16384)),
    "lookback_tile": ("mask, lookback, 0.5", (4096, 8192, 16384)),
    "lookback_staged_tile": ("compact by a predicate, 0.5", (2304, 4608, 6912)),
    "longest_pause_ns": ("scan, long row", (0, 256, 1024)),
    "scan_polled_values": ("scan, outer axis", (1, 3, 7)),
    "group_keys_per_thread": ("group_by, 64 groups", (8, 16)),
    "segment_threads": ("segment_reduce", (128, 256)),
}

# So that small inputs reach the vector kernels too, and cross the edges of their tasks.
SMALL_TASKS = SimdTuning(
    few_elements=0,
    flags_per_searched_element=1,
    tiny_row=0,
    least_streamed_slices=1 << 30,
    most_computed_bytes=1 << 60,
    short_gathered_row=0,
    overlapped_slices=1 << 30,
    widest_expanded_bytes=1 << 30,
    few_scanned_elements=0,
    tiny_axis=1,
    short_axis=0,
    least_filled_lanes=0,
    few_backward_elements=0,
    least_backward_length=0,
    least_backward_product=0,
    many_slices=0,
    slices_for_carried=(),
    least_threaded_scalars=4096,
    least_vector_row=40,
    shortest_long_row=40,
    scan_chunk_bytes=500,
    segment_tile_bytes=1000,
    most_segment_columns=1 << 30,
    few_segments=0,
    few_sorted_keys=0,
    least_sorted_groups=64,
    bucket_bytes=4096,
    longest_whole_row_bytes=16384,
    least_surveyed_row=200,
    least_filtered_row=128,
    least_chunk_bytes=2000,
    chunk_keys_per_selected_key=8,
    task_bytes=5000,
    least_shared_bytes=0,
)


@functools.cache
def simd_options(tuning):
    """Options that demand the vector kernels, under this `SimdTuning`."""
    candidates = (SimdBackend(tuning) if b.name == "simd" else b for b in Options().backends)
    return Options(simd=True, candidates=tuple(candidates))


def tuned(knob, value):
    """The default options, but for the counts' tile or one field of the GPU's `GpuTuning`."""
    if knob == "tile":
        return Options(tile=value)
    gpu = GpuBackend(GpuTuning(**{knob: value}))
    return Options(candidates=tuple(gpu if b.name == gpu.name else b for b in Options().backends))
