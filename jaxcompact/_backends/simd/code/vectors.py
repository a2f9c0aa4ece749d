"""Vectors, and their loads and stores. LLVM fits them to the processor's registers."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from jaxcompact._backends.simd.code.scalars import (
    INT64,
    Condition,
    Int,
    IntLike,
    builder,
    minimum,
    narrowed,
    on_stack,
    pointer,
)

_FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}

_LANE_NUMBER = ir.IntType(32)
_UNALIGNED = ir.IntType(32)(1)  # an alignment of one byte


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
        name, result = ".".join(["llvm", name, *suffixes]), vector_type(dtypes[0], self.lanes)
        return Numbers(call_intrinsic(name, result, *operands), dtypes[0])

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
        """The same bits, in another dtype. A wider one has fewer lanes."""
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Numbers(builder().bitcast(self.value, vector_type(np.dtype(dtype), lanes)), dtype)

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


def as_flags(bits: Int, lanes: int) -> Numbers:
    """The inverse of `as_bits_of_an_int`, for the lowest bits."""
    lowest = builder().trunc(bits.value, ir.IntType(lanes))
    return Numbers(builder().bitcast(lowest, vector_type(np.dtype(bool), lanes)), bool)


def load_components(address: Int, dtype: np.dtype, components: int, lanes: int) -> list[Value]:
    """Memory holds one element after another. This returns a vector for each of their scalars."""
    real = _stored_dtype(dtype)
    size, count = lanes * real.itemsize, components * dtype.itemsize // real.itemsize
    chunks = [load_numbers(address + k * size, real, lanes) for k in range(count)]
    scalars = _deinterleave(chunks)
    if dtype.kind == "c":
        return list(map(Complex, scalars[::2], scalars[1::2]))
    return [x.astype(dtype) for x in scalars]


def store_components(address: Int, values: Sequence[Value]) -> None:
    scalars = [x.astype(_stored_dtype(x.dtype)) for value in values for x in parts_of(value)]
    for k, chunk in enumerate(interleave(scalars)):
        store_numbers(address + k * chunk.lanes * chunk.dtype.itemsize, chunk)


def load_numbers(address: Int, dtype: DTypeLike, lanes: int) -> Numbers:
    kind = vector_type(np.dtype(dtype), lanes)
    return Numbers(builder().load(pointer(address, kind), align=1), dtype)


def store_numbers(address: Int, x: Numbers) -> None:
    builder().store(x.value, pointer(address, x.value.type), align=1)


def load_lanes(address: Int, dtype: np.dtype, lanes: "int | Numbers", otherwise: int) -> Numbers:
    """`lanes` is their number, or a mask. A lane that the mask leaves out touches no memory."""
    if isinstance(lanes, int):
        return load_numbers(address, dtype, lanes)
    others = Numbers.full(otherwise, dtype, lanes.lanes).value
    arguments = pointer(address, others.type), _UNALIGNED, lanes.value, others
    name = f"llvm.masked.load.v{lanes.lanes}i{8 * dtype.itemsize}.p0"
    return Numbers(call_intrinsic(name, others.type, *arguments), dtype)


def store_lanes(address: Int, x: Numbers, lanes: "int | Numbers | None") -> None:
    """All of `x`, unless `lanes` is a mask."""
    if not isinstance(lanes, Numbers):
        return store_numbers(address, x)
    name = f"llvm.masked.store.v{x.lanes}i{8 * x.dtype.itemsize}.p0"
    call_intrinsic(
        name, ir.VoidType(), x.value, pointer(address, x.value.type), _UNALIGNED, lanes.value
    )


def call_intrinsic(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [x.type for x in arguments])
    return builder().call(builder().module.declare_intrinsic(name, (), signature), arguments)


def splat(x: Int, dtype: DTypeLike, lanes: int) -> Numbers:
    return Numbers(Vector.full(x, lanes, np.dtype(dtype).itemsize).value, dtype)


def lane_numbers(dtype: DTypeLike, lanes: int) -> Numbers:
    return Numbers(vector_type(np.dtype(dtype), lanes)(list(range(lanes))), dtype)


def first_lanes(count: Int, dtype: np.dtype, lanes: int) -> Numbers:
    """A mask for numbers of `dtype`. The count may be negative, or more than the lanes."""
    return lane_numbers(dtype, lanes) < splat(minimum(count, lanes), dtype, lanes)


def load_scalar(address: Int, dtype: np.dtype, lanes: int) -> Value:
    """One scalar, in every lane."""
    (value,) = load_components(address, dtype, components=1, lanes=1)
    return in_lanes(value, lanes)


def transpose(rows: Sequence[Numbers]) -> list[Numbers]:
    """For a square. Each round swaps blocks of half the side, which any instruction set can do."""
    rows, side = list(rows), len(rows)
    for block in (side >> level for level in range(1, side.bit_length())):
        upper = [side + k - block if k & block else k for k in range(side)]
        for row in (row for row in range(side) if not row & block):
            a, b = rows[row], rows[row + block]
            rows[row] = a.shuffled(upper, b)
            rows[row + block] = a.shuffled([k + block for k in upper], b)
    return rows


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    """A boolean is a byte, and a complex number two floats."""
    if dtype.kind == "c":
        return np.finfo(dtype).dtype
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def _deinterleave(chunks: Sequence[Numbers]) -> list[Numbers]:
    """An even number of scalars is halved. With an odd number, each lane has one of each."""
    count, lanes = len(chunks), chunks[0].lanes
    if count % 2 == 0:
        pairs = list(zip(chunks[::2], chunks[1::2], strict=True))
        evens, odds = ([a.shuffled(range(k, 2 * lanes, 2), b) for a, b in pairs] for k in (0, 1))
        halves = zip(_deinterleave(evens), _deinterleave(odds), strict=True)
        return [scalar for pair in halves for scalar in pair]
    if count == 1:
        return list(chunks)
    scalars = []
    for scalar in range(count):
        offsets = range(scalar, count * lanes, count)
        blended = _blend({offset % lanes: chunks[offset // lanes] for offset in offsets})
        scalars.append(blended.shuffled(offset % lanes for offset in offsets))
    return scalars


def interleave(scalars: Sequence[Numbers]) -> list[Numbers]:
    """The inverse of `_deinterleave`."""
    count, lanes = len(scalars), scalars[0].lanes
    if count % 2 == 0:
        zipped = [k // 2 + k % 2 * lanes for k in range(2 * lanes)]
        pairs = zip(interleave(scalars[::2]), interleave(scalars[1::2]), strict=True)
        return [a.shuffled(half, b) for a, b in pairs for half in (zipped[:lanes], zipped[lanes:])]
    if count == 1:
        return list(scalars)
    placed = [
        x.shuffled(sorted(range(lanes), key=lambda element: (element * count + k) % lanes))
        for k, x in enumerate(scalars)
    ]
    return [
        _blend({lane: placed[(first + lane) % count] for lane in range(lanes)})
        for first in range(0, count * lanes, lanes)
    ]


def _blend(sources: Mapping[int, Numbers]) -> Numbers:
    """The vector that has each lane from that lane's own source."""
    result, *others = dict.fromkeys(sources.values())
    for other in others:
        lanes = (k + len(sources) * (sources[k] is other) for k in range(len(sources)))
        result = result.shuffled(lanes, other)
    return result


