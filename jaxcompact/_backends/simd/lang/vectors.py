"""SIMD vectors of any length. LLVM fits them to the processor's registers."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxcompact._backends.simd.lang import emitting
from jaxcompact._backends.simd.lang.emitting import Expression, IrType, IrValue, builder, ir
from jaxcompact._backends.simd.lang.scalars import Condition, Int, minimum

_Operator = Callable[["Vector", Any], "Vector"]


def vector_type(dtype: DTypeLike, lanes: int) -> IrType:
    kind, size = np.dtype(dtype).kind, np.dtype(dtype).itemsize
    if kind == "f":
        return ir.VectorType({4: ir.FloatType, 8: ir.DoubleType}[size](), lanes)
    return ir.VectorType(ir.IntType(1 if kind == "b" else 8 * size), lanes)


@functools.lru_cache(maxsize=1024)
def _constant(dtype: np.dtype, integers: tuple[int, ...]) -> IrValue:
    """It is cached, since llvmlite makes and formats a Python object for every lane."""
    return vector_type(dtype, len(integers))(integers)


def _operator(symbol: str, **instructions: str) -> tuple[_Operator, _Operator]:
    """The operator and its reflection. The keywords are the NumPy kinds that it is defined for."""

    def apply(a: "Vector", b: Any) -> "Vector":
        for kinds, instruction in instructions.items():
            if a.dtype.kind in kinds:
                return a.apply(instruction, b)
        raise TypeError(f"a Vector of {a.dtype} has no operator {symbol}; use astype first")

    return apply, lambda b, a: apply(b.like(a), b)


def _comparison(relation: str) -> Callable[["Vector", Any], Any]:
    return lambda a, b: a.compare(relation, b)


class Vector(Expression):
    """Real numbers or booleans of one dtype. A number or an `Int` operand fills every lane."""

    def __init__(self, value: IrValue, dtype: DTypeLike) -> None:
        self._value, self.dtype = value, np.dtype(dtype)
        self.lanes: int = value.type.count

    @property
    def value(self) -> IrValue:
        return self._value

    @staticmethod
    def full(x: Any, dtype: DTypeLike, lanes: int) -> "Vector":
        """`x` is a Python number, an `Int` or a `Condition`."""
        if isinstance(x, Int | Condition):
            own_dtype = np.int64 if isinstance(x, Int) else bool
            one_lane = Vector(builder().bitcast(x.value, vector_type(own_dtype, 1)), own_dtype)
            return one_lane.astype(dtype).broadcast(lanes)
        number = np.asarray(x, dtype)
        if number.dtype.kind != "f" and number != x:
            raise TypeError(f"a Vector of {number.dtype} can't hold {x!r}; use astype first")
        # Build the constant from its integer bits, so that -0.0 and NaN stay exact.
        bits = number if number.dtype.kind == "b" else number.view(f"int{8 * number.itemsize}")
        return Vector(_constant(bits.dtype, (bits.item(),) * lanes), bits.dtype).view(dtype)

    @staticmethod
    def iota(dtype: DTypeLike, lanes: int) -> "Vector":
        """The integers 0, 1, 2 and so on."""
        return Vector(_constant(np.dtype(dtype), tuple(range(lanes))), dtype)

    @staticmethod
    def from_bitmask(bits: Int, lanes: int) -> "Vector":
        """Booleans, of which lane k is bit k."""
        lowest = builder().trunc(bits.value, ir.IntType(lanes))
        return Vector(builder().bitcast(lowest, vector_type(bool, lanes)), bool)

    def bitmask(self) -> Int:
        """An integer whose bit k tells whether lane k is nonzero."""
        bits = builder().bitcast(self.astype(bool).value, ir.IntType(self.lanes))
        return Int(builder().zext(bits, ir.IntType(64)))

    def any(self) -> Condition:
        return self.bitmask() != 0

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def like(self, x: Any) -> "Vector":
        """`x` as a vector of this one's dtype and length."""
        if not isinstance(x, Vector):
            return Vector.full(x, self.dtype, self.lanes)
        if (x.dtype, x.lanes) != (self.dtype, self.lanes):
            types = f"{self.dtype}[{self.lanes}] and {x.dtype}[{x.lanes}]"
            raise TypeError(f"Vectors of {types} don't match; use astype or broadcast")
        return x

    def apply(self, instruction: str, other: Any) -> "Vector":
        """Emits one of LLVM's binary instructions, by its name in llvmlite."""
        emit = getattr(builder(), instruction)
        return Vector(emit(self.value, self.like(other).value), self.dtype)

    def intrinsic(self, name: str, *others: Any, dtype: DTypeLike | None = None) -> "Vector":
        """Calls one of LLVM's intrinsic functions, whose result may have another `dtype`."""
        dtypes = [self.dtype] if dtype is None else [np.dtype(dtype), self.dtype]
        name = ".".join(["llvm", name, *(type_suffix(d, self.lanes) for d in dtypes)])
        operands = [self.value, *(self.like(x).value for x in others)]
        result = emitting.call_intrinsic(name, vector_type(dtypes[0], self.lanes), *operands)
        return Vector(result, dtypes[0])

    def compare(self, relation: str, other: Any) -> "Vector":
        """NaN is unequal to everything, and in no other relation."""
        emit = builder().icmp_signed if self.dtype.kind == "i" else builder().icmp_unsigned
        if self.is_float:
            emit = builder().fcmp_unordered if relation == "!=" else builder().fcmp_ordered
        return Vector(emit(relation, self.value, self.like(other).value), bool)

    __add__, __radd__ = _operator("+", f="fadd", iu="add")
    __sub__, __rsub__ = _operator("-", f="fsub", iu="sub")
    __mul__, __rmul__ = _operator("*", f="fmul", iu="mul")
    __truediv__, __rtruediv__ = _operator("/", f="fdiv")
    __and__, __rand__ = _operator("&", biu="and_")
    __or__, __ror__ = _operator("|", biu="or_")
    __xor__, __rxor__ = _operator("^", biu="xor")
    __lshift__, __rlshift__ = _operator("<<", iu="shl")
    __rshift__, __rrshift__ = _operator(">>", i="ashr", u="lshr")
    __lt__, __le__, __eq__ = _comparison("<"), _comparison("<="), _comparison("==")
    __gt__, __ge__, __ne__ = _comparison(">"), _comparison(">="), _comparison("!=")

    def __neg__(self) -> "Vector":
        return Vector(builder().fneg(self.value), self.dtype) if self.is_float else 0 - self

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs") if self.is_float else (self < 0).where(-self, self)

    def __invert__(self) -> "Vector":
        return self ^ np.invert(np.zeros((), self.dtype))

    def where(self, if_true: Any, if_false: Any) -> "Vector":
        """Chooses by this vector's booleans. One of the two cases may be a number."""
        like = if_true if isinstance(if_true, Vector) else if_false
        cases = (like.like(case).value for case in (if_true, if_false))
        return Vector(builder().select(self.astype(bool).value, *cases), like.dtype)

    def minimum(self, other: "Vector") -> "Vector":
        """For integers."""
        return self.intrinsic({"i": "smin", "u": "umin"}[self.dtype.kind], other)

    def maximum(self, other: "Vector") -> "Vector":
        """For integers."""
        return self.intrinsic({"i": "smax", "u": "umax"}[self.dtype.kind], other)

    def item(self) -> Int:
        """The first lane, as `astype` would make it an int64."""
        return Int(builder().bitcast(self.broadcast(1).astype(np.int64).value, ir.IntType(64)))

    def view(self, dtype: DTypeLike) -> "Vector":
        """The same bits, in another dtype. A wider one has fewer lanes."""
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Vector(builder().bitcast(self.value, vector_type(dtype, lanes)), dtype)

    def bits(self, kind: str = "int") -> "Vector":
        """The same bits, as integers of the same width. `kind` is "int" or "uint"."""
        return self.view(f"{kind}{8 * self.dtype.itemsize}")

    def astype(self, dtype: DTypeLike) -> "Vector":
        """As XLA casts, so a float saturates in an integer dtype, and NaN becomes 0."""
        source, target = self.dtype, np.dtype(dtype)
        if source == target:
            return Vector(self.value, target)
        if target.kind == "b":
            return self != 0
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
        return Vector(getattr(builder(), cast)(self.value, vector_type(target, self.lanes)), target)

    def shuffled(self, lanes: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """These lanes, of this vector followed by `other`."""
        indices, second = tuple(lanes), self if other is None else self.like(other)
        if indices == tuple(range(self.lanes)):
            return Vector(self.value, self.dtype)
        mask = _constant(np.dtype(np.int32), indices)
        return Vector(builder().shuffle_vector(self.value, second.value, mask), self.dtype)

    def broadcast(self, lanes: int) -> "Vector":
        """The first lane, in each of so many."""
        return self.shuffled([0] * lanes)

    def reduce(self, combine: _Operator) -> "Vector":
        """Folds a power of two of lanes into one, by a function that commutes."""
        if (half := self.lanes // 2) == 0:
            return self
        halves = self.shuffled(range(half)), self.shuffled(range(half, 2 * half))
        return combine(*halves).reduce(combine)


class VectorVariable(Vector):
    """A vector that `set`, `+=` and the like change. Each use reads its current value."""

    def __init__(self, initial: Vector) -> None:
        self.dtype, self.lanes = initial.dtype, initial.lanes
        self._slot = emitting.stack_slot(vector_type(self.dtype, self.lanes))
        self.set(initial)

    @property
    def value(self) -> IrValue:
        return builder().load(self._slot)

    def now(self) -> Vector:
        """The current value, which later changes of the variable leave alone."""
        return Vector(self.value, self.dtype)

    def set(self, value: Any) -> None:
        builder().store(self.like(value).value, self._slot)


def type_suffix(dtype: np.dtype, lanes: int) -> str:
    """How the name of an LLVM intrinsic spells a vector's type."""
    return f"v{lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def first_lanes(count: Int, dtype: np.dtype, lanes: int) -> Vector:
    """Booleans that are true in the first `count` lanes, to mask vectors of `dtype`."""
    return Vector.iota(f"int{8 * dtype.itemsize}", lanes) < minimum(count, lanes)


def flipped_if_negative(bits: Vector) -> Vector:
    """Turns a float's sign and magnitude into two's complement order, and back."""
    return (bits < 0).where(bits ^ np.iinfo(bits.dtype.name).max, bits)


class Complex(Expression):
    """A vector of complex numbers. `operators.py` has their arithmetic."""

    def __init__(self, real: Vector, imag: Vector) -> None:
        self.real, self.imag, self.lanes = real, imag, real.lanes


Value = Vector | Complex


class ValueVariable(Expression):
    """Like a `VectorVariable`, for code that serves real and complex numbers alike."""

    def __init__(self, initial: Value) -> None:
        self._parts = list(map(VectorVariable, parts_of(initial)))

    def now(self) -> Value:
        return from_parts([part.now() for part in self._parts])

    def set(self, value: Value) -> None:
        for variable, part in zip(self._parts, parts_of(value), strict=True):
            variable.set(part)


def parts_of(x: Value) -> list[Vector]:
    """The real part, and then any imaginary part."""
    return [x.real, x.imag] if isinstance(x, Complex) else [x]


def from_parts(parts: Sequence[Vector]) -> Value:
    return Complex(*parts) if len(parts) == 2 else parts[0]


def each_part(fn: Callable[..., Vector], *values: Value) -> Value:
    """Applies `fn` to real values, or to the real parts and then to the imaginary parts."""
    return from_parts(list(map(fn, *map(parts_of, values))))


def choose(flags: Vector, if_true: Value, if_false: Value) -> Value:
    return each_part(flags.where, if_true, if_false)


def cast(x: Value, dtype: np.dtype) -> Value:
    """As in JAX, a cast to a real dtype or to bool drops an imaginary part."""
    if dtype.kind != "c":
        return parts_of(x)[0].astype(dtype)
    real, *imag = (part.astype(np.finfo(dtype).dtype) for part in parts_of(x))
    return Complex(real, imag[0] if imag else real.like(0))


def is_finite(x: Value) -> Vector:
    if isinstance(x, Complex):
        return is_finite(x.real) & is_finite(x.imag)
    return abs(x) < np.inf if x.is_float else Vector.full(True, bool, x.lanes)
