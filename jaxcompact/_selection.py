"""The steps that every compaction starts with: flag, count and scan."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._primitives import block_scan, tile_count


class Selection(NamedTuple):
    """A counted mask, in the form that `_backends.layout` describes."""

    words: Array
    ends: Array
    total: Array


@jax.jit
def select(mask: Array) -> Selection:
    """Counts the nonzero elements of `mask`, taken in row-major order."""
    flags = jnp.ravel(mask if mask.dtype == jnp.bool_ else mask != 0)
    if flags.size == 0:  # One false flag spares every backend the empty case.
        flags = jnp.pad(flags, (0, 1))
    words, counts = tile_count(flags)
    ends = block_scan(counts)
    return Selection(words, ends, lax.index_in_dim(ends, ends.shape[0] - 1, keepdims=False))
