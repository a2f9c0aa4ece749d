"""The kernels that list the selected elements, or their positions."""

import abc
from collections.abc import Callable

from jaxcompact._backends.simd.code.scalars import (
    Int,
    Variable,
    if_,
    minimum,
    store,
    while_,
)
from jaxcompact._backends.simd.kernels.elements import CompressingLanes, Elements
from jaxcompact._backends.simd.kernels.short_rows import scatter_short_rows
from jaxcompact._backends.simd.kernels.task import Task
from jaxcompact._backends.simd.kernels.walk import Cursor, Density, HitWalker
from jaxcompact._compaction.tile_count import WORD


class _ColumnWalker(HitWalker):
    """Writes one column. In a dense tile it stores whole vectors for every word."""

    def __init__(self, task: Task, elements: Elements) -> None:
        super().__init__(task, elements)
        lanes, compresses = elements.lanes, elements.processor.compresses
        self.compressing = CompressingLanes(lanes.width) if lanes and compresses else None

    @property
    @abc.abstractmethod
    def thin_flags(self) -> int:
        """With more flags than this for each hit, listing the hits was measured to be faster."""

    @abc.abstractmethod
    def append_step(
        self, to: Variable, row: Int, position: Int, bits: Int, skipped: int = 0
    ) -> None:
        """Appends one vector of results, for the flags from `position + skipped` on."""

    @abc.abstractmethod
    def append_long_word(
        self, to: Variable, row: Int, position: Int, bits: Int, usual_hits: Int
    ) -> None:
        """Appends the results of a long word, on a processor that compresses."""

    def readable_words(self, row: Int) -> Int:
        """The number of a row's words whose steps load nothing out of bounds."""
        return self.task.grid.row_words

    def start_task(self) -> Task:
        if not (lanes := self.elements.lanes):
            return self.task
        return scatter_short_rows(self.task, self.elements, lanes, self.append_step)

    def start_tile(
        self, cursor: Cursor, stop: Int, read: Callable[[int], Int], density: Density
    ) -> None:
        """Goes on while whole steps stay within the source and the task."""
        if not (lanes := self.elements.lanes):
            return
        (row, word, to, end), step_words = cursor, 2 if self.compressing else 1
        with if_(~density.is_thin(self.thin_flags)):
            usual_hits = density.usual_hits()
            last_word = minimum(stop, self.readable_words(row)) - step_words
            last_start = minimum(end - 1, self.elements.task_end - lanes.reach(step_words * WORD))
            with while_(lambda: (word <= last_word) & (to <= last_start)):
                bits = read(step_words * WORD)
                if self.compressing:
                    self.append_long_word(to, row, word * WORD, bits, usual_hits)
                else:
                    position = word * WORD
                    for skipped in lanes.steps_in_word:
                        self.append_step(to, row, position, bits >> skipped, skipped)
                word += step_words


class ScatterIndices(_ColumnWalker):
    @property
    def thin_flags(self) -> int:
        return 512 if self.compressing else 32

    def write_hit(self, to: Int, row: Int, position: Int) -> None:
        assert self.elements.lanes
        store(to, position, self.elements.lanes.width)

    def append_step(
        self, to: Variable, row: Int, position: Int, bits: Int, skipped: int = 0
    ) -> None:
        assert self.elements.lanes
        self.elements.lanes.append_positions(to, bits, position, skipped)

    def append_long_word(
        self, to: Variable, row: Int, position: Int, bits: Int, usual_hits: Int
    ) -> None:
        assert self.compressing
        self.compressing.append_positions(to, bits, position, usual_hits)


class ScatterValues(_ColumnWalker):
    thin_flags = 24

    def append_long_word(
        self, to: Variable, row: Int, position: Int, bits: Int, usual_hits: Int
    ) -> None:
        assert self.compressing
        self.compressing.append_selected(to, bits, self._address(row, position))

    def write_hit(self, to: Int, row: Int, position: Int) -> None:
        in_bounds = minimum(position, self.task.part.source_length - 1)
        self.elements.copy(to, self._address(row, in_bounds))

    def append_step(
        self, to: Variable, row: Int, position: Int, bits: Int, skipped: int = 0
    ) -> None:
        assert self.elements.lanes
        self.elements.lanes.append_selected(to, bits, self._address(row, position + skipped))

    def readable_words(self, row: Int) -> Int:
        assert self.elements.lanes
        word_bytes = WORD * self.elements.lanes.width
        overhang = self.elements.lanes.reach(WORD) - word_bytes
        room = self.elements.source_end - self.elements.source(row)
        return (room - minimum(room, overhang)) // word_bytes

    def _address(self, row: Int, position: Int) -> Int:
        return self.elements.source(row) + position * self.elements.width
