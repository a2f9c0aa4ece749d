"""Vectors of numbers of one NumPy dtype. Each operation on one appends an instruction."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from jaxcompact._backends.simd.code.integers import INT64, Condition, Int, builder, on_stack

_FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}


def vector_type(dtype: np.dtype, lanes: int) -> ir.VectorType:
    if dtype.kind == "f":
        return ir.VectorType(_FLOATS[dtype.itemsize], lanes)
    return ir.VectorType(ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize), lanes)


class Numbers:
    """Real numbers or booleans. A Python number as an operand stands for a vector full of it."""

    def __init__(self, value: ir.Value, dtype: DTypeLike) -> None:
        self.value, self.dtype = value, np.dtype(dtype)
        self.lanes: int = value.type.count

    @classmethod
    def full(cls, x: Any, dtype: DTypeLike, lanes: int) -> "Numbers":
        """It goes by the bits, which keep -0.0 and NaN exact."""
        number, bits = np.asarray(x, dtype), np.dtype(f"int{8 * np.dtype(dtype).itemsize}")
        if number.dtype.kind == "b":
            return cls(vector_type(number.dtype, lanes)([bool(x)] * lanes), bool)
        return cls(vector_type(bits, lanes)([int(number.view(bits))] * lanes), bits).view(dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def like(self, x: Any) -> "Numbers":
        return x if isinstance(x, Numbers) else Numbers.full(x, self.dtype, self.lanes)

    def apply(self, instruction: str, other: Any) -> "Numbers":
        emit = getattr(builder(), instruction)
        return Numbers(emit(self.value, self.like(other).value), self.dtype)

    def intrinsic(self, name: str, *others: Any, dtype: DTypeLike | None = None) -> "Numbers":
        """Calls one of LLVM's functions, whose result may have another `dtype`."""
        dtypes = [self.dtype] if dtype is None else [np.dtype(dtype), self.dtype]
        suffixes = (f"v{self.lanes}{'f' if d.kind == 'f' else 'i'}{8 * d.itemsize}" for d in dtypes)
        operands = [self.value, *(self.like(x).value for x in others)]
        signature = ir.FunctionType(vector_type(dtypes[0], self.lanes), [x.type for x in operands])
        function = builder().module.declare_intrinsic(
            ".".join(["llvm", name, *suffixes]), (), signature
        )
        return Numbers(builder().call(function, operands), dtypes[0])

    def __add__(self, other: Any) -> "Numbers":
        return self.apply("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Any) -> "Numbers":
        return self.apply("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Any) -> "Numbers":
        return self.apply("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Any) -> "Numbers":
        return self.apply("fdiv", other)

    def __neg__(self) -> "Numbers":
        return (
            Numbers(builder().fneg(self.value), self.dtype)
            if self.is_float
            else self.like(0) - self
        )

    def __abs__(self) -> "Numbers":
        return self.intrinsic("fabs") if self.is_float else (self < 0).where(-self, self)

    def __and__(self, other: Any) -> "Numbers":
        return self.apply("and_", other)

    def __or__(self, other: Any) -> "Numbers":
        return self.apply("or_", other)

    def __xor__(self, other: Any) -> "Numbers":
        return self.apply("xor", other)

    def __invert__(self) -> "Numbers":
        return self ^ ~np.zeros((), self.dtype)

    def compare(self, relation: str, other: Any) -> "Numbers":
        """NaN is unequal to everything, and in no other relation."""
        emit = builder().icmp_signed if self.dtype.kind == "i" else builder().icmp_unsigned
        if self.is_float:
            emit = builder().fcmp_unordered if relation == "!=" else builder().fcmp_ordered
        return Numbers(emit(relation, self.value, self.like(other).value), bool)

    def __lt__(self, other: Any) -> "Numbers":
        return self.compare("<", other)

    def __gt__(self, other: Any) -> "Numbers":
        return self.compare(">", other)

    def equals(self, other: Any) -> "Numbers":
        return self.compare("==", other)

    def where(self, if_true: Any, if_false: Any) -> "Numbers":
        """For booleans. One of the two cases may be a Python number."""
        like = if_true if isinstance(if_true, Numbers) else if_false
        cases = (like.like(case).value for case in (if_true, if_false))
        return Numbers(builder().select(self.value, *cases), like.dtype)

    def view(self, dtype: DTypeLike) -> "Numbers":
        """The same bits, in another dtype of the same width."""
        return Numbers(
            builder().bitcast(self.value, vector_type(np.dtype(dtype), self.lanes)), dtype
        )

    def bits(self, kind: str = "int") -> "Numbers":
        return self.view(f"{kind}{8 * self.dtype.itemsize}")

    def astype(self, dtype: DTypeLike) -> "Numbers":
        """As XLA casts, so a float saturates in an integer dtype, and NaN becomes 0."""
        source, target = self.dtype, np.dtype(dtype)
        if source == target:
            return self
        if target.kind == "b":
            return self.compare("!=", 0)
        if self.is_float and target.kind != "f":
            return self.intrinsic(f"fpto{'s' if target.kind == 'i' else 'u'}i.sat", dtype=target)
        if self.is_float:
            cast = "fpext" if target.itemsize > source.itemsize else "fptrunc"
        elif target.kind == "f":
            cast = "sitofp" if source.kind == "i" else "uitofp"
        elif target.itemsize < source.itemsize:
            cast = "trunc"
        else:
            cast = "sext" if source.kind == "i" else "zext"
        return Numbers(
            getattr(builder(), cast)(self.value, vector_type(target, self.lanes)), target
        )

    def shuffled(self, lanes: Iterable[int], other: "Numbers | None" = None) -> "Numbers":
        """These lanes, of the vector followed by `other`."""
        indices = list(lanes)
        mask = ir.VectorType(ir.IntType(32), len(indices))(indices)
        return Numbers(
            builder().shuffle_vector(self.value, (other or self).value, mask), self.dtype
        )


class Complex(NamedTuple):
    real: Numbers
    imag: Numbers


Value = Numbers | Complex


def parts_of(x: Value) -> Sequence[Numbers]:
    return x if isinstance(x, Complex) else [x]


def each_part(fn: Callable[..., Numbers], *values: Value) -> Value:
    """Applies `fn` to real values, or to the real parts and then to the imaginary parts."""
    parts = list(map(fn, *map(parts_of, values)))
    return Complex(*parts) if len(parts) == 2 else parts[0]


def in_lanes(scalar: Value, lanes: int) -> Value:
    """Copies a value of one lane."""
    return each_part(lambda x: x.shuffled([0] * lanes), scalar)


def is_finite(x: Value) -> Numbers:
    real, *imag = parts_of(x)
    if not real.is_float:
        return Numbers.full(True, bool, real.lanes)
    return functools.reduce(operator.and_, (abs(part) < np.inf for part in (real, *imag)))


class ValueVariable:
    """A value that may change. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        self._like, self._cells = initial, [on_stack(x.value.type) for x in parts_of(initial)]
        self.set(initial)

    def now(self) -> Any:
        cells = iter(self._cells)
        return each_part(lambda like: Numbers(builder().load(next(cells)), like.dtype), self._like)

    def set(self, value: Value) -> None:
        for part, cell in zip(parts_of(value), self._cells, strict=True):
            builder().store(part.value, cell)


def in_every_lane(condition: Condition, lanes: int) -> Numbers:
    kind = vector_type(np.dtype(bool), lanes)
    return Numbers(builder().select(condition.value, kind([True] * lanes), kind(None)), bool)


def as_bits_of_an_int(flags: Numbers) -> Int:
    return Int(builder().zext(builder().bitcast(flags.value, ir.IntType(flags.lanes)), INT64))
