"""The kernel that reduces segments with any operator. `plans.py` describes its two passes.

A vector holds neighbouring columns of one row. With only one column, it holds a row from each of
several short segments, or else neighbouring rows of a long one. A tree combines those pair by pair,
so the operator need not commute. How a segment's rows are grouped depends on its length alone.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task
from jaxcompact._backends.simd.lang import Buffer, Int, Value, Variable
from jaxcompact._backends.simd.segments.totals import SHORT_SEGMENT, Matrices, Operators, Total
from jaxcompact._operators.program import Program

LANES = 16, 8, 1  # the numbers of columns that a vector may hold
_GROUP = 8  # the number of short segments that are reduced at once, one in each lane


class SegmentsRecord(lang.Record):
    """A `LeafRecord` follows for each leaf."""

    matrix_items: Int  # the work items in each matrix of the batch
    rows: Int
    columns: Int
    segments: Int
    tile: Int  # the rows in a tile
    tiles: Int
    offsets: Buffer
    init_rows: Int  # the rows of initial values: 1 if all segments share one, else one each


class LeafRecord(lang.Record):
    """The pass over the tiles writes `totals`, and has no use for `init` and `result`."""

    leaf: Buffer
    totals: Buffer
    init: Buffer
    result: Buffer


@dataclasses.dataclass(frozen=True)
class SegmentKernel(Kernel):
    """Reduces the segments of a matrix's rows, or else the whole tiles that lie within one."""

    operator: Program  # in the leaves' dtypes
    wide: Program  # the same operator in the dtypes of a running total
    offset_dtype: np.dtype
    lanes: Annotated[int, LANES]
    of_tiles: bool
    is_compensated: bool

    @property
    def name(self) -> str:
        return "segment_tiles" if self.of_tiles else "segment_reduce"

    def emit(self, task: Task) -> None:
        reducer = _Reducer(self, task)
        reduce = reducer.reduce_tile if self.of_tiles else reducer.reduce_segments
        with lang.for_(task.start, task.stop) as item:
            matrix = item // reducer.record.matrix_items
            reduce(matrix, item - matrix * reducer.record.matrix_items)


class _Arrays(NamedTuple):
    """One member of the batch."""

    offsets: Buffer
    leaves: Matrices
    totals: Matrices
    inits: Matrices
    results: Matrices


