"""Walks the hits of a mask in order, for each kernel that scatters.

A thin tile's hits are listed first, and only those are moved. That skips empty words, and doesn't
branch on single flags, which no processor predicts.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxcompact._backends.simd.code.scalars import (
    Condition,
    Int,
    Variable,
    as_int,
    clamp,
    for_,
    if_,
    load,
    lowest_bit,
    maximum,
    minimum,
    popcount,
    room_on_stack,
    store,
    while_,
    without_lowest_bit,
)
from jaxcompact._backends.simd.code.vectors import as_bits_of_an_int, load_numbers
from jaxcompact._backends.simd.kernels.elements import LONG_WORD, CompressingLanes, Elements
from jaxcompact._backends.simd.kernels.task import WORD_BYTES, MaskRow, Span, Task, WordRow
from jaxcompact._backends.simd.kernels.tile_count import FlagPacker
from jaxcompact._compaction.tile_count import WORD

_TESTED_WORDS = 16  # A thin tile is searched for hits a cache line of words at a time,
_BLOCK_WORDS = 128  # and in blocks, each of whose long words has one bit in an integer.
OFFSET_BYTES = 2  # of a hit's position within its block
_UNCONDITIONAL_HITS = 3  # With 2% of the flags set, only one long word in 25 has more.
# A long word's hits exceed their mean by more than this in at most 2% of a tile's words.
_HITS_OVER_MEAN = 8


class Density(NamedTuple):
    """So many words have about so many hits."""

    hits: Int
    words: Int

    def is_thin(self, flags_per_hit: int) -> Condition:
        return self.hits * flags_per_hit < self.words * WORD

    def usual_hits(self) -> Int:
        """What few long words exceed."""
        return self.hits * 2 // maximum(self.words, 1) + _HITS_OVER_MEAN


class Cursor(NamedTuple):
    """How far a row's mask has been read, and its result written."""

    row: Int
    word: Variable
    to: Variable
    end: Int  # No hit is written at this address or beyond.


