"""The kernel that lists the hits' coordinates along the axes of a mask.

It walks the mask once. Each block's hits are listed, and then divided for one axis after another,
in full vectors and by multiplying.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from jaxcompact._backends.simd.code.scalars import (
    Int,
    Variable,
    for_,
    if_,
    if_else,
    minimum,
    select,
    store,
)
from jaxcompact._backends.simd.code.vectors import (
    Numbers,
    ValueVariable,
    load_numbers,
    splat,
    store_numbers,
)
from jaxcompact._backends.simd.kernels.elements import LONG_WORD, CompressingLanes, Elements, Lanes
from jaxcompact._backends.simd.kernels.record import RecordReader
from jaxcompact._backends.simd.kernels.task import Task
from jaxcompact._backends.simd.kernels.walk import OFFSET_BYTES, Cursor, Density, HitWalker
from jaxcompact._backends.simd.records import AxisColumn
from jaxcompact._compaction.tile_count import WORD

_LOW_HALF = (1 << 32) - 1
_THIN_FLAGS = 24  # With fewer flags for each hit, a table lists the hits faster than their bits do.


class ScatterCoordinates(HitWalker):
    """The walk's addresses are those in the first axis's result."""

    def __init__(self, task: Task, elements: Elements, record: RecordReader) -> None:
        super().__init__(task, elements)
        assert elements.lanes
        self._record, self._width = record, elements.lanes.width
        self._usual_hits, self._is_thin = Variable(0), Variable(1)

    @contextlib.contextmanager
    def _each_axis(self) -> Iterator[tuple[AxisColumn[Int], Int]]:
        """Yields each axis, and how far its result lies from the first one."""
        with self._record.each(AxisColumn) as axis:
            yield axis, self._record.address_of(axis.result) - self.task.buffers.result

    def start_tile(
        self, cursor: Cursor, stop: Int, read: Callable[[int], Int], density: Density
    ) -> None:
        self._usual_hits.set(density.usual_hits())
        self._is_thin.set(select(density.is_thin(_THIN_FLAGS), 1, 0))

    def list_long_word(self, to: Variable, bits: Int, first: Int) -> None:
        processor = self.elements.processor
        if processor.compresses:
            return CompressingLanes(OFFSET_BYTES).append_positions(
                to, bits, first, self._usual_hits
            )
        table = Lanes(OFFSET_BYTES, processor.register_bytes)
        with if_else(self._is_thin != 0) as (thin, dense):
            with thin:
                super().list_long_word(to, bits, first)
            with dense:
                for flag in range(0, LONG_WORD, table.step_flags):
                    table.append_positions(to, bits >> flag, first, flag)

    def write_listed(self, cursor: Cursor, offsets: Variable, offsets_end: Int) -> None:
        (_, word, to, end), lanes = cursor, self.elements.processor.register_bytes // 4
        # The last vector may run past the hits, but not past the task.
        room = minimum(end, self.elements.task_end - lanes * self._width) - to
        hits = select(
            room > 0, minimum((offsets_end - offsets) // OFFSET_BYTES, room // self._width), 0
        )
        with self._each_axis() as (axis, distance), for_(0, hits, lanes) as hit:
            listed = load_numbers(offsets + hit * OFFSET_BYTES, np.uint16, lanes)
            positions = listed.astype(np.uint32) + splat(word * WORD, np.uint32, lanes)
            coordinates = _coordinates(axis, positions).astype(f"uint{8 * self._width}")
            store_numbers(to + distance + hit * self._width, coordinates)
        offsets += hits * OFFSET_BYTES
        to += hits * self._width
        super().write_listed(cursor, offsets, offsets_end)

    def write_hit(self, to: Int, row: Int, position: Int) -> None:
        with self._each_axis() as (axis, distance):
            quotient = position * axis.stride_multiplier >> axis.stride_shift
            index = select(axis.stride_multiplier != 0, quotient, position)
            laps = index * axis.length_multiplier >> axis.length_shift
            store(to + distance, index - laps * axis.length, self._width)

    def pad(self, start: Int, end: Int, row: Int) -> None:
        with self._each_axis() as (axis, distance):
            result, fill = map(self._record.address_of, (axis.result, axis.fill))
            own = self.task._replace(
                buffers=self.task.buffers._replace(result=result, fill=fill),
                part=self.task.part._replace(fill_stride=axis.fill_stride),
            )
            self.elements.of_task(own).pad(start + distance, end + distance, row)


def _coordinates(axis: AxisColumn[Int], positions: Numbers) -> Numbers:
    """The first axis needs no remainder, and the last no quotient."""
    index = ValueVariable(positions)
    with if_(axis.stride_multiplier != 0):
        index.set(_quotients(index.now(), axis.stride_multiplier, axis.stride_shift))
    with if_(axis.length_multiplier != 0):
        laps = _quotients(index.now(), axis.length_multiplier, axis.length_shift)
        index.set(index.now() - laps * splat(axis.length, np.uint32, positions.lanes))
    return index.now()


def _quotients(x: Numbers, multiplier: Int, shift: Int) -> Numbers:
    """A processor multiplies every other lane into 64 bits, so even and odd lanes take turns."""
    pairs = x.view(np.uint64)
    factor, distance = (splat(k, np.uint64, pairs.lanes) for k in (multiplier, shift))
    divide = lambda half: (half * (factor & _LOW_HALF)).apply("lshr", distance)
    evens, odds = divide(pairs & _LOW_HALF), divide(pairs.apply("lshr", 32))
    return (evens | odds.apply("shl", 32)).view(np.uint32)
