"""Admits an argument of a public function. In a compiled program that mostly does nothing.

An eager call copies an array that starts at an address which a backend's kernels would refuse.
JAX's own arrays are aligned, but one from DLPack may be a view into the middle of another's.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core.jax_compat import (
    Tracer,
    ad,
    batching,
    core,
    eval_context,
    get_default_device,
    mlir,
    register_jet,
    register_uncached_lowering,
)
from jaxcompact._core.options import ALIGNMENTS
from jaxcompact._core.producers import Producer
from jaxcompact._core.rules import as_first_operand


def align_argument(x: Any) -> Any:
    """`x`, or an aligned copy of it. A compiled program can't see addresses, so it never copies."""
    if not isinstance(x, Array) or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return x  # No kernel reads keys.
    # Through the primitive, an eager vmap or grad reaches the array behind its tracer.
    return align_argument_p.bind(x) if isinstance(x, Tracer) else _copy_if_misaligned(x)


def _lower(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    """XLA takes a `top_k` for a full sort once a slice of its result has merged with it."""
    if Producer.of(ctx, x).is_top_k:
        return mlir.lower_fun(jax.lax.optimization_barrier, multiple_results=False)(ctx, x)
    return [x]


def _copy_if_misaligned(x: Any) -> Any:
    needs_alignment = isinstance(x, Array) and get_default_device().platform in ALIGNMENTS
    shards = x.addressable_shards if needs_alignment else []
    if all(map(_is_aligned, shards)):
        return x
    # Unlike a computation, a transfer accepts any address. It runs eagerly even under jit, so that
    # a concrete mask stays concrete.
    with eval_context():
        return jax.device_put(x, may_alias=False)


def _is_aligned(shard: Any) -> bool:
    alignment = ALIGNMENTS.get(shard.device.platform)
    return alignment is None or shard.data.unsafe_buffer_pointer() % alignment == 0


def _run_eagerly(x: Any) -> Any:
    """Behind a tracer there may be a Python number, where the caller expects an array."""
    return jnp.asarray(x) if isinstance(x, int | float | complex) else _copy_if_misaligned(x)


align_argument_p = core.Primitive("jaxcompact_align_argument")
align_argument_p.def_impl(_run_eagerly)
align_argument_p.def_abstract_eval(lambda aval: aval)
register_uncached_lowering(align_argument_p, _lower)
batching.defvectorized(align_argument_p)
ad.deflinear2(align_argument_p, lambda cotangent, _: [ad.instantiate_zeros(cotangent)])
register_jet(align_argument_p, as_first_operand(align_argument_p))
