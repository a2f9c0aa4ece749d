"""Integers and conditions, for indices, counts and control flow."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcompact._backends.simd.lang.emitting import Expression, IrValue, builder, ir, stack_slot


class Condition(Expression):
    """One boolean, as a comparison of two `Int`s gives."""

    def __init__(self, value: IrValue) -> None:
        self.value = value

    def __and__(self, other: "Condition | bool") -> "Condition":
        return Condition(builder().and_(self.value, condition_value(other)))

    def __or__(self, other: "Condition | bool") -> "Condition":
        return Condition(builder().or_(self.value, condition_value(other)))

    def __invert__(self) -> "Condition":
        return Condition(builder().not_(self.value))


def condition_value(x: Condition | bool) -> IrValue:
    if not isinstance(x, Condition | bool):
        fix = "compare an Int with 0, or call a Vector's any()"
        raise TypeError(f"expected a Condition, got {type(x).__name__}; {fix}")
    return x.value if isinstance(x, Condition) else ir.IntType(1)(x)


def _operator(emit: Callable[[IrValue, IrValue], Any]) -> Callable[["Int", Any], Any]:
    """A `Vector` on the right gets its turn, and copies the `Int` into its lanes."""
    return lambda a, b: NotImplemented if hasattr(b, "lanes") else emit(a.value, int_value(b))


_Arithmetic = Callable[["Int", "IntLike"], "Int"]


def _arithmetic(instruction: str) -> tuple[_Arithmetic, _Arithmetic]:
    """The operator and its reflection."""
    emit = lambda a, b: Int(getattr(builder(), instruction)(a, b))
    return _operator(emit), _operator(lambda a, b: emit(b, a))


def _comparison(relation: str) -> Callable[["Int", Any], Any]:
    return _operator(lambda a, b: Condition(builder().icmp_signed(relation, a, b)))


class Int(Expression):
    """A signed integer of 64 bits, which wraps. As in Python, `//` and `>>` round down."""

    def __init__(self, value: IrValue) -> None:
        self._value = value

    @property
    def value(self) -> IrValue:
        return self._value

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __and__, __rand__ = _arithmetic("and_")
    __or__, __ror__ = _arithmetic("or_")
    __xor__, __rxor__ = _arithmetic("xor")
    __lshift__, __rlshift__ = _arithmetic("shl")
    __rshift__, __rrshift__ = _arithmetic("ashr")
    __lt__, __le__, __eq__ = _comparison("<"), _comparison("<="), _comparison("==")
    __gt__, __ge__, __ne__ = _comparison(">"), _comparison(">="), _comparison("!=")

    def __neg__(self) -> "Int":
        return 0 - self

    def __invert__(self) -> "Int":
        return self ^ -1

    def __floordiv__(self, divisor: "IntLike") -> "Int":
        """The divisor must not be 0."""
        if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
            return self >> (divisor.bit_length() - 1)
        truncated = Int(builder().sdiv(self.value, int_value(divisor)))
        was_rounded_up = (truncated * divisor != self) & ((self ^ divisor) < 0)
        return truncated - as_int(was_rounded_up)

    def __rfloordiv__(self, dividend: int) -> "Int":
        return as_int(dividend) // self

    def __mod__(self, divisor: "IntLike") -> "Int":
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> "Int":
        return as_int(dividend) % self


IntLike = Int | int


class Variable(Int):
    """An integer that `set`, `+=` and the like change. Each use reads its current value."""

    def __init__(self, initial: IntLike) -> None:
        self._slot = stack_slot(ir.IntType(64))
        self.set(initial)

    @property
    def value(self) -> IrValue:
        return builder().load(self._slot)

    def now(self) -> Int:
        """The current value, which later changes of the variable leave alone."""
        return Int(self.value)

    def set(self, value: IntLike) -> None:
        builder().store(int_value(value), self._slot)


def int_value(x: IntLike) -> IrValue:
    """It refuses a float, and an int that needs more than 64 bits."""
    return x.value if isinstance(x, Int) else ir.IntType(64)(int(np.int64(operator.index(x))))


def as_int(x: IntLike | Condition) -> Int:
    """A condition becomes 0 or 1, and a `Variable` its current value."""
    return Int(
        builder().zext(x.value, ir.IntType(64)) if isinstance(x, Condition) else int_value(x)
    )


def select(condition: Condition, if_true: IntLike, if_false: IntLike) -> Int:
    cases = int_value(if_true), int_value(if_false)
    return Int(builder().select(condition_value(condition), *cases))


def minimum(a: IntLike, b: IntLike) -> Int:
    return select(as_int(a) < b, a, b)


def maximum(a: IntLike, b: IntLike) -> Int:
    return select(as_int(a) > b, a, b)


def clamp(x: Int, least: IntLike, most: IntLike) -> Int:
    return minimum(maximum(x, least), most)


def popcount(bits: Int) -> Int:
    return Int(builder().ctpop(bits.value))


def lowest_bit(bits: Int) -> Int:
    """The position of the lowest set bit, or 64 if there is none."""
    return Int(builder().cttz(bits.value, ir.IntType(1)(False)))


def without_lowest_bit(bits: Int) -> Int:
    return bits & (bits - 1)


def low_bits(bits: IntLike, count: IntLike) -> Int:
    """The lowest `count` bits. `count` must be under 64."""
    return bits & ((as_int(1) << count) - 1)
