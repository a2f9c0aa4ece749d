"""The kernel that puts elements back at the hits of a mask: the inverse of a scatter."""

import dataclasses

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.compaction.columns import ColumnBuffers, ColumnRecord, ElementSize
from jaxcompact._backends.simd.compaction.masks import CountedRow, MaskRecord
from jaxcompact._backends.simd.compaction.short_rows import expand_short_rows
from jaxcompact._backends.simd.kernel import Kernel, RowShare, Task
from jaxcompact._backends.simd.lang import Condition, Variable
from jaxcompact._compaction.tile_count import WORD


@dataclasses.dataclass(frozen=True)
class ExpandKernel(Kernel):
    """A work item is a position of the mask, and so an element of the result."""

    size: ElementSize
    count_dtype: np.dtype

    def emit(self, task: Task) -> None:
        mask = task.read(MaskRecord)
        column = ColumnBuffers(self.size, task.read(ColumnRecord), mask.rows, task.stop)
        if self.size.width:
            expand_short_rows(task, mask, column)
        with task.for_each_row(column.record.result_length) as span:
            _RowWriter(column, CountedRow.of(mask, self.count_dtype, span.row), span).run()


class _RowWriter:
    def __init__(self, column: ColumnBuffers, mask: CountedRow, span: RowShare) -> None:
        self.column, self.mask, self.span, length = column, mask, span, column.record.source_length
        self.position, self.row_start = Variable(span.start), span.row * column.record.result_length
        # The row's elements that have not been placed. They may run out before its hits do.
        self.unread, self.unread_stop = Variable(span.row * length), (span.row + 1) * length
        with lang.if_(span.start > 0):
            self.unread += lang.clamp(mask.hits_before(span.start), 0, length)

    def run(self) -> None:
        with lang.while_(self._has_more):
            if self.column.size.width:
                with lang.if_(self.position % WORD == 0):
                    self._write_whole_words()
            with lang.if_(self._has_more()):
                self._write_rest_of_word()
        start, stop = self.row_start + self.position, self.row_start + self.span.stop
        self.column.pad(start, stop, self.span.row)

    def _has_more(self) -> Condition:
        return (self.position < self.span.stop) & (self.unread < self.unread_stop)

    def _write_whole_words(self) -> None:
        """Stores vectors, for as long as the task has room and the row has elements."""
        column, reach = self.column, self.column.permutes.reach(WORD)
        last_position = lang.minimum(
            self.span.stop - 1, column.result_stop - reach - self.row_start
        )
        last_unread = lang.minimum(self.unread_stop - 1, column.source_stop - reach)
        source, fills = (column.source, self.unread, self.unread_stop), column.fills(self.span.row)
        with lang.while_(lambda: (self.position <= last_position) & (self.unread <= last_unread)):
            bits = self.mask.words[self.position // WORD]
            result = column.result[self.row_start :][self.position :]
            for first in range(0, WORD, column.permutes.flags):
                column.permutes.spread(result[first:], bits >> first, *source, fills)
            self.position += WORD

    def _write_rest_of_word(self) -> None:
        column, offset = self.column, self.position % WORD
        stop = lang.minimum(self.position - offset + WORD, self.span.stop)
        bits = Variable(self.mask.words[self.position // WORD] >> offset)
        fill = column.fill(self.span.row)
        with lang.for_(self.row_start + self.position, self.row_start + stop) as to:
            takes_one = ((bits & 1) != 0) & (self.unread < self.unread_stop)
            column.write(to, column.source[self.unread :].if_else(takes_one, fill))
            self.unread += lang.as_int(takes_one)
            bits >>= 1
        self.position.set(stop)
