"""The kernels of a scan, which differ in how a block's threads share the slices."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.gpu.block import warp
from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.launch import Shared
from jaxcompact._backends.gpu.block.lookback import TileOfSlice
from jaxcompact._backends.gpu.block.spans import Spans, shared_totals
from jaxcompact._backends.gpu.scan.runs import Prefix, RunScanner
from jaxcompact._backends.gpu.scan.slices import Piece, Scan, ScanBuffers
from jaxcompact._backends.gpu.scan.staging import StagedPiece
from jaxcompact._backends.gpu.scan_plans import ScanKernel, ScanPlan
from jaxcompact._backends.gpu.thread.integers import divide
from jaxcompact._backends.gpu.thread.intrinsics import rolled_loop, select
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import Combine, Element, leaf_dtype
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP


def shared_arrays(plan: ScanPlan, added: Sequence[np.dtype], dtypes: Sequence[np.dtype]) -> Shared:
    """The length and dtype of each of a kernel's shared-memory arrays.

    Each leaf has a staged tile. Each leaf of a total, which has the `added` ones too, has an array
    for `Spans.prefixes`.
    """
    if plan.staging is None:
        return {}
    staged = plan.staging.length * plan.pieces_per_block
    totals = shared_totals(plan.threads, plan.pieces_per_block)
    return {
        "staged": [(staged, leaf_dtype(dtype)) for dtype in dtypes],
        "totals": [(totals, leaf_dtype(dtype)) for dtype in [*added, *dtypes]],
        "votes": (plan.threads // WARP, jnp.uint32),
    }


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


def _block_per_tile(
    block: Block,
    scan: Scan,
    buffers: ScanBuffers,
    staged: Sequence[Pointer],
    totals: Sequence[Pointer],
    votes: Pointer,
) -> None:
    """Scans one tile of a slice, or of several adjacent slices. Costs up to five barriers."""
    plan, width = scan.plan, scan.plan.pieces_per_block

    def locate(block: Block, place: Array | int) -> tuple[Piece, TileOfSlice]:
        row_and_tile, panel = divide(block.index, plan.panels)
        column = panel * width + place
        number = row_and_tile * plan.inner + column
        if plan.inner % width:
            number = select(spread(column) < plan.inner, number, plan.pieces)
        return Piece(scan, buffers, number), TileOfSlice(*divide(row_and_tile, plan.tiles), column)

    if plan.looks_back:
        block = block.in_starting_order(lambda: locate(block, 0)[0].prefetch(block))
    spans = Spans(block, width)
    piece, at = locate(block, spans.place)
    in_shared = StagedPiece(piece, [array + spans.place for array in staged], spans.number)

    def scan_staged(scanner: RunScanner) -> None:
        carry, of_span = piece.carry(), scanner.total_of_span(in_shared.span)
        # For a product, `totals` starts with an extra array for the exponents. Take the arrays from
        # the end, so that a scanner in plain floats skips that extra array.
        combine, own_totals = scanner.combine_totals, totals[-len(of_span) :]
        before, earlier_tiles = spans.prefixes(combine, of_span, own_totals, at, piece.exists)
        if earlier_tiles:
            carry = Prefix(earlier_tiles, spread(at.tile) > 0)
        if piece.outs:
            scanner.finish_span(in_shared.span, carry, Prefix(before, spans.number > 0))
        else:
            piece.store_total(combine(before, of_span), spans.number == block.threads // width - 1)

    in_shared.load()
    if plan.has_whole_rows:
        scan.scanner.scan_whole_rows(
            scan_staged, lambda test: block.any(in_shared.any(test), votes)
        )
    else:
        scan_staged(scan.scanner)
    if piece.outs:
        in_shared.store()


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
    ScanKernel.BLOCK_PER_PANEL: _block_per_tile,
    ScanKernel.THREAD_PER_SLICE: _thread_per_slice,
}
