"""The kernel that puts elements back at the hits of a mask: the inverse of a scatter."""

from jaxcompact._backends.simd.code.scalars import (
    Condition,
    Int,
    Variable,
    clamp,
    for_,
    if_,
    minimum,
    select,
    while_,
)
from jaxcompact._backends.simd.kernels.elements import Elements, Lanes
from jaxcompact._backends.simd.kernels.short_rows import expand_short_rows
from jaxcompact._backends.simd.kernels.task import MaskRow, Span, Task
from jaxcompact._compaction.tile_count import WORD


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
