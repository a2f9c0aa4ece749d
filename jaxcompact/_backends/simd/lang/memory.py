"""Typed pointers, with their loads and stores. No index is checked against any bound."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from jax.typing import DTypeLike

from jaxcompact._backends.simd.lang import emitting, vectors
from jaxcompact._backends.simd.lang.emitting import Expression, IrType, IrValue, builder, ir
from jaxcompact._backends.simd.lang.scalars import Condition, Int, IntLike, int_value
from jaxcompact._backends.simd.lang.vectors import Complex, Value, Vector

CACHE_LINE = 64  # bytes


class Buffer(Expression):
    """A pointer to elements of one dtype.

    `x[i]` reads or writes one integer, and `x[i:]` points at element i. As in C, a negative index
    counts back from the first element.
    """

    __iter__ = None  # Forbid iteration, which would call `__getitem__` without end.

    def __init__(
        self, pointer: IrValue, dtype: DTypeLike = np.uint8, width: IntLike | None = None
    ) -> None:
        self.value, self.dtype = builder().bitcast(pointer, byte_pointer()), np.dtype(dtype)
        self.width = self.dtype.itemsize if width is None else width  # the bytes of an element

    @staticmethod
    def at(address: IntLike, dtype: DTypeLike = np.uint8) -> "Buffer":
        """For memory that C code describes by its address."""
        return Buffer(builder().inttoptr(int_value(address), byte_pointer()), dtype)

    @property
    def address(self) -> Int:
        return Int(builder().ptrtoint(self.value, ir.IntType(64)))

    def view(self, dtype: DTypeLike) -> "Buffer":
        """The same memory, as elements of another dtype."""
        return Buffer(self.value, dtype)

    def view_opaque(self, width: IntLike) -> "Buffer":
        """The same memory, as elements of `width` bytes that can only be copied."""
        return Buffer(self.value, np.void, width)

    @overload
    def __getitem__(self, index: IntLike) -> Int: ...
    @overload
    def __getitem__(self, index: slice) -> "Buffer": ...
    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            loaded = builder().load(self._pointer(index, self._integer_type()), align=1)
            extend = builder().sext if self.dtype.kind == "i" else builder().zext
            return Int(extend(loaded, ir.IntType(64)))
        if index.start is None or index.stop is not None or index.step is not None:
            raise TypeError(
                "a Buffer's slice has only a start; use load(index, lanes) for a Vector"
            )
        return Buffer(self._pointer(index.start, ir.IntType(8)), self.dtype, self.width)

    def __setitem__(self, index: IntLike, x: IntLike) -> None:
        narrowed = builder().trunc(int_value(x), kind := self._integer_type())
        builder().store(narrowed, self._pointer(index, kind), align=1)

    def load_pointer(self, index: IntLike) -> "Buffer":
        """Reads an element that is itself a pointer, as a buffer of bytes."""
        return Buffer(builder().load(self._pointer(index, byte_pointer()), align=1))

    def store_pointer(self, index: IntLike, buffer: "Buffer") -> None:
        builder().store(buffer.value, self._pointer(index, byte_pointer()), align=1)

    def load(self, index: IntLike, lanes: int, mask: Vector | None = None, fill: Any = 0) -> Vector:
        """So many elements, from `index` on. A lane whose `mask` is false reads no memory."""
        dtype = self._stored_dtype()
        pointer = self._pointer(index, kind := vectors.vector_type(dtype, lanes))
        if mask is None:
            loaded = builder().load(pointer, align=1)
        else:
            name = f"llvm.masked.load.{vectors.type_suffix(dtype, lanes)}.p0"
            others, alignment = Vector.full(fill, dtype, lanes).value, ir.IntType(32)(1)
            loaded = emitting.call_intrinsic(name, kind, pointer, alignment, mask.value, others)
        return Vector(loaded, dtype).astype(self.dtype)

    def store(self, index: IntLike, x: Vector, mask: Vector | None = None) -> None:
        """Stores the lanes from `index` on. A lane whose `mask` is false writes no memory."""
        if x.dtype != self.dtype:
            raise TypeError(f"a Buffer of {self.dtype} can't store a Vector of {x.dtype}")
        stored = x.astype(self._stored_dtype())
        operands = stored.value, self._pointer(index, stored.value.type)
        if mask is None:
            builder().store(*operands, align=1)
        else:
            name = f"llvm.masked.store.{vectors.type_suffix(stored.dtype, x.lanes)}.p0"
            emitting.call_intrinsic(name, ir.VoidType(), *operands, ir.IntType(32)(1), mask.value)

    def load_components(self, index: IntLike, lanes: int, components: int = 1) -> list[Value]:
        """Reads `lanes` groups of adjacent elements. Result k has the k-th of each group."""
        if self.dtype.kind == "c":
            reals = self[index:].view(np.finfo(self.dtype).dtype)
            parts: list[Any] = reals.load_components(0, lanes, 2 * components)
            return list(map(Complex, parts[::2], parts[1::2]))
        stored = self[index:].view(self._stored_dtype())
        loaded = [stored.load(k * lanes, lanes) for k in range(components)]
        return [x.astype(self.dtype) for x in _deinterleave(loaded)]

    def store_components(self, index: IntLike, values: Sequence[Value]) -> None:
        """The inverse of `load_components`."""
        parts = [x for value in values for x in vectors.parts_of(vectors.cast(value, self.dtype))]
        stored = self[index:].view(np.uint8 if self.dtype.kind == "b" else parts[0].dtype)
        for k, x in enumerate(interleave([part.astype(stored.dtype) for part in parts])):
            stored.store(k * x.lanes, x)

    def load_broadcast(self, index: IntLike, lanes: int) -> Value:
        """One element, in every lane."""
        return vectors.each_part(lambda x: x.broadcast(lanes), *self.load_components(index, 1))

    def copy_from(self, source: "Buffer", count: IntLike = 1) -> None:
        """A small, constant size becomes a load and a store, and any other a call of memcpy."""
        operands = [self.value, source.value, int_value(count * self.width)]
        memcpy = builder().module.declare_intrinsic("llvm.memcpy", [x.type for x in operands])
        builder().call(memcpy, [*operands, ir.IntType(1)(False)])  # False means not volatile.

    def prefetch(self, index: IntLike) -> None:
        """Asks for the element's cache line in the L2 cache. An invalid address is ignored."""
        int32, pointer = ir.IntType(32), self[index:].value
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        intrinsic = builder().module.declare_intrinsic("llvm.prefetch", [pointer.type], signature)
        for_reading, in_level_2, is_data = int32(0), int32(2), int32(1)
        builder().call(intrinsic, [pointer, for_reading, in_level_2, is_data])

    def atomic_add(self, index: IntLike, amount: IntLike) -> Int:
        """Returns the new int64. What other threads stored before their adds is then visible."""
        pointer = self._pointer(index, ir.IntType(64))
        return Int(builder().atomic_rmw("add", pointer, int_value(amount), "acq_rel")) + amount

    def if_else(self, condition: Condition, other: "Buffer") -> "Buffer":
        """This buffer if the condition holds, and otherwise `other`."""
        pointer = builder().select(condition.value, self.value, other.value)
        return Buffer(pointer, self.dtype, self.width)

    def _pointer(self, index: IntLike, pointee: IrType) -> IrValue:
        is_first = isinstance(index, int) and index == 0
        pointer = self.value if is_first else builder().gep(self.value, [_bytes(index, self.width)])
        return builder().bitcast(pointer, pointee.as_pointer())

    def _integer_type(self) -> IrType:
        if self.dtype.kind not in "biu":
            raise TypeError(f"a Buffer of {self.dtype} holds no Int; use load and store")
        return ir.IntType(8 * self.dtype.itemsize)

    def _stored_dtype(self) -> np.dtype:
        """A boolean is a byte in memory."""
        if self.dtype.kind not in "biuf":
            raise TypeError(f"a Buffer of {self.dtype} holds no Vector; use view first")
        return np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype


