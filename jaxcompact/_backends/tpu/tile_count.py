"""Packs and counts flags in plain XLA."""

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.calls import TileCount
from jaxcompact._backends.portable.tile_count import pack_words, reduce_groups


def tile_count(call: TileCount) -> list[Array]:
    """Counts the flags, not the words, so XLA can drop the words if scatter reads the flags."""
    count = lambda tiles: (tiles != 0).sum(-1, dtype=call.dtype)
    counts = reduce_groups(count, call.flags.as_bytes().astype(jnp.int8), call.tile)
    return [pack_words(call.flags), counts]
