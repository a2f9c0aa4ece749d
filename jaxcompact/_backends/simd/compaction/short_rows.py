"""Scatters and expands rows of a few words, with less setup for each than the general loops.

Every row runs the same instructions, whose loads and stores may run over into the rows that follow.
So a task's last rows are left to the general loops.
"""

import contextlib
from collections.abc import Callable, Iterator

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.compaction.columns import ColumnBuffers
from jaxcompact._backends.simd.compaction.masks import MaskRecord, words_of_row
from jaxcompact._backends.simd.kernel import Task
from jaxcompact._backends.simd.lang import Int, IntLike, Variable

# The most flags in a row that this file's loops handle. Longer rows go to the general scatter and
# expand loops, which are faster from about twice this length.
_MOST_FLAGS = 128

# A function `append(to, row, position, bits)` that stores one vector of results at the index `to`,
# and advances `to` by their number. `bits` holds the row's flags from `position` on.
AppendVector = Callable[[Variable, Int, Int, Int], None]


def scatter_short_rows(
    task: Task, mask: MaskRecord, column: ColumnBuffers, append: AppendVector
) -> None:
    """Scatters the task's leading rows if they are short, and takes them off the task."""
    permutes, size, start = column.permutes, column.record.result_length, Variable(task.start)

    def scatter_rows(flags: IntLike, padding: IntLike) -> None:
        reach = permutes.reach(flags)
        # Stores may reach this far from a row's start, as `size` fill values follow its last hit.
        store_reach = size + reach + permutes.elements
        with _for_each_row(task, mask, column, start, store_reach, reach) as row:
            to = Variable(row * size)
            with _for_each_vector(mask, column, row, flags) as (position, bits):
                append(to, row, position, bits)
            rest, fills = column.result[lang.minimum(to, (row + 1) * size) :], column.fills(row)
            with lang.for_(0, padding, permutes.elements) as offset:
                rest.store(offset, fills)

    with lang.if_((mask.row_flags <= permutes.flags) & (size <= permutes.elements)):
        # A row fits one vector, so pass constant bounds. LLVM then removes both inner loops of
        # `scatter_rows`, and with them half the instructions.
        scatter_rows(permutes.flags, permutes.elements)
    with lang.else_():
        scatter_rows(mask.row_flags, size)
    task.start = start.now()


def expand_short_rows(task: Task, mask: MaskRecord, column: ColumnBuffers) -> None:
    """Expands the task's leading rows if they are short, and takes them off the task."""
    start, record = Variable(task.start), column.record
    reach = column.permutes.reach(mask.row_flags)
    with _for_each_row(task, mask, column, start, reach, reach) as row:
        result, fills = column.result[row * record.result_length :], column.fills(row)
        unread, stop = Variable(row * record.source_length), (row + 1) * record.source_length
        with _for_each_vector(mask, column, row, mask.row_flags) as (position, bits):
            column.permutes.spread(result[position:], bits, column.source, unread, stop, fills)
    task.start = start.now()


@contextlib.contextmanager
def _for_each_row(
    task: Task,
    mask: MaskRecord,
    column: ColumnBuffers,
    start: Variable,
    stores: IntLike,
    loads: IntLike,
) -> Iterator[Int]:
    """Loops over the leading rows that can store and load so many elements. Advances `start`."""
    size, source_length = column.record.result_length, column.record.source_length
    first = task.start // size
    with lang.if_((mask.row_flags <= _MOST_FLAGS) & (first * size == task.start)):
        stop = Variable(task.stop // size - stores // size)
        with lang.if_(source_length > 0):  # A kernel that writes indices has no source to overrun.
            stop.set(lang.minimum(stop, mask.rows - loads // source_length))
        with lang.for_(first, stop) as row:
            yield row
        start.set(lang.maximum(first, stop) * size)


@contextlib.contextmanager
def _for_each_vector(
    mask: MaskRecord, column: ColumnBuffers, row: Int, flags: IntLike
) -> Iterator[tuple[Int, Int]]:
    """Yields each vector's first position, and an `Int` whose lowest bits are its flags."""
    flag_bytes = words_of_row(mask, row).view("uint8")
    with lang.for_(0, flags, column.permutes.flags) as position:
        yield position, flag_bytes[position // 8] >> (position % 8)
