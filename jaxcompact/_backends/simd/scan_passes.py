"""Plans the passes of a scan on the vector kernels.

With enough slices for the vectors and the threads, one pass scans them side by side. Otherwise the
axis is cut into stretches, which count as slices: one pass finds their totals, a second scans those
into carries, and a third scans each stretch from its carry. The cut depends on the shape alone, so
the results don't depend on the number of threads. XLA runs the passes in turn.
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
from jaxcompact._backends.simd.launch import Launch, build
from jaxcompact._backends.simd.scan_layout import Cut, View, run_pass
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
        return cls(
            operator=in_double_precision(written, is_long=True),
            arrays=arrays,
            shapes=shapes,
            inits=call.inits if isinstance(call, BlockScan) else [],
            direction=call.direction,
            kept=call.kept,
            keeps_its_rounding=bool(why_not_widened(written)),
            may_stall=bool(why_it_may_stall(written)),
            is_float_sum=is_sum,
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
            self.direction.exclusive,
            applies_carry=False,
            fuses_products=not self.keeps_its_rounding,
        )
        leaves = [leaf for k in self.kept for leaf in scan.leaves_of(k)]
        return scan._replace(carried=tuple(self.operator.leaves_carried(leaves)))

    def first_pass(self) -> ScanPass:
        """It computes every leaf that the results read, as the carries need them all."""
        scan = self.one_pass()
        read = tuple(self.operator.leaves_read(scan.carried))
        return scan._replace(carried=read, stored=(), exclusive=False)

    def last_pass(self) -> ScanPass:
        if self.is_float_sum or self.may_stall:
            return self.one_pass()._replace(carried=self.first_pass().carried, applies_carry=True)
        return self.one_pass()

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
        )

    def every_pass(self) -> list[ScanPass]:
        """The kernels that a scan of any shape may need."""
        dtypes = (self.operator.dtypes[leaf] for leaf in self.first_pass().carried)
        of_totals = self.of_totals([np.zeros((), dtype) for dtype in dtypes])
        own = [self.one_pass(), self.first_pass(), self.last_pass(), of_totals.one_pass()]
        return [*own, of_totals.first_pass(), of_totals.last_pass()] if self.may_stall else own


def choose_cut(scan: VectorScan, tuning: SimdTuning) -> Cut:
    length, elements = scan.shape[scan.direction.axis], math.prod(scan.shape)
    if scan.may_stall and length > _SINGLE_PRECISION_STRETCH + _CACHE_LINE_ELEMENTS:
        return Cut(length, _SINGLE_PRECISION_STRETCH, length // _SINGLE_PRECISION_STRETCH)
    lanes, slices = scan.one_pass().lanes, elements // length
    is_large = elements * len(scan.operator.results) >= tuning.least_threaded_scalars
    wanted_slices = lanes * tuning.least_vectors if is_large else lanes // 2
    if slices >= wanted_slices or length < tuning.least_cut_length:
        return Cut(length, length, 1)
    count = min(tuning.most_stretches, length // 2) if is_large else lanes
    stretch = length // count
    if stretch >= count * _CACHE_LINE_ELEMENTS:  # Shorten it to an odd number of cache lines.
        stretch -= (stretch - _CACHE_LINE_ELEMENTS) % (2 * _CACHE_LINE_ELEMENTS)
    return Cut(length, stretch, count)


def run_scan_passes(scan: VectorScan, tuning: SimdTuning) -> list[Array]:
    """It builds every pass at once, so that a new shape needs no new kernel."""
    build(scan.every_pass(), tuning)
    dtypes = [scan.arrays[k].dtype for k in scan.kept]
    with jax.enable_x64(True):
        arrays = [x.astype(at_least_float32(x.dtype)) for x in scan.arrays]
        results = _scan(dataclasses.replace(scan, arrays=arrays), tuning)
    return [x.astype(dtype) for x, dtype in zip(results, dtypes, strict=True)]


def _scan(scan: VectorScan, tuning: SimdTuning, may_cut: bool = True) -> list[Array]:
    axis, length = scan.direction.axis, scan.shape[scan.direction.axis]
    cut = choose_cut(scan, tuning) if may_cut else Cut(length, length, 1)
    scalar = lambda x, dtype: jnp.full((1,) * len(scan.shape), x, dtype)
    # Starting a sum from -0.0 flushes a first subnormal number, as the later additions do.
    has_carry = scalar(bool(scan.inits) or scan.is_float_sum, bool)
    if cut.pieces == 1:
        last = scan.one_pass()
        dtypes = {leaf: scan.operator.dtypes[leaf] for leaf in last.carried}
        start = lambda leaf: scan.inits[leaf] if scan.inits else scalar(-0.0, np.float32)
        carries = [start(leaf).astype(dtype) for leaf, dtype in dtypes.items()]
    else:
        last, totals = scan.last_pass(), _launch(scan, scan.first_pass(), cut, [], tuning)
        carries = _scan(scan.of_totals(totals), tuning, may_cut=scan.may_stall)
        shape = [cut.pieces if k == axis else 1 for k in range(len(scan.shape))]
        has_carry = has_carry | (lax.broadcasted_iota(np.int32, shape, axis) > 0)
    return _launch(scan, last, cut, [*carries, has_carry], tuning)


def _launch(
    scan: VectorScan, kernel: ScanPass, cut: Cut, carries: Sequence[Array], tuning: SimdTuning
) -> list[Array]:
    launch, axis = Launch(tuning), scan.direction.axis
    view = lambda buffer, k: View(buffer, scan.shapes[k], kernel.arrays[k].width)
    views = [view(launch.operand(scan.arrays[k]), k) for k in kernel.loaded]
    for k in kernel.stored:
        views.append(view(launch.result(scan.arrays[k].shape, kernel.arrays[k].dtype), k))
    totals_shape = (*scan.shape[:axis], cut.pieces, *scan.shape[axis + 1 :])
    for leaf in () if kernel.stored else kernel.carried:
        dtype = scan.operator.dtypes[leaf]
        views.append(View(launch.result(totals_shape, dtype), totals_shape, dtype.itemsize, True))
    views += [View(launch.operand(x), x.shape, x.dtype.itemsize, per_piece=True) for x in carries]
    return run_pass(launch, kernel, views, scan.direction, cut, tuning)
