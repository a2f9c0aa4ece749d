"""The kernel that reduces segments with any operator. `segments` describes its two passes.

A vector holds neighbouring columns of one row. With only one column, it holds a row from each of
several short segments, or else neighbouring rows of a long one. A tree combines those pair by pair,
so the operator need not commute. How a segment's rows are grouped depends on its length alone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcompact._backends.simd.catalogue import SegmentPass
from jaxcompact._backends.simd.code.scalars import (
    Int,
    IntLike,
    Variable,
    as_int,
    clamp,
    for_,
    if_,
    if_else,
    load,
    low_bits,
    lowest_bit,
    minimum,
    select,
    while_,
    without_lowest_bit,
)
from jaxcompact._backends.simd.code.steps import Emitter, cast, choose
from jaxcompact._backends.simd.code.vectors import (
    Complex,
    Numbers,
    Value,
    ValueVariable,
    as_bits_of_an_int,
    each_part,
    in_every_lane,
    is_finite,
    load_components,
    load_numbers,
    load_scalar,
    parts_of,
    store_components,
    transpose,
)
from jaxcompact._backends.simd.kernels.record import RecordReader
from jaxcompact._backends.simd.records import SegmentBuffers, SegmentGrid
from jaxcompact._operators.precision import add_with_error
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


class _Operators(NamedTuple):
    narrow: Emitter  # in the leaves' dtypes, for the trees
    wide: Emitter
    is_compensated: bool


class _Total:
    """A running total, in the wide dtypes."""

    def __init__(self, operators: _Operators, first: Sequence[Value]) -> None:
        self._operators, self._lanes = operators, parts_of(first[0])[0].lanes
        self._variables = list(map(ValueVariable, _widened(operators.wide, first)))
        if operators.is_compensated:
            self._error = ValueVariable(each_part(lambda x: x.like(0), self._now()[0]))

    def result(self, rows: Int) -> list[Value]:
        """A short segment is not corrected, as it isn't in a vector of them."""
        if not self._operators.is_compensated:
            return self._now()
        (total,), is_long = self._now(), in_every_lane(rows > _SHORT, self._lanes)
        corrected = each_part(Numbers.__add__, total, self._error.now())
        return [choose(is_long & is_finite(corrected), corrected, total)]

    def _now(self) -> list[Value]:
        return [variable.now() for variable in self._variables]

    def add_rows(self, source: _Matrices, start: Int, stop: Int) -> None:
        for rows in _TREES if self._lanes == 1 else ():
            # A short segment takes no tree, so that it has the same bits in a vector of them.
            end = start + select(stop - start > _SHORT, (stop - start) // rows * rows, 0)
            with for_(start, end, rows) as row:
                tree = _by_tree(self._operators.narrow, source.load(row, rows), rows)
                singly = functools.partial(self._add_singly, source, row, row + rows)
                self.add_subtotal(tree, otherwise=singly)
            start = end
        self._add_singly(source, start, stop)

    def add_subtotal(self, subtotal: Sequence[Value], otherwise: Callable[[], None]) -> None:
        """A subtotal may overflow or vanish where the running total would not.

        So if the total would leave the range here, `otherwise` adds the subtotal's rows instead.
        """
        before, after = self._now(), self._combined(subtotal)
        can_vanish = "mul" in self._operators.wide.program.names
        leaves = (_leaves_range(*pair, can_vanish) for pair in zip(before, after, strict=True))
        is_doubtful = as_bits_of_an_int(functools.reduce(Numbers.__or__, leaves)) != 0
        with if_else(is_doubtful) as (doubtful, sound):
            with doubtful:
                otherwise()
            with sound:
                self._add(subtotal)

    def _add_singly(self, source: _Matrices, start: Int, stop: Int) -> None:
        with for_(start, stop) as row:
            self._add(source.load(row, self._lanes))

    def _combined(self, values: Sequence[Value]) -> list[Value]:
        wide = self._operators.wide
        return _combine(wide, self._now(), _widened(wide, values))

    def _add(self, values: Sequence[Value]) -> None:
        if self._operators.is_compensated:
            new_error = lambda *parts: add_with_error(*parts)[1]
            self._error.set(each_part(new_error, self._now()[0], self._error.now(), values[0]))
        for variable, value in zip(self._variables, self._combined(values), strict=True):
            variable.set(value)


def _leaves_range(before: Value, after: Value, can_vanish: bool) -> Numbers:
    """Whether a total becomes infinite, NaN or zero, and was something else before."""
    leaves = Numbers.full(False, bool, parts_of(after)[0].lanes)
    for old, new in zip(parts_of(before), parts_of(after), strict=True):
        if new.is_float:
            is_special = ~is_finite(new) | (new.equals(0) & can_vanish)
            leaves |= is_special & old.equals(old) & ~abs(old).equals(abs(new))
    return leaves


class SegmentKernel:
    def __init__(self, kernel: SegmentPass, record: RecordReader) -> None:
        narrow, wide = map(record.emitter_for, (kernel.operator, kernel.wide))
        self._operators = _Operators(narrow, wide, kernel.is_compensated)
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

    def _reduce_tile(self, matrix: Int, number: Int) -> None:
        """The whole tile that starts among this unit's rows, if any does. It has their last row."""
        offsets, tile = self._offsets_of(matrix), self._grid.tile
        last_row = (number + 1) * tile - 1
        following = self._search(offsets, last_row + 1, 0)
        with if_(following > 0):
            first_row = self._offset(offsets, following - 1)
            start = first_row + (last_row - first_row) // tile * tile
            is_whole = start + tile <= self._offset(offsets, following)
            with if_(is_whole), self._each_vector(matrix) as arrays:
                total = _Total(self._operators, arrays.leaves.load(start, self._kernel.lanes))
                total.add_rows(arrays.leaves, start + 1, start + tile)
                arrays.totals.store(number, total.result(tile))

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
        firsts = [self._offset(arrays.offsets, group + k, _SHORT) for k in range(_GROUP)]
        wide, lengths = self._operators.wide, stops - starts
        inits = [ValueVariable(load_scalar(*place, _GROUP)) for place in arrays.inits.places(0)]
        with if_(self._grid.init_rows > 1):
            for init, own in zip(inits, arrays.inits.load(group, _GROUP), strict=True):
                init.set(own)
        prefix = results = _widened(wide, [init.now() for init in inits])
        for block in range(0, _SHORT, _GROUP):
            windows = [arrays.leaves.load(first + block, _GROUP) for first in firsts]
            rows = zip(*map(_transposed, zip(*windows, strict=True)), strict=True)
            for number, row in enumerate(rows, block):
                prefix = _combine(wide, prefix, _widened(wide, row))
                results = _choose_each(lengths > number, prefix, results)
        arrays.results.store(group, results)
        return as_bits_of_an_int(lengths > _SHORT)

    def _reduce_segment(self, arrays: _Arrays, segment: Int) -> None:
        tile, lanes = self._grid.tile, self._kernel.lanes
        start, stop = (self._offset(arrays.offsets, segment + k) for k in (0, 1))
        total = _Total(
            self._operators, arrays.inits.load(minimum(segment, self._grid.init_rows - 1), lanes)
        )
        with for_(start, stop, tile) as row:
            is_added = Variable(0)
            with if_(row + tile <= stop):
                is_added.set(1)
                subtotal = arrays.totals.load(row // tile, lanes)
                total.add_subtotal(subtotal, otherwise=lambda: is_added.set(0))
            with if_(is_added == 0):
                total.add_rows(arrays.leaves, row, minimum(row + tile, stop))
        arrays.results.store(segment, total.result(stop - start))

    def _offsets_of(self, matrix: Int) -> Int:
        size = self._kernel.offset_dtype.itemsize
        return self._offsets + matrix * (self._grid.segments + 1) * size

    def _offset(self, offsets: Int, number: Int, reach: int = 0) -> Int:
        """It leaves room for `reach` rows, even if the offsets are residuals that nobody wrote."""
        size = self._kernel.offset_dtype.itemsize
        return clamp(load(offsets + number * size, size), 0, self._grid.rows - reach)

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
                inits=at(buffers.init, grid.init_rows, kernel.operator),
                results=at(buffers.result, grid.segments, kernel.operator),
            )


def _combine(operator: Emitter, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    return operator.emit(dict(enumerate([*left, *right])), range(len(left)))


def _widened(wide: Emitter, values: Sequence[Value]) -> list[Value]:
    return list(map(cast, values, wide.program.arguments))


def _choose_each(where: Numbers, if_true: Sequence[Value], if_false: Sequence[Value]) -> Any:
    return [choose(where, *cases) for cases in zip(if_true, if_false, strict=True)]


def _by_tree(operator: Emitter, nodes: list[Value], lanes: int) -> list[Value]:
    """Combines the lanes of each leaf, in order, into one."""
    if lanes == 1:
        return nodes
    sides = range(0, lanes, 2), range(1, lanes, 2)
    if _commutes(operator.program):  # Then whole registers may meet, with no shuffle.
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
