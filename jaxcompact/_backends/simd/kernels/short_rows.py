"""Scatters and expands rows of a few words, with less setup for each than the general kernels."""

import contextlib
from collections.abc import Callable, Iterator

from jaxcompact._backends.simd.code.scalars import (
    Int,
    IntLike,
    Variable,
    as_int,
    for_,
    if_,
    if_else,
    maximum,
    minimum,
)
from jaxcompact._backends.simd.kernels.elements import Elements, Lanes
from jaxcompact._backends.simd.kernels.task import MaskRow, Task
from jaxcompact._compaction.tile_count import WORD

_MOST_FLAGS = 128  # From about twice as many on, the general kernel's unrolled words are faster.

# (output address, row, position of the step's first flag, flags from that position on)
AppendStep = Callable[[Variable, Int, Int, Int], None]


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
