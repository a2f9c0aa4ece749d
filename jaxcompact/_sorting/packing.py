"""Packs several arrays of one shape into one array of unsigned integers, bit for bit."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.types import is_true, view


def fit_one_integer(arrays: Sequence[Array]) -> bool:
    dtypes = [x.dtype for x in arrays]
    are_whole_bytes = all(d == jnp.bool_ or jax.dtypes.itemsize_bits(d) >= 8 for d in dtypes)
    return are_whole_bytes and sum(d.itemsize for d in dtypes) <= 8


def pack(arrays: Sequence[Array]) -> Array:
    """The first array takes the lowest bits. More than 32 bits need x64."""
    *shifts, total = _first_bits([x.dtype for x in arrays])
    packed = np.uint32 if total <= 32 else np.uint64
    unsigned = (is_true(x) if x.dtype == jnp.bool_ else view(x, _bits_of(x.dtype)) for x in arrays)
    fields = (x.astype(packed) << packed(shift) for x, shift in zip(unsigned, shifts, strict=True))
    return functools.reduce(jnp.bitwise_or, fields)


def unpack(packed: Array, dtypes: Sequence[np.dtype]) -> list[Array]:
    def field(dtype: np.dtype, shift: int) -> Array:
        bits = (packed >> packed.dtype.type(shift)).astype(_bits_of(dtype))
        return bits != 0 if dtype == jnp.bool_ else view(bits, dtype)

    return list(map(field, dtypes, _first_bits(dtypes)))


def _first_bits(dtypes: Sequence[np.dtype]) -> list[int]:
    """Where each field starts, and where the last one ends."""
    return list(itertools.accumulate((8 * dtype.itemsize for dtype in dtypes), initial=0))


def _bits_of(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")
