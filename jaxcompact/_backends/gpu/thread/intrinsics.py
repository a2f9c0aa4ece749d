"""Thread-level intrinsics that Mosaic GPU doesn't offer."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, nvvm

from jaxcompact._backends.gpu.thread.mlir import assembly, integer, per_thread, spread
from jaxcompact._backends.gpu.tuning import WARP

State = TypeVar("State")


def select(condition: Array, if_true: ArrayLike, if_false: ArrayLike) -> Array:
    """jnp.where for kernels. With a scalar `if_true`, Mosaic would make the result unsigned."""
    dtype = jnp.result_type(if_true, if_false)
    yes, no = (spread(jnp.asarray(x, dtype)) for x in (if_true, if_false))
    return jnp.where(condition, yes, no)


def as_scalar(x: Array) -> Array:
    """Each thread's own value of `x`, typed as a scalar so that it can control a loop or a branch.

    Threads whose values differ diverge, and must not reach a shuffle or a barrier meanwhile.
    """
    return per_thread(lambda value: [value], [x], [x.dtype], scalar=True)[0]


def thread_index() -> Array:
    """The thread's index in its block."""
    return per_thread(lambda: [mgpu.thread_idx()], [], [jnp.int32])[0]


def barrier() -> None:
    """Waits for the whole block, and orders its accesses to shared memory."""

    def emit() -> list[Any]:
        gpu.barrier()
        return []

    per_thread(emit, [])


def warp_barrier() -> None:
    """Waits for the whole warp, and orders its accesses to shared memory."""
    per_thread(lambda: assembly("bar.warp.sync -1;", "", [], []), [])


def sleep(nanoseconds: Array, where: Array) -> None:
    emit = lambda *operands: assembly("@$1 nanosleep.u32 $0;", "r,b", operands, [])
    per_thread(emit, [nanoseconds, where])


def rolled_loop(count: int, body: Callable[[Array, State], State], state: State) -> State:
    """Like `lax.fori_loop` from 0, but no compiler unrolls it, which would use more registers."""

    def iteration(number: Array, state: State) -> State:
        per_thread(lambda: assembly('.pragma "nounroll";', "", [], []), [])  # stops ptxas unrolling
        return body(number, state)

    if count == 1:
        return body(jnp.int32(0), state)
    # Pass the bound through inline assembly, so that LLVM can't see it and unroll the loop.
    hide = lambda value: assembly("mov.b32 $0, $1;", "=r,r", [value], [32], pure=True)
    (bound,) = per_thread(hide, [jnp.int32(count)], [jnp.int32], scalar=True)
    return lax.fori_loop(jnp.int32(0), bound, iteration, state)


def opaque(x: Array) -> Array:
    """A 32-bit integer unchanged, but with its origin hidden from both LLVM and ptxas."""
    text = "mov.u32 $0, %ctaid.z; xor.b32 $0, $0, $1;"  # Every grid has one axis, so that is 0.
    emit = lambda value: assembly(text, "=&r,r", [value], [32], pure=True)
    return per_thread(emit, [x], [x.dtype])[0]


def popcount(x: Array) -> Array:
    return per_thread(lambda value: [llvm.intr_ctpop(value)], [x], [jnp.int32])[0]


def highest_bit(x: Array) -> Array:
    """The position of the highest set bit of a 32-bit value."""
    emit = lambda value: assembly("bfind.u32 $0, $1;", "=r,r", [value], [32], pure=True)
    return per_thread(emit, [x], [jnp.int32])[0]


def shuffle(mode: Literal["up", "idx"], x: Array, lane: ArrayLike) -> Array:
    """The `x` of the lane that is `lane` below this one ("up"), or of lane `lane` ("idx")."""

    def emit(value: Any, lane: Any) -> list[Any]:
        everyone = mgpu.c(-1, integer(32))
        clamp = mgpu.c(0 if mode == "up" else WARP - 1, integer(32))  # the furthest lane to read
        kind = getattr(nvvm.ShflKind, mode)
        move = lambda limb: nvvm.shfl_sync(everyone, limb, lane, clamp, kind)
        if x.dtype.itemsize == 4:
            return [move(value)]
        half = mgpu.c(32, integer(64))
        limbs = (arith.trunci(integer(32), bits) for bits in (value, arith.shrui(value, half)))
        low, high = (arith.extui(integer(64), move(limb)) for limb in limbs)
        return [arith.ori(low, arith.shli(high, half))]

    return per_thread(emit, [x, jnp.asarray(lane, jnp.int32)], [x.dtype])[0]


def widen_float(bits: Array, dtype: DTypeLike) -> Array:
    """The bits of a float32, from those of a 16-bit float."""

    def emit(bits: Any) -> list[Any]:
        half = arith.bitcast(mgpu.utils.dtype_to_ir_type(dtype), arith.trunci(integer(16), bits))
        return [arith.bitcast(integer(32), arith.extf(ir.F32Type.get(), half))]

    return per_thread(emit, [bits], [jnp.int32])[0]


def narrow_float(bits: Array, dtype: DTypeLike) -> Array:
    """The bits of the nearest 16-bit float, from those of a float32."""

    def emit(bits: Any) -> list[Any]:
        single = arith.bitcast(ir.F32Type.get(), bits)
        half = arith.truncf(mgpu.utils.dtype_to_ir_type(dtype), single)
        return [arith.extui(integer(32), arith.bitcast(integer(16), half))]

    return per_thread(emit, [bits], [jnp.int32])[0]


def rounded(operation: Literal["add", "sub", "mul", "sqrt"], *operands: Array) -> Array:
    """One PTX float instruction, rounded to nearest. LLVM and ptxas can't fuse it into an FMA."""
    dtype, registers = operands[0].dtype, range(len(operands) + 1)
    bits = 8 * dtype.itemsize
    text = f"{operation}.rn.f{bits} {', '.join(f'${k}' for k in registers)};"
    constraints = "=" + ",".join({32: "r", 64: "l"}[bits] for _ in registers)

    def emit(*floats: Any) -> list[Any]:
        integers = [arith.bitcast(integer(bits), x) for x in floats]
        (result,) = assembly(text, constraints, integers, [bits], pure=True)
        return [arith.bitcast(floats[0].type, result)]

    return per_thread(emit, operands, [dtype])[0]


def ballot(condition: Array) -> Array:
    """A word whose bit i is `condition` in lane i of the warp."""
    emit = lambda value: [nvvm.vote_sync(mgpu.c(-1, integer(32)), value, nvvm.VoteSyncKind.ballot)]
    return per_thread(emit, [condition], [jnp.uint32])[0]


def lanes_with_same_bit(x: Array, bit: int) -> Array:
    """A word whose bit i says whether lane i's `x` agrees with this lane's at that `bit`."""
    # From the same steps in jax.numpy, LLVM makes twice as many machine instructions.
    text = (
        f"and.b32 $0, $2, {1 << bit}; setp.ne.u32 $1, $0, 0; "
        "vote.sync.ballot.b32 $0, $1, -1; @!$1 not.b32 $0, $0;"
    )
    emit = lambda value: assembly(text, "=&r,=&b,r", [value], [32, 1])[:1]
    return per_thread(emit, [x], [jnp.uint32])[0]
