"""Plans the passes of a scan on the vector kernels.

With enough slices for the vectors and the threads, one pass scans them side by side. Otherwise the
axis is cut into stretches, which count as slices: one pass finds their totals, a second scans those
into carries, and a third scans each stretch from its carry. The cut depends on the shape alone, so
the results don't depend on the number of threads. XLA runs the passes in turn. Where
`scan_range` finds that a total has left the range of its dtype, a fourth scans the slices serially.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.calls import ArrayScan, BlockScan
from jaxcompact._backends.simd.catalogue import ElementType, ScanPass
from jaxcompact._backends.simd.launch import Launch
from jaxcompact._backends.simd.scan_layout import Cut, View, run_pass
from jaxcompact._backends.simd.scan_range import any_carry_is_wrong, can_leave_range
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.directions import Direction
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import (
    in_double_precision,
    why_it_may_stall,
    why_not_widened,
)
from jaxcompact._operators.program import at_least_float32

# A float32 sum of up to 1,024 terms doesn't stall. As an odd number of cache lines, this length
# also keeps the stretches of a vector out of each other's cache sets.
_SINGLE_PRECISION_STRETCH = 63 * 16
_CACHE_LINE_ELEMENTS = 16
_LEAST_VECTOR_SLICES = 3  # Fewer are scanned faster one by one than in a vector's lanes.


@dataclasses.dataclass(frozen=True)
class VectorScan:
    """A block scan, or an array scan that has been unrolled."""

    operator: Operator  # in the dtypes that it is computed in
    arrays: Sequence[Any]  # Their scalars are the operator's leaves.
    shapes: Sequence[tuple[int, ...]]  # of the arrays, without the axes of an element
    inits: Sequence[Array]  # none, or one position for each leaf
    direction: Direction
    kept: tuple[int, ...]  # the arrays whose results are wanted
    keeps_its_rounding: bool  # whether each step must be rounded as it is written
    may_stall: bool  # whether it must accumulate in float32
    # A float sum adds the carry last, so that a stretch ends exactly on the next one's carry.
    is_float_sum: bool
    can_leave_range: bool  # whether the results of stretches must be checked
    is_scalar: bool = (
        False  # whether a pass takes one slice at a time, in place of a vector of them
    )

    @classmethod
    def of(
        cls,
        written: Operator,
        arrays: Sequence[Any],
        shapes: Sequence[tuple[int, ...]],
        call: BlockScan | ArrayScan,
    ) -> "VectorScan":
        """`written` has its half floats widened already."""
        is_sum = written.linear_leaf == 0 and jnp.issubdtype(written.dtypes[0], jnp.floating)
        widened = in_double_precision(written, is_long=True)
        return cls(
            operator=widened,
            arrays=arrays,
            shapes=shapes,
            inits=call.inits if isinstance(call, BlockScan) else [],
            direction=call.direction,
            kept=call.kept,
            keeps_its_rounding=bool(why_not_widened(written)),
            may_stall=bool(why_it_may_stall(written)),
            is_float_sum=is_sum,
            can_leave_range=can_leave_range(written, widened),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*self.shapes)

    def one_pass(self) -> ScanPass:
        pairs = zip(self.arrays, self.shapes, strict=True)
        types = (ElementType(at_least_float32(x.dtype), x.size // math.prod(s)) for x, s in pairs)
        scan = ScanPass(
            self.operator,
            tuple(types),
            (),
            self.kept,
            lanes=1,
            exclusive=self.direction.exclusive,
            applies_carry=False,
            fuses_products=not self.keeps_its_rounding,
        )
        leaves = [leaf for k in self.kept for leaf in scan.leaves_of(k)]
        return self._carrying(scan, self.operator.leaves_carried(leaves))

    def first_pass(self) -> ScanPass:
        """It computes every leaf that the results read, as the carries need them all."""
        scan = self.one_pass()
        totals = scan._replace(stored=(), exclusive=False, stores_ends=True)
        return self._carrying(totals, self.operator.leaves_read(scan.carried))

    def last_pass(self) -> ScanPass:
        scan = self.one_pass()._replace(stores_ends=self.can_leave_range)
        if self.is_float_sum or self.may_stall:
            return self._carrying(scan._replace(applies_carry=True), self.first_pass().carried)
        return scan

    def _carrying(self, scan: ScanPass, carried: Sequence[int]) -> ScanPass:
        """More lanes hide the latency of a step, as long as the carried leaves fit in registers."""
        lanes = 1 if self.is_scalar else 16 if len(carried) <= 4 else 8
        return scan._replace(carried=tuple(carried), lanes=lanes)

    def of_totals(self, totals: Sequence[Any]) -> "VectorScan":
        """The scan that turns the first pass's totals into the last pass's carries."""
        read, needed = self.first_pass().carried, self.last_pass().carried
        return dataclasses.replace(
            self,
            operator=self.operator.restricted_to(read),
            arrays=totals,
            shapes=[x.shape for x in totals],
            inits=[self.inits[leaf] for leaf in read] if self.inits else [],
            direction=Direction(self.direction.axis, exclusive=True),
            kept=tuple(map(read.index, needed)),
            can_leave_range=False,  # A wrong carry shows in the last pass.
            is_scalar=not self.may_stall,  # Otherwise there are few totals.
        )


def is_threaded(scan: VectorScan, tuning: SimdTuning) -> bool:
    return math.prod(scan.shape) * len(scan.operator.results) >= tuning.least_threaded_scalars


def choose_cut(scan: VectorScan, tuning: SimdTuning) -> Cut:
    length, elements = scan.shape[scan.direction.axis], math.prod(scan.shape)
    if scan.may_stall and length > _SINGLE_PRECISION_STRETCH + _CACHE_LINE_ELEMENTS:
        return Cut(length, _SINGLE_PRECISION_STRETCH, length // _SINGLE_PRECISION_STRETCH)
    lanes, slices = scan.one_pass().lanes, elements // length
    is_large = is_threaded(scan, tuning)
    wanted_slices = lanes * tuning.least_vectors if is_large else lanes // 2
    if slices >= wanted_slices or length < tuning.least_cut_length:
        return _uncut(scan)
    count = min(tuning.most_stretches, length // 2) if is_large else lanes
    stretch = length // count
    if stretch >= count * _CACHE_LINE_ELEMENTS:  # Shorten it to an odd number of cache lines.
        stretch -= (stretch - _CACHE_LINE_ELEMENTS) % (2 * _CACHE_LINE_ELEMENTS)
    return Cut(length, stretch, count)


def run_scan_passes(scan: VectorScan, tuning: SimdTuning) -> list[Array]:
    dtypes = [scan.arrays[k].dtype for k in scan.kept]
    with jax.enable_x64(True):
        arrays = [x.astype(at_least_float32(x.dtype)) for x in scan.arrays]
        results = _scan(dataclasses.replace(scan, arrays=arrays), tuning)
    return [x.astype(dtype) for x, dtype in zip(results, dtypes, strict=True)]


def _scan(scan: VectorScan, tuning: SimdTuning, may_cut: bool = True) -> list[Array]:
    axis = scan.direction.axis
    cut = choose_cut(scan, tuning) if may_cut else _uncut(scan)
    if cut.pieces == 1:
        return _in_one_pass(Launch(tuning), scan, scan.one_pass())
    totals = _launch(Launch(tuning), scan, scan.first_pass(), cut)
    carries = _scan(scan.of_totals(totals), tuning, may_cut=scan.may_stall)
    shape = [cut.pieces if k == axis else 1 for k in range(len(scan.shape))]
    has_carry = _has_start(scan) | (lax.broadcasted_iota(np.int32, shape, axis) > 0)
    last = scan.last_pass()
    outputs = _launch(Launch(tuning), scan, last, cut, [*carries, has_carry])
    results, ends = outputs[: len(last.stored)], outputs[len(last.stored) :]
    if not scan.can_leave_range:
        return results
    # A pass that applies its carries has no serial ends to compare. Only its results that are not
    # finite are replaced, as its others are more accurate than a serial scan's.
    if last.applies_carry:
        is_wrong = ends[0].any()
    else:
        is_wrong = any_carry_is_wrong(scan.operator, carries, ends, axis)
    has_few_slices = math.prod(scan.shape) // cut.length < _LEAST_VECTOR_SLICES
    serial = dataclasses.replace(scan, is_scalar=has_few_slices).one_pass()
    serial = serial._replace(keeps_finite=last.applies_carry)
    return _in_one_pass(Launch(tuning, only_if=is_wrong), scan, serial, results)


def _uncut(scan: VectorScan) -> Cut:
    length = scan.shape[scan.direction.axis]
    return Cut(length, length, 1)


def _has_start(scan: VectorScan) -> Array:
    """Starting a sum from -0.0 flushes a first subnormal number, as the later additions do."""
    return jnp.full((1,) * len(scan.shape), bool(scan.inits) or scan.is_float_sum)


def _in_one_pass(
    launch: Launch, scan: VectorScan, kernel: ScanPass, replaced: Sequence[Array] = ()
) -> list[Array]:
    minus_zero = jnp.full((1,) * len(scan.shape), -0.0, np.float32)
    start = lambda leaf: scan.inits[leaf] if scan.inits else minus_zero
    carries = [start(leaf).astype(scan.operator.dtypes[leaf]) for leaf in kernel.carried]
    return _launch(launch, scan, kernel, _uncut(scan), [*carries, _has_start(scan)], replaced)


def _launch(
    launch: Launch,
    scan: VectorScan,
    kernel: ScanPass,
    cut: Cut,
    carries: Sequence[Array] = (),
    replaced: Sequence[Array] = (),
) -> list[Array]:
    """Returns the stored arrays, in the buffers of any that they replace, and then any ends."""
    axis = scan.direction.axis
    view = lambda buffer, k: View(buffer, scan.shapes[k], kernel.arrays[k].width)
    views = [view(launch.operand(scan.arrays[k]), k) for k in kernel.loaded]
    new_result = lambda k: launch.result(scan.arrays[k].shape, kernel.arrays[k].dtype)
    results = (
        map(launch.result_in_place_of, replaced) if replaced else map(new_result, kernel.stored)
    )
    views += map(view, results, kernel.stored)
    ends_shape = (*scan.shape[:axis], cut.pieces, *scan.shape[axis + 1 :])
    for dtype in kernel.dtypes_of_ends:
        views.append(View(launch.result(ends_shape, dtype), ends_shape, dtype.itemsize, True))
    views += [View(launch.operand(x), x.shape, x.dtype.itemsize, per_piece=True) for x in carries]
    return run_pass(launch, kernel, views, scan.direction, cut)
