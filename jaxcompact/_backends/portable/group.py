"""Groups by one stable sort."""

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.calls import Group
from jaxcompact._backends.gathering import over_batch
from jaxcompact._backends.groups import buckets_of, offsets_from
from jaxcompact._backends.portable.block_scan import prefix_sum


def group(call: Group) -> list[Array]:
    def group_row(keys: Array) -> list[Array]:
        buckets = buckets_of(keys, call.num_groups, call.dtype)
        numbers = lax.iota(call.dtype, keys.shape[0])
        _, indices = lax.sort((buckets, numbers), num_keys=1, is_stable=True)
        positions = jnp.zeros_like(numbers).at[indices].set(numbers, unique_indices=True)
        counts = jnp.zeros(call.num_groups, call.dtype).at[buckets].add(1, mode="drop")
        offsets = offsets_from(prefix_sum(counts))
        return call.only_wanted(
            indices=indices, positions=positions, counts=counts, offsets=offsets
        )

    return over_batch(group_row, call.keys.ndim - 1)(call.keys)
