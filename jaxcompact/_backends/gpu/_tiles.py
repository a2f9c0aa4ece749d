"""Which part of a batch of masks each block owns, and the steps on that part."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcompact._backends.gpu._block import Block
from jaxcompact._backends.gpu._intrinsics import WARPGROUP, Pointer, popcount
from jaxcompact._backends.layout import TILE_WORDS, ceil_div

WORDS_PER_THREAD = TILE_WORDS // WARPGROUP


@dataclasses.dataclass(frozen=True)
class Share:
    """One block's part: a tile of a long row, or several short rows."""

    row: Array  # the first; int64
    rows: Array
    tile: Array  # in its row
    first_word: Array  # in the whole batch; int64
    words: Array


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Either `rows_per_block` or `blocks_per_row` is 1. Blocks past a row's end own no words."""

    rows: int
    row_words: int
    rows_per_block: int
    blocks_per_row: int

    @classmethod
    def of(cls, rows: int, row_words: int, most_rows: int, least_blocks: int = 1) -> "Tiling":
        """Up to `most_rows` rows to a block, or else at least `least_blocks` blocks to a row."""
        together = min(rows, most_rows, TILE_WORDS // row_words)
        if together > 1:
            return cls(rows, row_words, together, 1)
        return cls(rows, row_words, 1, max(least_blocks, ceil_div(row_words, TILE_WORDS)))

    @property
    def groups_rows(self) -> bool:
        return self.rows_per_block > 1

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.rows_per_block) * self.blocks_per_row

    def share(self, block: Block) -> Share:
        group, tile = divide(block.index, self.blocks_per_row)
        row = wide(group) * self.rows_per_block
        rows = narrow(self.rows - row, self.rows_per_block)
        skipped = wide(tile) * TILE_WORDS
        words = narrow(wide(rows) * self.row_words - skipped, TILE_WORDS)
        return Share(row, rows, tile, row * self.row_words + skipped, words)


def wide(x: ArrayLike) -> Array:
    return jnp.asarray(x, jnp.int64)


def narrow(x: Array, most: int) -> Array:
    """`x` clipped to 0..most, as int32."""
    return jnp.minimum(jnp.maximum(x, 0), most).astype(jnp.int32)


def divide(x: Array, divisor: int) -> tuple[Array, Array]:
    """divmod for a non-negative int32, without the cost of signs."""
    quotient = lax.div(x.astype(jnp.uint32), jnp.uint32(divisor)).astype(jnp.int32)
    return quotient, x - quotient * divisor


def rank_words(block: Block, words: Sequence[Array], totals: Pointer) -> tuple[list[Array], Array]:
    """The number of the block's hits up to and including each word, and their total."""
    add = lambda left, right: [left[0] + right[0]]
    ends, (total,) = block.scan(add, [[popcount(word)] for word in words], [totals])
    return [end for (end,) in ends], total


@dataclasses.dataclass(frozen=True)
class RowRanks:
    """Where each of a block's short rows lies among the block's hits."""

    ranks: Pointer  # shared memory for TILE_WORDS values
    row_words: int

    def publish(self, block: Block, word_ends: Sequence[Array]) -> None:
        """A barrier must come between this and any reading."""
        for position, end in zip(block.positions(WORDS_PER_THREAD), word_ends, strict=True):
            self.ranks.store(position, end)

    def start(self, row: Array, where: Array) -> Array:
        """The rank of the row's first hit."""
        return self.ranks.load(row * self.row_words - 1, where & (row > 0))

    def span(self, row: Array, where: Array) -> tuple[Array, Array]:
        """`start`, and the row's number of hits."""
        start = self.start(row, where)
        return start, self.ranks.load((row + 1) * self.row_words - 1, where) - start
