"""The kernel that spreads rows over the selected positions.

The block shares its words and their ranks. Each thread then finds the rank of its own positions,
so both the loads and the stores coalesce.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu._intrinsics import Pointer, barrier, popcount
from jaxcompact._backends.gpu._moves import Move, Source, move_columns
from jaxcompact._backends.gpu._tiles import WORDS_PER_THREAD, Tiling, divide, narrow, wide
from jaxcompact._backends.layout import TILE, TILE_WORDS, WORD, Column


def expand(words: Array, ends: Array, columns: Sequence[Column], *, size: int) -> list[Array]:
    longest = max(column.rows(words.ndim - 1) for column in columns)
    # A block's loads use int32 indices from its first row on.
    most_rows = jnp.iinfo(jnp.int32).max // longest
    tiling = Tiling.of(words.size // words.shape[-1], words.shape[-1], most_rows)

    def body(move: Move, shared_words: Pointer) -> None:
        for position, word in zip(move.block.positions(WORDS_PER_THREAD), move.words, strict=True):
            shared_words.store(position, word)
        move.ranks.publish(move.block, move.word_ends)
        barrier()

        def rank(bit: Array, where: Array) -> tuple[Array, Array]:
            """The number of the block's hits before this bit, and whether it is set."""
            from_here = shared_words.load(bit >> 5, where) >> (bit & 31).astype(jnp.uint32)
            return move.ranks.ranks.load(bit >> 5, where) - popcount(from_here), from_here & 1 != 0

        def locate_in_rows(slot: Array, where: Array) -> Source:
            row, k = divide(slot, size)
            before, selected = rank(row * (tiling.row_words * WORD) + k, where)
            return Source(before - move.ranks.start(row, where), selected, row)

        if tiling.groups_rows:
            move.write(wide(0), move.share.rows * size, locate_in_rows, may_run_out=True)
        else:
            first = wide(move.share.tile) * TILE
            locate = lambda k, where: Source(*rank(k, where))
            move.write(first, narrow(size - first, TILE), locate, move.offset(), may_run_out=True)

    shared = {"shared_words": (TILE_WORDS, jnp.uint32)}
    return move_columns("expand", body, tiling, words, ends, columns, size, shared)
