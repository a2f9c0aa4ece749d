"""The kernel of `expand`, which puts the k-th value at the position of the k-th hit.

The block stores its words and their ranks in shared memory. Each thread then finds the ranks of its
own positions, so both the loads and the stores coalesce.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcompact._backends.gpu.block.launch import Shared
from jaxcompact._backends.gpu.compaction.columns import MoveKernel, move_columns
from jaxcompact._backends.gpu.compaction.ranked_block import RankedBlock, Source
from jaxcompact._backends.gpu.compaction.tiles import held_words
from jaxcompact._backends.gpu.compaction_plans import CompactionPlan
from jaxcompact._backends.gpu.thread.integers import clamp_to_int32, divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import barrier, popcount
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._compaction.scatter import Expand
from jaxcompact._compaction.tile_count import WORD
from jaxcompact._core.types import log2


def expand(plan: CompactionPlan, call: Expand) -> list[Array]:
    longest = max(column.rows(len(call.counted.batch)) for column in call.columns)
    # Limit the rows per block, since a block indexes the values of all its rows with an int32.
    most_rows = jnp.iinfo(jnp.int32).max // longest
    kernel = MoveKernel("expand", _expand, words_to_publish(plan.tile), call.size, most_rows)
    return move_columns(kernel, plan, call.counted, call.columns)


def words_to_publish(tile: int) -> Shared:
    return {"shared_words": (held_words(tile), jnp.uint32)}


def publish_words(ranked: RankedBlock, shared_words: Pointer) -> Callable[..., tuple[Array, Array]]:
    """Shares the block's words, so that any thread can call `rank`. Costs one barrier."""
    for position, word in zip(ranked.tiling.positions(ranked.block), ranked.words, strict=True):
        shared_words.store(position, word)
    ranked.ranks.publish(ranked.block, ranked.word_ends)
    barrier()

    def rank(bit: Array, where: ArrayLike, offset: int = 0) -> tuple[Array, Array]:
        """The number of the block's hits before bit `bit + offset`, and whether that is set.

        `offset` is whole words. Calls that differ only in it share their address arithmetic.
        """
        word = (bit >> log2(WORD)) + offset // WORD
        from_here = shared_words.load(word, where) >> (bit & (WORD - 1)).astype(jnp.uint32)
        return ranked.ranks.ranks.load(word, where) - popcount(from_here), (from_here & 1) != 0

    return rank


def _expand(ranked: RankedBlock, shared_words: Pointer) -> None:
    tiling, size, rank = ranked.tiling, ranked.size, publish_words(ranked, shared_words)

    def locate_in_rows(slot: Array, where: Array) -> Source:
        row, k = divide(slot, size)
        before, selected = rank(row * (tiling.row_words * WORD) + k, where)
        return Source(before - ranked.ranks.start(row, where), selected, row)

    if tiling.groups_rows:
        ranked.write(to_int64(0), ranked.extent.rows * size, locate_in_rows, may_run_out=True)
    else:
        first = to_int64(ranked.extent.tile) * tiling.tile
        locate = lambda k, where: Source(*rank(k, where))
        count = clamp_to_int32(size - first, tiling.tile)
        ranked.write(first, count, locate, ranked.offset(), may_run_out=True)
