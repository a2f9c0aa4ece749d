"""Reads narrow floats and booleans by their bits, where XLA would alter or overlook some."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core.types import view


def is_narrow_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and jax.dtypes.itemsize_bits(x.dtype) in (8, 16)


def as_bits(x: Array) -> Array:
    """Views 8- and 16-bit floats as integers, since XLA may move them as float32 and alter NaNs."""
    return view(x, f"uint{8 * x.dtype.itemsize}") if is_narrow_float(x) else x


def is_true(flags: Array) -> Array:
    """Any byte but 0 is true. XLA would test only the lowest bit of a bool's byte."""
    return flags.astype(jnp.uint8) != 0
