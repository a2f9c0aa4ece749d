"""Finds the set bits by scattering once per word, not once per element."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.calls import Scatter
from jaxcompact._backends.gathering import over_batch, scatter_by_index
from jaxcompact._backends.masks import WORD
from jaxcompact._backends.portable.block_scan import prefix_sum


def scatter(call: Scatter) -> list[Array]:
    words, ends, _ = call.counted
    find = over_batch(functools.partial(_find_in_row, size=call.size), words.ndim - 1)
    return scatter_by_index(functools.partial(find, words, ends), call)


def _find_in_row(words: Array, ends: Array, fill: Array, size: int) -> Array:
    dtype = ends.dtype
    word_ends = prefix_sum(lax.population_count(words).astype(dtype))
    # A slot belongs to the first word that ends after it.
    # The spare slot keeps a symbolic size above 0, and stops XLA from sharing these zeros with a
    # zero fill, which would need a second copy of them.
    closings = jnp.zeros(size + 1, dtype).at[word_ends].add(1, mode="drop", indices_are_sorted=True)
    owner = prefix_sum(closings)[:size]
    take = lambda x: x.at[owner].get(mode="clip", wrap_negative_indices=False)
    slot = lax.iota(dtype, size)
    bit = nth_highest_bit(take(words), (take(word_ends) - slot).astype(jnp.uint32))
    return jnp.where(slot < ends[-1], WORD * owner + bit.astype(dtype), fill)


def nth_highest_bit(word: Array, n: Array) -> Array:
    """The position of the n-th set bit from the top, counting from 1."""
    position = jnp.zeros_like(word)
    for width in (16, 8, 4, 2, 1):  # a binary search of the word
        higher = position + width
        position = jnp.where(lax.population_count(word >> higher) >= n, higher, position)
    return position
