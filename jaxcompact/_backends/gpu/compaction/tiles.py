"""Which words of a batch of masks each block owns, and how it ranks their hits."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.warp import add
from jaxcompact._backends.gpu.thread.integers import clamp_to_int32, divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import popcount
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP, WARPGROUP
from jaxcompact._compaction.tile_count import WORD
from jaxcompact._core.types import ceil_div, round_up


@dataclasses.dataclass(frozen=True)
class BlockExtent:
    """One block's share of the masks: a tile of a long row, or several short rows."""

    row: Array  # the index of the first row, as int64
    rows: Array
    tile: Array  # the tile's index in its row
    first_word: Array  # the index of the block's first word in the whole batch, as int64
    words: Array


def held_words(tile: int) -> int:
    """The number of words that a block's threads hold. Those past the tile's end are zero."""
    return round_up(tile // WORD, WARPGROUP)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Either `rows_per_block` or `blocks_per_row` is 1. Blocks past a row's end own no words."""

    rows: int
    row_words: int
    rows_per_block: int
    blocks_per_row: int
    tile_words: int

    @classmethod
    def of(
        cls, shape: tuple[int, ...], tile: int, most_rows: int, least_blocks: int = 1
    ) -> "Tiling":
        """Tiles the words: at most `most_rows` per block, or at least `least_blocks` per row."""
        rows, row_words, tile_words = math.prod(shape[:-1]), shape[-1], tile // WORD
        together = min(rows, most_rows, tile_words // row_words)
        if together > 1:
            return cls(rows, row_words, together, 1, tile_words)
        blocks = max(least_blocks, ceil_div(row_words, tile_words))
        return cls(rows, row_words, 1, blocks, tile_words)

    @property
    def tile(self) -> int:
        return self.tile_words * WORD

    @property
    def tiles(self) -> int:
        """The number of tiles in a row."""
        return ceil_div(self.row_words, self.tile_words)

    @property
    def shared(self) -> dict[str, tuple[int, DTypeLike]]:
        """Shared memory for `rank_words` and `RowRanks`."""
        return {
            "totals": (WARPGROUP // WARP, jnp.int32),
            "ranks": (held_words(self.tile), jnp.int32),
        }

    def positions(self, block: Block) -> list[Array]:
        """The indices of each thread's words within the block's tile."""
        return block.positions(held_words(self.tile) // block.threads)

    @property
    def groups_rows(self) -> bool:
        return self.rows_per_block > 1

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.rows_per_block) * self.blocks_per_row

    def extent(self, block: Block) -> BlockExtent:
        group, tile = divide(block.index, self.blocks_per_row)
        row = to_int64(group) * self.rows_per_block
        rows = clamp_to_int32(self.rows - row, self.rows_per_block)
        skipped = to_int64(tile) * self.tile_words
        words = clamp_to_int32(to_int64(rows) * self.row_words - skipped, self.tile_words)
        return BlockExtent(row, rows, tile, row * self.row_words + skipped, words)


def rank_words(block: Block, words: Sequence[Array], totals: Pointer) -> tuple[list[Array], Array]:
    """Returns the inclusive prefix sums of the words' popcounts, and the block's total."""
    ends, (total,) = block.scan(add, [[popcount(word)] for word in words], [totals])
    return [end for (end,) in ends], total


@dataclasses.dataclass(frozen=True)
class RowRanks:
    """The range of ranks that each of a block's short rows has among the block's hits."""

    ranks: Pointer  # shared memory for a value per word
    row_words: int

    def publish(self, block: Block, word_ends: Sequence[Array]) -> None:
        """Stores the ranks in shared memory. The block needs a barrier before it reads them."""
        for position, end in zip(block.positions(len(word_ends)), word_ends, strict=True):
            self.ranks.store(position, end)

    def start(self, row: Array, where: Array | bool) -> Array:
        """The rank of the row's first hit."""
        return self.ranks.load(row * self.row_words - 1, where & (row > 0))

    def end(self, row: Array, where: Array | bool) -> Array:
        """One past the rank of the row's last hit."""
        return self.ranks.load((row + 1) * self.row_words - 1, where)

    def store_counts(self, rows: Sequence[Array], extent: BlockExtent, counts: Pointer) -> None:
        """Stores the number of hits in each of `rows`, skipping any past the block's last row."""
        for row in rows:
            exists = row < extent.rows
            count = self.end(row, exists) - self.start(row, exists)
            (counts + extent.row).store(row, count.astype(counts.dtype), exists)
