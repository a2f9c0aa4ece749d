"""What a stable sort by small keys gives. It is the same on every backend.

indices:   each sorted row's source.
positions: each source's sorted row.
counts:    each group's number of keys.
offsets:   each group's first row, and then the first row of the keys that are in no group.
"""

from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

GroupResult = Literal["indices", "positions", "counts", "offsets"]
GROUP_RESULTS: tuple[GroupResult, ...] = ("indices", "positions", "counts", "offsets")


def last_key(dtype: DTypeLike, num_groups: int) -> int:
    """The largest key of this dtype that has a group. Without groups, 0 does no harm."""
    return min(max(num_groups - 1, 0), jnp.iinfo(dtype).max)


def buckets_of(keys: Array, num_groups: int, dtype: DTypeLike) -> Array:
    """A key's bucket is its group, or else one more that comes after all groups."""
    has_group = (keys >= 0) & (keys <= jnp.asarray(last_key(keys.dtype, num_groups), keys.dtype))
    return jnp.where(has_group, keys.astype(dtype), jnp.asarray(num_groups, dtype))


def offsets_from(group_ends: Array) -> Array:
    """From the inclusive sums of the groups' counts, along the last axis."""
    return jnp.pad(group_ends, [(0, 0)] * (group_ends.ndim - 1) + [(1, 0)])
