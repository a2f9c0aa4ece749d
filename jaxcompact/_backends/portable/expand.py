"""Spreads rows over the set bits: each position computes its rank from its word, and gathers."""

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.calls import Expand
from jaxcompact._backends.gathering import take_rows
from jaxcompact._backends.masks import WORD
from jaxcompact._backends.portable.block_scan import prefix_sum


def expand(call: Expand) -> list[Array]:
    words, ends, _ = call.counted
    axis, dtype = words.ndim - 1, ends.dtype
    word_ends = prefix_sum(lax.population_count(words).astype(dtype))
    shape = (*words.shape, WORD)
    from_here = words[..., None] >> lax.broadcasted_iota(jnp.uint32, shape, axis + 1)
    ranks = word_ends[..., None] - lax.population_count(from_here).astype(dtype)
    flatten = lambda x: x.reshape(*words.shape[:-1], words.shape[-1] * WORD)[..., : call.size]
    ranks, selected = flatten(ranks), flatten((from_here & 1) == 1)
    return [take_rows(c, ranks, selected & (ranks < c.rows(axis))) for c in call.columns]
