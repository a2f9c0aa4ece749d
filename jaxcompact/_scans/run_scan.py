"""Prepares the operator and the leaves of any scan, and runs it on one device or on shards."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core import broadcasts
from jaxcompact._core.jax_compat import ad
from jaxcompact._core.shards import Shards
from jaxcompact._core.trace_cache import call_jitted
from jaxcompact._core.types import full_position, is_on_a_mesh, spec_of, under_jit
from jaxcompact._operators.directions import Combine, Direction, Leaves
from jaxcompact._operators.operator import NamedScan, Operator, with_resets
from jaxcompact._operators.reader import operator_with_resets, trace_combine
from jaxcompact._scans.read_function import ArrayOperator, ScalarOperator, read_function
from jaxcompact._scans.sharded import scan_across_shards
from jaxcompact._scans.unsharded import scan_unsharded, scan_with_own_derivative


def run_scan(
    function: Combine | NamedScan,
    leaves: Leaves,
    inits: Leaves,
    direction: Direction,
    resets: Array | None = None,
) -> list[Array]:
    """Runs any scan. Inits have length 1 along the axis. `resets` has the leaves' leading axes."""
    mesh_axes_used = {frozenset(filter(None, spec_of(jax.typeof(x)))) for x in leaves}
    leaves_differ = len(mesh_axes_used) > 1
    given = [*leaves] if resets is None else [*leaves, resets]
    if (resets is not None or leaves_differ) and is_on_a_mesh(*given) and not under_jit():
        scan = lambda leaves, inits, resets: run_scan(function, leaves, inits, direction, resets)
        return call_jitted(scan, leaves, inits, resets)  # Only jit can shard the scan's new arrays.
    if resets is not None:
        leaves = [broadcasts.also_sharded_like(x, resets) for x in leaves]
        inits = [broadcasts.also_sharded_like(x, resets) for x in inits]
    if leaves_differ and not isinstance(function, NamedScan):
        leaves = _sharded_as_results(function, leaves, direction.axis)
        inits = [broadcasts.sharded_like(*pair) for pair in zip(inits, leaves, strict=False)]
    shards = Shards.of(direction.axis, *leaves)
    read = read_function(function, leaves, inits, direction.axis)
    if isinstance(read, ScalarOperator) and not read.keeps_its_derivative(shards is not None):
        assert not isinstance(function, NamedScan)
        why = "it has a derivative of its own, which only lax's tree can follow here"
        read = ArrayOperator(function, why, has_own_derivative=True)
    scan = functools.partial(_scan_segments, _ScanSetup(function, read, shards, direction))
    adds_arrays = isinstance(read, ScalarOperator) and not read.is_plain
    if adds_arrays and is_on_a_mesh(*leaves) and not under_jit():
        return call_jitted(scan, leaves, inits, resets)
    with jax.transfer_guard_host_to_device("allow"):  # An eager scan transfers Python constants.
        return scan(leaves, inits, resets)


def _sharded_as_results(function: Combine, leaves: Leaves, axis: int) -> Sequence[Array]:
    """Shards each leaf like its result, repeatedly, since a sharding spreads from leaf to leaf."""
    for _ in leaves[1:]:
        types = trace_combine(function, leaves, 2, axis).out_avals
        leaves = list(map(broadcasts.also_sharded_like, leaves, map(ad.zeros_like_aval, types)))
    return leaves


class _ScanSetup(NamedTuple):
    function: Combine | NamedScan
    read: ScalarOperator | ArrayOperator
    shards: Shards | None
    direction: Direction


def _scan_segments(
    setup: _ScanSetup, leaves: Leaves, inits: Leaves, resets: Array | None
) -> list[Array]:
    """Scans, with the inits applied at the start of the axis and again at every reset."""
    flags = None if resets is None else flags_for(resets, leaves, setup.direction.axis)
    if flags is None or not inits:
        return _scan_all_leaves(setup, leaves, inits, flags)
    starts = list(map(broadcasts.broadcast_via_float32, inits, leaves))
    # Combine the init into each segment's first element. A named scan skips this, since its init is
    # the identity.
    if not isinstance(setup.function, NamedScan):
        leaves = broadcasts.where_flagged(flags, setup.function(starts, leaves), leaves)
    results = _scan_all_leaves(setup, leaves, inits, flags)
    if setup.direction.exclusive:
        return broadcasts.where_flagged(flags, starts, results)
    return results


