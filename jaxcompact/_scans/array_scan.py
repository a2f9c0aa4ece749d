"""A scan whose operator is no function of scalars, such as a matrix product.

The primitive's parameter `body` is the operator's jaxpr for one position along the axis. Its
operands are the values that the operator closes over, and then the leaves. Its results are the
`kept` leaves. A backend may run it in loops, whose code doesn't grow with the length.

A jaxpr has fixed shapes, which are not those of a shard. So on a mesh the operator must unroll into
steps on scalars, from which each device gets a jaxpr for its own shapes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core.auto_mesh.devices import AutoDevices
from jaxcompact._core.auto_mesh.splits import WORKING, Labels, along
from jaxcompact._core.broadcasts import length_along
from jaxcompact._core.choice import note_tree
from jaxcompact._core.jax_compat import (
    ShapedArray,
    ad,
    core,
    jet_of,
    mlir,
    pe,
    register_batching,
    register_jet,
    without_constants,
)
from jaxcompact._core.options import Options
from jaxcompact._core.plans import NextIsBest, Refusal
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.rules import (
    Narrowed,
    Series,
    batch_at,
    drop_unused_results,
    no_tangent,
    tangents_of,
    without_zeros,
)
from jaxcompact._core.trace_cache import intern_jaxpr
from jaxcompact._core.types import (
    NO_MESH,
    is_key,
    is_on_a_mesh,
    is_symbolic,
    mesh_of,
    sharded_alike,
    spec_of,
    vary_alike,
    varying_axes,
    with_positions,
)
from jaxcompact._operators.directions import Combine, Direction
from jaxcompact._operators.outline import count_closed_over, outline_of
from jaxcompact._operators.reader import OWN_DERIVATIVE, PLAIN_CALLS
from jaxcompact._operators.unrolling import Unrolled, unroll
from jaxcompact._scans.description import BlockScan, scan_by_tree
from jaxcompact._scans.tangents import inclusive_tangents

# Up to this length lax.associative_scan is serial, so differentiating it is cheapest.
_SERIAL_TREE = 3
# Unrolling changes these primitives' derivatives. The two reductions split theirs among ties.
_LOST_BY_UNROLLING = *OWN_DERIVATIVE, "reduce_max", "reduce_min"
TOO_SHORT: Refusal = NextIsBest("the axis is so short")


def array_scan(
    combine: Combine,
    leaves: Sequence[Array],
    direction: Direction,
    kept: Sequence[int],
    **params: Any,
) -> list[Array] | None:
    """The `kept` leaves of an inclusive scan, or None if it needs `lax.associative_scan`.

    The parameter `why` says why the operator is not scalar. `tree_derivative` says whether to
    differentiate `lax.associative_scan` in place of this scan.
    """

    one_of = lambda leaves: [with_positions(jax.typeof(x), 1, direction.axis) for x in leaves]
    trace = lambda leaves: jax.make_jaxpr(lambda *sides: combine(*sides))(*[one_of(leaves)] * 2)
    traced = trace(leaves)
    everywhere = varying_axes(*traced.consts, *leaves)
    if any(varying_axes(x) != everywhere for x in leaves):  # A carry can't change its type.
        traced = trace(leaves := vary_alike(*leaves, *traced.consts)[: len(leaves)])
    if traced.effects or any(map(is_key, [*traced.consts, *leaves])):
        return None
    step, closed_over = intern_jaxpr(without_constants(traced)), [*map(jnp.asarray, traced.consts)]
    if is_on_a_mesh(*closed_over, *leaves):
        if not (unrolled := _for_any_shard(step, direction.axis)):
            return None
        # On a mesh, JAX can't differentiate every `body`: it can't shard the reshape in a product's
        # JVP, and in a shard_map all closed-over values must vary alike. The unrolled steps avoid
        # both problems, so use them, unless unrolling would change the derivative.
        is_explicit = mesh_of(list(map(jax.typeof, leaves))).explicit_axes
        if is_explicit or any(varying_axes(x) != everywhere for x in closed_over):
            if not outline_of(step, PLAIN_CALLS).names.isdisjoint(_LOST_BY_UNROLLING):
                return None
            closed_over = vary_alike(*closed_over, *leaves)[: len(closed_over)]
            traced = jax.make_jaxpr(unrolled.on_arrays)(closed_over, *[one_of(leaves)] * 2)
            step = intern_jaxpr(without_constants(traced))
    params |= {"step": step, "direction": direction, "kept": tuple(kept)}
    return array_scan_p.apply(*closed_over, *leaves, **params)


def _for_any_shard(step: core.Jaxpr, axis: int) -> Unrolled | None:
    """The unrolled operator, or None unless only batch axes are sharded, alike in all leaves."""
    types: list[Any] = [var.aval for var in step.invars]
    if any(is_symbolic(x.size) for x in types) or isinstance(unrolled := unroll(step, axis), str):
        return None
    closed_over, leaves = types[: count_closed_over(step)], types[count_closed_over(step) :]
    within = [*map(spec_of, closed_over), *(spec_of(x)[unrolled.batch_rank :] for x in leaves)]
    return unrolled if sharded_alike(leaves) and not any(map(any, within)) else None


def scan_tangent_arrays(
    options: Options,
    combine: Combine,
    leaves: Sequence[Array],
    direction: Direction,
    kept: Sequence[int],
) -> list[Array]:
    """Scans a derivative's array operator. No kernel has it, so options that insist are relaxed."""
    lenient = options._replace(backend=options.backend.replace("pallas", "auto"), algorithm="auto")
    why = "it is the derivative of leaves that are arrays or read each other"
    params = {"why": why, "tree_derivative": False, "options": lenient}
    if scanned := array_scan(combine, leaves, direction, kept, **params):
        return scanned
    return list(map(scan_by_tree(combine, leaves, [], direction).__getitem__, kept))


