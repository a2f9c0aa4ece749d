"""Passes integer rows to the kernels, then restores each column's dtype and applies its fill."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.tpu import tuning
from jaxcompact._backends.tpu.kernels import pack_long_rows, pack_short_rows
from jaxcompact._compaction.columns import Column
from jaxcompact._compaction.gathering import take_rows
from jaxcompact._compaction.scatter import Scatter
from jaxcompact._compaction.tile_count import WORD, Counted
from jaxcompact._core.types import view

# A function of (mask, columns, whether to return positions too, size), like `pack_short_rows`.
Pack = Callable[[Array, Sequence[Array], bool, int], list[Array]]


def scatter(call: Scatter, in_long_rows: bool) -> list[Array]:
    counted, columns, size, batch = call.counted, call.columns, call.size, call.counted.batch
    direct = {
        k: c.values for k, c in enumerate(columns) if c.values is not None and _fits(c, batch)
    }
    needs_positions = len(direct) < len(columns)
    pack: Pack = pack_short_rows
    if in_long_rows:
        ends = counted.ends.reshape(math.prod(batch), -1)
        pack = functools.partial(pack_long_rows, ends, call.tile)
    with jax.enable_x64(False):
        packed = _pack(pack, counted, list(direct.values()), needs_positions, size)
    packed = [x.reshape(*batch, size) for x in packed]
    positions = packed.pop() if needs_positions else None
    moved = dict(zip(direct, packed, strict=True))
    real = lax.broadcasted_iota(jnp.int32, (*batch, size), len(batch)) < counted.ends[..., -1:]

    def finish(k: int, column: Column) -> Array:
        bits = moved.get(k, positions)
        assert bits is not None
        if column.values is not None and k not in direct:
            return take_rows(column, bits, real)
        fill = _as_integers(column.fills(batch))[..., None]
        return _from_integers(jnp.where(real, bits.astype(fill.dtype), fill), column.fill.dtype)

    results = [finish(k, column) for k, column in enumerate(columns)]
    return [*results, counted.total] if call.with_total else results


def _pack(
    pack: Pack, counted: Counted, columns: Sequence[Array], positions: bool, size: int
) -> list[Array]:
    """Returns the columns, then any positions, as int32 rows of `size` with junk as padding."""
    # The mask is int8, since Pallas would widen booleans to int32 in HBM.
    mask = counted.flags.as_bytes().astype(jnp.int8) if counted.flags else _unpack(counted.words)
    rows, length = math.prod(mask.shape[:-1]), mask.shape[-1]
    arrays, kept = [_as_integers(x).reshape(rows, -1) for x in columns], min(size, length)
    packed: list[Array] = []
    for start in range(0, len(arrays) + int(positions), tuning.COLUMNS_PER_LAUNCH):
        group = arrays[start : start + tuning.COLUMNS_PER_LAUNCH]
        with_positions = positions and len(group) < tuning.COLUMNS_PER_LAUNCH
        packed += pack(mask.reshape(rows, length), group, with_positions, kept)
    return [jnp.pad(x[:, :kept], [(0, 0), (0, size - kept)]) for x in packed]


def _fits(column: Column, batch: tuple[int, ...]) -> bool:
    """Whether the kernels can move the column: its elements are scalars of up to 32 bits."""
    return column.fill.ndim == len(batch) and column.fill.dtype.itemsize <= 4


def _unpack(words: Array) -> Array:
    shifts = lax.broadcasted_iota(jnp.uint32, (*words.shape, WORD), words.ndim)
    return ((words[..., None] >> shifts) & 1).astype(jnp.int8).reshape(*words.shape[:-1], -1)


def _as_integers(x: Array) -> Array:
    """The bits of `x`, in signed integers of at least a byte."""
    if x.dtype == jnp.bool_:
        return x.astype(jnp.int8)
    return view(x, f"int{jax.dtypes.itemsize_bits(x.dtype)}").astype(f"int{8 * x.dtype.itemsize}")


def _from_integers(bits: Array, dtype: np.dtype) -> Array:
    if dtype == jnp.bool_:
        return bits != 0
    return view(bits.astype(f"int{jax.dtypes.itemsize_bits(dtype)}"), dtype)
