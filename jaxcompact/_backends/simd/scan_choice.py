"""Which scans the vector kernels leave to XLA because of their shapes."""

import math

from jaxcompact._backends.interface import NextIsBest, Refusal
from jaxcompact._backends.simd.records import OUTER_AXES
from jaxcompact._backends.simd.scan_layout import batch_lengths
from jaxcompact._backends.simd.scan_passes import VectorScan, is_threaded
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.jax_compat import WIDE_LOOPS
from jaxcompact._operators.program import CHEAP


def check_scan_shapes(scan: VectorScan, tuning: SimdTuning) -> Refusal | None:
    axis, kernel = scan.direction.axis, scan.one_pass()
    batch, length = batch_lengths(scan.shapes, axis), scan.shape[axis]
    if len(batch) > OUTER_AXES:
        return Refusal("the leaves broadcast along too many separate axes", "Transpose them.")
    is_last = math.prod(scan.shape[axis + 1 :]) == 1
    if not is_last and batch[-1] < tuning.least_filled_lanes * kernel.lanes:
        return NextIsBest("so few slices side by side would not fill a vector")
    if len(kernel.carried) == 1 and length <= tuning.short_axis // (1 if is_last else 2):
        return NextIsBest("one fusion is faster along so short an axis")
    carried, slices = len(kernel.carried), math.prod(batch)
    if any(carried > most and slices < least for most, least in tuning.slices_for_carried):
        return NextIsBest("XLA's loop is faster on a few slices of large matrices")
    is_cheap = carried == 1 and scan.operator.names <= CHEAP and not scan.may_stall
    fewest, most = tuning.streamed_slices
    if WIDE_LOOPS and is_cheap and not is_last and fewest <= batch[-1] and slices < most:
        return NextIsBest("XLA's loop streams such rows in vectors too, and from end to end")
    if tuning.overlapped_slices <= slices < kernel.lanes // 2 and not is_threaded(scan, tuning):
        return NextIsBest("XLA's loop is as fast on a few short slices")
    loaded = (leaf for k in kernel.loaded for leaf in kernel.leaves_of(k))
    only_read = len(set(loaded) - set(kernel.carried))
    if only_read > tuning.most_only_read and slices < tuning.many_slices:
        return NextIsBest(
            "XLA's loop is faster on a few slices with a large matrix that it only reads"
        )
    return None
