"""Fits a scan to the kernels: chooses one by its shape, and splits small arrays into scalars."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.gpu.tuning import VECTOR_LENGTH, WARP, WARPGROUP, GpuTuning, registers_for
from jaxcompact._core.types import ceil_div, log2, round_up
from jaxcompact._operators.unrolling import Unrolled
from jaxcompact._scans.description import BlockScan

_Shape = tuple[int, int, int]  # (outer, length, inner), where the scan is along the middle axis
# The length of a run in a panel. It is odd, so that an odd number of runs makes an odd span.
_PANEL_RUN = 3


class ScanKernel(enum.Enum):
    """The scan kernels. Each value, which `explain` prints, says how a block uses its threads."""

    ROWS_IN_A_STRIPE = "several rows in a warp"
    WARP_PER_ROW = "a warp for each row"
    BLOCK_PER_TILE = "a block for each row or tile"
    BLOCK_PER_PANEL = "a block for each tile of several slices"
    THREAD_PER_SLICE = "a thread for each slice or tile"


class LookBack(NamedTuple):
    longest_pause_ns: int
    radix: int  # the children per node in the tree of tile totals


class Staging(NamedTuple):
    """How a block keeps a piece in shared memory, with a span of it for each of some threads."""

    # The elements per thread. They are an odd number of runs, so neighbours read different banks.
    span: int
    threads: int  # the number that share the piece
    copied_at_once: int  # the elements that a thread loads before it stores any

    @property
    def length(self) -> int:
        return self.span * self.threads


class _Footprint(NamedTuple):
    limbs: int  # the element's 32-bit values
    registers: int  # its limbs, doubled if the operator needs about as many temporaries
    has_wide_leaves: bool  # whether any leaf has 64 bits

    def with_exponent(self) -> "_Footprint":
        return self._replace(limbs=self.limbs + 1, registers=self.registers + 1)


@dataclasses.dataclass(frozen=True)
class ScanPlan:
    """A scan along the middle axis of (outer, length, inner), cut into tiles of `tile` positions.

    The scan needs one pass if there is one tile, or if tiles look back. Otherwise a first pass
    writes each tile's total, `totals_plan` scans those, and a last pass reads them as carries.
    """

    shape: _Shape
    kernel: ScanKernel
    tile: int
    items: int  # the length of a run: the elements that a thread holds at once
    pieces_per_block: int
    threads: int = WARPGROUP
    staging: Staging | None = None
    looks_back: LookBack | None = None
    totals_plan: "ScanPlan | None" = None

    @property
    def length(self) -> int:
        return self.shape[1]

    @property
    def inner(self) -> int:
        return self.shape[2]

    @property
    def tiles(self) -> int:
        return ceil_div(self.length, self.tile)

    @property
    def totals_shape(self) -> _Shape:
        return self.shape[0], self.tiles, self.inner

    @property
    def pieces(self) -> int:
        """The number of pieces in the whole scan. A piece is one tile of one slice."""
        return math.prod(self.totals_shape)

    @property
    def panels(self) -> int:
        """The number of panels across `inner`. A panel is one tile of several adjacent slices."""
        return ceil_div(self.inner, self.pieces_per_block)

    @property
    def blocks(self) -> int:
        if self.kernel is ScanKernel.BLOCK_PER_PANEL:
            return self.shape[0] * self.tiles * self.panels
        return ceil_div(self.pieces, self.pieces_per_block)

    @property
    def has_whole_rows(self) -> bool:
        """Whether a warp or a block holds all of a row's elements at once."""
        return self.tiles == 1 and self.kernel is not ScanKernel.THREAD_PER_SLICE

    @property
    def passes(self) -> int:
        return 2 + self.totals_plan.passes if self.totals_plan else 1

    @property
    def description(self) -> str:
        passes = f"{self.passes} passes" if self.totals_plan else "one pass"
        return f"{self.kernel.value}, {passes}{' with look-back' if self.looks_back else ''}"


