"""Finds a block of a scan in one of the call's arrays.

The scan kernel sees each array as a `Stream`, which calls a mover for the work. A mover depends on
the width of an element alone, so a new operator has little code of its own to compile.
"""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxcompact._backends.simd.catalogue import Mover
from jaxcompact._backends.simd.code.control import call_at, if_
from jaxcompact._backends.simd.code.integers import Condition, Int, as_int, select
from jaxcompact._backends.simd.code.memory import prefetch
from jaxcompact._backends.simd.kernels.record import RecordReader, room_for, write_record
from jaxcompact._backends.simd.kernels.staging import MovedBlock, move_block
from jaxcompact._backends.simd.records import Steps
from jaxcompact._core.lengths import log2


class ScanBlock(NamedTuple):
    """Some positions of one vector of slices."""

    outer: Sequence[Int]
    column: Int
    position: Int
    positions: Int
    valid_lanes: Int
    # Where the block after this one starts:
    next_column: Int
    next_position: Int


class Rows(NamedTuple):
    """Where the scan finds an array's vector for each position of a block."""

    first: Int
    step: Int
    # The next block in the array. Its k-th share is k % lanes minor and k // lanes major steps on.
    next_first: Int
    minor_step: Int
    major_step: Int

    def at(self, position: Int) -> Int:
        return self.first + position * self.step


class Copying(enum.IntEnum):
    NEVER = 0
    UNLESS_IN_PLACE = 1
    ALWAYS = 2


class MoverArguments(NamedTuple):
    copying: Int
    # The others are addresses:
    steps: Int
    buffers: Int
    block: Int
    staged: Int
    rows: Int  # The mover writes these.


class Stream:
    def __init__(
        self,
        record: RecordReader,
        width: int,
        lanes: int,
        link: Callable[[Mover], int],
        has_positions: bool,
    ) -> None:
        self._has_positions = has_positions
        self._steps, self._buffers, self._rows = record.skip(Steps), record.buffers, room_for(Rows)
        self._width, self._lanes, self._link = width, lanes, link
        self.row_bytes = width * lanes

    def move(self, block: Int, staged: Int, copying: Copying, stages: bool) -> None:
        """Finds the block whose record is at `block`, and copies it to or from `staged`."""
        mover = self._link(Mover(self._width, self._lanes, stages, self._has_positions))
        arguments = as_int(int(copying)), self._steps, self._buffers, block, staged, self._rows
        call_at(as_int(mover), *MoverArguments(*arguments))

    def rows(self) -> Rows:
        """What the last `move` found."""
        return RecordReader(self._rows, self._buffers).read(Rows)

    def prefetch_share(self, rows: Rows, k: Int) -> None:
        minor, major = k & (self._lanes - 1), k >> log2(self._lanes)
        prefetch(
            rows.next_first + minor * rows.minor_step + major * rows.major_step, self.row_bytes
        )


def run_mover(mover: Mover, arguments: MoverArguments, register_bytes: int) -> None:
    record = RecordReader(arguments.steps, arguments.buffers)
    steps, block = (
        record.read(Steps),
        RecordReader(arguments.block, arguments.buffers).read(ScanBlock),
    )
    outer = zip(block.outer, steps.outer, strict=True)
    origin = sum((k * step for k, step in outer), record.address_of(steps.buffer) + steps.offset)
    address = origin + block.column * steps.column
    if not mover.has_positions:
        one = MovedBlock(
            arguments.staged, address, as_int(0), steps.column, as_int(1), block.valid_lanes
        )
        move_block(mover, one, register_bytes)
        return
    address += block.position * steps.position
    is_adjacent = (steps.column == mover.width) | (as_int(mover.lanes) == 1)
    in_place = is_adjacent & (block.valid_lanes == mover.lanes)
    # An array that is the same all along the axis has only one position to move.
    is_constant, row_bytes = steps.position == 0, mover.width * mover.lanes
    rows = Rows(
        select(in_place, address, arguments.staged),
        select(in_place | is_constant, steps.position, row_bytes),
        origin + block.next_column * steps.column + block.next_position * steps.position,
        *_prefetch_steps(mover, steps, block, in_place),
    )
    write_record(arguments.rows, rows)
    with if_(arguments.copying >= select(in_place, Copying.ALWAYS, Copying.UNLESS_IN_PLACE)):
        positions = select(is_constant, 1, block.positions)
        moved = MovedBlock(
            arguments.staged, address, steps.position, steps.column, positions, block.valid_lanes
        )
        move_block(mover, moved, register_bytes)


def _prefetch_steps(
    mover: Mover, steps: Steps[Int], block: ScanBlock, in_place: Condition
) -> tuple[Int, Int]:
    """A block is prefetched row by row if it is in place or contiguous, and else slice by slice."""
    is_contiguous = steps.column == block.positions * mover.width
    row_step = select(is_contiguous, mover.width * mover.lanes, steps.position)
    return select(in_place | is_contiguous, row_step, steps.column), row_step * mover.lanes
