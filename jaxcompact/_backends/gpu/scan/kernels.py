"""The five ways in which a block's threads can scan slices."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcompact._backends.gpu.block import warp
from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.lookback import TileOfSlice
from jaxcompact._backends.gpu.block.transpose import Transposer, shared_limbs
from jaxcompact._backends.gpu.scan.runs import Prefix, RunScanner
from jaxcompact._backends.gpu.scan.slices import Piece, Scan, ScanBuffers
from jaxcompact._backends.gpu.scan_plans import ScanKernel, ScanPlan
from jaxcompact._backends.gpu.thread.integers import divide
from jaxcompact._backends.gpu.thread.intrinsics import barrier, rolled_loop, select
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import Combine, Element, leaf_dtype
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP, registers_for


def shared_arrays(plan: ScanPlan, dtypes: Sequence[np.dtype]) -> dict[str, tuple[int, DTypeLike]]:
    """The length and dtype of each of a kernel's shared-memory arrays.

    Each leaf has an array for the totals of the warps or runs, then the carries. `scratch` is for
    the transpose, and for the registers that look-back's warp spills.
    """
    limbs = sum(map(registers_for, dtypes))
    scratch = WARP * (plan.items + 1) * limbs if plan.looks_back else 0
    if plan.kernel is ScanKernel.BLOCK_PER_PANEL:
        totals = plan.threads + plan.pieces_per_block
    elif plan.kernel is ScanKernel.BLOCK_PER_TILE:
        totals = plan.threads // WARP * 2  # a total per warp, then a carry or a vote per warp
        scratch = max(shared_limbs(plan.threads, plan.items), scratch)
    else:
        return {}
    of_leaves = {f"totals_{k}": (totals, leaf_dtype(dtype)) for k, dtype in enumerate(dtypes)}
    return {**of_leaves, "scratch": (scratch, jnp.uint32)}


def _piece(block: Block, scan: Scan, buffers: ScanBuffers, k: Array | int) -> Piece:
    """The block's k-th piece: one tile of one slice."""
    return Piece(scan, buffers, block.index * scan.plan.pieces_per_block + k)


def _rows_in_a_stripe(block: Block, scan: Scan, buffers: ScanBuffers) -> None:
    """Scans rows of up to 32 elements, as many side by side in a warp as fit. Needs no barrier."""
    items = scan.plan.items
    together = WARP // scan.plan.length
    row, position = divide(block.lane, scan.plan.length)
    # Lanes beyond the last whole row get an out-of-range position, so they neither load nor store.
    position += (row >= together).astype(jnp.int32) * WARP
    numbers = ((block.warp * items + k) * together + row for k in range(items))
    pieces = [_piece(block, scan, buffers, number) for number in numbers]
    stripes = [piece.load(position, range(1))[0] for piece in pieces]
    each = lambda combine, xs: [warp.warp_scan(combine, x, position, scan.plan.length) for x in xs]
    for piece, stripe in zip(pieces, _scan_in_warp(scan, each, stripes), strict=True):
        piece.store(position, range(1), [stripe])


def _warp_per_row(block: Block, scan: Scan, buffers: ScanBuffers) -> None:
    """Each warp scans one row, in stripes of 32 elements. Needs no barrier."""
    piece = _piece(block, scan, buffers, block.warp)
    stripes = block.lane, range(0, scan.plan.items * WARP, WARP)
    in_stripes = lambda combine, elements: warp.striped_scan(combine, elements, block.lane)[0]
    piece.store(*stripes, _scan_in_warp(scan, in_stripes, piece.load(*stripes)))


def _scan_in_warp(
    scan: Scan,
    by_shuffles: Callable[[Combine, Sequence[Element]], list[Element]],
    elements: Sequence[Element],
) -> list[Element]:
    """Scans rows within a warp by shuffles, treating each element as a run of length 1."""

    def scan_held(scanner: RunScanner, elements: Sequence[Element]) -> list[Element]:
        totals = [scanner.start([x])[1] for x in elements]
        return list(map(scanner.lower, by_shuffles(scanner.combine_totals, totals)))

    return scan.scanner.scan_whole_rows(scan_held, elements, warp.any_in_warp)


def _block_per_tile(block: Block, scan: Scan, buffers: ScanBuffers, **shared: Pointer) -> None:
    """Scans a row, or a tile of a long row. Costs one barrier, and another to look back or vote."""
    piece = _piece(block, scan, buffers, 0)
    scratch, by_leaf = shared.pop("scratch"), list(shared.values())

    def scan_held(scanner: RunScanner, elements: Sequence[Element]) -> list[Element]:
        run, of_run = scanner.start(elements)
        # For a product, `by_leaf` starts with an extra array for the totals' exponents. Take the
        # arrays from the end, so that a scanner in plain floats skips that extra array.
        carry, totals = piece.carry(), by_leaf[-len(of_run) :]
        before, total = block.exclusive_scan(scanner.combine_totals, of_run, totals)
        piece.store_total(total, block.thread == 0)
        if scan.plan.looks_back:
            carries = [pointer + block.warps for pointer in totals]
            look_back = lambda: block.look_back(scanner.combine_totals, total, piece.at, carries)
            before, *run = block.in_first_warp_with_spill(look_back, [before, *run], scratch)
            barrier()
            carry = Prefix([pointer.load(0) for pointer in carries], spread(piece.tile) > 0)
        return _apply_prefixes(scanner, carry, Prefix(before, block.thread > 0), run)

    transposer = Transposer(block, scan.plan.items, scratch)
    elements = piece.load_run(transposer)
    if scan.plan.has_whole_rows:
        vote = lambda flag: block.any(flag, by_leaf[0] + block.warps)
        piece.store_run(transposer, scan.scanner.scan_whole_rows(scan_held, elements, vote))
    else:
        piece.store_run(transposer, scan_held(scan.scanner, elements))


