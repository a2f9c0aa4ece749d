"""The kernels that list the selected elements or their positions, and the inverse, expand."""

import abc
import contextlib
from collections.abc import Callable, Iterator

from jaxcompact._backends.simd.code.scalars import (
    Condition,
    Int,
    IntLike,
    Variable,
    as_int,
    clamp,
    for_,
    if_,
    if_else,
    lowest_bit,
    maximum,
    minimum,
    select,
    store,
    while_,
    without_lowest_bit,
)
from jaxcompact._backends.simd.kernels.elements import Elements, Lanes
from jaxcompact._backends.simd.kernels.task import MaskRow, Span, Task
from jaxcompact._compaction.tile_count import WORD

_MOST_FLAGS = 128  # From about twice as many on, the general kernel's unrolled words are faster.

# (output address, row, position of the step's first flag, flags from that position on)
AppendStep = Callable[[Variable, Int, Int, Int], None]

# With more words per hit than this, skipping the empty words beats storing vectors for every word.
_WORDS_PER_HIT = 4


def scatter_short_rows(task: Task, elements: Elements, lanes: Lanes, append: AppendStep) -> Task:
    """Scatters the task's leading short rows, and returns the rest of the task.

    Setup would dominate the general kernel's time there. Here every row runs the same steps, which
    may run over into the rows that follow. So a task's last rows are left to the general kernel.
    """
    grid, start = task.grid, Variable(task.start)
    row_bytes = grid.row_units * lanes.width

    def scatter_rows(flags: IntLike, padding_bytes: IntLike) -> None:
        reach = lanes.reach(flags)
        # The padding is as long as a row, and starts after the hits.
        with _each_row(task, elements, start, row_bytes + reach + lanes.vector_bytes, reach) as row:
            result = elements.result(row)
            to = Variable(result)
            with _each_step(task, lanes, row, flags) as (position, bits):
                append(to, row, position, bits)
            padding, fills = minimum(to, result + row_bytes), elements.fills(row)
            with for_(0, padding_bytes, lanes.vector_bytes) as offset:
                fills.store(padding + offset)

    fits_a_vector = (grid.row_flags <= lanes.step_flags) & (row_bytes <= lanes.vector_bytes)
    with if_else(fits_a_vector) as (one_vector, several):
        with one_vector:  # Constant bounds remove both inner loops, and half the instructions.
            scatter_rows(lanes.step_flags, lanes.vector_bytes)
        with several:
            scatter_rows(grid.row_flags, row_bytes)
    return task._replace(start=start.now())


def expand_short_rows(task: Task, elements: Elements, lanes: Lanes) -> Task:
    """Expands the task's leading short rows, and returns the rest of the task."""
    start, reach = Variable(task.start), lanes.reach(task.grid.row_flags)
    with _each_row(task, elements, start, reach, reach) as row:
        result, fills = elements.result(row), elements.fills(row)
        source, source_end = Variable(elements.source(row)), elements.source(row + 1)
        with _each_step(task, lanes, row, task.grid.row_flags) as (position, bits):
            lanes.spread(result + position * lanes.width, bits, source, source_end, fills)
    return task._replace(start=start.now())


@contextlib.contextmanager
def _each_row(
    task: Task, elements: Elements, start: Variable, store_reach: IntLike, load_reach: IntLike
) -> Iterator[Int]:
    """Loops over the leading rows that have room for both reaches, and moves `start` past them."""
    grid, source_length = task.grid, task.part.source_length
    rows_in = lambda reach, length: as_int(reach) // (length * elements.width)
    first = task.start // grid.row_units
    with if_((grid.row_flags <= _MOST_FLAGS) & (first * grid.row_units == task.start)):
        stop = Variable(task.stop // grid.row_units - rows_in(store_reach, grid.row_units))
        with if_(source_length > 0):  # The kernel for indices has no source.
            stop.set(minimum(stop, grid.rows - rows_in(load_reach, source_length)))
        with for_(first, stop) as row:
            yield row
        start.set(maximum(first, stop) * grid.row_units)


@contextlib.contextmanager
def _each_step(task: Task, lanes: Lanes, row: Int, flags: IntLike) -> Iterator[tuple[Int, Int]]:
    """Loops over a row's steps. Yields each step's first position, and the flags from there on."""
    words = MaskRow(task, row).words
    with for_(0, flags, lanes.step_flags) as position:
        yield position, words[position // WORD] >> (position & (WORD - 1))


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


def expand(task: Task, elements: Elements) -> None:
    if lanes := elements.lanes:
        task = expand_short_rows(task, elements, lanes)
    with task.each_span() as span:
        _SpanWriter(task, elements, span).run()


class _SpanWriter:
    def __init__(self, task: Task, elements: Elements, span: Span) -> None:
        self.elements, self.span, self.mask = elements, span, MaskRow(task, span.row)
        self.position = Variable(span.start)
        # The address of the next element to read. The row's elements may run out before its hits.
        self.source = Variable(elements.source(span.row))
        self.row_end = elements.source(span.row + 1)
        with if_(span.start > 0):
            taken = clamp(self.mask.hits_before(span.start), 0, task.part.source_length)
            self.source += taken * elements.width

    def run(self) -> None:
        with while_(self._has_more):
            if lanes := self.elements.lanes:
                with if_((self.position & (WORD - 1)) == 0):
                    self._write_by_vectors(lanes)
            with if_(self._has_more()):
                self._write_rest_of_word()
        start, end = self._address(self.position), self._address(self.span.stop)
        self.elements.pad(start, end, self.span.row)

    def _has_more(self) -> Condition:
        return (self.position < self.span.stop) & (self.source < self.row_end)

    def _address(self, position: Int) -> Int:
        return self.elements.result(self.span.row) + position * self.elements.width

    def _bits(self) -> Int:
        return self.mask.words[self.position // WORD]

    def _write_by_vectors(self, lanes: Lanes) -> None:
        """Expands whole words, for as long as the task has room and the row has elements."""
        elements, reach = self.elements, lanes.reach(WORD)
        last_start = minimum(self._address(self.span.stop) - 1, elements.task_end - reach)
        last_source = minimum(self.row_end - 1, elements.source_end - reach)
        fills = elements.fills(self.span.row)
        has_room = lambda: self._address(self.position) <= last_start
        with while_(lambda: has_room() & (self.source <= last_source)):
            bits = self._bits()
            for first in lanes.steps_in_word:
                to = self._address(self.position + first)
                lanes.spread(to, bits >> first, self.source, self.row_end, fills)
            self.position += WORD

    def _write_rest_of_word(self) -> None:
        elements, offset = self.elements, self.position & (WORD - 1)
        stop = minimum(self.position - offset + WORD, self.span.stop)
        bits, fill = Variable(self._bits() >> offset), elements.fill(self.span.row)
        with for_(self.position, stop) as position:
            takes_one = ((bits & 1) != 0) & (self.source < self.row_end)
            elements.copy(self._address(position), select(takes_one, self.source, fill))
            self.source += select(takes_one, elements.width, 0)
            bits.set(bits >> 1)
        self.position.set(stop)
