"""The kernels that list the selected elements, or their positions.

A tile's count says how to walk it. A dense tile stores vectors for every word, and a thin one lists
its hits first and moves only those. Neither branches on single flags, which no processor predicts.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxcompact._backends.simd.code.scalars import (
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
from jaxcompact._backends.simd.code.vectors import Numbers, as_bits_of_an_int, load_numbers
from jaxcompact._backends.simd.kernels.coordinates import Coordinate
from jaxcompact._backends.simd.kernels.elements import LONG_WORD, CompressingLanes, Elements
from jaxcompact._backends.simd.kernels.short_rows import scatter_short_rows
from jaxcompact._backends.simd.kernels.task import WORD_BYTES, MaskRow, Span, Task, WordRow
from jaxcompact._backends.simd.kernels.tile_count import FlagPacker
from jaxcompact._compaction.tile_count import WORD

_TESTED_WORDS = 16  # A thin tile is searched for hits a cache line of words at a time,
_BLOCK_WORDS = 128  # and in blocks, each of whose long words has one bit in an integer.
_OFFSET_BYTES = 2  # of a hit's position within its block
_UNCONDITIONAL_HITS = 3  # With 2% of the flags set, only one long word in 25 has more.
# A long word's hits exceed their mean by more than this in at most 2% of a tile's words.
_HITS_OVER_MEAN = 8


class _Cursor(NamedTuple):
    """How far a row's mask has been read, and its result written."""

    row: Int
    word: Variable
    to: Variable
    end: Int  # No hit is written at this address or beyond.


