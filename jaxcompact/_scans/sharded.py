"""Scans along a sharded axis: scan each shard, scan the shards' totals, and apply the carries."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.broadcasts import at_full_length
from jaxcompact._core.directions import Direction, previous, shifted_in
from jaxcompact._core.shards import Shards, replicated
from jaxcompact._core.trace_cache import call_jitted
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.tree_scan import scan_widened
from jaxcompact._scans.read_function import ArrayOperator
from jaxcompact._scans.sharded_products import scan_products
from jaxcompact._scans.unsharded import scan_unsharded


def scan_across_shards(
    shards: Shards,
    operator: Operator | ArrayOperator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    direction: Direction,
) -> list[Array]:
    """Scans under jit, since only jit can shard a replicated leaf without knowing the devices."""
    if isinstance(operator, Operator):
        return _scan_scalars(shards, direction, operator, leaves, inits)
    return call_jitted(functools.partial(_scan, shards, direction, operator), leaves, inits)


@functools.partial(jax.jit, static_argnames=("shards", "direction", "operator"))
def _scan_scalars(
    shards: Shards,
    direction: Direction,
    operator: Operator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
) -> list[Array]:
    with shards.on_mesh():
        # The decays of the other recurrence, which only derivatives use, are at most 1.
        is_unbounded = operator.is_product and operator.named is not NamedScan.CUT_RECURRENCE
        scan = functools.partial(scan_products if is_unbounded else _scan, shards, direction)
        return scan_widened(scan, operator, leaves, inits)


def _scan(
    shards: Shards,
    direction: Direction,
    operator: Operator | ArrayOperator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
) -> list[Array]:
    """Vmaps over the shards, so the operator sees the leaves' own rank and an unsharded axis."""
    axis = direction.axis
    leaves = at_full_length(leaves, axis)
    if leaves[0].shape[axis] == 0:
        return list(leaves)
    inclusive, exclusive = (direction._replace(exclusive=flag) for flag in (False, True))
    first_shard = shards.count - 1 if direction.reverse else 0

    def scan_shard(shard: list[Array]) -> list[Array]:
        return scan_unsharded(operator, shard, [], inclusive)

    def total(scanned: Array) -> Array:
        last = 0 if direction.reverse else scanned.shape[axis + 1] - 1
        return replicated(shards.join(lax.index_in_dim(scanned, last, axis + 1), axis), axis)

    def apply(carry: list[Array], shard: list[Array]) -> list[Array]:
        spread = [jnp.repeat(x, shard[0].shape[axis], axis) for x in carry]
        results = operator.combine(spread, shard)
        return shifted_in(results, carry, direction) if direction.exclusive else results

    def but_for_the_first(arrays: list[Array]) -> list[Array]:
        """The first shard has no carry, so it gets a stand-in that passes no derivative."""
        is_linear = isinstance(operator, Operator) and operator.linear_leaf is not None
        stand_in = jnp.zeros_like if is_linear else lax.stop_gradient
        return [shards.pick(first_shard, stand_in(x), x) for x in arrays]

    with shards.on_mesh():
        local = jax.vmap(scan_shard)([shards.cut(x, axis) for x in leaves])
        totals = list(map(total, local))
        if inits:
            carries = scan_unsharded(operator, totals, inits, exclusive)
            applied = jax.vmap(apply)([shards.cut(x, axis) for x in carries], local)
        else:
            ends = scan_unsharded(operator, totals, [], inclusive)
            carries = [shards.cut(x, axis) for x in previous(ends, direction)]
            applied = jax.vmap(apply)(but_for_the_first(carries), but_for_the_first(local))
            applied = [shards.pick(first_shard, x, y) for x, y in zip(local, applied, strict=True)]
        return [shards.join(x, axis) for x in applied]
