"""Runs a checked scan: picks its route, and gives it a derivative."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxcompact._backends.portable import Combine, start_from_init, tree_scan
from jaxcompact._backends.programs import Operator, at_least_float32
from jaxcompact._jaxprs import read_operator
from jaxcompact._primitives import (
    block_scan,
    broadcast_sharded,
    bypass_primitive,
    spec_of,
    varying_axes,
)
from jaxcompact._sharded.scans import scan_shards
from jaxcompact._sharded.shards import Shards


class Direction(NamedTuple):
    axis: int
    reverse: bool
    exclusive: bool


def run_scan(
    combine: Combine,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    direction: Direction,
    xla_scan: Callable[..., Array] | None = None,
) -> list[Array]:
    """Scans `leaves` with `combine`. Any inits have the leaves' shapes, with one position.

    `xla_scan` marks one of the package's own operators, which may be called at any later time.
    """
    operands = [*leaves, *inits]
    operator = _as_operator(combine, leaves, inits, direction.axis, own=xla_scan is not None)
    if shards := Shards.of(direction.axis, *leaves):
        if xla_scan:
            return _along_shards(combine, shards, direction, leaves, inits, xla_scan)
        if isinstance(operator, Operator):
            return _operator_along_shards(operator, shards, direction, leaves, inits)
        # Only jit can shard a replicated leaf without knowing the devices.
        unwidened = functools.partial(_along_shards, combine, shards, direction, widen=False)
        return jax.jit(unwidened)(leaves, inits)
    if isinstance(operator, str):
        reason = f"the operator is no plain function of scalars: {operator}"
        bypass_primitive("jaxcompact_block_scan", jax.typeof(leaves[0]), reason)
        with jax.transfer_guard_host_to_device("allow"):  # for Python constants, when eager
            return _by_tree(combine, len(leaves), direction, operands)

    bound = functools.partial(_bind, dataclasses.replace(operator, xla_scan=xla_scan), direction)
    if operator.is_sum:
        return bound(*operands)
    # The rule may run long after this call, when a user's function could read other values.
    frozen = combine if xla_scan else operator.on_arrays(at_least_float32)
    scan: Any = jax.custom_jvp(lambda *operands: bound(*operands))
    rule = functools.partial(_tangents, frozen, len(leaves), direction)
    scan.defjvp(lambda xs, tangents: (scan(*xs), rule(xs, tangents)), symbolic_zeros=True)
    return scan(*operands)


def _along_shards(
    combine: Combine,
    shards: Shards,
    direction: Direction,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    xla_scan: Callable[..., Array] | None = None,
    widen: bool = True,
) -> list[Array]:
    """With `widen`, `combine` gets half floats as float32, so that they are rounded only once."""
    axis, reverse, _ = direction
    if leaves[0].shape[axis] == 0:
        return list(leaves)

    def scan(leaves: Sequence[Array], inits: Sequence[Array], exclusive: bool) -> list[Array]:
        return run_scan(combine, leaves, inits, Direction(axis, reverse, exclusive), xla_scan)

    wide = lambda xs: [x.astype(at_least_float32(x.dtype)) if widen else x for x in xs]
    with shards.on_mesh():
        scanned = scan_shards(scan, combine, shards, wide(leaves), wide(inits), *direction)
    return [y.astype(x.dtype) if widen else y for x, y in zip(leaves, scanned, strict=True)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _operator_along_shards(operator: Operator, *rest: Any) -> list[Array]:
    return _along_shards(operator.on_arrays(at_least_float32), *rest)


def _by_tree(
    combine: Combine, count: int, direction: Direction, operands: Sequence[Array]
) -> list[Array]:
    started = start_from_init(combine, operands, count, *direction)
    return tree_scan(combine, started, direction.axis, direction.reverse)


def _tangents(
    combine: Combine,
    count: int,
    direction: Direction,
    operands: Sequence[Array],
    tangents: Sequence[Any],
) -> list[Array]:
    """The tree's derivative, since a scan of (value, tangent) pairs could not be transposed.

    Zero tangents stay out of it: times an infinite value they would give NaN.
    """
    varied = {k: t for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def scan(chosen: dict[int, Array]) -> list[Array]:
        wide = [chosen.get(k, x).astype(at_least_float32(x.dtype)) for k, x in enumerate(operands)]
        scanned = _by_tree(combine, count, direction, wide)
        return [y.astype(x.dtype) for x, y in zip(operands, scanned, strict=False)]

    return jax.jvp(scan, ({k: operands[k] for k in varied},), (varied,))[1]


def _as_operator(
    combine: Combine, leaves: Sequence[Array], inits: Sequence[Array], axis: int, own: bool
) -> Operator | str:
    # Two positions, so that a value of size 1 can only be a constant.
    pairs = [_with_positions(jax.typeof(x), 2, axis) for x in leaves]
    # A new function each time: a cached trace would miss a change in what `combine` closes over.
    traced = jax.make_jaxpr(lambda left, right: combine(left, right))(pairs, pairs)
    operator = read_operator(traced, ignore_derivatives=own)
    everywhere = varying_axes(*leaves, *inits)
    alike = len({a.sharding.spec for a in pairs}) == 1 and all(
        varying_axes(x) == everywhere for x in leaves
    )
    return operator if alike or isinstance(operator, str) else "its leaves differ in sharding"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind(operator: Operator, direction: Direction, *operands: Array) -> list[Array]:
    count = len(operator.dtypes)
    return block_scan(operator, operands[:count], operands[count:], **direction._asdict())


def full_position(leaf: Array, value: Any, axis: int) -> Array:
    """`value` as one position of `leaf` along `axis`, with its dtype and sharding."""
    like = _with_positions(jax.typeof(leaf), 1, axis)
    return broadcast_sharded(
        jnp.asarray(value, leaf.dtype), like.shape, like.sharding.mesh, spec_of(like)
    )


def _with_positions(aval: Any, positions: int, axis: int) -> Any:
    """`aval` with another length along `axis`, and not sharded there."""
    shape, spec = list(aval.shape), list(spec_of(aval))
    shape[axis], spec[axis] = positions, None
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=jax.P(*spec)))