class _ShapelessStep(NamedTuple):
    """Replaces the parameter `body` on a mesh, since a jaxpr's shapes don't fit the shards."""

    unrolled: Unrolled
    closed_over_count: int


def _closed_over_by(step: core.Jaxpr | _ShapelessStep) -> int:
    return step.closed_over_count if isinstance(step, _ShapelessStep) else count_closed_over(step)


@functools.lru_cache(maxsize=64)
def _step_for(step: _ShapelessStep, axis: int, *operands: tuple[Any, Any]) -> core.Jaxpr:
    """The jaxpr for operands of these shapes and dtypes. It names no mesh, so it runs on any."""
    with jax.sharding.use_abstract_mesh(NO_MESH):
        types = list(itertools.starmap(ShapedArray, operands))
        one = [with_positions(x, 1, axis) for x in types[step.closed_over_count :]]
        traced = jax.make_jaxpr(step.unrolled.on_arrays)(types[: step.closed_over_count], one, one)
    return without_constants(traced)


class _ArrayScanPrimitive(PlannedPrimitive):
    def _lower(self, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        step = params["step"]
        mesh = mesh_of([*ctx.avals_in, *(var.aval for var in step.outvars)])
        is_on_mesh = mesh.axis_names or AutoDevices.of(ctx).number > 1
        if is_on_mesh and (unrolled := _for_any_shard(step, params["direction"].axis)):
            params["step"] = _ShapelessStep(unrolled, count_closed_over(step))
        return super()._lower(ctx, *operands, **params)


def _label_axes(
    operands: Sequence[ShapedArray],
    results: Sequence[ShapedArray],
    *,
    step: core.Jaxpr | _ShapelessStep,
    direction: Direction,
    **_: Any,
) -> list[Labels] | Refusal:
    if not isinstance(step, _ShapelessStep):
        return Refusal("on a mesh an operator on arrays must unroll into steps on scalars")
    batch = along(direction.axis, step.unrolled.batch_rank, WORKING)
    batches = (() if k < step.closed_over_count else batch for k in itertools.count())
    return [
        own + (None,) * (x.ndim - len(own))
        for own, x in zip(batches, [*operands, *results], strict=False)
    ]


def _describe(
    *operands: Any, step: Any, direction: Direction, kept: tuple[int, ...], **params: Any
) -> BlockScan:
    count = _closed_over_by(step)
    if isinstance(step, _ShapelessStep):
        step = _step_for(step, direction.axis, *((x.shape, x.dtype) for x in operands))
    of_arrays = {"step": step, "closed_over": operands[:count], "why_not_scalar": params["why"]}
    return BlockScan(outline_of(step), operands[count:], [], direction, kept, **of_arrays)


def _by_tree(*operands: Array, **params: Any) -> list[Array]:
    return _describe(*operands, **params).by_tree()


def _abstract_eval(
    *avals: ShapedArray, step: core.Jaxpr, kept: tuple[int, ...], **_: Any
) -> list[ShapedArray]:
    return [avals[_closed_over_by(step) + k].update(weak_type=False) for k in kept]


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
    # Pass all the operands, since a closed-over array may be the only batched one.
    leaves = batch_at(0, operands, dims, [*range(count), *(count + k for k in shared)])[count:]
    leaves = [jnp.moveaxis(x, 0, batch_axis) for x in leaves]
    batch_axes = [None if k in shared else batch_axis for k in range(len(leaves))]

    def of_member(closed_over: Any, left: Any, right: Any) -> list[Array]:
        call = _describe(*closed_over, step=step, direction=direction, kept=kept, **params)
        return call.by_step(left, right)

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
        return _by_tree(*tracers, **params)


def _narrow(used: Sequence[bool], indices: range, params: dict[str, Any]) -> Narrowed:
    return Narrowed(indices, {"kept": tuple(itertools.compress(params["kept"], used))})


def is_tiny(call: BlockScan) -> bool:
    length = length_along(call.leaves, call.direction.axis)
    return not is_symbolic(length) and length in range(2, _SERIAL_TREE + 1)


def jvp_by_tree(
    primitive: core.Primitive,
    by_tree: Callable[..., list[Array]],
    primals: Sequence[Array],
    tangents: Sequence[Any],
    params: dict[str, Any],
    why: Refusal,
) -> tuple[list[Array], list[Any]]:
    """Takes tangents from `lax.associative_scan`, but not values, which may overflow there."""
    outs = primitive.bind(*primals, **params)
    note_tree(f"derivative of {primitive.name}", outs[0], why)
    return outs, tangents_of(lambda xs: by_tree(*xs, **params), primals, without_zeros(tangents))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Any]]:
    call = _describe(*primals, **params)
    # A custom derivative may read any argument of its call, so only plain calls are inlined.
    outline, count = outline_of(call.step, PLAIN_CALLS), len(call.leaves)
    by_the_tree = functools.partial(jvp_by_tree, array_scan_p, _by_tree, primals, tangents, params)
    # Derivatives computed from results that are rounded to half floats would compound that error.
    if params["tree_derivative"] or outline.has_half_floats or "custom_vjp_call" in outline.names:
        return by_the_tree(Refusal("an operator on arrays has half floats or a custom derivative"))
    if is_tiny(call):
        return by_the_tree(TOO_SHORT)

    def step(operands: Sequence[Array]) -> list[Array]:
        with_others = dataclasses.replace(call, closed_over=operands[2 * count :])
        return with_others.by_step(operands[:count], operands[count : 2 * count])

    results = array_scan_p.bind(*primals, **params | {"kept": tuple(range(count))})
    operands = [*call.leaves, *call.closed_over]
    varied = without_zeros([*tangents[-count:], *tangents[:-count]])
    scan = functools.partial(scan_tangent_arrays, params["options"])
    found = inclusive_tangents(outline, step, operands, varied, results, call.direction, scan)
    return [results[k] for k in call.kept], [
        found.get(k, no_tangent(results[k])) for k in call.kept
    ]


def _jet(primals: Sequence[Array], series: Series, **params: Any) -> tuple[Any, Series]:
    return jet_of(functools.partial(_by_tree, **params), primals, series)


array_scan_p = _ArrayScanPrimitive("array_scan", _abstract_eval, _describe, _label_axes)
register_batching(array_scan_p, _batch)
pe.custom_partial_eval_rules[array_scan_p] = _partial_eval
drop_unused_results(array_scan_p, _narrow)
ad.primitive_jvps[array_scan_p] = _jvp
register_jet(array_scan_p, _jet)
