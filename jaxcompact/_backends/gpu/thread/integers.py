"""Arithmetic on indices, and the split of a value into 32-bit limbs.

Offsets into buffers are int64, and those within a tile are int32.
"""

from collections.abc import Iterable, Sequence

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


def from_limbs(limbs: Sequence[Array]) -> Array:
    """An int32 or an int64 from its uint32 limbs, the lowest first."""
    if len(limbs) == 1:
        return limbs[0].astype(jnp.int32)
    low, high = (limb.astype(jnp.uint64) for limb in limbs)
    return (low | (high << 32)).astype(jnp.int64)


def to_limbs(x: Array) -> list[Array]:
    return [limb.astype(jnp.uint32) for limb in ([x, x >> 32] if x.dtype.itemsize == 8 else [x])]


def join_limbs(limbs: Iterable[Array], like: Sequence[Array]) -> list[Array]:
    """Joins a flat sequence of uint32 limbs into values as wide as those of `like`."""
    remaining = iter(limbs)
    return [from_limbs([next(remaining) for _ in range(x.dtype.itemsize // 4)]) for x in like]