def _apply_prefixes(
    scanner: RunScanner, carry: Prefix | None, in_tile: Prefix, run: Sequence[Element]
) -> list[Element]:
    """A run's results, given the totals of earlier tiles and of this tile's earlier runs."""
    before, has_before = in_tile
    if carry:
        with_carry = warp.prepend(scanner.combine_totals, carry.total, before, carry.exists)
        before = warp.select_element(has_before, with_carry, carry.total)
        has_before |= carry.exists
    return scanner.finish(Prefix(before, has_before), run)


def _block_per_panel(block: Block, scan: Scan, buffers: ScanBuffers, **shared: Pointer) -> None:
    """Scans one tile of several adjacent slices, with look-back. Costs two barriers.

    Neighbouring threads own neighbouring slices, and each scans one run of its tile.
    """
    plan, width, scratch = scan.plan, scan.plan.pieces_per_block, shared.pop("scratch")
    row_and_tile, panel = divide(block.index, plan.panels)
    run_number, place = divide(block.thread, width)
    column = panel * width + place
    number = select(column < plan.inner, row_and_tile * plan.inner + column, plan.pieces)
    piece, positions = Piece(scan, buffers, number), (run_number * plan.items, range(plan.items))
    run, of_run = scan.scanner.start(piece.load(*positions))
    at = TileOfSlice(*divide(row_and_tile, plan.tiles), column)
    is_leader = run_number == 0  # A slice's first thread scans the totals of that slice's runs.

    def load(index: Array, where: Array) -> Element:
        return [pointer.load(index, where) for pointer in shared.values()]

    def store(index: Array, element: Element, where: Array | bool) -> None:
        for pointer, leaf in zip(shared.values(), element, strict=True):
            pointer.store(index, leaf, where)

    def add_run(earlier: Array, total: Element) -> Element:
        index = (earlier + 1) * width + place
        total = scan.scanner.combine_totals(total, load(index, is_leader))
        store(index, total, is_leader)
        return total

    def look_back() -> None:
        assert block.chain is not None
        rolled_loop(block.threads // width - 1, add_run, load(place, is_leader))
        total = lambda: load(block.threads - width + place, is_leader)
        combine = scan.scanner.combine_totals
        before = block.chain.look_back_by_lane(combine, total, at, is_leader & piece.exists)
        store(block.threads + place, before, is_leader)

    store(block.thread, of_run, True)
    barrier()
    run = block.in_first_warp_with_spill(look_back, run, scratch)
    barrier()
    has_carry = spread(at.tile) > 0
    carry = Prefix(load(block.threads + place, has_carry), has_carry)
    in_tile = Prefix(load(block.thread - width, ~is_leader), ~is_leader)
    piece.store(*positions, _apply_prefixes(scan.scanner, carry, in_tile, run))


def _thread_per_slice(block: Block, scan: Scan, buffers: ScanBuffers) -> None:
    """Neighbouring threads walk neighbouring slices, so their accesses coalesce. No barrier."""
    items = scan.plan.items
    piece = _piece(block, scan, buffers, block.thread)
    dtypes = [*scan.scanner.added_dtypes, *(x.dtype for x in piece.buffers.leaves)]
    zeros = [spread(jnp.zeros((), leaf_dtype(dtype))) for dtype in dtypes]
    start, has_start = piece.carry() or (zeros, False)

    def scan_run(number: Array, carry: Element) -> Element:
        positions = number * items, range(items)
        run, of_run = scan.scanner.start(piece.load(*positions))
        has_carry = spread(number > 0) | has_start
        piece.store(*positions, scan.scanner.finish(Prefix(carry, has_carry), run))
        return warp.prepend(scan.scanner.combine_totals, carry, of_run, has_carry)

    piece.store_total(rolled_loop(scan.plan.tile // items, scan_run, start))


KERNELS: dict[ScanKernel, Callable[..., None]] = {
    ScanKernel.ROWS_IN_A_STRIPE: _rows_in_a_stripe,
    ScanKernel.WARP_PER_ROW: _warp_per_row,
    ScanKernel.BLOCK_PER_TILE: _block_per_tile,
    ScanKernel.BLOCK_PER_PANEL: _block_per_panel,
    ScanKernel.THREAD_PER_SLICE: _thread_per_slice,
}
