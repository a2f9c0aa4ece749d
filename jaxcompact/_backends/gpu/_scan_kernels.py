"""The four ways in which a block's threads can scan slices."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.gpu._block import Block
from jaxcompact._backends.gpu._intrinsics import WARP, barrier
from jaxcompact._backends.gpu._mlir import spread
from jaxcompact._backends.gpu._pointer import Pointer
from jaxcompact._backends.gpu._slices import Piece, Scan
from jaxcompact._backends.gpu._tiles import divide
from jaxcompact._backends.gpu._warp import Element, prepend, striped_scan, warp_scan

PieceAt = Callable[[Array | int], Piece]  # by its number within the block


def rows_in_a_stripe(block: Block, piece_at: PieceAt, scan: Scan, items: int) -> None:
    """Rows of up to 32 elements, as many side by side in a warp as fit. No barrier."""
    together = WARP // scan.length
    row, position = divide(block.lane, scan.length)
    # The lanes left over get a position past the end, so they neither load nor store.
    position += (row >= together).astype(jnp.int32) * WARP
    pieces = [piece_at((block.warp * items + k) * together + row) for k in range(items)]
    stripes = [piece.load([position])[0] for piece in pieces]
    for piece, stripe in zip(pieces, stripes, strict=True):
        piece.store([position], [warp_scan(scan.combine, stripe, position, scan.length)])


def warp_per_row(block: Block, piece_at: PieceAt, scan: Scan, items: int) -> None:
    """No barrier."""
    piece, positions = piece_at(block.warp), [block.lane + k * WARP for k in range(items)]
    piece.store(positions, striped_scan(scan.combine, piece.load(positions), block.lane)[0])


def block_per_tile(
    block: Block, piece_at: PieceAt, scan: Scan, items: int, *totals: Pointer
) -> None:
    """A row, or a tile of a long row. One barrier, and another if it looks back.

    `totals` has room for each warp's total, and for the carry.
    """
    piece, positions = piece_at(0), block.positions(items)
    elements, carry = piece.load(positions), piece.carry()
    scanned, total = block.scan(scan.combine, elements, totals)
    if block.chain:
        shared = [pointer + block.warps for pointer in totals]
        block.look_back(scan.combine, total, piece.tile, shared, scan.inner)
        barrier()
        carry = [pointer.load(0) for pointer in shared], spread(piece.tile) > 0
    if carry:
        scanned = [prepend(scan.combine, carry[0], element, carry[1]) for element in scanned]
    piece.store(positions, scanned)
    piece.store_total(total, block.thread == 0)


def thread_per_slice(block: Block, piece_at: PieceAt, scan: Scan, items: int) -> None:
    """Neighbouring threads walk neighbouring slices, so their accesses coalesce. No barrier."""
    piece, positions = piece_at(block.thread), [jnp.int32(k) for k in range(items)]
    zeros = [
        spread(jnp.zeros((), f"int{8 * max(4, x.dtype.itemsize)}")) for x in piece.buffers.leaves
    ]
    start, has_start = piece.carry() or (zeros, False)

    def step(number: Array, carry: Element) -> Element:
        # Scanning a few items apart from the carry shortens both the wait and the rounding chain.
        scanned, *rest = ([element] for element in piece.load(positions, number * items))
        for (element,) in rest:
            scanned.append(scan.combine(scanned[-1], element))
        has_carry = spread(number > 0) | has_start
        scanned = [prepend(scan.combine, carry, element, has_carry) for element in scanned]
        piece.store(positions, scanned, number * items)
        return scanned[-1]

    piece.store_total(lax.fori_loop(jnp.int32(0), jnp.int32(scan.tile // items), step, start))
