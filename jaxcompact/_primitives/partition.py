"""The primitive that groups by boolean keys: a stable partition, with the false ones first."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.calls import Partition
from jaxcompact._backends.gathering import over_batch
from jaxcompact._backends.groups import GROUP_RESULTS, partition_offsets
from jaxcompact._backends.masks import Column, Flags
from jaxcompact._core.bits import is_true
from jaxcompact._core.directions import Direction
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.types import index_dtype
from jaxcompact._dispatch.options import Options, current_options
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.reader import named_operator
from jaxcompact._primitives.block_scan import block_scan
from jaxcompact._primitives.group import define_grouping_primitive
from jaxcompact._primitives.scatter import scatter
from jaxcompact._primitives.tile_count import count_flags


def can_partition(keys: Array, num_groups: int) -> bool:
    fits_twice = is_symbolic(keys.size) or 2 * keys.size <= np.iinfo(index_dtype()).max
    return keys.dtype == jnp.bool_ and num_groups > 0 and fits_twice


def partition(mask: Array, num_groups: int) -> list[Array]:
    """Partitions by `mask`, and returns the arrays that `GROUP_RESULTS` names."""
    return partition_p.apply(mask, num_groups=num_groups, dtype=index_dtype(), wanted=GROUP_RESULTS)


def _by_a_compaction(call: Partition, options: Options) -> list[Array]:
    length, dtype = call.keys.shape[-1], call.dtype

    def find_indices(mask: Array) -> Array:
        """One compaction of both masks, end to end, fills one result. Joining two was slower."""
        counted = count_flags(Flags(jnp.concatenate([~mask, mask])))
        (found,) = scatter(counted, [Column(None, jnp.zeros((), counted.ends.dtype))], length)
        return jnp.where(found < length, found, found - length).astype(dtype)

    def find_positions(mask: Array, falses: Array) -> Array:
        cumsum, exclusive = named_operator(NamedScan.CUMSUM, dtype), Direction(0, exclusive=True)
        (trues_before,) = block_scan(cumsum, [mask.astype(dtype)], [jnp.zeros(1, dtype)], exclusive)
        return jnp.where(mask, falses + trues_before, lax.iota(dtype, length) - trues_before)

    def partition_row(keys: Array) -> list[Array]:
        mask = is_true(keys)
        falses = length - mask.sum(dtype=dtype)
        offsets = partition_offsets(falses, length, call.num_groups)
        results = {"counts": jnp.diff(offsets), "offsets": offsets}
        if "indices" in call.wanted:
            results["indices"] = find_indices(mask)
        if "positions" in call.wanted:
            results["positions"] = find_positions(mask, falses)
        return call.only_wanted(**results)

    with current_options(options):
        return over_batch(partition_row, call.keys.ndim - 1)(call.keys)


partition_p = define_grouping_primitive("partition", Partition, _by_a_compaction)
