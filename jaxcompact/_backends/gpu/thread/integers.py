"""Arithmetic on positions. Offsets into buffers are int64, and those within a tile are int32."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def to_int64(x: ArrayLike) -> Array:
    return jnp.asarray(x, jnp.int64)


def clamp_to_int32(x: Array, most: int) -> Array:
    """`x` clipped to 0..most, as int32."""
    return jnp.minimum(jnp.maximum(x, 0), most).astype(jnp.int32)


def divide(x: Array, divisor: int) -> tuple[Array, Array]:
    """divmod for a non-negative int32, without the cost of signs."""
    quotient = lax.div(x.astype(jnp.uint32), jnp.uint32(divisor)).astype(jnp.int32)
    return quotient, x - quotient * divisor
