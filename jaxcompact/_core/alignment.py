"""Aligns an array argument of a public function in memory. Under jit it does nothing.

An eager call copies an array that starts at an address which a backend's kernels would refuse.
JAX's own arrays are aligned, but one from DLPack may be a view into the middle of another's.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core import jax_compat
from jaxcompact._core.jax_compat import Tracer, ad, batching, get_default_device, mlir
from jaxcompact._core.options import ALIGNMENTS
from jaxcompact._core.producers import Producer
from jaxcompact._core.rules import first_operand_primitive


def align_argument(x: Any) -> Any:
    """`x`, or an aligned copy of it. A compiled program can't see addresses, so it never copies."""
    if not isinstance(x, Array) or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return x  # Non-arrays and PRNG keys need no alignment, since no kernel reads them.
    # For a tracer, bind a primitive, so that an eager vmap or grad aligns the underlying array.
    return align_argument_p.bind(x) if isinstance(x, Tracer) else _copy_if_misaligned(x)


def _lower(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    """Puts a barrier after a `top_k`, which XLA runs as a full sort if our slicing merges in."""
    if Producer.of(ctx, x).is_top_k:
        return mlir.lower_fun(jax.lax.optimization_barrier, multiple_results=False)(ctx, x)
    return [x]


def _copy_if_misaligned(x: Any) -> Any:
    needs_alignment = isinstance(x, Array) and get_default_device().platform in ALIGNMENTS
    shards = x.addressable_shards if needs_alignment else []
    if all(map(_is_aligned, shards)):
        return x
    # Copy with device_put, which accepts any address, unlike a compiled computation. Run the copy
    # eagerly even under jit, so that a concrete mask stays concrete.
    with jax_compat.eval_context():
        return jax.device_put(x, may_alias=False)


def _is_aligned(shard: Any) -> bool:
    alignment = ALIGNMENTS.get(shard.device.platform)
    return alignment is None or shard.data.unsafe_buffer_pointer() % alignment == 0


def _run_eagerly(x: Any) -> Any:
    """An eager vmap or grad may unwrap a tracer to a Python number, which must become an array."""
    return jnp.asarray(x) if isinstance(x, int | float | complex) else _copy_if_misaligned(x)


align_argument_p = first_operand_primitive("align_argument", _run_eagerly)
jax_compat.register_uncached_lowering(align_argument_p, _lower)
batching.defvectorized(align_argument_p)
# Declare the primitive linear, so that its JVP aligns the tangent too. The transpose does nothing.
ad.deflinear2(align_argument_p, lambda cotangent, _: [ad.instantiate_zeros(cotangent)])