def plan_scan(call: BlockScan, tuning: GpuTuning) -> ScanPlan:
    axis = call.direction.axis
    shape = math.prod(call.shape[:axis]), call.shape[axis], math.prod(call.shape[axis + 1 :])
    element = _footprint(call)
    plan = _choose_kernel(shape, element, tuning)
    is_recurrence = call.operator.is_product and call.operator.is_recurrence
    if is_recurrence and plan.kernel is ScanKernel.THREAD_PER_SLICE:
        # Double the runs, since each run's total has a costly exponent.
        plan = _in_serial_tiles(shape, 2 * plan.items, tuning)
    total = element.with_exponent() if call.operator.is_product else element
    is_large = call.algorithm == "auto" and element.limbs > tuning.scan_most_lookback_values
    if plan.tiles == 1 or call.algorithm == "scan_scatter" or is_large:
        return _with_totals(plan, total, tuning)
    if plan.inner > 1:
        plan = _in_panels(shape, element, tuning)
    looks_back = plan_look_back(plan.pieces_per_block, total.limbs, tuning)
    return dataclasses.replace(plan, looks_back=looks_back if plan.tiles > 1 else None)


def plan_look_back(width: int, limbs: int, tuning: GpuTuning) -> LookBack:
    """Picks the tree's radix. One slice has a lane for each sibling, and several have one each."""
    radix = WARP if width == 1 else max(2, 1 << log2(tuning.scan_polled_values // limbs + 1))
    return LookBack(tuning.longest_pause_ns, radix)


def panel_width(inner: int) -> int:
    """The adjacent slices that one block takes."""
    return min(WARP, 1 << (inner - 1).bit_length())


def _footprint(call: BlockScan) -> _Footprint:
    steps, dtypes = call.operator.steps, call.operator.dtypes
    is_costly = any(step.name in ("div", "sqrt", "exp", "log", "log1p") for step in steps)
    limbs = sum(map(registers_for, dtypes))
    has_wide_leaves = any(d.itemsize // (2 if d.kind == "c" else 1) == 8 for d in dtypes)
    return _Footprint(limbs, limbs * (2 if is_costly else 1), has_wide_leaves)


def _with_totals(plan: ScanPlan, total: _Footprint, tuning: GpuTuning) -> ScanPlan:
    if plan.tiles == 1:
        return plan
    totals_plan = _choose_kernel(plan.totals_shape, total, tuning)
    return dataclasses.replace(plan, totals_plan=_with_totals(totals_plan, total, tuning))


def _choose_kernel(shape: _Shape, element: _Footprint, tuning: GpuTuning) -> ScanPlan:
    _, length, inner = shape
    most_items = max(1, tuning.scan_registers_per_thread // element.registers)
    if inner >= tuning.scan_least_columns or (inner > 1 and length <= WARP):
        # Give each thread of a long slice more items if an element takes only one register. With 8
        # items, ptxas keeps only 6 loads in flight, and more items bring that up to 8.
        is_doubled = element.registers == 1 and length > tuning.scan_serial_tiles[0]
        return _in_serial_tiles(shape, most_items * (2 if is_doubled else 1), tuning)
    warps = WARPGROUP // WARP
    if length <= WARP:
        rows = warps * most_items * (WARP // length)
        return ScanPlan(shape, ScanKernel.ROWS_IN_A_STRIPE, length, most_items, rows)
    if length <= WARP * most_items:
        return ScanPlan(shape, ScanKernel.WARP_PER_ROW, length, ceil_div(length, WARP), warps)
    return _in_tiles(shape, element, tuning)


def _in_serial_tiles(shape: _Shape, most_items: int, tuning: GpuTuning) -> ScanPlan:
    (shortest, longest), length = tuning.scan_serial_tiles, shape[1]
    items = min(most_items, length)
    tile = min(max(math.prod(shape) // tuning.scan_threads_wanted, shortest), longest, length)
    return ScanPlan(shape, ScanKernel.THREAD_PER_SLICE, round_up(tile, items), items, WARPGROUP)


def _in_tiles(shape: _Shape, element: _Footprint, tuning: GpuTuning) -> ScanPlan:
    # A run is one 16-byte vector of each leaf, or a single element if that would be too large.
    fits_vectors = element.registers <= VECTOR_LENGTH and not element.has_wide_leaves
    length, items = shape[1], VECTOR_LENGTH if fits_vectors else 1
    short_span = _odd_runs_within(tuning.scan_registers_in_flight // element.limbs, items)
    threads = round_up(ceil_div(length, short_span), WARPGROUP)
    if threads <= tuning.scan_most_row_threads:
        span = _odd_runs_covering(ceil_div(length, threads), items)
    else:
        threads = tuning.scan_tile_threads
        span = _span_in_tiles(shape, threads, items, element, tuning)
    staging = _staging(span, threads, element, tuning)
    tile = min(staging.length, length)
    return ScanPlan(shape, ScanKernel.BLOCK_PER_TILE, tile, items, 1, threads, staging)


def _in_panels(shape: _Shape, element: _Footprint, tuning: GpuTuning) -> ScanPlan:
    """A panel is one tile of several adjacent slices."""
    width, threads = panel_width(shape[2]), tuning.scan_tile_threads
    items = (
        _PANEL_RUN if _PANEL_RUN * element.registers <= 2 * tuning.scan_registers_per_thread else 1
    )
    span = _span_in_tiles(shape, threads // width, items, element, tuning)
    staging = _staging(span, threads // width, element, tuning)
    tile = min(staging.length, shape[1])
    return ScanPlan(shape, ScanKernel.BLOCK_PER_PANEL, tile, items, width, threads, staging)


def _span_in_tiles(
    shape: _Shape, spans: int, items: int, element: _Footprint, tuning: GpuTuning
) -> int:
    """The longest span that fits, shortened to have enough blocks and tiles of equal length."""
    wanted = math.prod(shape) // (tuning.scan_blocks_wanted * tuning.scan_tile_threads)
    wanted = max(wanted, tuning.scan_registers_in_flight // element.limbs)
    longest = _odd_runs_within(min(wanted, tuning.scan_values_per_thread // element.limbs), items)
    tiles = ceil_div(shape[1], longest * spans)
    return _odd_runs_covering(ceil_div(shape[1], tiles * spans), items)


def _odd_runs_within(elements: int, items: int) -> int:
    """Rounds `elements` down to an odd multiple of `items`, or up to one run."""
    return (max(elements // items - 1, 0) | 1) * items


def _odd_runs_covering(elements: int, items: int) -> int:
    """Rounds `elements` up to an odd multiple of `items`."""
    return (ceil_div(elements, items) | 1) * items


def _staging(span: int, spans: int, element: _Footprint, tuning: GpuTuning) -> Staging:
    most = max(1, tuning.scan_registers_in_flight // element.limbs)
    width = VECTOR_LENGTH if min(most, span) >= VECTOR_LENGTH else 1
    rounds = ceil_div(span, most - most % width)
    return Staging(span, spans, round_up(ceil_div(span, rounds), width))


def as_block_scan(unrolled: Unrolled, call: BlockScan) -> BlockScan:
    """Turns a scan of small arrays into one with a leaf for each of their numbers.

    XLA splits the arrays before the kernels and joins them afterwards, as it does complex numbers.
    """
    return _of_scalars(unrolled, call, _split(unrolled, call))


def block_scan_types(unrolled: Unrolled, call: BlockScan) -> BlockScan:
    """`as_block_scan` for planning, when the call holds only shapes and dtypes."""

    def split(leaves: Sequence[Array], closed_over: Sequence[Array]) -> list[Array]:
        return _split(unrolled, dataclasses.replace(call, leaves=leaves, closed_over=closed_over))

    with jax.enable_x64(True):
        return _of_scalars(unrolled, call, jax.eval_shape(split, call.leaves, call.closed_over))


def _split(unrolled: Unrolled, call: BlockScan) -> list[Array]:
    """One array per scalar. The kept ones are broadcast, as a BlockScan needs them alike."""
    batch = np.broadcast_shapes(*(x.shape[: unrolled.batch_rank] for x in call.leaves))
    return [
        jnp.broadcast_to(scalar, batch) if k in call.kept else scalar
        for k, scalars in enumerate(unrolled.scalars_of(call.leaves, call.closed_over))
        for scalar in scalars
    ]


def _of_scalars(unrolled: Unrolled, call: BlockScan, scalars: Sequence[Array]) -> BlockScan:
    """The scan of `scalars`, without those that no kept array depends on."""
    starts = list(itertools.accumulate(unrolled.components, initial=0))
    kept = [leaf for k in call.kept for leaf in range(starts[k], starts[k + 1])]
    read = unrolled.operator.leaves_read(kept)
    return BlockScan(
        unrolled.operator.restricted_to(read),
        [scalars[leaf] for leaf in read],
        [],
        call.direction,
        tuple(map(read.index, kept)),
        algorithm=call.algorithm,
    )


def as_arrays(unrolled: Unrolled, call: BlockScan, scalars: Sequence[Array]) -> list[Array]:
    """Stacks the scanned scalars into arrays again, and undoes `_split`'s broadcast."""
    remaining, arrays = iter(scalars), []
    for k in call.kept:
        shape = call.leaves[k].shape
        joined = jnp.stack(list(itertools.islice(remaining, unrolled.components[k])), axis=-1)
        arrays.append(joined[tuple(map(slice, shape[: unrolled.batch_rank]))].reshape(shape))
    return arrays