def _bytes(index: IntLike, width: IntLike) -> IrValue:
    return int_value(index if isinstance(width, int) and width == 1 else index * width)


def byte_pointer() -> IrType:
    return ir.IntType(8).as_pointer()


def constant(data: np.ndarray) -> Buffer:
    """A read-only copy of `data`, flattened."""
    module, kind = builder().module, ir.ArrayType(ir.IntType(8), data.nbytes)
    variable = ir.GlobalVariable(module, kind, module.get_unique_name("constant"))
    variable.initializer = kind(bytearray(data.tobytes()))
    variable.global_constant, variable.linkage, variable.align = True, "private", CACHE_LINE
    variable.unnamed_addr = True  # LLVM then merges equal constants.
    return Buffer(variable, data.dtype)


def on_stack(count: int, dtype: DTypeLike, zeroed: bool = False) -> Buffer:
    """Room for `count` elements, which starts at a cache line and lasts until the function returns.

    A thread may have a small stack, so more than a few KiB belong in `Task.scratch`.
    """
    kind = ir.ArrayType(ir.IntType(64), -(-count * np.dtype(dtype).itemsize // 8))
    slot = emitting.stack_slot(kind)
    slot.align = CACHE_LINE
    if zeroed:
        builder().store(kind(None), slot)
    return Buffer(slot, dtype)


def _deinterleave(loaded: Sequence[Vector]) -> list[Vector]:
    """Turns n consecutive vectors into n others. Result k has every n-th element from k on."""
    count, lanes = len(loaded), loaded[0].lanes
    if count % 2 == 0:
        pairs = list(zip(loaded[::2], loaded[1::2], strict=True))
        evens, odds = ([a.shuffled(range(k, 2 * lanes, 2), b) for a, b in pairs] for k in (0, 1))
        halves = zip(_deinterleave(evens), _deinterleave(odds), strict=True)
        return [component for pair in halves for component in pair]
    if count == 1:
        return list(loaded)
    # An odd count puts each element of a result in a different lane of `loaded`. So blends can
    # collect them in one vector, and one shuffle puts them in order.
    components = []
    for component in range(count):
        offsets = range(component, count * lanes, count)
        blended = _blend(loaded, {offset % lanes: offset // lanes for offset in offsets})
        components.append(blended.shuffled(offset % lanes for offset in offsets))
    return components


def interleave(components: Sequence[Vector]) -> list[Vector]:
    """Consecutive vectors that hold lane 0 of each component, then lane 1 of each, and so on."""
    count, lanes = len(components), components[0].lanes
    if count % 2 == 0:
        zipped = [k // 2 + k % 2 * lanes for k in range(2 * lanes)]
        pairs = zip(interleave(components[::2]), interleave(components[1::2]), strict=True)
        return [a.shuffled(half, b) for a, b in pairs for half in (zipped[:lanes], zipped[lanes:])]
    if count == 1:
        return list(components)
    placed = [
        x.shuffled(sorted(range(lanes), key=lambda element: (element * count + k) % lanes))
        for k, x in enumerate(components)
    ]
    return [
        _blend(placed, {lane: (first + lane) % count for lane in range(lanes)})
        for first in range(0, count * lanes, lanes)
    ]


def _blend(sources: Sequence[Vector], source_of_lane: dict[int, int]) -> Vector:
    """The vector whose lane k is lane k of `sources[source_of_lane[k]]`."""
    first, *others = dict.fromkeys(source_of_lane.values())
    result, lanes = sources[first], len(source_of_lane)
    for other in others:
        chosen = (k + lanes * (source_of_lane[k] == other) for k in range(lanes))
        result = result.shuffled(chosen, sources[other])
    return result
