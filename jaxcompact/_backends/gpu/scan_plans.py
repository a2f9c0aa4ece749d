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
from jaxcompact._core.types import ceil_div, round_up
from jaxcompact._operators.unrolling import Unrolled
from jaxcompact._scans.description import BlockScan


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


@dataclasses.dataclass(frozen=True)
class ScanPlan:
    """A scan along the middle axis of (outer, length, inner), cut into tiles of `tile` positions.

    The scan needs one pass if there is one tile, or if tiles look back. Otherwise a first pass
    writes each tile's total, `totals_plan` scans those, and a last pass reads them as carries.
    """

    shape: tuple[int, int, int]
    kernel: ScanKernel
    tile: int
    items: int  # the elements that a thread holds at once
    pieces_per_block: int
    threads: int = WARPGROUP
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
    def totals_shape(self) -> tuple[int, int, int]:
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
        """Whether a warp or a block holds all of a row's elements in its registers at once."""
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
    registers = _registers_per_item(call)
    plan = _choose_kernel(shape, registers, tuning)
    if call.operator.is_product and call.operator.is_recurrence and not plan.has_whole_rows:
        plan = _choose_kernel(shape, registers, tuning.for_recurrences())
    if plan.tiles == 1 or call.algorithm != "lookback":
        exponents = int(call.operator.is_product)  # A product's total has a separate exponent.
        return _with_totals(plan, registers + exponents, tuning)
    if plan.kernel is ScanKernel.BLOCK_PER_TILE:
        return dataclasses.replace(plan, looks_back=LookBack(tuning.longest_pause_ns, WARP))
    return _in_panels(shape, registers, tuning)


def _registers_per_item(call: BlockScan) -> int:
    """An element's registers, doubled if the operator needs about as many temporaries."""
    steps, dtypes = call.operator.steps, call.operator.dtypes
    is_costly = any(step.name in ("div", "sqrt", "exp", "log", "log1p") for step in steps)
    widens_and_looks_back = call.algorithm == "lookback" and any(d.itemsize == 2 for d in dtypes)
    return sum(map(registers_for, dtypes)) * (2 if is_costly or widens_and_looks_back else 1)


def _with_totals(plan: ScanPlan, registers: int, tuning: GpuTuning) -> ScanPlan:
    if plan.tiles == 1:
        return plan
    totals_plan = _choose_kernel(plan.totals_shape, registers, tuning)
    return dataclasses.replace(plan, totals_plan=_with_totals(totals_plan, registers, tuning))


def _choose_kernel(shape: tuple[int, int, int], registers: int, tuning: GpuTuning) -> ScanPlan:
    _, length, inner = shape
    most_items = max(1, tuning.scan_registers_per_thread // registers)
    if inner >= tuning.scan_least_columns or (inner > 1 and length <= WARP):
        shortest, longest = tuning.scan_serial_tiles
        # Give each thread of a long slice more items if an element takes only one register. With 8
        # items, ptxas keeps only 6 loads in flight, and more items bring that up to 8.
        if registers == 1 and length > shortest:
            most_items = tuning.scan_registers_per_run
        items = min(most_items, length)
        tile = min(max(math.prod(shape) // tuning.scan_threads_wanted, shortest), longest, length)
        return ScanPlan(shape, ScanKernel.THREAD_PER_SLICE, round_up(tile, items), items, WARPGROUP)
    warps = WARPGROUP // WARP
    if length <= WARP:
        rows = warps * most_items * (WARP // length)
        return ScanPlan(shape, ScanKernel.ROWS_IN_A_STRIPE, length, most_items, rows)
    if length <= WARP * most_items:
        return ScanPlan(shape, ScanKernel.WARP_PER_ROW, length, ceil_div(length, WARP), warps)
    return _in_tiles(shape, registers, tuning)


def _in_tiles(shape: tuple[int, int, int], registers: int, tuning: GpuTuning) -> ScanPlan:
    # `items` per thread is a power of two that fills whole 16-byte vectors, or else 1.
    length, items = shape[1], tuning.scan_registers_per_run >> (registers - 1).bit_length()
    items = items if items >= VECTOR_LENGTH else 1
    # With one item per thread, a block gets twice the threads, so that its tile is not too small.
    threads = tuning.scan_tile_threads * (2 if items == 1 else 1)
    if length > tuning.scan_tiles_in_one_block * threads * items:
        return ScanPlan(shape, ScanKernel.BLOCK_PER_TILE, threads * items, items, 1, threads)
    threads = round_up(ceil_div(length, items), WARPGROUP)
    while items > VECTOR_LENGTH and threads * items >= 2 * length:
        items //= 2
    return ScanPlan(shape, ScanKernel.BLOCK_PER_TILE, length, items, 1, threads)


def _in_panels(shape: tuple[int, int, int], registers: int, tuning: GpuTuning) -> ScanPlan:
    width = min(WARP, 1 << (shape[2] - 1).bit_length())
    items = max(1, tuning.scan_panel_registers // registers)
    # Halve the threads for wide elements, since each thread stores a total in shared memory.
    threads = tuning.scan_panel_threads // (2 if items == 1 else 1)
    looks_back = LookBack(tuning.longest_pause_ns, tuning.scan_panel_radix)
    tile = threads // width * items
    return ScanPlan(shape, ScanKernel.BLOCK_PER_PANEL, tile, items, width, threads, looks_back)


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
