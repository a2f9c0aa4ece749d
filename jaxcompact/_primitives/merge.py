"""Sums shards of which at most one is nonzero at each index, keeping every bit.

A float sum would lose the sign of -0.0, NaN payloads and subnormals, and a sum of bits can't be
differentiated. As a primitive it is both exact and linear.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.jax_compat import (
    ShapedArray,
    ad,
    core,
    mlir,
    register_batching,
    xla,
)
from jaxcompact._core.types import broadcast_sharded, spec_of, view, without_axis


def merge(shards: Array) -> Array:
    """Sums over the first axis, which is the axis of shards."""
    return merge_p.bind(shards)


def _sum_bits(x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(_sum_bits(x.real), _sum_bits(x.imag))
    if x.dtype == jnp.bool_:
        return _sum_bits(x.astype(jnp.uint8)) != 0
    bits = view(x, f"uint{jax.dtypes.itemsize_bits(x.dtype)}")
    whole_bytes = bits.astype(f"uint{8 * x.dtype.itemsize}")
    return view(lax.reduce_sum(whole_bytes, (0,)).astype(bits.dtype), x.dtype)


def _lower(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_sum_bits, multiple_results=False)(ctx, x)


def _transpose(cotangent: Array, x: Any) -> list[Array]:
    aval: ShapedArray = x.aval
    return [broadcast_sharded(cotangent, aval.shape, aval.sharding.mesh, spec_of(aval))]


def _batch(operands: Sequence[Array], dims: Sequence[int]) -> tuple[Array, int]:
    return merge(jnp.moveaxis(operands[0], dims[0], 1)), 0


merge_p = core.Primitive("jaxcompact_merge")
merge_p.def_impl(functools.partial(xla.apply_primitive, merge_p))
merge_p.def_abstract_eval(lambda x: without_axis(x, 0))
mlir.register_lowering(merge_p, _lower)
ad.deflinear2(merge_p, _transpose)
register_batching(merge_p, _batch)
