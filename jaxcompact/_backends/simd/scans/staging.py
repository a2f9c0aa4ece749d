"""Brings a block of a scan's array into the layout that the scan kernel reads, and back.

In a staging area the slices lie side by side, one in each lane, and a row holds one position. The
area stays in the L1 cache, so the copy costs little beside the access to the array. The routine
that copies depends only on an element's width, so a new operator has little code to build.

Strides are in bytes, since an element may have any width. They may be 0 or negative.
"""

import dataclasses
import enum
from typing import Annotated, NamedTuple

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Routine, Task, processor
from jaxcompact._backends.simd.lang import Buffer, Int, IntLike
from jaxcompact._core.types import log2

OUTER_AXES = 3  # the most batch axes that a kernel loops over, besides the axis in its lanes
Lanes = Annotated[int, (16, 8, 1)]  # the number of slices in one vector, one in each lane
_SQUARE_SIDES = 16, 8, 4  # the sizes of the square blocks that are transposed in registers
# Slices of up to this many bytes are prefetched as one stream. That was slower for 4 KiB and more.
_LONGEST_STREAMED_BYTES = 2048


class Strides(lang.Record):
    """Where an array's elements lie: the bytes from one index to the next, along each axis."""

    buffer: Buffer
    offset: Int  # the bytes from the buffer's start to the element that is scanned first
    position: Int
    column: Int
    outer: tuple[Int, Int, Int]


class ScanBlock(lang.Record):
    """A range of positions, in the slices that share one vector."""

    outer: tuple[Int, Int, Int]
    column: Int
    position: Int
    positions: Int
    length: Int  # the positions in a whole slice
    valid_lanes: Int
    # The column and the position at which the next block starts, so that it can be prefetched.
    next_column: Int
    next_position: Int


class BlockRows(lang.Record):
    """Where the scan finds an array's vector for each position of a block."""

    first: Buffer  # the first position's vector, in the array itself or in its staging copy
    stride: Int
    # While the scan is at position k, it prefetches the bytes that lie
    # `k % lanes * minor_stride + k // lanes * major_stride` after the start of the next block.
    next_block: Buffer
    minor_stride: Int
    major_stride: Int

    def at(self, position: Int, dtype: np.dtype) -> Buffer:
        return self.first[position * self.stride :].view(dtype)

    def prefetch(self, position: Int, lanes: int, row_bytes: int) -> None:
        minor, major = position % lanes, position >> log2(lanes)
        share = self.next_block[minor * self.minor_stride + major * self.major_stride :]
        for offset in range(0, row_bytes, lang.CACHE_LINE):
            share.prefetch(offset)


class Copying(enum.IntEnum):
    NEVER = 0
    UNLESS_IN_PLACE = 1  # Copy, unless the array's slices are adjacent and so can be used in place.
    ALWAYS = 2


class StagedArray:
    """One of a scan's arrays, as the kernel sees it. It takes the task's next `Strides`."""

    def __init__(self, task: Task, width: int, lanes: int, has_positions: bool) -> None:
        self._strides, self._buffers = task.records.skip(Strides.size()), task.records.buffers
        self._rows, self.row_bytes = BlockRows.on_stack(), width * lanes
        self._routine = StageBlock(width, lanes, True, has_positions)

    def stage(self, block: Buffer, area: Buffer, copying: Copying, inwards: bool) -> None:
        """Finds the `ScanBlock` stored at `block`, and copies it into `area` or out of it."""
        assert self._buffers is not None
        arguments = self._strides, self._buffers, block, area, self._rows
        self._routine.replace(inwards=inwards).call(copying, *arguments)

    def rows(self) -> BlockRows:
        """What the last call of `stage` found."""
        return lang.RecordReader(self._rows).read(BlockRows)


class _Copy(NamedTuple):
    area: Buffer  # the staging area, starting at its first row
    array: Buffer  # the scanned array, starting at the first slice's first position
    position_stride: Int
    lane_stride: Int
    positions: Int
    valid_lanes: Int  # the number of lanes that hold a slice; the others hold junk