class HitWalker(abc.ABC):
    """Visits a task's hits in order. A subclass defines what is written for each."""

    thin_flags: int  # With more flags for each hit than this, a tile is thin.

    def __init__(self, task: Task, elements: Elements) -> None:
        self.task, self.elements, lanes = task, elements, elements.lanes
        self.compressing = (
            CompressingLanes(lanes.width) if lanes and elements.can_compress else None
        )

    @abc.abstractmethod
    def write_hit(self, to: Int, row: Int, position: Int) -> None: ...

    @abc.abstractmethod
    def append_step(self, to: Variable, row: Int, position: Int, bits: Int) -> None:
        """Appends one vector of results, for the flags from `position` on."""

    @abc.abstractmethod
    def append_long_word(
        self, to: Variable, row: Int, position: Int, bits: Int, usual_hits: Int
    ) -> None:
        """Appends the results of a long word, on a processor that compresses."""

    def readable_words(self, row: Int) -> Int:
        """The number of a row's words whose steps load nothing out of bounds."""
        return self.task.grid.row_words

    def run(self, packer: FlagPacker | None = None) -> None:
        """With a `packer`, the task has whole rows, whose flags have not been counted."""
        task = self.task
        if (lanes := self.elements.lanes) and not packer:
            task = scatter_short_rows(task, self.elements, lanes, self.append_step)
        with task.each_span() as span:
            address = lambda slot: self.elements.result(span.row) + slot * self.elements.width
            to, end = Variable(address(span.start)), address(span.stop)
            if packer:
                self._write_in_one_pass(packer, _Cursor(span.row, Variable(0), to, end))
                hits_end = minimum(to, end)
            else:
                mask = MaskRow(self.task, span.row)
                hits_end = address(clamp(mask.total(), span.start, span.stop))
                self._write_counted(mask, span, _Cursor(span.row, Variable(0), to, hits_end))
            self.elements.pad(hits_end, end, span.row)

    def _write_counted(self, mask: MaskRow, span: Span, cursor: _Cursor) -> None:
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
            self._append_if_dense(cursor, stop, read, hits, stop - tile * grid.tile_words)
            with if_(hits > 0):
                self._append_thin(cursor, stop, mask.words)
            word.set(stop)
            tile += 1

    def _write_in_one_pass(self, packer: FlagPacker, cursor: _Cursor) -> None:
        """Takes each block to be as dense as the one before it. A thin one is packed first."""
        (row, word, to, end), grid = cursor, self.task.grid
        room = room_on_stack(_BLOCK_WORDS * WORD_BYTES)
        hits = Variable(grid.row_units * _BLOCK_WORDS // grid.row_words)  # `size` is a first guess.
        read = lambda flags: packer.pack(row, word, flags)
        with while_(lambda: (word < grid.row_words) & (to < end)):
            stop, block_start = minimum(word + _BLOCK_WORDS, grid.row_words), to.now()
            words = WordRow(room - word * WORD_BYTES)
            whole_stop = minimum(stop, packer.whole_words)
            self._append_if_dense(cursor, whole_stop, read, hits, as_int(_BLOCK_WORDS))
            with if_(packer.pack_range(row, word.now(), stop, words) > 0):
                self._append_thin(cursor, stop, words)
            hits.set((to - block_start) // self.elements.width)
            word.set(stop)

    def _append_if_dense(
        self, cursor: _Cursor, stop: Int, read: Callable[[int], Int], hits: Int, words: Int
    ) -> None:
        """Goes on while whole steps stay within the source and the task.

        `read(n)` gives the n flags at the cursor, and `words` words have about `hits` hits.
        """
        if not (lanes := self.elements.lanes):
            return
        (row, word, to, end), step_words = cursor, 2 if self.compressing else 1
        with if_(hits * self.thin_flags >= words * WORD):
            usual_hits = hits * 2 // maximum(words, 1) + _HITS_OVER_MEAN
            last_word = minimum(stop, self.readable_words(row)) - step_words
            last_start = minimum(end - 1, self.elements.task_end - lanes.reach(step_words * WORD))
            with while_(lambda: (word <= last_word) & (to <= last_start)):
                bits = read(step_words * WORD)
                if self.compressing:
                    self.append_long_word(to, row, word * WORD, bits, usual_hits)
                else:
                    for first in lanes.steps_in_word:
                        self.append_step(to, row, word * WORD + first, bits >> first)
                word += step_words

    def _append_thin(self, cursor: _Cursor, stop: Int, words: WordRow) -> None:
        """Appends all hits up to the word `stop`, and stores nothing beyond them."""
        row, word, to, end = cursor
        offsets = room_on_stack((_BLOCK_WORDS * WORD + LONG_WORD) * _OFFSET_BYTES)
        with while_(lambda: (word + _TESTED_WORDS <= stop) & (to < end)):
            length = minimum(stop - word, _BLOCK_WORDS) & -_TESTED_WORDS
            listed = self._list_hits(words.address(word), length, offsets)
            next_offset = Variable(offsets)
            with while_(lambda: (next_offset < listed) & (to < end)):
                self.write_hit(to, row, word * WORD + load(next_offset, _OFFSET_BYTES))
                next_offset += _OFFSET_BYTES
                to += self.elements.width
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
            bits, first = load(block + number * 8), number * LONG_WORD
            if self.elements.can_compress:
                CompressingLanes(_OFFSET_BYTES).append_positions(to, bits, first, lambda x: x)
            else:
                _append_set_bits(to, bits, first)
        return to.now()

    def _append_singly(self, cursor: _Cursor, bits: Int) -> None:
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
            store(slot, first + lowest_bit(left), _OFFSET_BYTES)
            left.set(without_lowest_bit(left))
            slot += _OFFSET_BYTES
    to += popcount(bits) * _OFFSET_BYTES


class ScatterIndices(HitWalker):
    """Writes flat positions, or else their coordinates along one axis."""

    def __init__(self, task: Task, elements: Elements, axis: Coordinate | None = None) -> None:
        super().__init__(task, elements)
        self._axis = axis
        self.thin_flags = 128 if self.compressing else 32

    def write_hit(self, to: Int, row: Int, position: Int) -> None:
        assert self.elements.lanes
        index = self._axis.of_position(position) if self._axis else position
        store(to, index, self.elements.lanes.width)

    def append_step(self, to: Variable, row: Int, position: Int, bits: Int) -> None:
        assert self.elements.lanes
        self.elements.lanes.append_positions(to, bits, position, self._convert)

    def append_long_word(
        self, to: Variable, row: Int, position: Int, bits: Int, usual_hits: Int
    ) -> None:
        assert self.compressing
        self.compressing.append_positions(to, bits, position, self._convert, usual_hits)

    def _convert(self, positions: Numbers) -> Numbers:
        return self._axis.of_positions(positions) if self._axis else positions


class ScatterValues(HitWalker):
    thin_flags = 24

    def append_long_word(
        self, to: Variable, row: Int, position: Int, bits: Int, usual_hits: Int
    ) -> None:
        assert self.compressing
        self.compressing.append_selected(to, bits, self._address(row, position))

    def write_hit(self, to: Int, row: Int, position: Int) -> None:
        in_bounds = minimum(position, self.task.part.source_length - 1)
        self.elements.copy(to, self._address(row, in_bounds))

    def append_step(self, to: Variable, row: Int, position: Int, bits: Int) -> None:
        assert self.elements.lanes
        self.elements.lanes.append_selected(to, bits, self._address(row, position))

    def readable_words(self, row: Int) -> Int:
        assert self.elements.lanes
        word_bytes = WORD * self.elements.lanes.width
        overhang = self.elements.lanes.reach(WORD) - word_bytes
        room = self.elements.source_end - self.elements.source(row)
        return (room - minimum(room, overhang)) // word_bytes

    def _address(self, row: Int, position: Int) -> Int:
        return self.elements.source(row) + position * self.elements.width