class HitWalker(abc.ABC):
    """Visits a task's hits in order. A subclass defines what is written for each."""

    def __init__(self, task: Task, elements: Elements) -> None:
        self.task, self.elements = task, elements

    @abc.abstractmethod
    def write_hit(self, to: Int, row: Int, position: Int) -> None: ...

    @abc.abstractmethod
    def start_tile(
        self, cursor: Cursor, stop: Int, read: Callable[[int], Int], density: Density
    ) -> None:
        """May append a dense tile's hits, up to the word `stop`. The walk then lists the rest.

        `read(n)` gives the n flags at the cursor.
        """

    def start_task(self) -> Task:
        """May write the leading rows of a counted mask, and returns the rest of the task."""
        return self.task

    def pad(self, start: Int, end: Int, row: Int) -> None:
        self.elements.pad(start, end, row)

    def list_long_word(self, to: Variable, bits: Int, first: Int) -> None:
        """Appends the hits' offsets within their block."""
        if self.elements.processor.compresses:
            CompressingLanes(OFFSET_BYTES).append_positions(to, bits, first)
        else:
            _append_set_bits(to, bits, first)

    def write_listed(self, cursor: Cursor, offsets: Variable, offsets_end: Int) -> None:
        """Writes the hits at these offsets from the cursor's word."""
        row, word, to, end = cursor
        with while_(lambda: (offsets < offsets_end) & (to < end)):
            self.write_hit(to, row, word * WORD + load(offsets, OFFSET_BYTES))
            offsets += OFFSET_BYTES
            to += self.elements.width

    def run(self, packer: FlagPacker | None = None) -> None:
        """With a `packer`, the task has whole rows, whose flags have not been counted."""
        task = self.task if packer else self.start_task()
        with task.each_span() as span:
            address = lambda slot: self.elements.result(span.row) + slot * self.elements.width
            to, end = Variable(address(span.start)), address(span.stop)
            if packer:
                self._write_in_one_pass(packer, Cursor(span.row, Variable(0), to, end))
                hits_end = minimum(to, end)
            else:
                mask = MaskRow(self.task, span.row)
                hits_end = address(clamp(mask.total(), span.start, span.stop))
                self._write_counted(mask, span, Cursor(span.row, Variable(0), to, hits_end))
            self.pad(hits_end, end, span.row)

    def _write_counted(self, mask: MaskRow, span: Span, cursor: Cursor) -> None:
        (_, word, to, end), grid, tile = cursor, self.task.grid, Variable(0)
        with if_((span.start > 0) & (to < end)):  # An earlier task has the row's first hits.
            first_tile, first_word, bits = mask.find(span.start)
            tile.set(first_tile)
            word.set(first_word)
            self._append_singly(cursor, bits)

        read = lambda flags: load(mask.words.address(word), flags // 8)
        with while_(lambda: (tile < grid.row_tiles) & (to < end)):
            stop = minimum((tile + 1) * grid.tile_words, grid.row_words)
            hits = mask.ends[tile] - mask.hits_before_tile(tile)
            self.start_tile(cursor, stop, read, Density(hits, stop - tile * grid.tile_words))
            with if_(hits > 0):
                self._list_and_append(cursor, stop, mask.words)
            word.set(stop)
            tile += 1

    def _write_in_one_pass(self, packer: FlagPacker, cursor: Cursor) -> None:
        """Takes each block to be as dense as the one before it. A thin one is packed first."""
        (row, word, to, end), grid = cursor, self.task.grid
        room = room_on_stack(_BLOCK_WORDS * WORD_BYTES)
        hits = Variable(grid.row_units * _BLOCK_WORDS // grid.row_words)  # `size` is a first guess.
        read = lambda flags: packer.pack(row, word, flags)
        with while_(lambda: (word < grid.row_words) & (to < end)):
            stop, block_start = minimum(word + _BLOCK_WORDS, grid.row_words), to.now()
            words = WordRow(room - word * WORD_BYTES)  # so that the block starts at `room`
            whole_stop = minimum(stop, packer.whole_words)
            self.start_tile(cursor, whole_stop, read, Density(hits.now(), as_int(_BLOCK_WORDS)))
            with if_(packer.pack_range(row, word.now(), stop, words) > 0):
                self._list_and_append(cursor, stop, words)
            hits.set((to - block_start) // self.elements.width)
            word.set(stop)

    def _list_and_append(self, cursor: Cursor, stop: Int, words: WordRow) -> None:
        """Appends all hits up to the word `stop`, and stores nothing beyond them."""
        _, word, to, end = cursor
        offsets = room_on_stack((_BLOCK_WORDS * WORD + LONG_WORD) * OFFSET_BYTES)
        with while_(lambda: (word + _TESTED_WORDS <= stop) & (to < end)):
            length = minimum(stop - word, _BLOCK_WORDS) & -_TESTED_WORDS
            listed = self._list_hits(words.address(word), length, offsets)
            self.write_listed(cursor, Variable(offsets), listed)
            word += length
        with while_(lambda: (word < stop) & (to < end)):
            self._append_singly(cursor, words[word])

    def _list_hits(self, block: Int, words: Int, offsets: Int) -> Int:
        """Stores the positions of a block's hits from `offsets` on, and returns their end."""
        occupied, to = Variable(0), Variable(offsets)
        with for_(0, words // 2, _TESTED_WORDS // 2) as first:
            long_words = load_numbers(block + first * 8, np.uint64, _TESTED_WORDS // 2)
            occupied.set(occupied | as_bits_of_an_int(long_words.astype(bool)) << first)
        with while_(lambda: occupied != 0):
            number = lowest_bit(occupied)
            occupied.set(without_lowest_bit(occupied))
            self.list_long_word(to, load(block + number * 8), number * LONG_WORD)
        return to.now()

    def _append_singly(self, cursor: Cursor, bits: Int) -> None:
        """Appends these hits of the cursor's word, and moves on to the next."""
        (row, word, to, end), left = cursor, Variable(bits)
        with while_(lambda: (left != 0) & (to < end)):
            self.write_hit(to, row, word * WORD + lowest_bit(left))
            to += self.elements.width
            left.set(without_lowest_bit(left))
        word += 1


def _append_set_bits(to: Variable, bits: Int, first: Int) -> None:
    """Stores a few positions for each test. The next word overwrites any that were no hits."""
    left, slot = Variable(bits), Variable(to)
    with while_(lambda: left != 0):
        for _ in range(_UNCONDITIONAL_HITS):
            store(slot, first + lowest_bit(left), OFFSET_BYTES)
            left.set(without_lowest_bit(left))
            slot += OFFSET_BYTES
    to += popcount(bits) * OFFSET_BYTES
