"""Thread-level intrinsics for Mosaic GPU: the only file that touches MLIR.

A per-thread value is a `(128,)` array whose element i lives in thread i of each warpgroup, so
everything built on these is ordinary jax.numpy code.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, nvvm, vector

WARP = 32
WARPGROUP = 128

_LANES = plgpu.Layout.WG_STRIDED((WARPGROUP,), vec_size=1)
_SHARED_ADDRESS_SPACE = 3


def spread(x: ArrayLike) -> Array:
    """Gives a scalar or a (128,) array the layout of one element per thread."""
    return plgpu.layout_cast(jnp.broadcast_to(x, (WARPGROUP,)), _LANES)


def select(condition: Array, if_true: ArrayLike, if_false: ArrayLike) -> Array:
    """jnp.where for kernels. With a scalar `if_true`, Mosaic would make the result unsigned."""
    dtype = jnp.result_type(if_true, if_false)
    yes, no = (spread(jnp.asarray(x, dtype)) for x in (if_true, if_false))
    return jnp.where(condition, yes, no)


def as_scalar(x: Array) -> Array:
    """Each thread's own value of `x`, typed as a scalar so that it can steer a loop or a branch.

    Threads whose values differ diverge, and must not reach a shuffle or a barrier meanwhile.
    """
    return _per_thread(lambda value: [value], [x], [x.dtype], scalar=True)[0]


def thread_index() -> Array:
    """The thread's index in its block."""
    return _per_thread(lambda: [mgpu.thread_idx()], [], [jnp.int32])[0]


def barrier() -> None:
    """Waits for the whole block, and orders its accesses to shared memory."""

    def emit() -> list[Any]:
        gpu.barrier()
        return []

    _per_thread(emit, [])


def popcount(x: Array) -> Array:
    return _per_thread(lambda value: [llvm.intr_ctpop(value)], [x], [jnp.int32])[0]


def highest_bit(x: Array) -> Array:
    """The position of the highest set bit of a 32-bit value."""
    emit = lambda value: _assembly("bfind.u32 $0, $1;", "=r,r", [value], [32], pure=True)
    return _per_thread(emit, [x], [jnp.int32])[0]


def shuffle(mode: Literal["up", "idx"], x: Array, lane: ArrayLike) -> Array:
    """The value of `x` that is `lane` lanes down ("up") or in that lane ("idx")."""

    def emit(value: Any, lane: Any) -> list[Any]:
        everyone, clamp = mgpu.c(-1, _int(32)), mgpu.c(0 if mode == "up" else WARP - 1, _int(32))
        move = lambda word: nvvm.shfl_sync(
            everyone, word, lane, clamp, getattr(nvvm.ShflKind, mode)
        )
        if x.dtype.itemsize == 4:
            return [move(value)]
        half = mgpu.c(32, _int(64))
        words = (arith.trunci(_int(32), part) for part in (value, arith.shrui(value, half)))
        low, high = (arith.extui(_int(64), move(word)) for word in words)
        return [arith.ori(low, arith.shli(high, half))]

    return _per_thread(emit, [x, jnp.asarray(lane, jnp.int32)], [x.dtype])[0]


def widen_float(bits: Array, dtype: DTypeLike) -> Array:
    """The bits of a float32, from those of a 16-bit float."""

    def emit(bits: Any) -> list[Any]:
        half = arith.bitcast(mgpu.utils.dtype_to_ir_type(dtype), arith.trunci(_int(16), bits))
        return [arith.bitcast(_int(32), arith.extf(ir.F32Type.get(), half))]

    return _per_thread(emit, [bits], [jnp.int32])[0]


def narrow_float(bits: Array, dtype: DTypeLike) -> Array:
    """The bits of the nearest 16-bit float, from those of a float32."""

    def emit(bits: Any) -> list[Any]:
        single = arith.bitcast(ir.F32Type.get(), bits)
        half = arith.truncf(mgpu.utils.dtype_to_ir_type(dtype), single)
        return [arith.extui(_int(32), arith.bitcast(_int(16), half))]

    return _per_thread(emit, [bits], [jnp.int32])[0]


