"""The results of a stable sort by small integer keys. They are the same on every backend.

indices:   for each sorted row, its index in the input.
positions: for each input row, its index in the sorted order.
counts:    each group's number of keys.
offsets:   each group's first row, and then the first row of the keys that are in no group.
"""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

GroupResult = Literal["indices", "positions", "counts", "offsets"]
GROUP_RESULTS: tuple[GroupResult, ...] = ("indices", "positions", "counts", "offsets")


def last_key(dtype: DTypeLike, num_groups: int) -> int:
    """The largest key of this dtype that has a group. With no groups it is 0, which is harmless."""
    return min(max(num_groups - 1, 0), jnp.iinfo(dtype).max)


def buckets_of(keys: Array, num_groups: int, dtype: DTypeLike) -> Array:
    """Each key's bucket: its group, or the extra bucket `num_groups` if the key is out of range."""
    has_group = (keys >= 0) & (keys <= jnp.asarray(last_key(keys.dtype, num_groups), keys.dtype))
    return jnp.where(has_group, keys.astype(dtype), jnp.asarray(num_groups, dtype))


def offsets_from(group_ends: Array) -> Array:
    """The groups' offsets, given the inclusive prefix sums of their counts along the last axis."""
    return jnp.pad(group_ends, [(0, 0)] * (group_ends.ndim - 1) + [(1, 0)])


def partition_offsets(falses: Array, length: int, num_groups: int) -> Array:
    """The groups' offsets for boolean keys, given the number of false ones in each row."""
    group = lax.broadcasted_iota(falses.dtype, (*falses.shape, num_groups + 1), falses.ndim)
    return jnp.where(group == 0, 0, jnp.where(group == 1, falses[..., None], length))
