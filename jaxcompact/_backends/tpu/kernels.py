"""The backend's functions. Importing this imports Pallas."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends import layout, portable
from jaxcompact._backends.gathering import take_rows, view
from jaxcompact._backends.layout import WORD, Column, Counted, Flags
from jaxcompact._backends.portable import block_scan
from jaxcompact._backends.tpu import _long_rows, _short_rows, _tuning

__all__ = ["block_scan", "scatter", "tile_count"]


def tile_count(flags: Flags, *, dtype: np.dtype) -> list[Array]:
    """It counts the flags and not the words, which XLA can then drop if scatter has the flags."""
    count = lambda tiles: (tiles != 0).sum(-1, dtype=dtype)
    counts = portable.reduce_groups(count, _as_int8(flags.as_bytes()), layout.TILE)
    return [portable.tile_count(flags, dtype=dtype)[0], counts]


def scatter(counted: Counted, columns: Sequence[Column], *, size: int, total: bool) -> list[Array]:
    batch = counted.words.shape[:-1]
    direct = {
        k: c.values for k, c in enumerate(columns) if c.values is not None and _fits(c, batch)
    }
    with jax.enable_x64(False):
        packed = _pack(counted, list(direct.values()), len(direct) < len(columns), size)
    packed = [x.reshape(*batch, size) for x in packed]
    real = lax.broadcasted_iota(jnp.int32, (*batch, size), len(batch)) < counted.ends[..., -1:]
    moved = dict(zip(direct, packed, strict=False))

    def finish(k: int, column: Column) -> Array:
        if column.values is not None and k not in direct:
            return take_rows(column, packed[-1], real)
        fill = _as_integers(column.fills(batch))[..., None]
        bits = jnp.where(real, moved.get(k, packed[-1]).astype(fill.dtype), fill)
        return _from_integers(bits, column.fill.dtype)

    return [finish(*pair) for pair in enumerate(columns)] + [counted.total] * total


def _pack(counted: Counted, columns: Sequence[Array], positions: bool, size: int) -> list[Array]:
    """As int32 rows of `size`, with junk for padding: the columns, and then any positions."""
    mask = _as_int8(counted.flags.as_bytes()) if counted.flags else _unpack(counted.words)
    rows, length = math.prod(mask.shape[:-1]), mask.shape[-1]
    pack = _short_rows.pack
    if length > _tuning.LONGEST_SHORT_ROW:
        pack = functools.partial(_long_rows.pack, counted.ends.reshape(rows, -1))
    arrays, kept = [_as_integers(x).reshape(rows, -1) for x in columns], min(size, length)
    packed: list[Array] = []
    while len(packed) < len(arrays) + positions:
        group = arrays[len(packed) :][: _tuning.COLUMNS_PER_LAUNCH]
        with_positions = positions and len(group) < _tuning.COLUMNS_PER_LAUNCH
        packed += pack(mask.reshape(rows, length), group, with_positions, kept)
    return [jnp.pad(x[:, :kept], [(0, 0), (0, size - kept)]) for x in packed]


def _fits(column: Column, batch: tuple[int, ...]) -> bool:
    return column.fill.ndim == len(batch) and column.fill.dtype.itemsize <= 4


def _unpack(words: Array) -> Array:
    shifts = lax.broadcasted_iota(jnp.uint32, (*words.shape, WORD), words.ndim)
    return (words[..., None] >> shifts & 1).astype(jnp.int8).reshape(*words.shape[:-1], -1)


def _as_int8(flags: Array) -> Array:
    """Pallas would widen booleans to int32 in HBM."""
    return flags.astype(jnp.int8)


def _as_integers(x: Array) -> Array:
    """The bits of `x`, in signed integers of at least a byte."""
    if x.dtype == jnp.bool_:
        return _as_int8(x)
    return view(x, f"int{jax.dtypes.itemsize_bits(x.dtype)}").astype(f"int{8 * x.dtype.itemsize}")


def _from_integers(bits: Array, dtype: np.dtype) -> Array:
    if dtype == jnp.bool_:
        return bits != 0
    return view(bits.astype(f"int{jax.dtypes.itemsize_bits(dtype)}"), dtype)
