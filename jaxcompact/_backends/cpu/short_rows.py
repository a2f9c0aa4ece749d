"""Lists the set bits of short rows in one fusion, which runs on every core."""

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.masks import WORD
from jaxcompact._backends.portable.scatter import nth_highest_bit


def find_each_slot(words: Array, fill: Array, size: int) -> Array:
    """Every output slot searches its own row. That repeats work, but in vector registers."""
    *batch, length = words.shape
    shape = (*batch, size)
    slot = lax.broadcasted_iota(jnp.uint32, shape, len(batch))
    word_at = lambda k: jnp.broadcast_to(words[..., k : k + 1], shape)

    # Each slot moves on to the next word for as long as the words so far end before it.
    word, first_bit = word_at(0), jnp.zeros_like(slot)
    end = lax.population_count(word)
    for k in range(1, length):
        beyond = slot >= end
        word = lax.select(beyond, word_at(k), word)
        first_bit = jnp.where(beyond, WORD * k, first_bit)
        end = lax.select(beyond, end + lax.population_count(word), end)

    hits = (first_bit + nth_highest_bit(word, end - slot)).astype(fill.dtype)
    return jnp.where(slot < end, hits, fill[..., None])
