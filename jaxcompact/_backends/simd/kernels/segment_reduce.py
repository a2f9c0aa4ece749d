"""The kernel that reduces segments with any operator. `segment_passes` describes its two passes.

A vector holds neighbouring columns of one row. With only one column, it holds a row from each of
several short segments, or else neighbouring rows of a long one. A tree combines those pair by pair,
so the operator need not commute.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcompact._backends.simd.catalogue import SegmentPass
from jaxcompact._backends.simd.code.components import (
    load_components,
    load_numbers,
    load_scalar,
    store_components,
    transpose,
)
from jaxcompact._backends.simd.code.control import for_, if_, while_
from jaxcompact._backends.simd.code.integers import (
    Int,
    IntLike,
    Variable,
    as_int,
    low_bits,
    lowest_bit,
    minimum,
    select,
    without_lowest_bit,
)
from jaxcompact._backends.simd.code.memory import load
from jaxcompact._backends.simd.code.numbers import (
    Complex,
    Numbers,
    Value,
    ValueVariable,
    as_bits_of_an_int,
    each_part,
)
from jaxcompact._backends.simd.code.steps import cast, choose, emit_steps
from jaxcompact._backends.simd.kernels.record import RecordReader
from jaxcompact._backends.simd.records import SegmentBuffers, SegmentGrid
from jaxcompact._operators.program import Program

_TREES = 64, 16  # the rows in a tree, for as long as so many are left
_GROUP = 8  # the short segments in a vector
_SHORT = 2 * _GROUP  # the most rows in a short segment
_COMMUTING = frozenset({"add", "mul", "max", "min", "and", "or", "xor"})


class _Matrices(NamedTuple):
    """One matrix for each leaf, from some column on."""

    firsts: Sequence[Int]  # the addresses of their first rows
    dtypes: Sequence[np.dtype]
    columns: IntLike

    def places(self, row: IntLike) -> Iterator[tuple[Int, np.dtype]]:
        for first, dtype in zip(self.firsts, self.dtypes, strict=True):
            yield first + as_int(row) * self.columns * dtype.itemsize, dtype

    def load(self, row: IntLike, lanes: int) -> list[Value]:
        return [load_components(*place, 1, lanes)[0] for place in self.places(row)]

    def store(self, row: Int, values: Sequence[Value]) -> None:
        for (address, dtype), value in zip(self.places(row), values, strict=True):
            store_components(address, [cast(value, dtype)])


class _Arrays(NamedTuple):
    """One member of the batch."""

    offsets: Int  # their address
    leaves: _Matrices
    totals: _Matrices
    inits: _Matrices
    results: _Matrices


class _Total:
    """A running total, in the wide dtypes."""

    def __init__(self, kernel: SegmentPass, first: Sequence[Value]) -> None:
        self._kernel = kernel
        self._variables = list(map(ValueVariable, self._widened(first)))

    def now(self) -> list[Value]:
        return [variable.now() for variable in self._variables]

    def add(self, values: Sequence[Value]) -> None:
        results = _combine(self._kernel.wide, self.now(), self._widened(values))
        for variable, result in zip(self._variables, results, strict=True):
            variable.set(result)

    def add_rows(self, source: _Matrices, start: Int, stop: Int) -> None:
        for rows in _TREES if self._kernel.lanes == 1 else ():
            end = start + (stop - start) // rows * rows
            with for_(start, end, rows) as row:
                self.add(_by_tree(self._kernel.operator, source.load(row, rows), rows))
            start = end
        self.add_rows_singly(source, start, stop)

    def add_rows_singly(self, source: _Matrices, start: Int, stop: Int) -> None:
        with for_(start, stop) as row:
            self.add(source.load(row, self._kernel.lanes))

    def _widened(self, values: Sequence[Value]) -> list[Value]:
        return list(map(cast, values, self._kernel.wide.arguments))


class SegmentKernel:
    def __init__(self, kernel: SegmentPass, record: RecordReader) -> None:
        self._kernel, self._grid = kernel, record.read(SegmentGrid)
        self._offsets = record.address_of(self._grid.offsets)
        of_each_leaf = [record.read(SegmentBuffers) for _ in kernel.operator.results]
        by_role = zip(*of_each_leaf, strict=True)
        self._buffers = SegmentBuffers(*(list(map(record.address_of, xs)) for xs in by_role))

    def run(self, start: Int, stop: Int) -> None:
        reduce = self._reduce_tile if self._kernel.of_tiles else self._reduce_segments
        with for_(start, stop) as unit:
            matrix = unit // self._grid.matrix_units
            reduce(matrix, unit - matrix * self._grid.matrix_units)

    def _reduce_tile(self, matrix: Int, tile: Int) -> None:
        """Nothing reads the total of a tile that lies within no one segment."""
        offsets, start = self._offsets_of(matrix), tile * self._grid.tile
        following, stop = self._search(offsets, start + 1, 0), start + self._grid.tile
        is_within = (following > 0) & (self._offset(offsets, following) >= stop)
        with if_(is_within), self._each_vector(matrix) as arrays:
            total = _Total(self._kernel, arrays.leaves.load(start, self._kernel.lanes))
            total.add_rows(arrays.leaves, start + 1, stop)
            arrays.totals.store(tile, total.now())

    def _reduce_segments(self, matrix: Int, unit: Int) -> None:
        """A unit has the segments whose offset plus number lies in its range: a merge path."""
        offsets, grid = self._offsets_of(matrix), self._grid
        first, last = (self._search(offsets, (unit + k) * grid.tile, 1) for k in (0, 1))
        with self._each_vector(matrix) as arrays, for_(first, last, _GROUP) as group:
            waiting = Variable(low_bits(as_int(-1), minimum(last - group, _GROUP)))
            if self._kernel.lanes == 1:
                end = self._offset(offsets, minimum(group + _GROUP, last))
                with if_((group + _GROUP <= last) & (end + _SHORT <= grid.rows)):
                    waiting.set(self._reduce_short_segments(arrays, group))
            with while_(lambda: waiting != 0):
                self._reduce_segment(arrays, group + lowest_bit(waiting))
                waiting.set(without_lowest_bit(waiting))

    def _reduce_short_segments(self, arrays: _Arrays, group: Int) -> Int:
        """Takes no branch. Returns a bit for each segment of the group that was too long."""
        dtype = self._kernel.offset_dtype
        starts, stops = (
            load_numbers(arrays.offsets + (group + k) * dtype.itemsize, dtype, _GROUP)
            for k in (0, 1)
        )
        firsts = [self._offset(arrays.offsets, group + k) for k in range(_GROUP)]
        operator, lengths = self._kernel.operator, stops - starts
        results = [load_scalar(*place, _GROUP) for place in arrays.inits.places(0)]
        # Each square block is reduced apart, so that the processor can overlap their steps.
        for block in range(0, _SHORT, _GROUP):
            windows = [arrays.leaves.load(first + block, _GROUP) for first in firsts]
            total, *rows = zip(*map(_transposed, zip(*windows, strict=True)), strict=True)
            prefix: Sequence[Value] = total
            for number, row in enumerate(rows, block + 1):
                prefix = _combine(operator, prefix, row)
                total = _choose_each(lengths > number, prefix, total)
            results = _choose_each(lengths > block, _combine(operator, results, total), results)
        arrays.results.store(group, results)
        return as_bits_of_an_int(lengths > _SHORT)

    def _reduce_segment(self, arrays: _Arrays, segment: Int) -> None:
        tile, start = self._grid.tile, Variable(self._offset(arrays.offsets, segment))
        stop = self._offset(arrays.offsets, segment + 1)
        total = _Total(self._kernel, arrays.inits.load(0, self._kernel.lanes))
        with if_(stop - start >= tile):
            first_tile, last_tile = (start + tile - 1) // tile, stop // tile
            total.add_rows(arrays.leaves, start.now(), first_tile * tile)
            total.add_rows_singly(arrays.totals, first_tile, last_tile)
            start.set(last_tile * tile)
        total.add_rows(arrays.leaves, start.now(), stop)
        arrays.results.store(segment, total.now())

    def _offsets_of(self, matrix: Int) -> Int:
        size = self._kernel.offset_dtype.itemsize
        return self._offsets + matrix * (self._grid.segments + 1) * size

    def _offset(self, offsets: Int, number: Int) -> Int:
        size = self._kernel.offset_dtype.itemsize
        return load(offsets + number * size, size)

    def _search(self, offsets: Int, target: Int, weight: int) -> Int:
        """The first k with `offsets[k] + weight * k >= target`, or else the last k."""
        low, high = Variable(0), Variable(self._grid.segments)
        with while_(lambda: low < high):
            middle = (low + high) >> 1
            is_below = self._offset(offsets, middle) + middle * weight < target
            low.set(select(is_below, middle + 1, low))
            high.set(select(is_below, high, middle))
        return low.now()

    @contextlib.contextmanager
    def _each_vector(self, matrix: Int) -> Iterator[_Arrays]:
        """Loops over the vectors of columns. The last one overlaps the one before it."""
        grid, kernel, buffers = self._grid, self._kernel, self._buffers
        columns = 1 if kernel.lanes == 1 else grid.columns
        with for_(0, columns, kernel.lanes) as wanted:
            column = minimum(wanted, columns - kernel.lanes)

            def at(addresses: Sequence[Int], rows: IntLike, program: Program) -> _Matrices:
                index, dtypes = (
                    matrix * rows * columns + column,
                    program.arguments[: len(addresses)],
                )
                firsts = [x + index * d.itemsize for x, d in zip(addresses, dtypes, strict=True)]
                return _Matrices(firsts, dtypes, columns)

            yield _Arrays(
                self._offsets_of(matrix),
                leaves=at(buffers.leaf, grid.rows, kernel.operator),
                totals=at(buffers.totals, grid.tiles, kernel.wide),
                inits=at(buffers.init, 1, kernel.operator),
                results=at(buffers.result, grid.segments, kernel.operator),
            )


def _combine(operator: Program, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    return emit_steps(operator, dict(enumerate([*left, *right])), range(len(left)))


def _choose_each(where: Numbers, if_true: Sequence[Value], if_false: Sequence[Value]) -> Any:
    return [choose(where, *cases) for cases in zip(if_true, if_false, strict=True)]


def _by_tree(operator: Program, nodes: list[Value], lanes: int) -> list[Value]:
    """Combines the lanes of each leaf, in order, into one."""
    if lanes == 1:
        return nodes
    sides = range(0, lanes, 2), range(1, lanes, 2)
    if _commutes(operator):  # Then whole registers may meet, with no shuffle.
        sides = range(lanes // 2), range(lanes // 2, lanes)
    left, right = ([_lanes_of(x, side) for x in nodes] for side in sides)
    return _by_tree(operator, _combine(operator, left, right), lanes // 2)


def _commutes(operator: Program) -> bool:
    steps = [(step.name in _COMMUTING, sorted(step.inputs)) for step in operator.steps]
    return steps == [(True, [0, 1])]


def _lanes_of(x: Value, lanes: range) -> Value:
    return each_part(lambda part: part.shuffled(lanes), x)


def _transposed(rows: Sequence[Any]) -> Sequence[Value]:
    if isinstance(rows[0], Complex):
        return list(map(Complex, *map(transpose, zip(*rows, strict=True))))
    return transpose(rows)
