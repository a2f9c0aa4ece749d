"""The kernel that packs flags into words, and counts them tile by tile."""

from jaxcompact._backends.masks import WORD
from jaxcompact._backends.simd.code.control import for_, if_, if_else
from jaxcompact._backends.simd.code.integers import (
    Int,
    Variable,
    as_int,
    low_bits,
    maximum,
    minimum,
    popcount,
)
from jaxcompact._backends.simd.code.memory import load
from jaxcompact._backends.simd.code.vectors import Vector
from jaxcompact._backends.simd.kernels.mask_rows import CountRow, WordRow
from jaxcompact._backends.simd.kernels.task import Task


def tile_count(task: Task) -> None:
    """The source buffer holds a byte for each flag, and the result buffer receives the counts."""
    grid, part = task.grid, task.part
    task = _count_rows_of_one_word(task)
    whole_words, source_end = (
        grid.row_flags // WORD,
        part.buffers.source + grid.rows * grid.row_flags,
    )
    with task.each_span() as span:
        flags = part.buffers.source + span.row * grid.row_flags
        words, counts = (
            WordRow(grid, part.buffers.words, span.row),
            CountRow(grid, part.buffers.result, span.row),
        )
        with for_(span.start, span.stop) as tile:
            hits, tile_stop = Variable(0), (tile + 1) * grid.tile_words
            with for_(tile * grid.tile_words, minimum(tile_stop, whole_words)) as word:
                words[word] = bits = _pack(flags + word * WORD)
                hits += popcount(bits)
            with if_(whole_words < minimum(tile_stop, grid.row_words)):
                rest, length = flags + whole_words * WORD, grid.row_flags & (WORD - 1)
                words[whole_words] = bits = _pack_fewer(rest, length, source_end)
                hits += popcount(bits)
            counts[tile] = hits


def _count_rows_of_one_word(task: Task) -> Task:
    """Counts rows of up to one word with less setup per row, and returns the rest of the task."""
    grid = task.grid._replace(row_words=as_int(1), row_tiles=as_int(1))
    part, start = task.part, Variable(task.start)
    with if_(grid.row_flags <= WORD):
        rows_in_a_load = as_int(WORD) // grid.row_flags
        stop = minimum(task.stop, grid.rows - rows_in_a_load)
        with for_(task.start, stop) as row:
            bits = low_bits(_pack(part.buffers.source + row * grid.row_flags), grid.row_flags)
            WordRow(grid, part.buffers.words, row)[0] = bits
            CountRow(grid, part.buffers.result, row)[0] = popcount(bits)
        start.set(maximum(task.start, stop))
    return task._replace(start=start.now())


def _pack(flags: Int) -> Int:
    return Vector.load(flags, WORD, 1).nonzero_lanes()


def _pack_fewer(flags: Int, length: Int, buffer_end: Int) -> Int:
    bits = Variable(0)
    with if_else(flags + WORD <= buffer_end) as (has_room, at_the_end):
        with has_room:
            bits.set(low_bits(_pack(flags), length))
        with at_the_end, for_(0, length) as k:
            bits.set(bits | (minimum(load(flags + k, 1), 1) << k))
    return bits.now()
