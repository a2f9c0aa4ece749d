"""The kernel that writes the selected elements.

Threads list their words' hits in shared memory, in order. The block then walks its output slots
side by side, so that stores coalesce whatever the mask looks like.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.gpu import _tuning
from jaxcompact._backends.gpu._columns import MoveKernel, move_columns, tiling_for
from jaxcompact._backends.gpu._intrinsics import as_scalar, barrier, highest_bit
from jaxcompact._backends.gpu._mlir import spread
from jaxcompact._backends.gpu._moves import Move, Source
from jaxcompact._backends.gpu._pointer import Pointer
from jaxcompact._backends.gpu._tiles import divide, narrow, wide
from jaxcompact._backends.layout import WORD, Column, Counted, ceil_div


def scatter(counted: Counted, columns: Sequence[Column], *, size: int, total: bool) -> list[Array]:
    slots = _tuning.SLOTS_PER_BLOCK
    tiling = tiling_for(counted, most_rows=slots // size, least_blocks=ceil_div(size, slots))
    kernel = MoveKernel("scatter", _scatter, tiling, size, {"hits": (tiling.tile, jnp.uint16)})
    return move_columns(kernel, counted, columns, total)


def _scatter(move: Move, hits: Pointer) -> None:
    _list_hits(hits, move.tiling.positions(move.block), move.words, move.word_ends)
    if move.tiling.groups_rows:
        move.ranks.publish(move.block, move.word_ends)
    barrier()
    if move.tiling.groups_rows:
        _write_rows(move, hits)
    else:
        _write_tile(move, hits)


def _cell(rank: Array) -> Array:
    """Where a hit is listed. Unshuffled, a full mask would put 16 lanes on one bank."""
    return rank ^ (rank >> 5 & 62)


def _list_hits(
    hits: Pointer, positions: Sequence[Array], words: Sequence[Array], word_ends: Sequence[Array]
) -> None:
    """Lists each set bit's position among the block's words, by rank."""
    for position, word, end in zip(positions, words, word_ends, strict=True):

        def step(state: tuple[Array, Array], first: Array = position * WORD) -> tuple[Array, Array]:
            word, rank = spread(state[0]), state[1] - 1
            bit = highest_bit(word)
            hits.store(_cell(rank), first + bit)
            return as_scalar(word ^ jnp.uint32(1) << bit.astype(jnp.uint32)), rank

        lax.while_loop(lambda state: state[0] != 0, step, (as_scalar(word), end))


def _write_tile(move: Move, hits: Pointer) -> None:
    tiling, offset = move.tiling, move.offset()
    count, origin = as_scalar(move.count), wide(move.share.tile) * tiling.tile
    kept = jnp.minimum(count, narrow(move.size - offset, tiling.tile))
    move.write(offset, kept, lambda k, where: Source(hits.load(_cell(k), where), real=True), origin)

    # Each flag that is not set leaves one slot unused, counting down from the row's length. So a
    # tile knows its share of the padding without knowing the total.
    length, unset = tiling.row_words * WORD, move.share.words * WORD - count
    _pad(move, length - (origin - offset) - wide(unset), unset)
    if move.size > length:
        slots = ceil_div(move.size - length, tiling.blocks_per_row)
        _pad(move, length + wide(move.share.tile) * slots, jnp.int32(slots))


def _pad(move: Move, first: Array, slots: Array) -> None:
    count = jnp.minimum(slots, narrow(move.size - first, jnp.iinfo(jnp.int32).max))
    move.write(first, count, lambda k, where: Source(k, real=False))


def _write_rows(move: Move, hits: Pointer) -> None:
    """The outputs of short rows are adjacent, so one sweep writes them all, padding included."""

    def locate(slot: Array, where: Array) -> Source:
        row, k = divide(slot, move.size)
        start, count = move.ranks.span(row, where)
        hit = hits.load(_cell(start + k), where & (k < count))
        return Source(hit - row * (move.ranks.row_words * WORD), k < count, row)

    move.write(wide(0), move.share.rows * move.size, locate)
