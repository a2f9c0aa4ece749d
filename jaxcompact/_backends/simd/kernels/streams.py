"""Finds a block of a scan in one of the call's arrays.

The scan kernel sees each array as a `Stream`, which calls a mover for the work. A mover depends on
the width of an element alone, so a new operator has little code of its own to compile.

In a staging area the slices lie side by side, one in each lane, and a row holds one position. The
area stays in the L1 cache, so a mover's copy costs little beside the access to the array.
"""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxcompact._backends.simd.catalogue import VECTOR_WIDTHS, Mover
from jaxcompact._backends.simd.code.scalars import (
    Condition,
    Int,
    IntLike,
    as_int,
    call_at,
    copy,
    for_,
    if_,
    minimum,
    prefetch,
    return_,
    select,
)
from jaxcompact._backends.simd.code.vectors import load_numbers, store_numbers, transpose
from jaxcompact._backends.simd.kernels.record import RecordReader, room_for, write_record
from jaxcompact._backends.simd.records import Steps
from jaxcompact._core.types import log2

_SIDES = 16, 8, 4  # of the squares that are transposed in registers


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


class MovedBlock(NamedTuple):
    staged: Int  # the address of the first row
    memory: Int  # the address of the first slice's first position
    position_step: Int
    lane_step: Int
    positions: Int
    valid_lanes: Int  # The other lanes of the staging area hold junk.


def move_block(mover: Mover, block: MovedBlock, register_bytes: int) -> None:
    width, row_bytes = mover.width, mover.lanes * mover.width
    # A reversed block is walked from its other end, so that its addresses rise.
    backwards, last = block.position_step < 0, block.positions - 1
    row_step = select(backwards, -row_bytes, row_bytes)
    block = block._replace(
        staged=block.staged + select(backwards, last * row_bytes, 0),
        memory=block.memory + select(backwards, last * block.position_step, 0),
        position_step=select(backwards, as_int(0) - block.position_step, block.position_step),
    )
    if width in VECTOR_WIDTHS:
        dtype = np.dtype(f"int{8 * width}")
        if mover.stages:
            with if_(block.lane_step == 0):
                with for_(0, block.positions) as k:
                    shared = load_numbers(block.memory + k * block.position_step, dtype, 1)
                    store_numbers(block.staged + k * row_step, shared.shuffled([0] * mover.lanes))
                return_(0)
        fits = lambda side: side <= mover.lanes and (side == 4 or side * width <= register_bytes)
        for side in filter(fits, _SIDES) if mover.has_positions else ():
            with if_((block.position_step == width) & (block.positions >= side)):
                _transpose_squares(mover, block, row_step, dtype, side)
                return_(0)

    def copy_lanes(position: Int, first: IntLike, count: int) -> None:
        staged = block.staged + position * row_step + first * width
        memory = block.memory + position * block.position_step + block.lane_step * first
        copy(*((staged, memory) if mover.stages else (memory, staged)), count * width)

    # Slices that lie side by side and fill half a vector move as two halves, which may overlap.
    if half := mover.lanes // 2:
        with if_((block.lane_step == width) & (block.valid_lanes >= half)):
            with for_(0, block.positions) as k:
                copy_lanes(k, 0, half)
                copy_lanes(k, block.valid_lanes - half, half)
            return_(0)
    with for_(0, block.positions) as k, for_(0, block.valid_lanes) as lane:
        copy_lanes(k, lane, 1)


def _transpose_squares(
    mover: Mover, block: MovedBlock, row_step: Int, dtype: np.dtype, side: int
) -> None:
    """For slices that are contiguous. The last square overlaps the one before it."""
    with for_(0, block.valid_lanes, side) as first_lane:
        # A lane that has no slice stands for the last one that has.
        lanes = (minimum(first_lane + k, block.valid_lanes - 1) for k in range(side))
        slices = [block.memory + lane * block.lane_step for lane in lanes]
        with for_(0, block.positions, side) as wanted:
            first = minimum(wanted, block.positions - side)
            in_memory = [start + first * mover.width for start in slices]
            corner = block.staged + first * row_step + first_lane * mover.width
            staged = [corner + row_step * k for k in range(side)]
            sources, targets = (in_memory, staged) if mover.stages else (staged, in_memory)
            square = transpose([load_numbers(address, dtype, side) for address in sources])
            # From the last lane down, so that a slice's own results overwrite the junk.
            for address, vector in reversed(list(zip(targets, square, strict=True))):
                store_numbers(address, vector)
