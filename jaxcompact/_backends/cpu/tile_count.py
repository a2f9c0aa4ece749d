"""Packs flags into bytes, and those into words.

XLA fuses whatever computes a mask into the packing. It unrolls a sum of 8 terms, and so vectorises
it even where it would not vectorise a sum of 32, such as after a concatenation.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.calls import TileCount
from jaxcompact._backends.portable.tile_count import count_tiles, pack, reduce_groups
from jaxcompact._core.bits import is_true


def tile_count(call: TileCount) -> list[Array]:
    flags = is_true(call.flags.as_bytes())
    in_bytes = reduce_groups(functools.partial(pack, dtype=jnp.uint8), flags, 8)
    words = reduce_groups(functools.partial(pack, bits_each=8), in_bytes, 4)
    return [words, count_tiles(words, call)]
