"""The parts of the rules for vmap and for dead code that several primitives share."""

import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core.jax_compat import core, register_batching, register_dce_rule
from jaxcompact._core.types import broadcast_sharded, spec_of


class Narrowed(NamedTuple):
    """What is left of a call once its unused results are dropped."""

    operands: Sequence[int]  # the indices of the operands that are still needed
    params: dict[str, Any]  # the parameters that change


def drop_unused_results(
    primitive: core.Primitive, narrow: Callable[[Sequence[bool], range, dict[str, Any]], Narrowed]
) -> None:
    """Registers a dead-code rule that calls `narrow(used results, operand indices, parameters)`."""

    def rule(used: Sequence[bool], eqn: Any) -> tuple[list[bool], Any]:
        indices = range(len(eqn.invars))
        if not any(used):
            return [False for _ in indices], None
        needed, params = narrow(used, indices, eqn.params)
        smaller = eqn.replace(
            invars=[eqn.invars[k] for k in needed],
            outvars=list(itertools.compress(eqn.outvars, used)),
            params={**eqn.params, **params},
        )
        return list(map(set(needed).__contains__, indices)), smaller

    register_dce_rule(primitive, rule)


def batch_at(
    batch_axis: int,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    broadcasting: Container[int] = (),
) -> list[Array]:
    """Moves the batch to `batch_axis`. Unbatched operands in `broadcasting` get length 1."""
    pairs = list(zip(operands, dims, strict=True))
    mapped, mapped_dim = next((jax.typeof(x), dim) for x, dim in pairs if dim is not None)
    mesh = mapped.sharding.mesh

    def placed(k: int, x: Array, dim: int | None) -> Array:
        if dim is not None:
            return jnp.moveaxis(x, dim, batch_axis)
        if k in broadcasting:  # Copying a constant for a kernel would cost an extra launch.
            length, names = 1, None
        else:
            length, names = mapped.shape[mapped_dim], spec_of(mapped)[mapped_dim]
        copies = broadcast_sharded(x, (length, *x.shape), mesh, (names, *spec_of(jax.typeof(x))))
        return jnp.moveaxis(copies, 0, batch_axis)

    return [placed(k, *pair) for k, pair in enumerate(pairs)]


def batch_on_leading_axes(primitive: core.Primitive) -> None:
    """Registers the vmap rule of a primitive whose operands and results share leading axes."""

    def rule(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
        results = primitive.bind(*batch_at(0, operands, dims), **params)
        return results, [0] * len(results)

    register_batching(primitive, rule)
