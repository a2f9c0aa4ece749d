"""Prepares the operator and the leaves of any scan, and runs it on one device or on shards."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core.broadcasts import (
    also_sharded_like,
    broadcast_via_float32,
    sharded_like,
    via_float32,
    where_flagged,
    with_rank,
)
from jaxcompact._core.jax_compat import ad
from jaxcompact._core.shards import Shards
from jaxcompact._core.trace_cache import call_jitted
from jaxcompact._core.types import full_position, is_on_a_mesh, spec_of, under_jit, with_positions
from jaxcompact._operators.directions import Combine, Direction
from jaxcompact._operators.operator import NamedScan, Operator, with_resets
from jaxcompact._operators.reader import operator_with_resets
from jaxcompact._scans.read_function import ArrayOperator, ScalarOperator, read_function
from jaxcompact._scans.sharded import scan_across_shards
from jaxcompact._scans.unsharded import scan_unsharded, scan_with_own_derivative


def run_scan(
    function: Combine | NamedScan,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    direction: Direction,
    resets: Array | None = None,
) -> list[Array]:
    """Runs any scan. Inits have length 1 along the axis. `resets` has the leaves' leading axes."""
    leaves_differ = len({_mesh_axes_used(x) for x in leaves}) > 1
    given = [*leaves] if resets is None else [*leaves, resets]
    if (resets is not None or leaves_differ) and is_on_a_mesh(*given) and not under_jit():
        scan = lambda leaves, inits, resets: run_scan(function, leaves, inits, direction, resets)
        return call_jitted(scan, leaves, inits, resets)  # Only jit can shard new arrays.
    if resets is not None:
        leaves, inits = ([also_sharded_like(x, resets) for x in xs] for xs in (leaves, inits))
    if leaves_differ and not isinstance(function, NamedScan):
        leaves = _sharded_as_results(function, leaves, direction.axis)
        inits = [sharded_like(*pair) for pair in zip(inits, leaves, strict=False)]
    shards = Shards.of(direction.axis, *leaves)
    read = read_function(function, leaves, inits, direction.axis)
    if isinstance(read, ScalarOperator) and not read.keeps_its_derivative(
        sharded=shards is not None
    ):
        assert not isinstance(function, NamedScan)
        why = "it has a derivative of its own, which only lax's tree can follow here"
        read = ArrayOperator(function, why, has_own_derivative=True)
    scan = functools.partial(_scan_segments, _ScanSetup(function, read, shards, direction))
    adds_arrays = isinstance(read, ScalarOperator) and not read.is_plain
    if adds_arrays and is_on_a_mesh(*leaves) and not under_jit():
        return call_jitted(scan, leaves, inits, resets)
    with jax.transfer_guard_host_to_device("allow"):  # for Python constants, when eager
        return scan(leaves, inits, resets)


def _mesh_axes_used(x: Array) -> frozenset[Any]:
    return frozenset(filter(None, spec_of(jax.typeof(x))))


def _sharded_as_results(function: Combine, leaves: Sequence[Array], axis: int) -> Sequence[Array]:
    """Shards each leaf like its result, repeatedly, since a sharding spreads from leaf to leaf."""
    for _ in leaves[1:]:
        pairs = [with_positions(jax.typeof(x), 2, axis) for x in leaves]
        types = jax.make_jaxpr(lambda *sides: function(*sides))(pairs, pairs).out_avals
        leaves = list(map(also_sharded_like, leaves, map(ad.zeros_like_aval, types)))
    return leaves


class _ScanSetup(NamedTuple):
    function: Combine | NamedScan
    read: ScalarOperator | ArrayOperator
    shards: Shards | None
    direction: Direction


def _scan_segments(
    setup: _ScanSetup, leaves: Sequence[Array], inits: Sequence[Array], resets: Array | None
) -> list[Array]:
    """Scans, with the inits applied at the start of the axis and again at every reset."""
    flags = None if resets is None else flags_for(resets, leaves, setup.direction.axis)
    if flags is None or not inits:
        return _scan_all_leaves(setup, leaves, inits, flags)
    starts = list(map(broadcast_via_float32, inits, leaves))
    if not isinstance(setup.function, NamedScan):  # A named scan's init is its identity.
        leaves = where_flagged(flags, setup.function(starts, leaves), leaves)
    results = _scan_all_leaves(setup, leaves, inits, flags)
    return where_flagged(flags, starts, results) if setup.direction.exclusive else results


def _scan_all_leaves(
    setup: _ScanSetup, leaves: Sequence[Array], inits: Sequence[Array], flags: Array | None
) -> list[Array]:
    """Makes leaves of the constants and the flags, and scans them with the others."""
    function, read, shards, direction = setup
    ranks = [x.ndim for x in leaves]
    operator: Operator | ArrayOperator
    if isinstance(read, ScalarOperator):
        operator = read.operator if flags is None else operator_with_resets(read.operator)
        constants = [sharded_like(x, leaves[ranks.index(max(ranks))]) for x in read.constants]
        leaves = [*(with_rank(x, max(ranks)) for x in leaves), *constants]
        inits = [*(with_rank(x, max(ranks)) for x in inits), *constants] if inits else []
    else:
        operator = read if flags is None else read._replace(combine=with_resets(read.combine))
    if flags is not None:
        leaves = [*leaves, with_rank(flags, min(x.ndim for x in leaves))]
        inits = [*inits, full_position(leaves[-1], False, direction.axis)] if inits else []

    if shards:
        results = scan_across_shards(shards, operator, leaves, inits, direction)
    elif isinstance(read, ScalarOperator) and read.has_own_derivative:
        assert isinstance(operator, Operator) and not isinstance(function, NamedScan)
        combine = _on_all_leaves(function, ranks, flags is not None)
        results = scan_with_own_derivative(operator, combine, leaves, inits, direction)
    else:
        results = scan_unsharded(operator, leaves, inits, direction)
    return [with_rank(x, rank) for x, rank in zip(results, ranks, strict=False)]


def _on_all_leaves(function: Combine, ranks: Sequence[int], has_resets: bool) -> Combine:
    """Adapts the user's function to `_scan_all_leaves`'s leaves. The constants pass through."""

    count, inner = len(ranks), with_resets(function) if has_resets else function

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        def own(leaves: Sequence[Array]) -> list[Array]:
            arrays = list(map(with_rank, leaves, ranks))
            return [*arrays, with_rank(leaves[-1], min(ranks))] if has_resets else arrays

        results = [with_rank(x, max(ranks)) for x in inner(own(left), own(right))]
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
    row = via_float32(to_row, init.astype(leaf.dtype))
    return sharded_like(jnp.expand_dims(row, axis), leaf)


def flags_for(resets: Array, leaves: Sequence[Array], axis: int) -> Array:
    """`resets` at the leaves' length along `axis`, sharded like the leaves if those all agree."""
    leaf = min(leaves, key=lambda x: x.ndim)
    flags = with_rank(resets, leaf.ndim)
    if flags.shape[axis] != leaf.shape[axis]:
        flags = jnp.repeat(flags, leaf.shape[axis], axis)
    agree = len({spec_of(jax.typeof(x))[: leaf.ndim] for x in leaves}) == 1
    return sharded_like(flags, leaf) if agree else flags
