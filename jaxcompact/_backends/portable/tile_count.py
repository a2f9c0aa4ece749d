"""Packs and counts flags."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcompact._backends.calls import TileCount
from jaxcompact._backends.masks import WORD, Flags
from jaxcompact._core.bits import is_true
from jaxcompact._core.lengths import ceil_div, is_symbolic


def tile_count(call: TileCount) -> list[Array]:
    words = pack_words(call.flags)
    return [words, count_tiles(words, call)]


def pack_words(flags: Flags) -> Array:
    return reduce_groups(pack, is_true(flags.as_bytes()), WORD)


def count_tiles(words: Array, call: TileCount) -> Array:
    def count(tiles: Array) -> Array:
        return lax.population_count(tiles).astype(call.dtype).sum(-1, dtype=call.dtype)

    return reduce_groups(count, words, call.tile // WORD)


def pack(parts: Array, bits_each: int = 1, dtype: DTypeLike = jnp.uint32) -> Array:
    """Packs the parts along the last axis into one integer, the first part in its lowest bits."""
    places = bits_each * lax.broadcasted_iota(dtype, parts.shape, parts.ndim - 1)
    # This shifts, since a select would become a branch on the data where XLA can't vectorise.
    return (parts.astype(dtype) << places).sum(-1, dtype=dtype)


def reduce_groups(reduce: Callable[[Array], Array], x: Array, width: int) -> Array:
    """Applies `reduce` to each group of `width` elements along the last axis."""
    *batch, length = x.shape
    if is_symbolic(length):
        groups = ceil_div(length, width)
        padded = jnp.pad(x, [(0, 0)] * len(batch) + [(0, groups * width - length)])
        return reduce(padded.reshape(*batch, groups, width))
    # Padding puts a bounds check in the inner loop, which doubles the time on a CPU.
    whole = length // width
    parts = [x[..., : whole * width].reshape(*batch, whole, width), x[..., None, whole * width :]]
    return jnp.concatenate([reduce(part) for part in parts if 0 not in part.shape[-2:]], axis=-1)