@dataclasses.dataclass(frozen=True)
class StageBlock(Routine):
    width: Annotated[int, range(1, 1025)]  # an element's bytes: at most 64 scalars of 16 bytes
    lanes: Lanes
    inwards: bool  # whether it copies into the staging area, or else out of it
    has_positions: bool  # False if the array has only one element per slice, as a carry does

    @property
    def is_hot(self) -> bool:
        return self.lanes > 1  # With one lane, it copies too little to repay LLVM's compile time.

    def emit(
        self, copying: Int, record: Buffer, buffers: Buffer, at: Buffer, area: Buffer, rows: Buffer
    ) -> None:
        """It reads `Strides` from `record` and a `ScanBlock` from `at`, and writes `BlockRows`."""
        strides = lang.RecordReader(record, buffers).read(Strides)
        block, row_bytes = lang.RecordReader(at).read(ScanBlock), self.width * self.lanes
        outer = (k * stride for k, stride in zip(block.outer, strides.outer, strict=True))
        origin = strides.buffer[sum(outer, strides.offset) :]
        start = origin[block.column * strides.column :]
        if not self.has_positions:
            one = lang.as_int(0), strides.column, lang.as_int(1), block.valid_lanes
            return self._copy(_Copy(area, start, *one))
        start = start[block.position * strides.position :]
        is_adjacent = (strides.column == self.width) | (self.lanes == 1)
        in_place = is_adjacent & (block.valid_lanes == self.lanes)
        is_broadcast = strides.position == 0  # A broadcast array has only one position to copy.
        # Prefetch the next block by rows if it is in place, and otherwise by slices. But short
        # slices that follow each other are one stream, which is prefetched a vector of them ahead.
        is_short = strides.column <= _LONGEST_STREAMED_BYTES
        is_contiguous = is_short & (strides.column == block.length * self.width)
        row_stride = lang.select(is_contiguous, row_bytes, strides.position)
        next_offset = lang.select(
            is_contiguous,
            (block.column + self.lanes) * strides.column + block.position * row_bytes,
            block.next_column * strides.column + block.next_position * strides.position,
        )
        BlockRows(
            first=start.if_else(in_place, area),
            stride=lang.select(in_place | is_broadcast, strides.position, row_bytes),
            next_block=origin[next_offset:],
            minor_stride=lang.select(in_place | is_contiguous, row_stride, strides.column),
            major_stride=row_stride * self.lanes,
        ).write(rows)
        with lang.if_(copying >= lang.select(in_place, Copying.ALWAYS, Copying.UNLESS_IN_PLACE)):
            extent = lang.select(is_broadcast, 1, block.positions), block.valid_lanes
            self._copy(_Copy(area, start, strides.position, strides.column, *extent))

    def _copy(self, copy: _Copy) -> None:
        width, row_bytes = self.width, self.lanes * self.width
        # For a reverse scan, copy the block from its last position, so that addresses increase.
        backwards = copy.position_stride < 0
        row_stride = lang.select(backwards, -row_bytes, row_bytes)
        first = lang.select(backwards, copy.positions - 1, 0)
        copy = copy._replace(
            area=copy.area[first * row_bytes :],
            array=copy.array[first * copy.position_stride :],
            position_stride=lang.select(backwards, -copy.position_stride, copy.position_stride),
        )
        if width in (1, 2, 4, 8):
            self._copy_in_vectors(copy, row_stride, np.dtype(f"int{8 * width}"))

        def copy_lanes(position: Int, lane: IntLike, count: int) -> None:
            staged = copy.area[position * row_stride + lane * width :]
            in_array = copy.array[position * copy.position_stride + lane * copy.lane_stride :]
            target, source = (staged, in_array) if self.inwards else (in_array, staged)
            target.copy_from(source, count * width)

        # If the slices are adjacent and fill at least half a vector, copy each position's lanes as
        # two half vectors, which may overlap.
        if half := self.lanes // 2:
            with lang.if_((copy.lane_stride == width) & (copy.valid_lanes >= half)):
                with lang.for_(0, copy.positions) as k:
                    copy_lanes(k, 0, half)
                    copy_lanes(k, copy.valid_lanes - half, half)
                lang.return_()
        # Go slice by slice, since the slices may lie so far apart that they share a cache set.
        with lang.for_(0, copy.valid_lanes) as lane, lang.for_(0, copy.positions) as k:
            copy_lanes(k, lane, 1)

    def _copy_in_vectors(self, copy: _Copy, row_stride: Int, dtype: np.dtype) -> None:
        """Returns from the routine if all slices are the same one, or if each is contiguous."""
        if self.inwards:
            with lang.if_(copy.lane_stride == 0):
                with lang.for_(0, copy.positions) as k:
                    shared = copy.array[k * copy.position_stride :].view(dtype).load(0, lanes=1)
                    copy.area[k * row_stride :].view(dtype).store(0, shared.broadcast(self.lanes))
                lang.return_()
        longest_side = min(self.lanes, max(4, processor().register_bytes // self.width))
        for side in _SQUARE_SIDES:
            if self.has_positions and side <= longest_side:
                with lang.if_((copy.position_stride == self.width) & (copy.positions >= side)):
                    self._transpose_squares(copy, row_stride, dtype, side)
                    lang.return_()

    def _transpose_squares(self, copy: _Copy, row_stride: Int, dtype: np.dtype, side: int) -> None:
        """The last square along the positions overlaps the one before it."""
        with lang.for_(0, copy.valid_lanes, side) as first_lane:
            # Lanes beyond `valid_lanes` use the last valid slice's address, to stay in bounds.
            lanes = (lang.minimum(first_lane + k, copy.valid_lanes - 1) for k in range(side))
            slices = [copy.array[lane * copy.lane_stride :].view(dtype) for lane in lanes]
            with lang.for_(0, copy.positions, side) as wanted:
                first = lang.minimum(wanted, copy.positions - side)
                in_array = [each[first:] for each in slices]
                corner = copy.area[first * row_stride + first_lane * self.width :]
                staged = [corner[k * row_stride :].view(dtype) for k in range(side)]
                sources, targets = (in_array, staged) if self.inwards else (staged, in_array)
                square = lang.transpose([source.load(0, side) for source in sources])
                # Store the lanes in reverse order. Unused lanes share the last valid slice's
                # address, so that slice's real results must be stored after their junk.
                for target, vector in reversed(list(zip(targets, square, strict=True))):
                    target.store(0, vector)
