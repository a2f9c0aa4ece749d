"""Scans each shard, scans the shards' totals, and applies those."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.portable import Combine, start_from_init
from jaxcompact._sharded.shards import Shards

# Of leaves, inits and whether it is exclusive; along the same axis and in the same direction.
Scan = Callable[[Sequence[Array], Sequence[Array], bool], list[Array]]


def scan_shards(
    scan: Scan,
    combine: Combine,
    shards: Shards,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    axis: int,
    reverse: bool,
    exclusive: bool,
) -> list[Array]:
    """`scan` and `combine` see arrays of the leaves' own rank, none sharded along `axis`."""
    local = jax.vmap(lambda shard: scan(shard, [], False))([shards.cut(x, axis) for x in leaves])
    last = lambda x: lax.index_in_dim(x, 0 if reverse else x.shape[axis + 1] - 1, axis + 1)
    totals = [shards.place(shards.join(last(x), axis), axis, sharded=False) for x in local]
    first = shards.count - 1 if reverse else 0
    if inits:
        carries = scan(totals, inits, True)
    else:  # The first shard has no carry. Any element may stand in, as its result is dropped.
        stand_ins = [lax.index_in_dim(x, first, axis) for x in totals]
        operands = [*scan(totals, [], False), *stand_ins]
        carries = start_from_init(combine, operands, len(leaves), axis, reverse, exclusive=True)

    def apply(carry: list[Array], shard: list[Array]) -> list[Array]:
        spread = [jnp.repeat(c, x.shape[axis], axis) for c, x in zip(carry, shard, strict=True)]
        results = combine(spread, shard)
        if exclusive:
            return start_from_init(combine, [*results, *carry], len(shard), axis, reverse, True)
        return results

    applied = jax.vmap(apply)([shards.cut(x, axis) for x in carries], local)
    if not inits:
        applied = [shards.pick(first, x, y) for x, y in zip(local, applied, strict=True)]
    return [shards.join(x, axis) for x in applied]
