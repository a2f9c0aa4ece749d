"""Emits MLIR and PTX for one thread.

A per-thread value is a `(128,)` array whose element i lives in thread i of each warpgroup. So once
`intrinsics` and `pointer` have wrapped `per_thread` and `assembly`, a kernel is ordinary jax.numpy
code. Other files import only `spread` from here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jaxcompact._backends.gpu.tuning import WARPGROUP

_LANES = plgpu.Layout.WG_STRIDED((WARPGROUP,), vec_size=1)


def spread(x: ArrayLike) -> Array:
    """Gives a scalar or a (128,) array the layout of one element per thread."""
    return plgpu.layout_cast(jnp.broadcast_to(x, (WARPGROUP,)), _LANES)


def per_thread(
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
    # Newer JAX treats a ref as written unless `write=False`, and rejects writes to kernel inputs.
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


def assembly(
    text: str, constraints: str, operands: Sequence[Any], bits: Sequence[int], pure: bool = False
) -> list[Any]:
    """Inline PTX with integer results of these widths. Unless pure, LLVM never moves it."""
    kinds = [integer(width) for width in bits]
    if len(kinds) > 1:
        kind = llvm.StructType.get_literal(kinds)
    else:
        kind = kinds[0] if kinds else ir.Type.parse("!llvm.void")
    constraints = constraints if pure else f"{constraints},~{{memory}}".lstrip(",")
    out = llvm.inline_asm(kind, operands, text, constraints, has_side_effects=not pure)
    if len(kinds) > 1:
        return [llvm.extractvalue(field, out, [k]) for k, field in enumerate(kinds)]
    return [out] if kinds else []


def integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)
