"""The five ways in which a block's threads can scan slices."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcompact._backends.gpu.block import warp
from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.lookback import TileOfSlice
from jaxcompact._backends.gpu.scan.runs import Prefix, RunScanner
from jaxcompact._backends.gpu.scan.slices import Piece, Scan, ScanBuffers
from jaxcompact._backends.gpu.scan.staging import StagedPiece
from jaxcompact._backends.gpu.scan_plans import ScanKernel, ScanPlan
from jaxcompact._backends.gpu.thread.integers import divide
from jaxcompact._backends.gpu.thread.intrinsics import barrier, rolled_loop, select
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import Combine, Element, leaf_dtype
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP


def shared_arrays(
    plan: ScanPlan, added: Sequence[np.dtype], dtypes: Sequence[np.dtype]
) -> dict[str, tuple[int, DTypeLike]]:
    """The length and dtype of each of a kernel's shared-memory arrays.

    Each leaf has a staged tile. Each leaf of a total, which has the `added` ones too, has an array
    for the totals of the warps or spans, and then the carries.
    """
    if plan.staging is None:
        return {}
    if plan.kernel is ScanKernel.BLOCK_PER_PANEL:
        totals = plan.threads + plan.pieces_per_block
    else:
        totals = plan.threads // WARP * 2  # a total per warp, then a carry or a vote per warp
    staged = plan.staging.length * plan.pieces_per_block
    return {
        **{f"staged_{k}": (staged, leaf_dtype(d)) for k, d in enumerate(dtypes)},
        **{f"totals_{k}": (totals, leaf_dtype(d)) for k, d in enumerate([*added, *dtypes])},
    }


def _named(prefix: str, shared: dict[str, Pointer]) -> list[Pointer]:
    return [pointer for name, pointer in shared.items() if name.startswith(prefix)]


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

    held = [list(map(spread, x)) for x in elements]

    def scan_held(scanner: RunScanner) -> list[Element]:
        totals = [scanner.start([x])[1] for x in held]
        return [list(scanner.lower(x)) for x in by_shuffles(scanner.combine_totals, totals)]

    vote = lambda test: warp.any_in_warp(functools.reduce(jnp.logical_or, map(test, held)))
    return scan.scanner.scan_whole_rows(scan_held, vote)


def _block_per_tile(block: Block, scan: Scan, buffers: ScanBuffers, **shared: Pointer) -> None:
    """Scans a row, or a tile of a long row. Costs three barriers, and more to look back or vote."""
    if scan.plan.looks_back:
        block = block.in_starting_order(lambda: _piece(block, scan, buffers, 0).prefetch(block))
    piece, by_leaf = _piece(block, scan, buffers, 0), _named("totals", shared)
    staged = StagedPiece(piece, _named("staged", shared), block.thread)

    def scan_staged(scanner: RunScanner) -> None:
        carry, of_span = piece.carry(), staged.total(scanner)
        # For a product, `by_leaf` starts with an extra array for the totals' exponents. Take the
        # arrays from the end, so that a scanner in plain floats skips that extra array.
        totals = by_leaf[-len(of_span) :]
        before, total = block.exclusive_scan(scanner.combine_totals, of_span, totals)
        piece.store_total(total, block.thread == 0)
        if scan.plan.looks_back:
            carries = [pointer + block.warps for pointer in totals]
            block.look_back(scanner.combine_totals, total, piece.at, carries)
            barrier()
            carry = Prefix([pointer.load(0) for pointer in carries], spread(piece.tile) > 0)
        if piece.outs:
            staged.scan(scanner, carry, before)

    staged.load()
    if scan.plan.has_whole_rows:
        vote = lambda test: block.any(staged.any(test), by_leaf[0] + block.warps)
        scan.scanner.scan_whole_rows(scan_staged, vote)
    else:
        scan_staged(scan.scanner)
    if piece.outs:
        staged.store()


def _block_per_panel(block: Block, scan: Scan, buffers: ScanBuffers, **shared: Pointer) -> None:
    """Scans one tile of several adjacent slices, with any look-back. Costs four barriers.

    Neighbouring threads own neighbouring slices, and each scans one span of its tile.
    """
    plan, width, totals = scan.plan, scan.plan.pieces_per_block, _named("totals", shared)
    span_number, place = divide(block.thread, width)
    is_leader = span_number == 0  # A slice's first thread scans the totals of that slice's spans.

    def locate(block: Block, place: Array | int) -> tuple[Piece, TileOfSlice]:
        row_and_tile, panel = divide(block.index, plan.panels)
        column = spread(panel * width + place)
        number = select(column < plan.inner, row_and_tile * plan.inner + column, plan.pieces)
        return Piece(scan, buffers, number), TileOfSlice(*divide(row_and_tile, plan.tiles), column)

    if plan.looks_back:
        block = block.in_starting_order(lambda: locate(block, 0)[0].prefetch(block))
    piece, at = locate(block, place)
    staged = StagedPiece(piece, [x + place for x in _named("staged", shared)], span_number)

    def load(index: Array, where: Array) -> Element:
        return [pointer.load(index, where) for pointer in totals]

    def store(index: Array, element: Element, where: Array | bool) -> None:
        for pointer, leaf in zip(totals, element, strict=True):
            pointer.store(index, leaf, where)

    def add_span(earlier: Array, total: Element) -> Element:
        index = (earlier + 1) * width + place
        total = scan.scanner.combine_totals(total, load(index, is_leader))
        store(index, total, is_leader)
        return total

    def scan_totals() -> None:
        total = rolled_loop(block.threads // width - 1, add_span, load(place, is_leader))
        if block.chain:
            combine = scan.scanner.combine_totals
            before = block.chain.look_back_by_lane(combine, total, at, is_leader & piece.exists)
            store(block.threads + place, before, is_leader)

    staged.load()
    store(block.thread, staged.total(scan.scanner), True)
    barrier()
    block.in_first_warp(scan_totals)
    barrier()
    has_carry = spread(at.tile) > 0
    carry = Prefix(load(block.threads + place, has_carry), has_carry) if plan.looks_back else None
    staged.scan(scan.scanner, carry, load(block.thread - width, ~is_leader))
    staged.store()


def _thread_per_slice(block: Block, scan: Scan, buffers: ScanBuffers) -> None:
    """Neighbouring threads walk neighbouring slices, so their accesses coalesce. No barrier."""
    items = scan.plan.items
    piece = _piece(block, scan, buffers, block.thread)
    start, has_start = piece.carry() or (piece.blank_total(scan.scanner), False)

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
