"""Addresses, copies and pads the elements of one task's column."""

from jaxcompact._backends.simd.catalogue import Kernel
from jaxcompact._backends.simd.code.control import for_, while_
from jaxcompact._backends.simd.code.integers import Int, IntLike, Variable, minimum
from jaxcompact._backends.simd.code.memory import copy, load
from jaxcompact._backends.simd.code.vectors import Vector
from jaxcompact._backends.simd.kernels.lanes import Lanes
from jaxcompact._backends.simd.kernels.task import Task


class Elements:
    def __init__(self, task: Task, kernel: Kernel, register_bytes: int) -> None:
        self._grid, self._part, self._buffers = task.grid, task.part, task.buffers
        self._chunk = kernel.chunk
        self.width: IntLike = kernel.width or task.part.width
        self.lanes = Lanes(kernel.width, register_bytes) if kernel.width else None
        # Stores must stay below the address `task_end`, and loads below `source_end`.
        self.task_end = task.buffers.result + task.stop * self.width
        self.source_end = self.source(task.grid.rows)

    def source(self, row: Int) -> Int:
        return self._buffers.source + row * (self._part.source_length * self.width)

    def result(self, row: Int) -> Int:
        return self._buffers.result + row * (self._grid.row_units * self.width)

    def fill(self, row: Int) -> Int:
        return self._buffers.fill + row * (self._part.fill_stride * self.width)

    def fills(self, row: Int) -> Vector:
        assert self.lanes
        return self.lanes.splat(load(self.fill(row), self.lanes.width))

    def copy(self, to: Int, source: Int) -> None:
        if self._chunk is None:
            copy(to, source, self.width)
            return
        last_chunk = self._part.width - self._chunk
        copy(to, source, self._chunk)
        copy(to + last_chunk, source + last_chunk, self._chunk)

    def pad(self, start: Int, end: Int, row: Int) -> None:
        """Writes the row's fill between two addresses, and perhaps a little beyond."""
        to, fill = Variable(start), self.fill(row)
        if lanes := self.lanes:
            fills = self.fills(row)
            last_start = minimum(end - 1, self.task_end - lanes.vector_bytes)
            with while_(lambda: to <= last_start):
                fills.store(to)
                to += lanes.vector_bytes
        with for_(to, end, self.width) as address:
            self.copy(address, fill)
