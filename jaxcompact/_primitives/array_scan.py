"""A scan whose operator is no function of scalars, such as a matrix product.

Its parameter `step` is the operator's jaxpr for one position. Its operands are the values that the
operator closes over, and then the leaves. Its results are the `kept` leaves. A backend may run it
in loops, whose code doesn't grow with the length.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.calls import ArrayScan
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import (
    ShapedArray,
    core,
    pe,
    register_batching,
    without_constants,
)
from jaxcompact._core.resets import Combine
from jaxcompact._core.trace_cache import intern_jaxpr
from jaxcompact._core.types import is_key, is_on_a_mesh, with_positions
from jaxcompact._operators.outline import count_closed_over, outline_of
from jaxcompact._operators.tree_scan import scan_by_tree
from jaxcompact._primitives.planned import PlannedPrimitive
from jaxcompact._primitives.rules import Narrowed, batch_at, drop_unused_results


def array_scan(
    combine: Combine,
    leaves: Sequence[Array],
    direction: Direction,
    kept: Sequence[int],
    **params: Any,
) -> list[Array] | None:
    """The `kept` leaves of an inclusive scan, or None if the caller must use lax's tree.

    The parameter `why` says why it is no block scan, and `tree_derivative` whether its derivative
    must be that of lax's tree.
    """
    one = [with_positions(jax.typeof(x), 1, direction.axis) for x in leaves]
    traced = jax.make_jaxpr(lambda left, right: combine(left, right))(one, one)
    # The jaxpr has fixed shapes, which would not be those of a shard.
    arrays = [*traced.consts, *leaves]
    if traced.effects or is_on_a_mesh(*arrays) or any(map(is_key, arrays)):
        return None
    operands, step = (
        (*map(jnp.asarray, traced.consts), *leaves),
        intern_jaxpr(without_constants(traced)),
    )
    return array_scan_p.apply(*operands, step=step, direction=direction, kept=tuple(kept), **params)


def unpack_array_scan(
    *operands: Any, step: core.Jaxpr, direction: Direction, kept: tuple[int, ...], **params: Any
) -> ArrayScan:
    count = count_closed_over(step)
    return ArrayScan(step, operands[:count], operands[count:], direction, kept, params["why"])


def by_tree(*operands: Array, **params: Any) -> list[Array]:
    return unpack_array_scan(*operands, **params).by_tree()


def _abstract_eval(
    *avals: ShapedArray, step: core.Jaxpr, kept: tuple[int, ...], **_: Any
) -> list[ShapedArray]:
    return [avals[count_closed_over(step) + k].update(weak_type=False) for k in kept]


def _batch(
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    step: core.Jaxpr,
    direction: Direction,
    kept: tuple[int, ...],
    **params: Any,
) -> tuple[list[Array], list[int | None]]:
    """Leaves that depend on no batched operand stay unbatched, such as a shared matrix."""
    count, axis = count_closed_over(step), direction.axis
    closed_over, their_dims, leaf_dims = operands[:count], dims[:count], dims[count:]
    batched = {k for k, dim in enumerate(leaf_dims) if dim is not None}
    reads = lambda k: outline_of(step).leaves_read([k])
    all_vary = any(dim is not None for dim in their_dims)
    shared = {k for k in range(len(leaf_dims)) if not all_vary and batched.isdisjoint(reads(k))}
    # The batch stays on its side of the scanned axis, so a time-major one is not transposed.
    batch_axis = axis + 1 if any(dim is not None and dim > axis for dim in leaf_dims) else 0
    # An array that is closed over may be the only one that has the batch.
    leaves = batch_at(0, operands, dims, [*range(count), *(count + k for k in shared)])[count:]
    leaves = [jnp.moveaxis(x, 0, batch_axis) for x in leaves]
    batch_axes = [None if k in shared else batch_axis for k in range(len(leaves))]

    def of_member(closed_over: Any, left: Any, right: Any) -> list[Array]:
        return ArrayScan(step, closed_over, [], direction, kept, "").combine(left, right)

    def squeezed(arrays: Sequence[Array]) -> list[Array]:
        return [x.squeeze(batch_axis) if k in shared else x for k, x in enumerate(arrays)]

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        of_batch = jax.vmap(of_member, (list(their_dims), batch_axes, batch_axes), batch_axes)
        results = of_batch(list(closed_over), squeezed(left), squeezed(right))
        return [jnp.expand_dims(x, batch_axis) if k in shared else x for k, x in enumerate(results)]

    shifted = direction._replace(axis=axis + (batch_axis == 0))
    results = array_scan(combine, leaves, shifted, range(len(leaves)), **params)
    results = squeezed(results or scan_by_tree(combine, leaves, [], shifted))
    return [results[k] for k in kept], [batch_axes[k] for k in kept]


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> list[Array]:
    """Uses lax's tree if an operand is unknown, so linear_transpose sees known results as known."""
    if all(trace.to_jaxpr_tracer(x).is_known() for x in tracers):
        return trace.default_process_primitive(array_scan_p, tracers, params)
    with core.set_current_trace(trace):
        return by_tree(*tracers, **params)


def _narrow(used: Sequence[bool], indices: range, params: dict[str, Any]) -> Narrowed:
    return Narrowed(indices, {"kept": tuple(itertools.compress(params["kept"], used))})


array_scan_p = PlannedPrimitive("array_scan", _abstract_eval, unpack_array_scan)
register_batching(array_scan_p, _batch)
pe.custom_partial_eval_rules[array_scan_p] = _partial_eval
drop_unused_results(array_scan_p, _narrow)
