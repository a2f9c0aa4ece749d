"""Integers, which serve as addresses too. Each operation on one appends an instruction."""

import contextvars
from typing import Self

from llvmlite import ir

INT64 = ir.IntType(64)

current_builder: contextvars.ContextVar[ir.IRBuilder] = contextvars.ContextVar("builder")


def builder() -> ir.IRBuilder:
    """The IR builder of the function that is being emitted."""
    return current_builder.get()


class Condition:
    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(builder().and_(self.value, other.value))

    def __or__(self, other: "Condition") -> "Condition":
        return Condition(builder().or_(self.value, other.value))

    def __invert__(self) -> "Condition":
        return Condition(builder().not_(self.value))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's condition is not known yet; use if_ or while_")


class Int:
    """A signed integer of 64 bits."""

    def __init__(self, value: ir.Value) -> None:
        self._value = value

    @property
    def value(self) -> ir.Value:
        return self._value

    def __add__(self, other: "IntLike") -> "Int":
        return Int(builder().add(self.value, value_of(other)))

    def __sub__(self, other: "IntLike") -> "Int":
        return Int(builder().sub(self.value, value_of(other)))

    def __mul__(self, other: "IntLike") -> "Int":
        return Int(builder().mul(self.value, value_of(other)))

    def __floordiv__(self, other: "IntLike") -> "Int":
        """Unsigned division, so neither operand may be negative."""
        return Int(builder().udiv(self.value, value_of(other)))

    def __and__(self, other: "IntLike") -> "Int":
        return Int(builder().and_(self.value, value_of(other)))

    def __or__(self, other: "IntLike") -> "Int":
        return Int(builder().or_(self.value, value_of(other)))

    def __lshift__(self, other: "IntLike") -> "Int":
        return Int(builder().shl(self.value, value_of(other)))

    def __rshift__(self, other: "IntLike") -> "Int":
        """A logical shift, which shifts zeros in."""
        return Int(builder().lshr(self.value, value_of(other)))

    def _compare(self, relation: str, other: "IntLike") -> Condition:
        return Condition(builder().icmp_signed(relation, self.value, value_of(other)))

    def __lt__(self, other: "IntLike") -> Condition:
        return self._compare("<", other)

    def __le__(self, other: "IntLike") -> Condition:
        return self._compare("<=", other)

    def __gt__(self, other: "IntLike") -> Condition:
        return self._compare(">", other)

    def __ge__(self, other: "IntLike") -> Condition:
        return self._compare(">=", other)

    def __eq__(self, other: "IntLike") -> Condition:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: "IntLike") -> Condition:  # type: ignore[override]
        return self._compare("!=", other)


IntLike = Int | int


class Variable(Int):
    """An integer that may change. Each use reads it anew."""

    def __init__(self, initial: IntLike) -> None:
        self._cell = on_stack(INT64)
        self.set(initial)

    @property
    def value(self) -> ir.Value:
        return builder().load(self._cell)

    def now(self) -> Int:
        return Int(self.value)

    def set(self, x: IntLike) -> None:
        builder().store(value_of(x), self._cell)

    def __iadd__(self, other: IntLike) -> Self:
        self.set(self + other)
        return self


def on_stack(kind: ir.Type) -> ir.Value:
    """LLVM promotes a stack slot to a register only if it is allocated in the entry block."""
    with builder().goto_entry_block():
        return builder().alloca(kind)


def value_of(x: IntLike) -> ir.Value:
    return x.value if isinstance(x, Int) else INT64(x)


def as_int(x: IntLike) -> Int:
    return Int(value_of(x))


def select(condition: Condition, if_true: IntLike, if_false: IntLike) -> Int:
    return Int(builder().select(condition.value, value_of(if_true), value_of(if_false)))


def minimum(a: Int, b: IntLike) -> Int:
    return select(a < b, a, b)


def maximum(a: Int, b: IntLike) -> Int:
    return select(a > b, a, b)


def clamp(x: Int, least: IntLike, most: IntLike) -> Int:
    return minimum(maximum(x, least), most)


def popcount(bits: Int) -> Int:
    return Int(builder().ctpop(bits.value))


def lowest_bit(bits: Int) -> Int:
    """The position of the lowest set bit. There must be one."""
    return Int(builder().cttz(bits.value, ir.IntType(1)(True)))


def without_lowest_bit(bits: Int) -> Int:
    return bits & (bits - 1)


def low_bits(bits: Int, count: IntLike) -> Int:
    """The lowest `count` bits. `count` must be under 64."""
    return bits & ((as_int(1) << count) - 1)
