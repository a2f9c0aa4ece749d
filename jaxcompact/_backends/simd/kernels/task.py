"""A compaction kernel's task: the units that it is to write, and the rows of its mask."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxcompact._backends.simd.code.scalars import (
    Int,
    IntLike,
    Variable,
    for_,
    if_,
    if_else,
    load,
    low_bits,
    minimum,
    popcount,
    store,
    while_,
    without_lowest_bit,
)
from jaxcompact._backends.simd.records import Grid, KernelBuffers, Part
from jaxcompact._compaction.tile_count import WORD

WORD_BYTES = WORD // 8


class Span(NamedTuple):
    """The range of a task's units that lies within one row."""

    row: Int
    start: Int
    stop: Int


class Task(NamedTuple):
    grid: Grid[Int]
    part: Part[Int]
    buffers: KernelBuffers[Int]  # their addresses
    # The task's range of units, numbered in row-major order:
    start: Int
    stop: Int

    @contextlib.contextmanager
    def each_span(self) -> Iterator[Span]:
        row_units = self.grid.row_units
        row = Variable(self.start // row_units)
        start = Variable(self.start - row * row_units)
        with while_(lambda: row * row_units + start < self.stop):
            yield Span(row.now(), start.now(), minimum(self.stop - row * row_units, row_units))
            row += 1
            start.set(0)


class IntegerRow:
    """Integers of 4 or 8 bytes. Branching on their width is cheaper than doubling the kernels."""

    def __init__(self, start: Int, width: Int) -> None:
        self._start, self._width = start, width

    def __getitem__(self, tile: IntLike) -> Int:
        address, count = self._start + self._width * tile, Variable(0)
        with if_else(self._width == 8) as (wide, narrow):
            with wide:
                count.set(load(address, 8))
            with narrow:
                count.set(load(address, 4))
        return count.now()

    def __setitem__(self, tile: IntLike, count: Int) -> None:
        address = self._start + self._width * tile
        with if_else(self._width == 8) as (wide, narrow):
            with wide:
                store(address, count, 8)
            with narrow:
                store(address, count, 4)


class CountRow(IntegerRow):
    """A row's counts or ends."""

    def __init__(self, grid: Grid[Int], buffer: Int, row: Int) -> None:
        super().__init__(buffer + row * (grid.row_tiles * grid.count_bytes), grid.count_bytes)


class WordRow:
    def __init__(self, start: Int) -> None:
        self._start = start

    @classmethod
    def of(cls, grid: Grid[Int], buffer: Int, row: Int) -> "WordRow":
        return cls(buffer + row * (grid.row_words * WORD_BYTES))

    def __getitem__(self, word: IntLike) -> Int:
        return load(self.address(word), WORD_BYTES)

    def __setitem__(self, word: IntLike, bits: Int) -> None:
        store(self.address(word), bits, WORD_BYTES)

    def address(self, word: IntLike) -> Int:
        return self._start + word * WORD_BYTES


class MaskRow:
    """A counted mask's row. A hit is a set flag, and its rank is the number of hits before it."""

    def __init__(self, task: Task, row: Int) -> None:
        self._grid = grid = task.grid
        self.words = WordRow.of(grid, task.buffers.words, row * grid.mask_stride)
        self.ends = CountRow(grid, task.buffers.ends, row * grid.mask_stride)

    def total(self) -> Int:
        return self.ends[self._grid.row_tiles - 1]

    def hits_before_tile(self, tile: Int) -> Int:
        hits = Variable(0)
        with if_(tile > 0):
            hits.set(self.ends[tile - 1])
        return hits.now()

    def hits_before(self, position: Int) -> Int:
        word = position // WORD
        tile = word // self._grid.tile_words
        hits = Variable(self.hits_before_tile(tile))
        with for_(tile * self._grid.tile_words, word) as earlier:
            hits += popcount(self.words[earlier])
        return hits + popcount(low_bits(self.words[word], position & (WORD - 1)))

    def find(self, rank: Int) -> tuple[Int, Int, Int]:
        """The tile and the word of the hit of this rank, and that word's bits from the hit on."""
        tile = self._tile_of(rank)
        word = Variable(tile * self._grid.tile_words)
        bits, hits = Variable(self.words[word]), Variable(self.hits_before_tile(tile))
        with while_(lambda: (hits + popcount(bits) <= rank) & (word + 1 < self._grid.row_words)):
            hits += popcount(bits)
            word += 1
            bits.set(self.words[word])
        with while_(lambda: (hits < rank) & (bits != 0)):
            bits.set(without_lowest_bit(bits))
            hits += 1
        return tile, word.now(), bits.now()

    def _tile_of(self, rank: Int) -> Int:
        """A binary search for the first tile whose end exceeds `rank`."""
        first, last = Variable(0), Variable(self._grid.row_tiles - 1)
        with while_(lambda: first < last):
            middle = (first + last) // 2
            with if_else(self.ends[middle] > rank) as (not_later, later):
                with not_later:
                    last.set(middle)
                with later:
                    first.set(middle + 1)
        return first.now()
