"""A compaction kernel's record, and the range of units that it is to write."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxcompact._backends.simd.code.control import while_
from jaxcompact._backends.simd.code.integers import Int, Variable, minimum
from jaxcompact._backends.simd.records import Grid, KernelBuffers, Part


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
