"""Visits the hits of a mask in order, for each kernel that scatters.

A sparse tile's hits are listed first, and only those are moved. That skips empty words, and doesn't
branch on single flags, which no processor predicts.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.compaction import masks, permutes
from jaxcompact._backends.simd.compaction.chunks import ChunkCounter
from jaxcompact._backends.simd.compaction.columns import ColumnBuffers, ColumnRecord, ElementSize
from jaxcompact._backends.simd.compaction.masks import WORD_PAIR, CountedRow, FlagPacker
from jaxcompact._backends.simd.kernel import Kernel, Task, processor
from jaxcompact._backends.simd.lang import Buffer, Condition, Int, Variable
from jaxcompact._compaction.tile_count import WORD
from jaxcompact._operators.program import Program

_WORDS_PER_CACHE_LINE = 16  # `_list_hits` tests this many words for hits in one vector load.
_BLOCK_WORDS = 128  # the most words per `_list_hits` call: 64 pairs, one per bit of an `Int`
# The unroll factor of the loop that lists the hits in a pair of words (64 flags). With 2% of the
# flags set, only 1 pair in 25 has more hits than this, and needs a second iteration.
_HITS_PER_BRANCH = 3
# `Density.usual_hits` adds this margin to the mean number of hits in a pair of words (64 flags), to
# get a count that at most 2% of a tile's pairs exceed.
_HITS_OVER_MEAN = 8


@dataclasses.dataclass(frozen=True)
class WalkingKernel(Kernel):
    """The fields of every kernel that scatters. A work item is an element of the result."""

    size: ElementSize
    # The dtype of the tiles' hit counts, or None if the mask has not been counted. The kernel then
    # packs the flags itself, and a task must consist of whole rows, unless it `shares_rows`.
    count_dtype: np.dtype | None
    test: Program | None = None  # the predicate that computes the flags, if the kernel packs them
    shares_rows: bool = False  # If so, a work item is one of a `ChunksRecord`'s chunks or padders.


class Density(NamedTuple):
    """So many words have about so many hits."""

    hits: Int
    words: Int

    def is_sparse(self, flags_per_hit: int) -> Condition:
        return self.hits * flags_per_hit < self.words * WORD

    def usual_hits(self) -> Int:
        """A number of hits that few word pairs exceed."""
        return self.hits * 2 // lang.maximum(self.words, 1) + _HITS_OVER_MEAN


class Cursor(NamedTuple):
    """How far a row's mask has been read, and its result written."""

    row: Int
    word: Variable
    to: Variable  # the index in the result for the next hit
    end: Int  # No hit is written at this index or beyond.


