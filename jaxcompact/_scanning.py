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
from jaxcompact._primitives import block_scan, broadcast_sharded, bypass_primitive, varying_axes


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
    avals = [jax.typeof(x) for x in leaves]
    pairs = [a.update(shape=(*a.shape[:axis], 2, *a.shape[axis + 1 :])) for a in avals]
    # A new function each time: a cached trace would miss a change in what `combine` closes over.
    traced = jax.make_jaxpr(lambda left, right: combine(left, right))(pairs, pairs)
    operator = read_operator(traced, ignore_derivatives=own)
    everywhere = varying_axes(*leaves, *inits)
    alike = len({a.sharding.spec for a in avals}) == 1 and all(
        varying_axes(x) == everywhere for x in leaves
    )
    return operator if alike or isinstance(operator, str) else "its leaves differ in sharding"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind(operator: Operator, direction: Direction, *operands: Array) -> list[Array]:
    count = len(operator.dtypes)
    return block_scan(operator, operands[:count], operands[count:], **direction._asdict())


def full_position(leaf: Array, value: Any, axis: int) -> Array:
    """`value` as one position of `leaf` along `axis`, with its dtype and sharding."""
    shape, sharding = (*leaf.shape[:axis], 1, *leaf.shape[axis + 1 :]), jax.typeof(leaf).sharding
    return broadcast_sharded(jnp.asarray(value, leaf.dtype), shape, sharding.mesh, sharding.spec)