class _Reducer:
    def __init__(self, kernel: SegmentKernel, task: Task) -> None:
        narrow, wide = map(task.read_constants, (kernel.operator, kernel.wide))
        self._operators = Operators(narrow, wide, kernel.is_compensated)
        self._kernel, self.record = kernel, task.read(SegmentsRecord)
        self._leaves = [task.read(LeafRecord) for _ in kernel.operator.results]

    def reduce_tile(self, matrix: Int, number: Int) -> None:
        """Work item k reduces the whole tile that holds row `(k + 1) * tile - 1`, if any does."""
        offsets, tile = self._offsets_of(matrix), self.record.tile
        last_row = (number + 1) * tile - 1
        is_before = lambda k: self._offset(offsets, k) <= last_row
        following = lang.binary_search(self.record.segments, is_before)
        with lang.if_(following > 0):
            first_row = self._offset(offsets, following - 1)
            start = first_row + (last_row - first_row) // tile * tile
            is_whole = start + tile <= self._offset(offsets, following)
            with lang.if_(is_whole), self._for_each_vector(matrix) as arrays:
                total = Total(self._operators, arrays.leaves.load(start, self._kernel.lanes))
                total.add_rows(arrays.leaves, start + 1, start + tile)
                arrays.totals.store(number, total.result(tile))

    def reduce_segments(self, matrix: Int, item: Int) -> None:
        """A work item has the segments whose offset plus number lies in its range: a merge path."""
        offsets, record = self._offsets_of(matrix), self.record
        first, last = (self._first_segment_of(offsets, item + k) for k in (0, 1))
        with self._for_each_vector(matrix) as arrays, lang.for_(first, last, _GROUP) as group:
            waiting = Variable(lang.low_bits(-1, lang.minimum(last - group, _GROUP)))
            if self._kernel.lanes == 1:
                end = self._offset(offsets, lang.minimum(group + _GROUP, last))
                with lang.if_((group + _GROUP <= last) & (end + SHORT_SEGMENT <= record.rows)):
                    waiting.set(self._reduce_short_segments(arrays, group))
            with lang.while_(lambda: waiting != 0):
                self._reduce_segment(arrays, group + lang.lowest_bit(waiting))
                waiting.set(lang.without_lowest_bit(waiting))

    def _first_segment_of(self, offsets: Buffer, item: Int) -> Int:
        is_before = lambda k: self._offset(offsets, k) + k < item * self.record.tile
        return lang.binary_search(self.record.segments, is_before)

    def _reduce_short_segments(self, arrays: _Arrays, group: Int) -> Int:
        """Gives each lane one segment. Returns a bit for each that was too long for that."""
        lengths = arrays.offsets.load(group + 1, _GROUP) - arrays.offsets.load(group, _GROUP)
        firsts = [self._offset(arrays.offsets, group + k, SHORT_SEGMENT) for k in range(_GROUP)]
        inits = [lang.ValueVariable(x.load_broadcast(0, _GROUP)) for x in arrays.inits.buffers]
        with lang.if_(self.record.init_rows > 1):
            for init, own in zip(inits, arrays.inits.load(group, _GROUP), strict=True):
                init.set(own)
        prefix = results = self._operators.widened([init.now() for init in inits])
        for block in range(0, SHORT_SEGMENT, _GROUP):
            by_segment = [arrays.leaves.load(first + block, _GROUP) for first in firsts]
            by_leaf = [_transposed(square) for square in zip(*by_segment, strict=True)]
            for k in range(_GROUP):
                prefix = self._operators.extended(prefix, [rows[k] for rows in by_leaf])
                has_row = lengths > block + k
                results = [lang.choose(has_row, *xs) for xs in zip(prefix, results, strict=True)]
        arrays.results.store(group, results)
        return (lengths > SHORT_SEGMENT).bitmask()

    def _reduce_segment(self, arrays: _Arrays, segment: Int) -> None:
        tile, lanes = self.record.tile, self._kernel.lanes
        start, stop = (self._offset(arrays.offsets, segment + k) for k in (0, 1))
        init = arrays.inits.load(lang.minimum(segment, self.record.init_rows - 1), lanes)
        total = Total(self._operators, init)
        with lang.for_(start, stop, tile) as row:
            needs_rows = Variable(lang.as_int(row + tile > stop))
            with lang.if_(needs_rows == 0):
                total.add_subtotal(
                    arrays.totals.load(row // tile, lanes), lambda: needs_rows.set(1)
                )
            with lang.if_(needs_rows != 0):
                total.add_rows(arrays.leaves, row, lang.minimum(row + tile, stop))
        arrays.results.store(segment, total.result(stop - start))

    def _offsets_of(self, matrix: Int) -> Buffer:
        offsets = self.record.offsets.view(self._kernel.offset_dtype)
        return offsets[matrix * (self.record.segments + 1) :]

    def _offset(self, offsets: Buffer, number: Int, reach: int = 0) -> Int:
        """Clamped to leave `reach` rows. Under vmap, a branch's offsets may be uninitialised."""
        return lang.clamp(offsets[number], 0, self.record.rows - reach)

    @contextlib.contextmanager
    def _for_each_vector(self, matrix: Int) -> Iterator[_Arrays]:
        """Loops over the vectors of columns. The last one overlaps the one before it."""
        record, kernel = self.record, self._kernel
        columns = 1 if kernel.lanes == 1 else record.columns
        with lang.for_(0, columns, kernel.lanes) as wanted:
            column = lang.minimum(wanted, columns - kernel.lanes)

            def matrices(field: str, rows: Int, operator: Program) -> Matrices:
                pairs = zip(self._leaves, operator.arguments, strict=False)
                buffers = (getattr(leaf, field).view(dtype) for leaf, dtype in pairs)
                return Matrices([x[matrix * rows * columns + column :] for x in buffers], columns)

            yield _Arrays(
                self._offsets_of(matrix),
                leaves=matrices("leaf", record.rows, kernel.operator),
                totals=matrices("totals", record.tiles, kernel.wide),
                inits=matrices("init", record.init_rows, kernel.operator),
                results=matrices("result", record.segments, kernel.operator),
            )


def _transposed(square: Sequence[Value]) -> list[Value]:
    by_part = [lang.transpose(rows) for rows in zip(*map(lang.parts_of, square), strict=True)]
    return [lang.from_parts(parts) for parts in zip(*by_part, strict=True)]