class HitWalker(abc.ABC):
    """Visits a task's hits in order. A subclass defines what is written for each."""

    def __init__(self, kernel: WalkingKernel, task: Task) -> None:
        test = task.read_constants(kernel.test) if kernel.test else None
        self.task, self.mask = task, task.read(masks.MaskRecord)
        self._count_dtype, self._packer = kernel.count_dtype, FlagPacker(task, self.mask, test)
        self._chunks = ChunkCounter(task, self.mask, self._packer) if kernel.shares_rows else None
        self.column = ColumnBuffers(kernel.size, task.read(ColumnRecord), self.mask.rows, task.stop)

    @abc.abstractmethod
    def write_hit(self, to: Int, row: Int, position: Int) -> None: ...

    @abc.abstractmethod
    def start_tile(
        self, cursor: Cursor, stop: Int, read: Callable[[int], Int], density: Density
    ) -> None:
        """May append a dense tile's hits, up to the word `stop`. The walk then lists the rest.

        `read(n)` gives the n flags at the cursor.
        """

    def pad(self, start: Int, stop: Int, row: Int) -> None:
        self.column.pad(start, stop, row)

    def list_word_pair(self, offsets: Buffer, count: Variable, bits: Int, first: Int) -> None:
        """Appends `first` plus each hit's position in `bits` to `offsets[:count]`."""
        if processor().has_vbmi2:
            return permutes.compress_positions(offsets, count, bits, first)
        left, to = Variable(bits), Variable(count)
        with lang.while_(lambda: left != 0):
            for _ in range(_HITS_PER_BRANCH):  # Spare iterations store junk after the last hit.
                offsets[to] = first + lang.lowest_bit(left)
                left.set(lang.without_lowest_bit(left))
                to += 1
        count += lang.popcount(bits)

    def write_listed(self, cursor: Cursor, offsets: Buffer, count: Int) -> None:
        """Writes the hits that lie at these offsets from the cursor's word."""
        row, word, to, end = cursor
        with lang.for_(0, written := lang.clamp(end - to, 0, count)) as k:
            self.write_hit(to + k, row, word * WORD + offsets[k])
        to += written

    def run(self) -> None:
        if self._chunks:
            return self._write_chunks(self._chunks)
        with self.task.for_each_row(size := self.column.record.result_length) as (row, start, stop):
            to, end = Variable(row * size + start), row * size + stop
            if self._count_dtype is None:
                self._write_in_one_pass(Cursor(row, Variable(0), to, end))
                hits_end = lang.minimum(to, end)
            else:
                counted = CountedRow.of(self.mask, self._count_dtype, row)
                hits_end = row * size + lang.clamp(counted.total(), start, stop)
                self._write_counted(counted, start, Cursor(row, Variable(0), to, hits_end))
            self.pad(hits_end, end, row)

    def _write_chunks(self, chunks: ChunkCounter) -> None:
        record, size = chunks.record, self.column.record.result_length
        with lang.for_(self.task.start, self.task.stop) as item:
            row_items = record.chunks + record.padders
            row, chunk = item // row_items, item % row_items
            with lang.if_(chunk < record.chunks):
                counted, before, hits = chunks.count(row, chunk)
                self.column.result_stop = end = row * size + lang.minimum(before + hits, size)
                tile = Variable(chunk * record.chunk_tiles)
                word, to = Variable(tile * self.mask.tile_words), Variable(row * size + before)
                self._write_tiles(counted, tile, Cursor(row, word, to, end))
            with lang.else_():
                share = lambda k: row * size + size * (chunk - record.chunks + k) // record.padders
                hits_end = row * size + chunks.hits_before(row, record.chunks)
                self.column.result_stop = share(1)
                self.pad(lang.maximum(share(0), hits_end), share(1), row)

    def _write_counted(self, counted: CountedRow, first_rank: Int, cursor: Cursor) -> None:
        (_, word, to, end), tile = cursor, Variable(0)
        # If an earlier task writes the row's first hits, skip to the hit of rank `first_rank`.
        with lang.if_((first_rank > 0) & (to < end)):
            first_tile, first_word, bits = counted.find(first_rank)
            tile.set(first_tile)
            word.set(first_word)
            self._append_singly(cursor, bits)
        self._write_tiles(counted, tile, cursor)

    def _write_tiles(self, counted: CountedRow, tile: Variable, cursor: Cursor) -> None:
        """Writes hits from the cursor on, which lies in `tile`, until the cursor's end."""
        (_, word, to, end), mask = cursor, self.mask
        read = lambda flags: masks.read_flags(counted.words, word, flags)
        with lang.while_(lambda: (tile < mask.row_tiles) & (to < end)):
            stop = lang.minimum((tile + 1) * mask.tile_words, mask.row_words)
            hits = counted.ends[tile] - counted.hits_before_tile(tile)
            self.start_tile(cursor, stop, read, Density(hits, stop - tile * mask.tile_words))
            with lang.if_(hits > 0):
                self._list_and_append(cursor, stop, counted.words)
            word.set(stop)
            tile += 1

    def _write_in_one_pass(self, cursor: Cursor) -> None:
        """With no counts at hand, it takes each block to be as dense as the one before it."""
        (row, word, to, end), packer, row_words = cursor, self._packer, self.mask.row_words
        block = lang.on_stack(_BLOCK_WORDS, np.uint32)
        # For the first block, guess that the row has as many hits as the result has slots.
        hits = Variable(self.column.record.result_length * _BLOCK_WORDS // row_words)
        read = lambda flags: packer.pack(row, word, flags)
        with lang.while_(lambda: (word < row_words) & (to < end)):
            stop, block_start = lang.minimum(word + _BLOCK_WORDS, row_words), to.now()
            words = block[-word:]  # Offset `block`, so that it is indexed by word within the row.
            density = Density(hits.now(), lang.as_int(_BLOCK_WORDS))
            self.start_tile(cursor, lang.minimum(stop, packer.whole_words), read, density)
            with lang.if_(packer.pack_range(row, word.now(), stop, words) > 0):
                self._list_and_append(cursor, stop, words)
            hits.set(to - block_start)
            word.set(stop)

    def _list_and_append(self, cursor: Cursor, stop: Int, words: Buffer) -> None:
        """Appends all hits up to the word `stop`, and stores nothing beyond them."""
        _, word, to, end = cursor
        offsets = lang.on_stack(_BLOCK_WORDS * WORD + WORD_PAIR, np.uint16)
        with lang.while_(lambda: (word + _WORDS_PER_CACHE_LINE <= stop) & (to < end)):
            length = lang.minimum(stop - word, _BLOCK_WORDS) & -_WORDS_PER_CACHE_LINE
            count = self._list_hits(words[word:].view(np.uint64), length // 2, offsets)
            self.write_listed(cursor, offsets, count)
            word += length
        with lang.while_(lambda: (word < stop) & (to < end)):
            self._append_singly(cursor, words[word])

    def _list_hits(self, pairs: Buffer, length: Int, offsets: Buffer) -> Int:
        """Stores the positions of the hits in `length` word pairs, and returns their number."""
        occupied, count = Variable(0), Variable(0)
        with lang.for_(0, length, lanes := _WORDS_PER_CACHE_LINE // 2) as first:
            occupied |= pairs.load(first, lanes).bitmask() << first
        with lang.while_(lambda: occupied != 0):
            pair = lang.lowest_bit(occupied)
            occupied.set(lang.without_lowest_bit(occupied))
            self.list_word_pair(offsets, count, pairs[pair], pair * WORD_PAIR)
        return count.now()

    def _append_singly(self, cursor: Cursor, bits: Int) -> None:
        """Appends these hits of the cursor's word, and moves on to the next word."""
        (row, word, to, end), left = cursor, Variable(bits)
        with lang.while_(lambda: (left != 0) & (to < end)):
            self.write_hit(to, row, word * WORD + lang.lowest_bit(left))
            to += 1
            left.set(lang.without_lowest_bit(left))
        word += 1
