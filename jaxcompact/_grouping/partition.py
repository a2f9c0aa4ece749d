"""A stable partition, which is a compaction of the false flags and then of the true ones."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._compaction.indices import flatnonzero
from jaxcompact._core.bits import is_true
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.types import index_dtype
from jaxcompact._scans.cumulative import cumsum


def can_partition(keys: Array, num_groups: int) -> bool:
    fits_twice = is_symbolic(keys.size) or 2 * keys.size <= np.iinfo(index_dtype()).max
    return keys.dtype == jnp.bool_ and num_groups > 0 and fits_twice


def partition(mask: Array, num_groups: int) -> list[Array]:
    """Partitions by `mask`, and returns the arrays that `GROUP_RESULTS` names."""
    length, dtype = mask.shape[0], index_dtype()
    mask = is_true(mask)
    boundary = length - mask.sum(dtype=dtype)

    # One compaction of both masks, end to end, fills one result. Joining two results was slower.
    found = flatnonzero(jnp.concatenate([~mask, mask]), size=length)
    indices = jnp.where(found < length, found, found - length)

    trues_before, numbers = cumsum(mask, exclusive=True), lax.iota(dtype, length)
    positions = jnp.where(mask, boundary + trues_before, numbers - trues_before)

    group = lax.iota(dtype, num_groups + 1)
    offsets = jnp.where(group == 0, 0, jnp.where(group == 1, boundary, length))
    return [indices, positions, jnp.diff(offsets), offsets]
