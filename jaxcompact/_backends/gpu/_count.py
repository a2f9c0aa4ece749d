"""The kernel that packs and counts flags."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.gpu._block import Block
from jaxcompact._backends.gpu._intrinsics import WARPGROUP, Pointer, ballot, barrier, select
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
from jaxcompact._backends.layout import TILE, TILE_WORDS, WORD, tile_total, word_count

_VECTOR = 16  # flags in one load


def tile_count(flags: Array, *, dtype: np.dtype) -> list[Array]:
    *batch, length = flags.shape
    tiling = Tiling.of(math.prod(batch), word_count(length), most_rows=TILE_WORDS)

    def body(
        block: Block,
        flags: Pointer,
        words_out: Pointer,
        counts: Pointer,
        bits: Pointer,
        totals: Pointer,
        ranks: Pointer,
    ) -> None:
        share = tiling.share(block)
        words = _load_words(block, tiling, share, flags, length, bits)
        positions = block.positions(WORDS_PER_THREAD)
        for position, word in zip(positions, words, strict=True):
            (words_out + share.first_word).store(position, word, position < share.words)
        word_ends, total = rank_words(block, words, totals)
        if not tiling.groups_rows:
            counts.store(block.index, total.astype(dtype), block.thread == 0)
            return
        rows = RowRanks(ranks, tiling.row_words)
        rows.publish(block, word_ends)
        barrier()
        for row in positions:
            _, count = rows.span(row, row < share.rows)
            (counts + share.row).store(row, count.astype(dtype), row < share.rows)

    return launch(
        body,
        [flags],
        [((*batch, tiling.row_words), jnp.uint32), ((*batch, tile_total(length)), dtype)],
        name="tile_count",
        blocks=tiling.blocks,
        shared={
            "bits": (TILE // _VECTOR + 2, jnp.uint16),
            "totals": (WARPGROUP // WORD, jnp.int32),
            "ranks": (TILE_WORDS, jnp.int32),
        },
    )


def _load_words(
    block: Block, tiling: Tiling, share: Share, flags: Pointer, length: int, bits: Pointer
) -> list[Array]:
    """The block's words, at `block.positions`. Takes one barrier.

    A row may start at any byte. So the block packs the aligned vectors that cover its flags into
    a string of bits in shared memory, and each thread then cuts its words out of that.
    """
    skipped = wide(share.tile) * TILE
    first = share.row * length + skipped
    count = narrow(wide(share.rows) * length - skipped, TILE)
    aligned = tiling.rows == 1 or tiling.rows_per_block * length % _VECTOR == 0
    skew = jnp.int32(0) if aligned else (first & _VECTOR - 1).astype(jnp.int32)
    _pack_vectors(
        block, flags, first - wide(skew), skew + count, tiling.rows * length, aligned, bits
    )
    barrier()

    words = []
    for position in block.positions(WORDS_PER_THREAD):
        start = position * WORD
        end = count
        if tiling.groups_rows:
            row, column = divide(position, tiling.row_words)
            start, end = row * length + column * WORD, (row + 1) * length
        width = select(position < share.words, jnp.minimum(end - start, WORD), 0)
        whole_parts = aligned and not (tiling.groups_rows and length % _VECTOR)
        words.append(_cut_word(bits, skew + start, width, whole_parts))
    return words


def _pack_vectors(
    block: Block,
    flags: Pointer,
    first: Array,
    count: Array,
    size: int,
    aligned: bool,
    bits: Pointer,
) -> None:
    """Stores 16 bits for each vector that holds one of the `count` flags from `first` on."""
    whole = size - size % _VECTOR
    loadable = jnp.minimum(count, narrow(whole - first, 2 * TILE))
    rounds = TILE // (_VECTOR * block.threads) + (not aligned)
    indices = [block.thread + k * block.threads for k in range(rounds)]
    wanted = [index * _VECTOR < loadable for index in indices]
    # All loads go first, so that they are in flight together.
    vectors = [
        (flags + first).load_vector(i * _VECTOR, w) for i, w in zip(indices, wanted, strict=True)
    ]
    for index, where, vector in zip(indices, wanted, vectors, strict=True):
        bits.store(index, _pack_vector(vector), where)
    if whole < size:  # A vector at the buffer's ragged end would reach past it.
        offset = narrow(whole - first, 2 * TILE)
        mine = (block.thread < size - whole) & (offset < count)
        tail = ballot((flags + whole).load(block.thread, mine) != 0)
        bits.store(offset >> 4, tail, mine & (block.thread == 0))


def _pack_vector(vector: list[Array]) -> Array:
    """One bit for each of 16 bytes, set if the byte is not 0."""
    low, top = jnp.uint32(0x7F7F7F7F), jnp.uint32(0x80808080)
    a, b, c, d = (((word & low) + low | word) & top for word in vector)
    # The product gathers bits 3, 11, 19, 27 and then 7, 15, 23, 31 in its top byte.
    gather = lambda first, second: (first >> 4 | second) * 0x00204081 >> 24
    return gather(a, b) | gather(c, d) << 8


def _cut_word(bits: Pointer, start: Array, width: Array, whole_parts: bool) -> Array:
    """Up to 32 bits from bit `start` on, which is a multiple of 16 if `whole_parts`."""
    index, shift = start >> 4, start & 15
    part = lambda k: bits.load(index + k, (width > 0) & (16 * k < shift + width)).astype(jnp.uint32)
    word = part(0) | part(1) << 16
    if not whole_parts:
        shift_by = shift.astype(jnp.uint32)
        word = word >> shift_by | part(2) << 16 << (16 - shift_by)
    spare = (WORD - jnp.maximum(width, 1)).astype(jnp.uint32)
    return word << spare >> spare
