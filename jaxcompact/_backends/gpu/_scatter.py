"""The kernel that writes the selected elements.

Threads list their words' hits in shared memory, in order. The block then walks its output slots
side by side, so that stores coalesce whatever the mask looks like.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.gpu import _tuning
from jaxcompact._backends.gpu._block import Block
from jaxcompact._backends.gpu._intrinsics import (
    WARP,
    WARPGROUP,
    Pointer,
    as_scalar,
    barrier,
    highest_bit,
    select,
    spread,
)
from jaxcompact._backends.gpu._launch import launch
from jaxcompact._backends.gpu._tiles import (
    WORDS_PER_THREAD,
    RowRanks,
    Share,
    Tiling,
    divide,
    narrow,
    rank_words,
    wide,
)
from jaxcompact._backends.layout import TILE, TILE_WORDS, WORD, ceil_div


def scatter(words: Array, ends: Array, fill: Array, *, size: int) -> list[Array]:
    tiling = Tiling.of(
        fill.size,
        words.shape[-1],
        most_rows=_tuning.SLOTS_PER_BLOCK // size,
        least_blocks=ceil_div(size, _tuning.SLOTS_PER_BLOCK),
    )
    tiles = ends.shape[-1]

    def body(
        block: Block,
        words: Pointer,
        ends: Pointer,
        fill: Pointer,
        out: Pointer,
        hits: Pointer,
        totals: Pointer,
        extra: Pointer,
    ) -> None:
        share = tiling.share(block)
        positions = block.positions(WORDS_PER_THREAD)
        mine = [(words + share.first_word).load(p, p < share.words) for p in positions]
        if not tiling.groups_rows:
            _fetch_offsets(block, share, ends, tiles, extra)
        word_ends, count = rank_words(block, mine, totals)
        _list_hits(hits, positions, mine, word_ends)
        target = _Target(block, out + share.row * size, fill + share.row, size)
        if tiling.groups_rows:
            rows = RowRanks(extra, tiling.row_words)
            rows.publish(block, word_ends)
            _write_rows(target, share, hits, rows)
        else:
            barrier()
            offset, total = (wide(as_scalar(extra.load(k))) for k in (0, 1))
            _write_tile(target, share, hits, offset, count)
            _write_padding(target, share, total, ceil_div(size, tiling.blocks_per_row))

    return launch(
        body,
        [words, ends, fill.reshape(-1)],
        [((*fill.shape, size), fill.dtype)],
        name="scatter",
        blocks=tiling.blocks,
        shared={
            "hits": (TILE, jnp.uint16),
            "totals": (WARPGROUP // WARP, jnp.int32),
            "extra": (TILE_WORDS, jnp.int32) if tiling.groups_rows else (2, ends.dtype),
        },
    )


@dataclasses.dataclass(frozen=True)
class _Target:
    """The output and the fill, from the block's first row on."""

    block: Block
    out: Pointer
    fill: Pointer
    size: int

    def sweep(self, first: Array, count: Array, value: Callable[[Array, Array], Array]) -> None:
        """Stores `value(k, where)` in slot `first + k`, for each k below `count`."""
        out = self.out + first
        line = _tuning.STORE_ALIGNMENT // out.dtype.itemsize
        skew = (jnp.asarray(out.start) & line - 1).astype(jnp.int32)

        def step(slots: list[Array]) -> None:
            wanted = [(slot >= 0) & (slot < count) for slot in slots]
            values = list(map(value, slots, wanted))
            for slot, v, where in zip(slots, values, wanted, strict=True):
                out.store(slot, v, where)

        self.block.sweep(-skew, count, _tuning.SLOTS_PER_STEP, step)


def _fetch_offsets(block: Block, share: Share, ends: Pointer, tiles: int, offsets: Pointer) -> None:
    """Two threads put the tile's output offset and its row's total in shared memory."""
    index = jnp.minimum(select(block.thread == 0, share.tile, tiles), tiles) - 1
    value = (ends + share.row * tiles).load(index, (block.thread < 2) & (index >= 0))
    offsets.store(block.thread, value, block.thread < 2)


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


def _write_tile(target: _Target, share: Share, hits: Pointer, offset: Array, count: Array) -> None:
    dtype = target.out.dtype
    first = share.tile.astype(dtype) * TILE
    kept = jnp.minimum(count, narrow(target.size - offset, TILE))
    target.sweep(offset, kept, lambda k, where: first + hits.load(_cell(k), where).astype(dtype))


def _write_padding(target: _Target, share: Share, total: Array, slots: int) -> None:
    """Each of a row's blocks pads what is unused of its own `slots` slots."""
    first = jnp.maximum(wide(share.tile) * slots, total)
    count = narrow(jnp.minimum((wide(share.tile) + 1) * slots, target.size) - first, slots)
    fill = target.fill.load(0, count > 0)
    target.sweep(first, count, lambda k, where: fill)


def _write_rows(target: _Target, share: Share, hits: Pointer, rows: RowRanks) -> None:
    """The outputs of short rows are adjacent, so one sweep writes them all, padding included."""

    def value(slot: Array, where: Array) -> Array:
        row, k = divide(slot, target.size)
        start, count = rows.span(row, where)
        index = hits.load(_cell(start + k), where & (k < count)) - row * (rows.row_words * WORD)
        fill = target.fill.load(row, where & (k >= count))
        return select(k < count, index.astype(fill.dtype), fill)

    target.sweep(wide(0), share.rows * target.size, value)
