"""A kernel's arguments: the grid, its part, and the range of units to write."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxcompact._backends.simd.code.control import while_
from jaxcompact._backends.simd.code.integers import Int, Variable, minimum
from jaxcompact._backends.simd.code.memory import load
from jaxcompact._backends.simd.records import BUFFERS_OFFSET, FIELD_BYTES, Grid, KernelBuffers, Part


def _load_fields(address: Int, count: int) -> list[Int]:
    return [load(address + FIELD_BYTES * k) for k in range(count)]


def load_grid(address: Int) -> Grid[Int]:
    return Grid(*_load_fields(address, len(Grid._fields)))


def load_part(address: Int) -> Part[Int]:
    buffers = KernelBuffers(*_load_fields(address + BUFFERS_OFFSET, len(KernelBuffers._fields)))
    return Part._make([*_load_fields(address, len(Part._fields) - 1), buffers])


class Span(NamedTuple):
    """The range of a task's units that lies within one row."""

    row: Int
    start: Int
    stop: Int


class Task(NamedTuple):
    grid: Grid[Int]
    part: Part[Int]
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
