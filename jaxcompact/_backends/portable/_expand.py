"""Spreads rows over the set bits: each position ranks itself within its word."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.gathering import take_rows
from jaxcompact._backends.layout import WORD, Column, Counted
from jaxcompact._backends.portable._count import prefix_sum


def expand(counted: Counted, columns: Sequence[Column], *, size: int) -> list[Array]:
    words, ends, _ = counted
    axis, dtype = words.ndim - 1, ends.dtype
    word_ends = prefix_sum(lax.population_count(words).astype(dtype))
    shape = (*words.shape, WORD)
    from_here = words[..., None] >> lax.broadcasted_iota(jnp.uint32, shape, axis + 1)
    ranks = word_ends[..., None] - lax.population_count(from_here).astype(dtype)
    flatten = lambda x: x.reshape(*words.shape[:-1], words.shape[-1] * WORD)[..., :size]
    ranks, selected = flatten(ranks), flatten(from_here & 1 == 1)
    return [take_rows(c, ranks, selected & (ranks < c.rows(axis))) for c in columns]
