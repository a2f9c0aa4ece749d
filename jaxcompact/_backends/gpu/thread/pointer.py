"""Loads and stores in global and shared memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir.dialects import arith, llvm

from jaxcompact._backends.gpu.thread.mlir import assembly, integer, per_thread

_SHARED_ADDRESS_SPACE = 3
_LARGEST_OFFSET = 1 << 27  # in elements of up to 8 bytes, since PTX takes a signed 32-bit offset


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A flat view of a buffer in global or shared memory, from element `start + offset` on.

    `start` may be an int64 scalar, so buffers can be of any size while indices stay int32. The
    static `offset` goes into the instruction, so accesses that differ only in it share an address.
    """

    ref: Any
    offset: int = 0
    viewed_as: jnp.dtype | None = None  # the elements' dtype, if it is not the buffer's
    start: ArrayLike = 0

    def __add__(self, elements: ArrayLike) -> "Pointer":
        if isinstance(elements, int) and abs(self.offset + elements) <= _LARGEST_OFFSET:
            return dataclasses.replace(self, offset=self.offset + elements)
        start, more = (jnp.asarray(x, jnp.int64) for x in (self.start, elements))
        return dataclasses.replace(self, start=start + more)

    def at_row(self, row: ArrayLike) -> "Pointer":
        """Points at a row's value, in a buffer with one value per row or one for all rows."""
        return self + row if self.varies else self

    @property
    def varies(self) -> bool:
        return self.ref.shape != (1,)

    @property
    def dtype(self) -> jnp.dtype:
        return self.ref.dtype if self.viewed_as is None else self.viewed_as

    @property
    def register_dtype(self) -> jnp.dtype:
        """Integers of 32 and 64 bits keep their dtype. Other elements are loaded as their bits."""
        bits = 8 * self.dtype.itemsize
        is_kept = bits >= 32 and self.dtype.kind in "iu"
        return jnp.dtype(self.dtype if is_kept else f"int{max(bits, 32)}")

    def load(self, index: ArrayLike, where: ArrayLike = True, pure: bool = False) -> Array:
        """The element at `index`, or 0 if `where` is false.

        A `pure` load, of memory that nothing writes, is dropped if it is unused.
        """
        opcode = f"ld.{{}}.u{8 * self.dtype.itemsize}"
        return self._load(index, where, opcode, self.register_dtype, pure)[0]

    def load_vector(self, index: ArrayLike, where: ArrayLike) -> list[Array]:
        """The 16 aligned bytes at `index` as four uint32s, or zeros if `where` is false."""
        return self._load(index, where, "ld.{}.v4.b32", jnp.uint32)

    def store(self, index: ArrayLike, value: Array, where: ArrayLike = True) -> None:
        """Stores `value`, in the form that `load` returns, at `index` if `where` is true."""
        self._store(index, [value], where, f"st.{{}}.b{8 * self.dtype.itemsize}")

    def store_vector(self, index: ArrayLike, limbs: Sequence[Array], where: ArrayLike) -> None:
        """Stores four 32-bit values in the 16 aligned bytes at `index`, if `where` is true."""
        self._store(index, limbs, where, "st.{}.v4.b32")

    def prefetch(self, index: ArrayLike, where: ArrayLike) -> None:
        """Starts to bring the cache line at `index` into the L2 cache, if `where` is true."""

        def emit(space: str, offset: int, *operands: Any) -> list[Any]:
            return assembly(f"@$1 prefetch.{space}.L2 [$0+{offset}];", "l,b", operands, [])

        self._access(emit, index, [where], [], writes=False)

    def add_atomically(self, index: ArrayLike, value: Array, where: ArrayLike) -> None:
        """Adds a 32-bit integer to the one at `index` in shared memory, if `where` is true."""
        self._store(index, [value], where, "red.{}.add.u32")

    # Concurrent blocks communicate through the next three methods. Each is one atomic access to
    # the 64 aligned bits at `index`, and orders no other access.

    def load_relaxed(self, index: ArrayLike, where: ArrayLike) -> Array:
        return self._load(index, where, "ld.relaxed.gpu.{}.b64", jnp.uint64)[0]

    def store_relaxed(self, index: ArrayLike, value: Array, where: ArrayLike) -> None:
        self._store(index, [value], where, "st.relaxed.gpu.{}.b64")

    def fetch_and_increment(self, index: ArrayLike, where: ArrayLike) -> Array:
        return self._load(index, where, "atom.relaxed.gpu.{}.add.u64", jnp.uint64)[0]

    def _store(
        self, index: ArrayLike, values: Sequence[Array], where: ArrayLike, opcode: str
    ) -> None:
        source = _operand([f"${k + 2}" for k in range(len(values))])
        registers = ",".join(_constraint(8 * value.dtype.itemsize) for value in values)

        def emit(space: str, offset: int, address: Any, where: Any, *values: Any) -> list[Any]:
            text = f"@$1 {opcode.format(space)} [$0+{offset}], {source};"
            constraints = f"{_constraint(address.type.width)},b,{registers}"
            return assembly(text, constraints, [address, where, *values], [])

        self._access(emit, index, [where, *values], [], writes=True)

    def _load(
        self, index: ArrayLike, where: ArrayLike, opcode: str, dtype: DTypeLike, pure: bool = False
    ) -> list[Array]:
        count, addend = 4 if ".v4." in opcode else 1, ", 1" if opcode.startswith("atom") else ""
        bits = 8 * jnp.dtype(dtype).itemsize
        registers = [f"${k}" for k in range(count)]
        target = _operand(registers)

        def emit(space: str, offset: int, address: Any, where: Any) -> list[Any]:
            text = "".join(f"mov.b{bits} {register}, 0; " for register in registers)
            text += f"@${count + 1} {opcode.format(space)} {target}, [${count}+{offset}]{addend};"
            constraints = f"=&{_constraint(bits)}," * count + f"{_constraint(address.type.width)},b"
            return assembly(text, constraints, [address, where], [bits] * count, pure)

        return self._access(emit, index, [where], [dtype] * count, writes=bool(addend))

    def _access(
        self,
        emit: Callable[..., list[Any]],
        index: ArrayLike,
        args: Sequence[ArrayLike],
        dtypes: Sequence[DTypeLike],
        writes: bool,
    ) -> list[Array]:
        if isinstance(index, int) and index:
            return (self + index)._access(emit, 0, args, dtypes, writes)

        def locate(pointer: Any, start: Any, index: Any, *rest: Any) -> list[Any]:
            shared = llvm.PointerType(pointer.type).address_space == _SHARED_ADDRESS_SPACE
            kind = integer(32 if shared else 64)
            address = llvm.ptrtoint(kind, pointer)
            if shared:
                start = arith.trunci(kind, start)
            else:
                # Copy the address in inline assembly, so that LLVM can't rely on its alignment.
                (address,) = assembly("mov.b64 $0, $1;", "=l,l", [address], [64], pure=True)
                index = arith.extsi(kind, index)
            for elements in start, index:
                offset = arith.muli(elements, mgpu.c(self.dtype.itemsize, kind))
                address = arith.addi(address, offset)
            space = "shared" if shared else "global"
            return emit(space, self.offset * self.dtype.itemsize, address, *rest)

        place = [self.ref, jnp.asarray(self.start, jnp.int64), jnp.asarray(index, jnp.int32)]
        return per_thread(locate, [*place, *args], dtypes, writes=writes)


def _operand(registers: Sequence[str]) -> str:
    return "{" + ",".join(registers) + "}" if len(registers) > 1 else registers[0]


def _constraint(bits: int) -> str:
    return {32: "r", 64: "l"}[bits]
