"""The kernel that lists the hits' coordinates along the axes of a mask.

It walks the mask once. Each block's hits are listed, and then divided for one axis after another,
in full vectors and by multiplying.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.compaction import permutes
from jaxcompact._backends.simd.compaction.columns import ColumnBuffers, ColumnRecord
from jaxcompact._backends.simd.compaction.masks import WORD_PAIR
from jaxcompact._backends.simd.compaction.walk import Cursor, Density, HitWalker, WalkingKernel
from jaxcompact._backends.simd.kernel import Task, processor
from jaxcompact._backends.simd.lang import Buffer, Int, Variable, Vector
from jaxcompact._compaction.columns import MaskAxis
from jaxcompact._compaction.tile_count import WORD
from jaxcompact._core.types import ceil_div

POSITION_BITS = 31  # the most bits in a mask's flat index that the kernel's 32-bit lanes can divide
_LOW_HALF = (1 << 32) - 1
# Without AVX-512 VBMI2, `list_word_pair` finds hits by a bit scan if the tile has more flags per
# hit than this. In a denser tile it uses a table lookup, which is faster there.
_SPARSE_FLAGS_PER_HIT = 24


class AxisCount(lang.Record):
    """It follows the first axis's `ColumnRecord`, and so many `AxisRecord`s follow it."""

    axes: Int


class AxisRecord(ColumnRecord):
    """A hit's coordinate on this axis is `position // stride % length`.

    Below 2**31, `x // divisor` is `x * multiplier >> shift`. A multiplier of 0 skips the division.
    """

    stride_multiplier: Int
    stride_shift: Int
    length_multiplier: Int
    length_shift: Int
    length: Int


def axis_record(column: ColumnRecord, axis: MaskAxis) -> AxisRecord:
    """Uses Granlund and Montgomery's multiplier and shift, which are exact for every position."""
    fields = {}
    for name, divisor in ("stride", axis.stride > 1 and axis.stride), ("length", axis.length):
        if divisor:
            fields[f"{name}_shift"] = shift = POSITION_BITS + (divisor - 1).bit_length()
            fields[f"{name}_multiplier"] = ceil_div(1 << shift, divisor)
    return AxisRecord(**vars(column), **fields, length=axis.length or 0)


@dataclasses.dataclass(frozen=True)
class CoordinatesKernel(WalkingKernel):
    def emit(self, task: Task) -> None:
        _CoordinateWalker(self, task).run()


class _CoordinateWalker(HitWalker):
    def __init__(self, kernel: WalkingKernel, task: Task) -> None:
        super().__init__(kernel, task)
        self._axes = task.read(AxisCount).axes
        self._usual_hits, self._is_sparse = Variable(0), Variable(1)

    @contextlib.contextmanager
    def _for_each_axis(self) -> Iterator[tuple[AxisRecord, ColumnBuffers]]:
        with self.task.records.for_each(AxisRecord, self._axes) as axis:
            size, stop = self.column.size, self.column.result_stop
            yield axis, ColumnBuffers(size, axis, self.mask.rows, stop)

    def start_tile(
        self, cursor: Cursor, stop: Int, read: Callable[[int], Int], density: Density
    ) -> None:
        self._usual_hits.set(density.usual_hits())
        self._is_sparse.set(lang.as_int(density.is_sparse(_SPARSE_FLAGS_PER_HIT)))

    def list_word_pair(self, offsets: Buffer, count: Variable, bits: Int, first: Int) -> None:
        if processor().has_vbmi2:
            return permutes.compress_positions(offsets, count, bits, first, self._usual_hits)
        with lang.if_(self._is_sparse != 0):
            super().list_word_pair(offsets, count, bits, first)
        with lang.else_():
            table = permutes.TablePermutes(offsets.dtype.itemsize)
            for flag in range(0, WORD_PAIR, table.flags):
                table.append_positions(offsets, count, bits >> flag, first, flag)

    def write_listed(self, cursor: Cursor, offsets: Buffer, count: Int) -> None:
        (_, word, to, end), lanes = cursor, processor().register_bytes // 4
        # A vector store may write past the last hit, but not past this task's part of the result.
        room = lang.minimum(end, self.column.result_stop - lanes) - to
        hits = lang.clamp(room, 0, count)
        with self._for_each_axis() as (axis, column), lang.for_(0, hits, lanes) as hit:
            positions = offsets.load(hit, lanes).astype(np.uint32) + word * WORD
            column.result[to:].store(hit, _coordinates(axis, positions).astype(column.result.dtype))
        to += hits
        super().write_listed(cursor, offsets[hits:], count - hits)

    def write_hit(self, to: Int, row: Int, position: Int) -> None:
        with self._for_each_axis() as (axis, column):
            quotient = position * axis.stride_multiplier >> axis.stride_shift
            index = lang.select(axis.stride_multiplier != 0, quotient, position)
            wraps = index * axis.length_multiplier >> axis.length_shift
            column.result[to] = index - wraps * axis.length

    def pad(self, start: Int, stop: Int, row: Int) -> None:
        with self._for_each_axis() as (_, column):
            column.pad(start, stop, row)


def _coordinates(axis: AxisRecord, positions: Vector) -> Vector:
    """The first axis needs no remainder, and the last no quotient."""
    index = lang.VectorVariable(positions)
    with lang.if_(axis.stride_multiplier != 0):
        index.set(_quotients(index, axis.stride_multiplier, axis.stride_shift))
    with lang.if_(axis.length_multiplier != 0):
        index -= _quotients(index, axis.length_multiplier, axis.length_shift) * axis.length
    return index.now()


def _quotients(x: Vector, multiplier: Int, shift: Int) -> Vector:
    """x86 multiplies every other 32-bit lane into 64 bits, so even and odd lanes take turns."""
    pairs = x.view(np.uint64)
    divide = lambda half: half * (pairs.like(multiplier) & _LOW_HALF) >> shift
    return (divide(pairs & _LOW_HALF) | divide(pairs >> 32) << 32).view(np.uint32)
