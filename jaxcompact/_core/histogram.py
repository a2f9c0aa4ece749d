"""A histogram of sorted integers, by XLA's scatter."""

import jax.numpy as jnp
from jax import Array, lax


def count_each(rising: Array, length: int) -> Array:
    """How often each integer below `length` occurs in `rising`, which must never decrease."""

    def count(is_declared_sorted: bool) -> Array:
        zeros = jnp.zeros(length, rising.dtype)
        return zeros.at[rising].add(1, mode="drop", indices_are_sorted=is_declared_sorted)

    # Don't tell a GPU that the indices are sorted: on an H100, XLA then takes 7 times as long.
    return lax.platform_dependent(tpu=lambda: count(True), default=lambda: count(False))