def _integer_lanes(lanes: int, lane_bytes: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(8 * lane_bytes), lanes)


class Vector:
    """Integers that are only moved, whatever their elements' dtype."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.lanes: int = value.type.count
        self.lane_bytes: int = value.type.element.width // 8

    @classmethod
    def load(cls, address: Int, lanes: int, lane_bytes: int) -> "Vector":
        return cls(builder().load(pointer(address, _integer_lanes(lanes, lane_bytes)), align=1))

    @classmethod
    def full(cls, x: IntLike, lanes: int, lane_bytes: int) -> "Vector":
        zeros = _integer_lanes(lanes, lane_bytes)(None)
        first = builder().insert_element(zeros, narrowed(x, lane_bytes), _LANE_NUMBER(0))
        all_from_first = ir.VectorType(_LANE_NUMBER, lanes)(None)
        return cls(builder().shuffle_vector(first, zeros, all_from_first))

    def store(self, address: Int) -> None:
        builder().store(self.value, pointer(address, self.value.type), align=1)

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(builder().add(self.value, other.value))

    def __and__(self, other: "Vector") -> "Vector":
        return Vector(builder().and_(self.value, other.value))

    def widened(self, lane_bytes: int) -> "Vector":
        """The same signed numbers, in lanes at least as wide."""
        if lane_bytes == self.lane_bytes:
            return self
        return Vector(builder().sext(self.value, _integer_lanes(self.lanes, lane_bytes)))

    def view(self, lane_bytes: int) -> "Vector":
        """The same bytes, reinterpreted as lanes of another width."""
        lanes = self.lanes * self.lane_bytes // lane_bytes
        return Vector(builder().bitcast(self.value, _integer_lanes(lanes, lane_bytes)))

    def take(self, lanes: "Vector") -> "Vector":
        """`self[lanes]`. LLVM's IR has no variable permute, but its code generators spot this."""
        taken = self.value.type(None)
        for lane in map(_LANE_NUMBER, range(self.lanes)):
            source = builder().extract_element(lanes.value, lane)
            element = builder().extract_element(self.value, source)
            taken = builder().insert_element(taken, element, lane)
        return Vector(taken)

    def where_below(self, limit: "Vector", if_below: "Vector", otherwise: "Vector") -> "Vector":
        """Selects by `self < limit`, compared as unsigned, so a negative lane is not below."""
        is_below = builder().icmp_unsigned("<", self.value, limit.value)
        return Vector(builder().select(is_below, if_below.value, otherwise.value))
