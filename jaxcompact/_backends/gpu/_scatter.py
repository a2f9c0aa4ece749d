"""The kernel that writes the selected elements.

Threads list their words' hits in shared memory, in order. The block then walks its output slots
side by side, so that stores coalesce whatever the mask looks like.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.gpu import _tuning
from jaxcompact._backends.gpu._intrinsics import Pointer, as_scalar, barrier, highest_bit, spread
from jaxcompact._backends.gpu._moves import Move, Source, move_columns
from jaxcompact._backends.gpu._tiles import WORDS_PER_THREAD, Tiling, divide, narrow, wide
from jaxcompact._backends.layout import TILE, WORD, Column, ceil_div


def scatter(words: Array, ends: Array, columns: Sequence[Column], *, size: int) -> list[Array]:
    tiling = Tiling.of(
        words.size // words.shape[-1],
        words.shape[-1],
        most_rows=_tuning.SLOTS_PER_BLOCK // size,
        least_blocks=ceil_div(size, _tuning.SLOTS_PER_BLOCK),
    )

    def body(move: Move, hits: Pointer) -> None:
        _list_hits(hits, move.block.positions(WORDS_PER_THREAD), move.words, move.word_ends)
        if tiling.groups_rows:
            move.ranks.publish(move.block, move.word_ends)
        barrier()
        if tiling.groups_rows:
            _write_rows(move, hits)
        else:
            _write_tile(move, hits)
            _write_padding(move, ceil_div(size, tiling.blocks_per_row))

    shared = {"hits": (TILE, jnp.uint16)}
    return move_columns("scatter", body, tiling, words, ends, columns, size, shared)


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
    offset = move.offset()
    kept = jnp.minimum(move.count, narrow(move.size - offset, TILE))
    locate = lambda k, where: Source(hits.load(_cell(k), where), real=True)
    move.write(offset, kept, locate, origin=wide(move.share.tile) * TILE)


def _write_padding(move: Move, slots: int) -> None:
    """Each of a row's blocks pads what is unused of its own `slots` slots."""
    own = wide(move.share.tile) * slots
    first = jnp.maximum(own, move.total())
    count = narrow(jnp.minimum(own + slots, move.size) - first, slots)
    move.write(first, count, lambda k, where: Source(k, real=False))


def _write_rows(move: Move, hits: Pointer) -> None:
    """The outputs of short rows are adjacent, so one sweep writes them all, padding included."""

    def locate(slot: Array, where: Array) -> Source:
        row, k = divide(slot, move.size)
        start, count = move.ranks.span(row, where)
        hit = hits.load(_cell(start + k), where & (k < count))
        return Source(hit - row * (move.ranks.row_words * WORD), k < count, row)

    move.write(wide(0), move.share.rows * move.size, locate)