def _scan_all_leaves(
    setup: _ScanSetup, leaves: Leaves, inits: Leaves, flags: Array | None
) -> list[Array]:
    """Makes leaves of the constants and the flags, and scans them with the others."""
    function, read, shards, direction = setup
    ranks = [x.ndim for x in leaves]
    operator: Operator | ArrayOperator
    if isinstance(read, ScalarOperator):
        operator = read.operator if flags is None else operator_with_resets(read.operator)
        of_highest_rank = leaves[ranks.index(max(ranks))]
        constants = [broadcasts.sharded_like(x, of_highest_rank) for x in read.constants]
        leaves = [*(broadcasts.with_rank(x, max(ranks)) for x in leaves), *constants]
        inits = [*(broadcasts.with_rank(x, max(ranks)) for x in inits), *constants] if inits else []
    else:
        operator = read if flags is None else read._replace(combine=with_resets(read.combine))
    if flags is not None:
        leaves = [*leaves, broadcasts.with_rank(flags, min(x.ndim for x in leaves))]
        inits = [*inits, full_position(leaves[-1], False, direction.axis)] if inits else []

    if shards:
        results = scan_across_shards(shards, operator, leaves, inits, direction)
    elif isinstance(read, ScalarOperator) and read.has_own_derivative:
        assert isinstance(operator, Operator) and not isinstance(function, NamedScan)
        combine = _on_all_leaves(function, ranks, flags is not None)
        results = scan_with_own_derivative(operator, combine, leaves, inits, direction)
    else:
        results = scan_unsharded(operator, leaves, inits, direction)
    return [broadcasts.with_rank(x, rank) for x, rank in zip(results, ranks, strict=False)]


def _on_all_leaves(function: Combine, ranks: Sequence[int], has_resets: bool) -> Combine:
    """Adapts the user's function to `_scan_all_leaves`'s leaves. The constants pass through."""
    count, inner = len(ranks), with_resets(function) if has_resets else function

    def combine(left: Leaves, right: Leaves) -> list[Array]:
        def own(leaves: Leaves) -> list[Array]:
            arrays = list(map(broadcasts.with_rank, leaves, ranks))
            return [*arrays, broadcasts.with_rank(leaves[-1], min(ranks))] if has_resets else arrays

        results = [broadcasts.with_rank(x, max(ranks)) for x in inner(own(left), own(right))]
        constants = right[count : len(right) - int(has_resets)]
        return [*results[:count], *constants, *results[count:]]

    return combine


# Only the type of `leaf` is read, but keep_unused makes the call run on that leaf's devices.
@functools.partial(jax.jit, static_argnames="axis", keep_unused=True)
def one_position(leaf: Array, init: Array | None, axis: int) -> Array:
    """`init` with the type of one position of `leaf`, its sharding included."""
    shape = (*leaf.shape[:axis], 1, *leaf.shape[axis + 1 :])
    if init is None:
        return full_position(leaf, 0, axis)
    to_row = functools.partial(jnp.broadcast_to, shape=shape[:axis] + shape[axis + 1 :])
    row = broadcasts.via_float32(to_row, init.astype(leaf.dtype))
    return broadcasts.sharded_like(jnp.expand_dims(row, axis), leaf)


def flags_for(resets: Array, leaves: Leaves, axis: int) -> Array:
    """`resets` at the leaves' length along `axis`, sharded like the leaves if those all agree."""
    leaf = min(leaves, key=lambda x: x.ndim)
    flags = broadcasts.with_rank(resets, leaf.ndim)
    if flags.shape[axis] != leaf.shape[axis]:
        flags = jnp.repeat(flags, leaf.shape[axis], axis)
    agree = len({spec_of(jax.typeof(x))[: leaf.ndim] for x in leaves}) == 1
    return broadcasts.sharded_like(flags, leaf) if agree else flags
