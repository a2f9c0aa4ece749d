"""The kernel that spreads rows over the selected positions.

The block shares its words and their ranks. Each thread then finds the rank of its own positions,
so both the loads and the stores coalesce.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu._columns import MoveKernel, move_columns, tiling_for
from jaxcompact._backends.gpu._intrinsics import barrier, popcount
from jaxcompact._backends.gpu._moves import Move, Source
from jaxcompact._backends.gpu._pointer import Pointer
from jaxcompact._backends.gpu._tiles import divide, narrow, wide
from jaxcompact._backends.layout import WORD, Column, Counted


def expand(counted: Counted, columns: Sequence[Column], *, size: int) -> list[Array]:
    longest = max(column.rows(counted.words.ndim - 1) for column in columns)
    # A block's loads use int32 indices from its first row on.
    tiling = tiling_for(counted, most_rows=jnp.iinfo(jnp.int32).max // longest)

    def body(move: Move, shared_words: Pointer) -> None:
        for position, word in zip(tiling.positions(move.block), move.words, strict=True):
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
            first = wide(move.share.tile) * tiling.tile
            locate = lambda k, where: Source(*rank(k, where))
            move.write(
                first, narrow(size - first, tiling.tile), locate, move.offset(), may_run_out=True
            )

    shared = {"shared_words": (tiling.tile_words, jnp.uint32)}
    return move_columns(MoveKernel("expand", body, tiling, size, shared), counted, columns)
