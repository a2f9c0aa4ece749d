"""The kernels that list the selected elements, or their positions.

A tile's count says how to walk it. A dense tile stores vectors for every word, and a thin one lists
its hits first and moves only those. Neither branches on single flags, which no processor predicts.
"""

import abc
from typing import NamedTuple

import numpy as np

from jaxcompact._backends.simd.code.scalars import (
    Int,
    Variable,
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
from jaxcompact._backends.simd.kernels.elements import LONG_WORD, CompressingLanes, Elements, Lanes
from jaxcompact._backends.simd.kernels.short_rows import scatter_short_rows
from jaxcompact._backends.simd.kernels.task import MaskRow, Span, Task
from jaxcompact._compaction.tile_count import WORD

_TESTED_WORDS = 16  # A thin tile is searched for hits a cache line of words at a time,
_BLOCK_WORDS = 128  # and in blocks, each of whose long words has one bit in an integer.
_OFFSET_BYTES = 2  # of a hit's position within its block
_UNCONDITIONAL_HITS = 3  # With 2% of the flags set, only one long word in 25 has more.
# A long word's hits exceed their mean by more than this in at most 2% of a tile's words.
_HITS_OVER_MEAN = 8


class HitWalker(abc.ABC):
    """Visits a task's hits in order. A subclass defines what is written for each."""

    thin_flags: int  # With more flags for each hit than this, a tile is thin.

    def __init__(self, task: Task, elements: Elements) -> None:
        self.task, self.elements, lanes = task, elements, elements.lanes
        self.compressing = (
            CompressingLanes(lanes.width) if lanes and elements.can_compress else None
        )
        self.step_words = 2 if self.compressing else 1  # in one iteration of a dense tile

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

    def run(self) -> None:
        task = self.task
        if lanes := self.elements.lanes:
            task = scatter_short_rows(task, self.elements, lanes, self.append_step)
        with task.each_span() as span:
            mask, result = MaskRow(self.task, span.row), self.elements.result(span.row)
            hits_stop = clamp(mask.total(), span.start, span.stop)
            start, hits_end, end = (
                result + slot * self.elements.width for slot in (span.start, hits_stop, span.stop)
            )
            self._write_hits(mask, span, Variable(start), hits_end)
            self.elements.pad(hits_end, end, span.row)

    def _write_hits(self, mask: MaskRow, span: Span, to: Variable, end: Int) -> None:
        grid, tile, word = self.task.grid, Variable(0), Variable(0)
        with if_((span.start > 0) & (to < end)):  # An earlier task has the row's first hits.
            first_tile, first_word, bits = mask.find(span.start)
            self._append_singly(to, end, span.row, first_word, bits)
            tile.set(first_tile)
            word.set(first_word + 1)

        with while_(lambda: (tile < grid.row_tiles) & (to < end)):
            tile_stop = minimum((tile + 1) * grid.tile_words, grid.row_words)
            hits = mask.ends[tile] - mask.hits_before_tile(tile)
            words = maximum(tile_stop - tile * grid.tile_words, 1)
            cursor = _Cursor(mask, span.row, word, tile_stop, to, end)
            if lanes := self.elements.lanes:
                with if_(hits * self.thin_flags >= words * WORD):
                    self._append_dense(cursor, lanes, hits * 2 // words + _HITS_OVER_MEAN)
            with if_(hits > 0):
                self._append_thin(cursor)
                with while_(lambda: (word < tile_stop) & (to < end)):
                    self._append_singly(to, end, span.row, word.now(), mask.words[word])
                    word += 1
            word.set(tile_stop)
            tile += 1

    def _append_dense(self, cursor: "_Cursor", lanes: Lanes, usual_hits: Int) -> None:
        """Goes on for as long as whole steps stay within the source and the task."""
        mask, row, word, tile_stop, to, end = cursor
        last_word = minimum(tile_stop, self.readable_words(row)) - self.step_words
        reach = lanes.reach(self.step_words * WORD)
        last_start = minimum(end - 1, self.elements.task_end - reach)
        with while_(lambda: (word <= last_word) & (to <= last_start)):
            if self.compressing:
                bits = load(mask.words.address(word))
                self.append_long_word(to, row, word * WORD, bits, usual_hits)
            else:
                bits = mask.words[word]
                for first in lanes.steps_in_word:
                    self.append_step(to, row, word * WORD + first, bits >> first)
            word += self.step_words

    def _append_thin(self, cursor: "_Cursor") -> None:
        """Leaves the last words, if they are too few for a test. It stores nothing beyond a hit."""
        mask, row, word, tile_stop, to, end = cursor
        offsets = room_on_stack((_BLOCK_WORDS * WORD + LONG_WORD) * _OFFSET_BYTES)
        with while_(lambda: (word + _TESTED_WORDS <= tile_stop) & (to < end)):
            words = minimum(tile_stop - word, _BLOCK_WORDS) & -_TESTED_WORDS
            listed = self._list_hits(mask.words.address(word), words, offsets)
            next_offset = Variable(offsets)
            with while_(lambda: (next_offset < listed) & (to < end)):
                self.write_hit(to, row, word * WORD + load(next_offset, _OFFSET_BYTES))
                next_offset += _OFFSET_BYTES
                to += self.elements.width
            word += words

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

    def _append_singly(self, to: Variable, end: Int, row: Int, word: Int, bits: Int) -> None:
        left = Variable(bits)
        with while_(lambda: (left != 0) & (to < end)):
            self.write_hit(to, row, word * WORD + lowest_bit(left))
            to += self.elements.width
            left.set(without_lowest_bit(left))


class _Cursor(NamedTuple):
    """How far a tile has been read, and the result written."""

    mask: MaskRow
    row: Int
    word: Variable
    tile_stop: Int
    to: Variable
    end: Int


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
