"""The running total of a segment's rows, as the kernel in `segment_reduce.py` keeps it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.lang import Buffer, Emitter, Int, IntLike, Value, Vector
from jaxcompact._operators.precision import add_with_error

SHORT_SEGMENT = 16  # A segment of up to this many rows is reduced serially, without a tree.
_TREE_ROWS = 64, 16  # the block sizes, in rows, that `Total.add_rows` reduces as trees
_COMMUTING = frozenset({"add", "mul", "max", "min", "and", "or", "xor"})


class Matrices(NamedTuple):
    """One matrix for each leaf, from some column on."""

    buffers: Sequence[Buffer]
    columns: IntLike

    def load(self, row: IntLike, lanes: int) -> list[Value]:
        return [x.load_components(row * self.columns, lanes)[0] for x in self.buffers]

    def store(self, row: Int, values: Sequence[Value]) -> None:
        for buffer, value in zip(self.buffers, values, strict=True):
            buffer.store_components(row * self.columns, [value])


class Operators(NamedTuple):
    narrow: Emitter  # the operator in the leaves' dtypes, for a tree reduction of a few rows
    wide: Emitter  # the operator in wider floats, so that a long sum doesn't lose its small terms
    is_compensated: bool  # whether the operator is a sum that carries its rounding error along

    def widened(self, values: Sequence[Value]) -> list[Value]:
        return list(map(lang.cast, values, self.wide.program.arguments))

    def extended(self, total: Sequence[Value], values: Sequence[Value]) -> list[Value]:
        return self.wide.combine(total, self.widened(values))


class Total:
    def __init__(self, operators: Operators, first: Sequence[Value]) -> None:
        self._operators, self._lanes = operators, first[0].lanes
        self._variables = list(map(lang.ValueVariable, operators.widened(first)))
        if operators.is_compensated:
            self._error = lang.ValueVariable(lang.each_part(lambda x: x.like(0), self._now()[0]))

    def result(self, rows: Int) -> list[Value]:
        """A short segment gets no correction, to match the loop that takes eight at once."""
        if not self._operators.is_compensated:
            return self._now()
        (total,) = self._now()
        corrected = lang.each_part(lambda a, b: a + b, total, self._error.now())
        return [lang.choose(lang.is_finite(corrected) & (rows > SHORT_SEGMENT), corrected, total)]

    def add_rows(self, source: Matrices, start: Int, stop: Int) -> None:
        for rows in _TREE_ROWS if self._lanes == 1 else ():
            in_trees = lang.select(stop - start > SHORT_SEGMENT, (stop - start) // rows * rows, 0)
            with lang.for_(start, start + in_trees, rows) as row:
                tree = _by_tree(self._operators.narrow, source.load(row, rows))
                self.add_subtotal(
                    tree, functools.partial(self._add_singly, source, row, row + rows)
                )
            start = start + in_trees
        self._add_singly(source, start, stop)

    def add_subtotal(self, subtotal: Sequence[Value], add_its_rows: Callable[[], None]) -> None:
        """A subtotal may overflow or underflow where the running total would not.

        So if the subtotal would make the total infinite, NaN or zero, its rows are added instead.
        """
        before = self._now()
        pairs = zip(before, self._operators.extended(before, subtotal), strict=True)
        multiplies = "mul" in self._operators.wide.program.names
        flags = (_overflowed_or_underflowed(*pair, multiplies) for pair in pairs)
        with lang.if_(functools.reduce(lambda a, b: a | b, flags).any()):
            add_its_rows()
        with lang.else_():
            self._add(subtotal)

    def _now(self) -> list[Value]:
        return [variable.now() for variable in self._variables]

    def _add_singly(self, source: Matrices, start: Int, stop: Int) -> None:
        with lang.for_(start, stop) as row:
            self._add(source.load(row, self._lanes))

    def _add(self, values: Sequence[Value]) -> None:
        if self._operators.is_compensated:
            new_error = lambda *parts: add_with_error(*parts)[1]
            self._error.set(lang.each_part(new_error, self._now()[0], self._error.now(), values[0]))
        extended = self._operators.extended(self._now(), values)
        for variable, value in zip(self._variables, extended, strict=True):
            variable.set(value)


def _overflowed_or_underflowed(before: Value, after: Value, can_underflow: bool) -> Vector:
    """Whether a total has become infinite, NaN or zero, and was something else before."""
    flags = Vector.full(False, bool, after.lanes)
    for old, new in zip(lang.parts_of(before), lang.parts_of(after), strict=True):
        if new.is_float:
            is_special = ~lang.is_finite(new) | ((new == 0) & can_underflow)
            flags = flags | (is_special & (old == old) & (abs(old) != abs(new)))
    return flags


def _by_tree(operator: Emitter, nodes: list[Value]) -> list[Value]:
    """Combines the lanes of each leaf, in order, into one."""
    if (lanes := nodes[0].lanes) == 1:
        return nodes
    sides = range(0, lanes, 2), range(1, lanes, 2)
    # If the operator commutes, combine the vector's two halves, which needs no shuffle of lanes.
    if operator.program.only_step in _COMMUTING:
        sides = range(lanes // 2), range(lanes // 2, lanes)
    left, right = ([_lanes_of(x, side) for x in nodes] for side in sides)
    return _by_tree(operator, operator.combine(left, right))


def _lanes_of(x: Value, lanes: range) -> Value:
    return lang.each_part(lambda part: part.shuffled(lanes), x)
