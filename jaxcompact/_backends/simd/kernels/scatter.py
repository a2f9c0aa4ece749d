"""The kernels that list the selected elements, or their positions."""

import abc

from jaxcompact._backends.masks import WORD
from jaxcompact._backends.simd.code.control import if_, while_
from jaxcompact._backends.simd.code.integers import (
    Int,
    Variable,
    clamp,
    lowest_bit,
    minimum,
    without_lowest_bit,
)
from jaxcompact._backends.simd.code.memory import store
from jaxcompact._backends.simd.kernels.elements import Elements
from jaxcompact._backends.simd.kernels.mask_rows import MaskRow
from jaxcompact._backends.simd.kernels.short_rows import scatter_short_rows
from jaxcompact._backends.simd.kernels.task import Span, Task

# With more words per hit than this, skipping the empty words beats storing vectors for every word.
_WORDS_PER_HIT = 4


class HitWalker(abc.ABC):
    """Visits a task's hits in order. A subclass defines what is written for each."""

    def __init__(self, task: Task, elements: Elements) -> None:
        self.task, self.elements = task, elements

    @abc.abstractmethod
    def write_hit(self, to: Int, row: Int, position: Int) -> None: ...

    @abc.abstractmethod
    def append_step(self, to: Variable, row: Int, position: Int, bits: Int) -> None:
        """Appends one vector of results, for the flags from `position` on."""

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
            if lanes := self.elements.lanes:
                with if_(hits * _WORDS_PER_HIT >= tile_stop - word):
                    stop = minimum(tile_stop, self.readable_words(span.row))
                    last_start = minimum(end - 1, self.elements.task_end - lanes.reach(WORD))
                    with while_(lambda: (word < stop) & (to <= last_start)):
                        bits = mask.words[word]
                        for first in lanes.steps_in_word:
                            self.append_step(to, span.row, word * WORD + first, bits >> first)
                        word += 1
            with if_(hits > 0), while_(lambda: (word < tile_stop) & (to < end)):
                self._append_singly(to, end, span.row, word.now(), mask.words[word])
                word += 1
            word.set(tile_stop)
            tile += 1

    def _append_singly(self, to: Variable, end: Int, row: Int, word: Int, bits: Int) -> None:
        left = Variable(bits)
        with while_(lambda: (left != 0) & (to < end)):
            self.write_hit(to, row, word * WORD + lowest_bit(left))
            to += self.elements.width
            left.set(without_lowest_bit(left))


class ScatterIndices(HitWalker):
    def write_hit(self, to: Int, row: Int, position: Int) -> None:
        assert self.elements.lanes
        store(to, position, self.elements.lanes.width)

    def append_step(self, to: Variable, row: Int, position: Int, bits: Int) -> None:
        assert self.elements.lanes
        self.elements.lanes.append_positions(to, bits, position)


class ScatterValues(HitWalker):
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
