"""Packs flags in fusions, and lists the set bits with loops that write straight into the result.

A fast pass processes the rows that are dense enough, and a pass of one hit per iteration finishes.
They are separate loops over the rows, since one loop with both would be too large to be native. XLA
doesn't vectorise such short stores, and a vectorised store of a whole word's hits was no faster.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.cpu.loops import for_each_row, read, write
from jaxcompact._compaction.gathering import scatter_by_index
from jaxcompact._compaction.scatter import Scatter, nth_highest_bit
from jaxcompact._compaction.tile_count import WORD, TileCount, count_tiles, pack, reduce_groups
from jaxcompact._core.types import is_true

Progress = tuple[Array, Array, Array]  # (index of a row's next word, hits before it, result array)
# A function (words, row, limit, progress) that stores the indices of one row's hits. It resumes
# from `progress`, writes only slots below `limit`, and returns how far it got.
WriteRow = Callable[[Array, Array, Array, Progress], Progress]

_BITS_OF_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
# Row b lists the positions of the set bits in the byte b, lowest first, and then the clear bits.
_SET_BITS = np.argsort(1 - _BITS_OF_BYTES, axis=1, kind="stable")
_GROUP = 8  # the number of hits that `_by_hits` stores per iteration, in the pass for sparse rows
_DENSE = 9  # From this many hits per word on, `_by_byte` is faster than `_by_hits`.
_FEW_WORDS = 64  # Up to this many words, the one-hit loop takes microseconds, so it runs alone.
_SHORT_ROW = 4  # For rows of up to this many words, a fusion is at least as fast as a loop.


def tile_count(call: TileCount) -> list[Array]:
    """Packs flags into bytes, and those into words.

    XLA fuses whatever computes a mask into the packing. It unrolls a sum of 8 terms, and so
    vectorises it even where it would not vectorise a sum of 32, such as after a concatenation.
    """
    flags = call.flags.as_bytes()
    if call.merged_axes > 1:  # Store the reshaped flags: a fused reshape costs a division per flag.
        flags = lax.optimization_barrier(flags)
    flags = is_true(flags)
    in_bytes = reduce_groups(functools.partial(pack, dtype=jnp.uint8), flags, 8)
    words = reduce_groups(functools.partial(pack, bits_each=8), in_bytes, 4)
    return [words, count_tiles(words, call)]


class Pass(NamedTuple):
    """One loop over the rows of a mask, which stores the indices of their hits."""

    description: str  # what one iteration stores, for `explain`
    write_row: WriteRow
    least_hits_per_word: int  # The pass skips sparser rows, on which the next pass is faster.


def has_short_rows(row_words: int) -> bool:
    return row_words <= _SHORT_ROW


def suits_a_fusion(rows: int, row_words: int, gathers: bool) -> bool:
    # Prefer a loop, which stores its indices, if a small mask gathers values. Otherwise XLA would
    # fuse the search for hits into the gather, and repeat it for each of the many values per index.
    return has_short_rows(row_words) and not (gathers and rows * row_words <= _FEW_WORDS)


def every_pass() -> list[Pass]:
    """The passes in order, from the one for the densest rows to the one that finishes any row."""
    return [
        Pass("a byte's hits", _by_byte, 3),
        Pass(f"{_GROUP} hits", functools.partial(_by_hits, group=_GROUP), 1),
        Pass("one hit", functools.partial(_by_hits, group=1), 0),
    ]


def choose_passes(rows: int, row_words: int, size: int) -> list[Pass]:
    """Each pass adds compile time, so `size` picks the one fast pass that is likely to help."""
    dense, sparse, last = every_pass()
    if rows * row_words <= _FEW_WORDS or size < max(row_words, 2 * WORD):
        return [last]
    return [dense if size >= _DENSE * row_words else sparse, last]


def in_one_fusion(call: Scatter) -> list[Array]:
    return scatter_by_index(lambda fill: find_each_slot(call.counted.words, fill, call.size), call)


def in_loops(passes: Sequence[Pass], call: Scatter) -> list[Array]:
    def with_fill(fill: Array) -> Array:
        with jax.enable_x64(True):
            return find(passes, call.counted.words, call.counted.total, fill, call.size)

    return scatter_by_index(with_fill, call)


def find(passes: Sequence[Pass], words: Array, totals: Array, fill: Array, size: int) -> Array:
    words, totals = words.reshape(fill.size, -1), totals.reshape(-1)
    out = jnp.broadcast_to(fill.reshape(-1, 1), (fill.size, size))
    # A cursor holds the index of its row's next word, and the number of hits before that word. It
    # is unsigned because dynamic_slice then needs no sign extension and no lower clamp.
    cursors = jnp.zeros((fill.size, 2), f"uint{8 * totals.dtype.itemsize}")

    def visit_row(each: Pass, row: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        cursors, out = state
        (position, found), total = read(cursors, row), read(totals, row).astype(row.dtype)
        is_dense_enough = total >= each.least_hits_per_word * words.shape[1]
        limit = jnp.where(is_dense_enough, jnp.minimum(total, size), 0)
        *cursor, out = each.write_row(words, row, limit, (position, found, out))
        return write(cursors, jnp.stack(cursor), row, jnp.zeros_like(row)), out

    for each in passes:
        visit = functools.partial(visit_row, each)
        cursors, out = for_each_row(fill.size, cursors.dtype, visit, (cursors, out))
    return out.reshape(*fill.shape, size)


def _by_byte(words: Array, row: Array, limit: Array, start: Progress) -> Progress:
    """Stores eight candidates for each byte and keeps those that are set: no branch on the data.

    The loop stops 32 hits short of the limit, so later hits overwrite every spare candidate.
    """
    dtype = start[2].dtype
    table = jnp.asarray(_SET_BITS, dtype)

    def write_word(state: Progress) -> Progress:
        position, found, out = state
        word, first = read(words, row, position), (WORD * position).astype(dtype)

        def write_byte(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            found, out = state
            byte = (word >> (8 * k.astype(word.dtype))) & 255
            out = write(out, read(table, byte) + first + 8 * k.astype(dtype), row, found)
            return found + lax.population_count(byte).astype(found.dtype), out

        unroll = dtype.itemsize == 4  # Unroll only for int32: with int64, XLA would interpret it.
        found, out = lax.fori_loop(0, 4, write_byte, (found, out), unroll=unroll)
        return position + 1, found, out

    return lax.while_loop(lambda state: state[1] + WORD <= limit, write_word, start)


def _by_hits(words: Array, row: Array, limit: Array, start: Progress, group: int) -> Progress:
    """Stores `group` hits of a pair of words per iteration. Later hits overwrite spare slots."""
    ones = lambda bits: lax.population_count(bits).astype(limit.dtype)

    def pair_at(position: Array) -> Array:
        # A read past the row's end repeats its last word. That is harmless: `limit` stops the loop.
        low, high = (read(words, row, position + k).astype(jnp.uint64) for k in (0, 1))
        return low | (high << WORD)

    def write_group(state: tuple[Array, ...]) -> tuple[Array, ...]:
        bits, position, found, out = state
        left = ones(bits)

        def write_hit(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            bits, out = state
            # `~bits & (bits - 1)` sets the bits below the lowest hit, so their count is its index.
            hit = (WORD * position + ones(~bits & (bits - 1))).astype(out.dtype)
            return bits & (bits - 1), write(out, hit, row, found + k.astype(found.dtype))

        bits, out = lax.fori_loop(0, group, write_hit, (bits, out), unroll=True)
        position = jnp.where(left <= group, position + 2, position)
        bits = jnp.where(left <= group, pair_at(position), bits)
        return bits, position, found + jnp.minimum(left, group), out

    has_room = lambda state: state[2] + group <= limit
    first: tuple[Array, ...] = pair_at(start[0]), *start
    bits, position, found, out = lax.while_loop(has_room, write_group, first)
    # The next pass restarts the current pair of words, so subtract the hits stored from that pair.
    return position, found - ones(pair_at(position) ^ bits), out


def find_each_slot(words: Array, fill: Array, size: int) -> Array:
    """Each slot searches its row's words for its hit. That repeats work, but in SIMD registers."""
    *batch, length = words.shape
    shape = (*batch, size)
    slot = lax.broadcasted_iota(jnp.uint32, shape, len(batch))
    word_at = lambda k: jnp.broadcast_to(words[..., k : k + 1], shape)

    # A slot moves on to the next word while the words so far have too few hits to reach the slot.
    word, first_bit = word_at(0), jnp.zeros_like(slot)
    end = lax.population_count(word)
    for k in range(1, length):
        beyond = slot >= end
        word = lax.select(beyond, word_at(k), word)
        first_bit = jnp.where(beyond, WORD * k, first_bit)
        end = lax.select(beyond, end + lax.population_count(word), end)

    hits = (first_bit + nth_highest_bit(word, end - slot)).astype(fill.dtype)
    return jnp.where(slot < end, hits, fill[..., None])