def ballot(condition: Array) -> Array:
    """A word with one bit for each lane of the warp."""
    emit = lambda value: [nvvm.vote_sync(mgpu.c(-1, _int(32)), value, nvvm.VoteSyncKind.ballot)]
    return _per_thread(emit, [condition], [jnp.uint32])[0]


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A flat view of a buffer in global or shared memory, from element `start` on.

    `start` may be an int64 scalar, so buffers can be of any size while indices stay int32.
    """

    ref: Any
    start: ArrayLike = 0

    def __add__(self, elements: ArrayLike) -> "Pointer":
        start, step = (jnp.asarray(x, jnp.int64) for x in (self.start, elements))
        return Pointer(self.ref, start + step)

    @property
    def dtype(self) -> jnp.dtype:
        return self.ref.dtype

    def load(self, index: ArrayLike, where: ArrayLike = True, pure: bool = False) -> Array:
        """The element at `index`, or 0 where not `where`.

        Integers of 32 and 64 bits keep their dtype. Other elements come as their bits, in an int32
        or an int64. A `pure` load, of memory that nothing writes, is dropped if it is unused.
        """
        bits = 8 * self.dtype.itemsize
        dtype = self.dtype if bits >= 32 and self.dtype.kind in "iu" else f"int{max(bits, 32)}"
        return self._load(index, where, f"u{bits}", 1, jnp.dtype(dtype), pure)[0]

    def load_vector(self, index: ArrayLike, where: ArrayLike) -> list[Array]:
        """The 16 aligned bytes at `index` as four words, or zeros where not `where`."""
        return self._load(index, where, "v4.b32", 4, jnp.uint32, pure=False)

    def store(self, index: ArrayLike, value: Array, where: ArrayLike = True) -> None:
        """Stores `value` at `index`, as `load` returns it, where `where`."""
        register = _constraint(8 * value.dtype.itemsize)

        def emit(space: str, address: Any, where: Any, value: Any) -> list[Any]:
            text = f"@$2 st.{space}.b{8 * self.dtype.itemsize} [$0], $1;"
            constraints = f"{_constraint(address.type.width)},{register},b"
            return _assembly(text, constraints, [address, value, where], [])

        self._access(emit, index, [where, value], [], writes=True)

    def _load(
        self,
        index: ArrayLike,
        where: ArrayLike,
        kind: str,
        count: int,
        dtype: DTypeLike,
        pure: bool,
    ) -> list[Array]:
        bits = 8 * jnp.dtype(dtype).itemsize
        registers = [f"${k}" for k in range(count)]
        target = "{" + ",".join(registers) + "}" if count > 1 else "$0"

        def emit(space: str, address: Any, where: Any) -> list[Any]:
            text = "".join(f"mov.b{bits} {register}, 0; " for register in registers)
            text += f"@${count + 1} ld.{space}.{kind} {target}, [${count}];"
            constraints = f"=&{_constraint(bits)}," * count + f"{_constraint(address.type.width)},b"
            return _assembly(text, constraints, [address, where], [bits] * count, pure)

        return self._access(emit, index, [where], [dtype] * count, writes=False)

    def _access(
        self,
        emit: Callable[..., list[Any]],
        index: ArrayLike,
        args: Sequence[ArrayLike],
        dtypes: Sequence[DTypeLike],
        writes: bool,
    ) -> list[Array]:
        def locate(pointer: Any, start: Any, index: Any, *rest: Any) -> list[Any]:
            shared = llvm.PointerType(pointer.type).address_space == _SHARED_ADDRESS_SPACE
            kind = _int(32 if shared else 64)
            address = llvm.ptrtoint(kind, pointer)
            if shared:
                start = arith.trunci(kind, start)
            else:
                # Mosaic tells LLVM that buffers are 256-byte aligned, but XLA promises only 16.
                (address,) = _assembly("mov.b64 $0, $1;", "=l,l", [address], [64], pure=True)
                index = arith.extsi(kind, index)
            for elements in start, index:
                offset = arith.muli(elements, mgpu.c(self.dtype.itemsize, kind))
                address = arith.addi(address, offset)
            return emit("shared" if shared else "global", address, *rest)

        place = [self.ref, jnp.asarray(self.start, jnp.int64), jnp.asarray(index, jnp.int32)]
        return _per_thread(locate, [*place, *args], dtypes, writes=writes)


def _per_thread(
    emit: Callable[..., list[Any]],
    args: Sequence[Any],
    dtypes: Sequence[DTypeLike] = (),
    *,
    scalar: bool = False,
    writes: bool = False,
) -> list[Array]:
    """Calls `emit` with one MLIR scalar for each array and one pointer for each ref."""
    is_ref = [isinstance(arg, jax.Ref) for arg in args]
    shape, layout = ((), plgpu.Layout.WG_SPLAT(())) if scalar else ((WARPGROUP,), _LANES)
    # Newer JAX assumes that a ref is written unless told otherwise, and refuses that for inputs.
    access: dict[str, Any] = {"write": writes} if hasattr(plgpu.RefType, "write") else {}

    @plgpu.inline_mgpu(
        arg_types=[plgpu.RefType(**access) if ref else _LANES for ref in is_ref],
        return_type=[plgpu.ShapeDtypeStruct(shape, jnp.dtype(d), layout) for d in dtypes] or None,
    )
    def call(_: Any, *values: Any) -> list[Any] | None:
        scalars = [
            mgpu.utils.memref_ptr(x) if ref else vector.extract(x.registers.item(), [], [0])
            for x, ref in zip(values, is_ref, strict=True)
        ]
        results = [
            mgpu.FragmentedArray.splat(
                value, shape, layout.to_mgpu(), is_signed=mgpu.utils.is_signed(dtype)
            )
            for value, dtype in zip(emit(*scalars), dtypes, strict=True)
        ]
        return results or None

    return call(*(arg if ref else spread(arg) for arg, ref in zip(args, is_ref, strict=True)))


def _assembly(
    text: str, constraints: str, operands: Sequence[Any], bits: Sequence[int], pure: bool = False
) -> list[Any]:
    """Inline PTX with integer results of these widths. Unless pure, LLVM never moves it."""
    kinds = [_int(width) for width in bits]
    if len(kinds) > 1:
        kind = llvm.StructType.get_literal(kinds)
    else:
        kind = kinds[0] if kinds else ir.Type.parse("!llvm.void")
    clobber = "" if pure else ",~{memory}"
    out = llvm.inline_asm(kind, operands, text, constraints + clobber, has_side_effects=not pure)
    if len(kinds) > 1:
        return [llvm.extractvalue(part, out, [k]) for k, part in enumerate(kinds)]
    return [out] * len(kinds)


def _constraint(bits: int) -> str:
    return {32: "r", 64: "l"}[bits]


def _int(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)
