"""The kernels that pack flags into words, count them tile by tile, and add the counts up."""

import numpy as np

from jaxcompact._backends.simd.code.scalars import (
    Int,
    IntLike,
    Variable,
    as_int,
    copy,
    for_,
    if_,
    low_bits,
    maximum,
    minimum,
    popcount,
    store,
    while_,
    zeros_on_stack,
)
from jaxcompact._backends.simd.code.steps import Emitter
from jaxcompact._backends.simd.code.vectors import (
    as_bits_of_an_int,
    load_components,
    load_scalar,
    parts_of,
)
from jaxcompact._backends.simd.kernels.elements import LONG_WORD
from jaxcompact._backends.simd.kernels.record import RecordReader
from jaxcompact._backends.simd.kernels.task import CountRow, Task, WordRow
from jaxcompact._backends.simd.records import RowScalar
from jaxcompact._compaction.tile_count import WORD


class FlagPacker:
    """Packs the flags of a word's elements. Without a predicate, those are bytes."""

    def __init__(self, task: Task, test: Emitter | None, record: RecordReader) -> None:
        self._test, self._dtypes = test, test.program.arguments if test else [np.dtype(bool)]
        scalars = [record.read(RowScalar) for _ in self._dtypes[1:]]
        self._scalars = [(record.address_of(each.buffer), each.row_step) for each in scalars]
        self._width, self._row_flags = self._dtypes[0].itemsize, task.grid.row_flags
        self._source, self.whole_words = task.buffers.flags, task.grid.row_flags // WORD
        self._source_end = self._address(task.grid.rows, 0)

    def pack(self, row: Int, word: IntLike, flags: int = WORD) -> Int:
        """The buffer must have so many elements from there on."""
        return self._pack_at(self._address(row, word), row, flags)

    def pack_range(self, row: Int, start: Int, stop: Int, words: WordRow) -> Int:
        """Packs a row's words from `start` to `stop`, and returns the number of their hits."""
        word, hits, whole_stop = Variable(start), Variable(0), minimum(stop, self.whole_words)
        with while_(lambda: word + 1 < whole_stop):
            store(words.address(word), bits := self.pack(row, word, LONG_WORD))
            hits += popcount(bits)
            word += 2
        with if_(word < whole_stop):
            words[word] = bits = self.pack(row, word)
            hits += popcount(bits)
            word += 1
        with if_(word < stop):
            words[word] = bits = self._pack_last(row)
            hits += popcount(bits)
        return hits.now()

    def _pack_last(self, row: Int) -> Int:
        """The part of a word that ends a row. At the buffer's end, it packs a padded copy."""
        start = self._address(row, self.whole_words)
        length, address = self._row_flags & (WORD - 1), Variable(start)
        with if_(start + WORD * self._width > self._source_end):
            address.set(zeros_on_stack(WORD * self._width))
            copy(address, start, length * self._width)
        return low_bits(self._pack_at(address, row, WORD), length)

    def _address(self, row: Int, word: IntLike) -> Int:
        return self._source + row * self._row_flags * self._width + word * (WORD * self._width)

    def _pack_at(self, address: Int, row: Int, lanes: int) -> Int:
        values = load_components(address, self._dtypes[0], 1, lanes)
        for (first, row_step), dtype in zip(self._scalars, self._dtypes[1:], strict=True):
            values.append(load_scalar(first + row * row_step, dtype, lanes))
        (flags,) = self._test.emit(dict(enumerate(values)), [0]) if self._test else values
        return as_bits_of_an_int(parts_of(flags)[0])


def tile_count(task: Task, packer: FlagPacker) -> None:
    """The result buffer receives the counts."""
    grid, buffers = task.grid, task.buffers
    task = _count_rows_of_one_word(task, packer)
    with task.each_span() as span:
        words = WordRow.of(grid, buffers.words, span.row)
        counts = CountRow(grid, buffers.result, span.row)
        with for_(span.start, span.stop) as tile:
            stop = minimum((tile + 1) * grid.tile_words, grid.row_words)
            counts[tile] = packer.pack_range(span.row, tile * grid.tile_words, stop, words)


def _count_rows_of_one_word(task: Task, packer: FlagPacker) -> Task:
    """Counts rows of up to one word with less setup per row, and returns the rest of the task."""
    grid = task.grid._replace(row_words=as_int(1), row_tiles=as_int(1))
    start = Variable(task.start)
    with if_(grid.row_flags <= WORD):
        rows_in_a_load = as_int(WORD) // grid.row_flags
        stop = minimum(task.stop, grid.rows - rows_in_a_load)
        with for_(task.start, stop) as row:
            bits = low_bits(packer.pack(row, 0), grid.row_flags)
            WordRow.of(grid, task.buffers.words, row)[0] = bits
            CountRow(grid, task.buffers.result, row)[0] = popcount(bits)
        start.set(maximum(task.start, stop))
    return task._replace(start=start.now())


def sum_counts(task: Task) -> None:
    """Writes the inclusive prefix sums of each row's counts. A unit of the task is a whole row."""
    grid, buffers = task.grid, task.buffers
    with for_(task.start, task.stop) as row:
        counts, ends = (
            CountRow(grid, buffers.source, row),
            CountRow(grid, buffers.result, row),
        )
        total = Variable(0)
        with for_(0, grid.row_tiles) as tile:
            total += counts[tile]
            ends[tile] = total
