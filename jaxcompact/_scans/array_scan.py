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

from jaxcompact._core import jax_compat, rules, types
from jaxcompact._core.auto_mesh.devices import AutoDevices
from jaxcompact._core.auto_mesh.splits import WORKING, Labels, along
from jaxcompact._core.broadcasts import length_along
from jaxcompact._core.choice import note_tree
from jaxcompact._core.jax_compat import ShapedArray, ad, core, mlir
from jaxcompact._core.options import Options
from jaxcompact._core.plans import NextIsBest, Refusal
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.rules import Series
from jaxcompact._core.trace_cache import intern_jaxpr
from jaxcompact._core.types import NO_MESH
from jaxcompact._operators.directions import Combine, Direction, Leaves
from jaxcompact._operators.outline import count_closed_over, outline_of
from jaxcompact._operators.reader import OWN_DERIVATIVE, PLAIN_CALLS, trace_combine
from jaxcompact._operators.unrolling import Unrolled, unroll
from jaxcompact._scans.description import BlockScan, scan_by_tree
from jaxcompact._scans.tangents import inclusive_tangents

# Up to this axis length, lax.associative_scan is serial, and differentiating it is cheapest. On a
# longer axis (see `is_tiny`), the JVP rules solve recurrences for the tangents instead.
_SERIAL_TREE = 3
# `array_scan` won't unroll an operator with these primitives, since its derivative would change: a
# custom rule would be lost, and a max or min would no longer split its gradient evenly among ties.
_LOST_BY_UNROLLING = *OWN_DERIVATIVE, "reduce_max", "reduce_min"
TOO_SHORT: Refusal = NextIsBest("the axis is so short")


def array_scan(
    combine: Combine, leaves: Leaves, direction: Direction, kept: Sequence[int], **params: Any
) -> list[Array] | None:
    """The `kept` leaves of an inclusive scan, or None if it needs `lax.associative_scan`.

    The parameter `why` says why the operator is not scalar. `tree_derivative` says whether to
    differentiate `lax.associative_scan` in place of this scan.
    """
    traced = trace_combine(combine, leaves, 1, direction.axis)
    everywhere = types.varying_axes(*traced.consts, *leaves)
    # Under shard_map a loop's carry keeps its type, so all leaves must vary on the same mesh axes.
    if any(types.varying_axes(x) != everywhere for x in leaves):
        leaves = types.vary_alike(*leaves, *traced.consts)[: len(leaves)]
        traced = trace_combine(combine, leaves, 1, direction.axis)
    if traced.effects or any(map(types.is_key, [*traced.consts, *leaves])):
        return None
    body = intern_jaxpr(jax_compat.without_constants(traced))
    closed_over = list(map(jnp.asarray, traced.consts))
    if types.is_on_a_mesh(*closed_over, *leaves):
        if not (unrolled := _for_any_shard(body, direction.axis)):
            return None
        # Replace `body` by its unrolled steps in two cases where JAX may fail to differentiate it:
        # with explicit sharding, JAX can't shard the reshape in a product's JVP, and in a shard_map
        # all closed-over values must vary alike. Give up if unrolling would change the derivative.
        is_explicit = types.mesh_of(list(map(jax.typeof, leaves))).explicit_axes
        if is_explicit or any(types.varying_axes(x) != everywhere for x in closed_over):
            if not outline_of(body, PLAIN_CALLS).names.isdisjoint(_LOST_BY_UNROLLING):
                return None
            closed_over = types.vary_alike(*closed_over, *leaves)[: len(closed_over)]
            one = [types.with_positions(jax.typeof(x), 1, direction.axis) for x in leaves]
            traced = jax.make_jaxpr(unrolled.on_arrays)(closed_over, one, one)
            body = intern_jaxpr(jax_compat.without_constants(traced))
    params |= {"body": body, "direction": direction, "kept": tuple(kept)}
    return array_scan_p.apply(*closed_over, *leaves, **params)


def _for_any_shard(body: core.Jaxpr, axis: int) -> Unrolled | None:
    """The unrolled operator, or None unless only batch axes are sharded, alike in all leaves."""
    avals: list[Any] = [var.aval for var in body.invars]
    is_symbolic, count = any(types.is_symbolic(x.size) for x in avals), count_closed_over(body)
    if is_symbolic or isinstance(unrolled := unroll(body, axis), str):
        return None
    specs = list(map(types.spec_of, avals))
    within = [*specs[:count], *(spec[unrolled.batch_rank :] for spec in specs[count:])]
    return unrolled if types.sharded_alike(avals[count:]) and not any(map(any, within)) else None


def scan_tangent_arrays(
    options: Options, combine: Combine, leaves: Leaves, direction: Direction, kept: Sequence[int]
) -> list[Array]:
    """Scans a derivative's array operator. No kernel has it, so options that insist are relaxed."""
    lenient = options._replace(backend=options.backend.replace("pallas", "auto"), algorithm="auto")
    why = "it is the derivative of leaves that are arrays or read each other"
    params = {"why": why, "tree_derivative": False, "options": lenient}
    if scanned := array_scan(combine, leaves, direction, kept, **params):
        return scanned
    return list(map(scan_by_tree(combine, leaves, [], direction).__getitem__, kept))


class _ShapelessBody(NamedTuple):
    """Replaces the parameter `body` on a mesh, since a jaxpr's shapes don't fit the shards."""

    unrolled: Unrolled
    closed_over_count: int


@functools.lru_cache(maxsize=64)
def _body_for(body: _ShapelessBody, axis: int, *operands: tuple[Any, Any]) -> core.Jaxpr:
    """The jaxpr for operands of these shapes and dtypes. It names no mesh, so it runs on any."""
    with jax.sharding.use_abstract_mesh(NO_MESH):
        avals = list(itertools.starmap(ShapedArray, operands))
        one = [types.with_positions(x, 1, axis) for x in avals[body.closed_over_count :]]
        traced = jax.make_jaxpr(body.unrolled.on_arrays)(avals[: body.closed_over_count], one, one)
    return jax_compat.without_constants(traced)


class _ArrayScanPrimitive(PlannedPrimitive):
    def _lower(self, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        body = params["body"]
        mesh = types.mesh_of([*ctx.avals_in, *(var.aval for var in body.outvars)])
        is_on_mesh = mesh.axis_names or AutoDevices.of(ctx).number > 1
        if is_on_mesh and (unrolled := _for_any_shard(body, params["direction"].axis)):
            params["body"] = _ShapelessBody(unrolled, count_closed_over(body))
        return super()._lower(ctx, *operands, **params)


def _label_axes(
    *arrays: Sequence[Any], body: core.Jaxpr | _ShapelessBody, direction: Direction, **_: Any
) -> list[Labels] | Refusal:
    if not isinstance(body, _ShapelessBody):
        return Refusal("on a mesh an operator on arrays must unroll into steps on scalars")
    batch = along(direction.axis, body.unrolled.batch_rank, WORKING)
    avals, count = [*itertools.chain(*arrays)], body.closed_over_count
    whole = [(None,) * x.ndim for x in avals[:count]]
    return whole + [batch + (None,) * (x.ndim - len(batch)) for x in avals[count:]]


def _describe(
    *operands: Any, body: Any, direction: Direction, kept: tuple[int, ...], **params: Any
) -> BlockScan:
    if isinstance(body, _ShapelessBody):
        body = _body_for(body, direction.axis, *((x.shape, x.dtype) for x in operands))
    count = count_closed_over(body)
    of_arrays = {"body": body, "closed_over": operands[:count], "why_not_scalar": params["why"]}
    return BlockScan(outline_of(body), operands[count:], [], direction, kept, **of_arrays)


def _by_tree(*operands: Array, **params: Any) -> list[Array]:
    return _describe(*operands, **params).by_tree()


def _abstract_eval(
    *avals: ShapedArray, body: core.Jaxpr, kept: tuple[int, ...], **_: Any
) -> list[ShapedArray]:
    return [avals[count_closed_over(body) + k].update(weak_type=False) for k in kept]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    """Leaves that depend on no batched operand stay unbatched, such as a shared matrix."""
    call = _describe(*operands, **params)
    count, axis = len(call.closed_over), call.direction.axis
    their_dims, leaf_dims = dims[:count], dims[count:]
    batched = {k for k, dim in enumerate(leaf_dims) if dim is not None}
    reads = lambda k: call.operator.leaves_read([k])
    all_vary = any(dim is not None for dim in their_dims)
    shared = {k for k in range(len(leaf_dims)) if not all_vary and batched.isdisjoint(reads(k))}
    # Keep the batch axis on its side of the scanned axis, so a time-major array isn't transposed.
    batch_axis = axis + 1 if any(dim is not None and dim > axis for dim in leaf_dims) else 0
    # Include the closed-over arrays: `batch_at` needs a batched operand, which may be one of those.
    leading = rules.batch_at(0, operands, dims, [*range(count), *(count + k for k in shared)])
    leaves = [jnp.moveaxis(x, 0, batch_axis) for x in leading[count:]]
    batch_axes = [None if k in shared else batch_axis for k in range(len(leaves))]

    def of_member(closed_over: Any, left: Any, right: Any) -> list[Array]:
        return dataclasses.replace(call, closed_over=closed_over).by_body(left, right)

    def squeezed(arrays: Sequence[Array]) -> list[Array]:
        return [x.squeeze(batch_axis) if k in shared else x for k, x in enumerate(arrays)]

    def combine(left: Leaves, right: Leaves) -> list[Array]:
        of_batch = jax.vmap(of_member, (list(their_dims), batch_axes, batch_axes), batch_axes)
        results = of_batch(list(call.closed_over), squeezed(left), squeezed(right))
        return [jnp.expand_dims(x, batch_axis) if k in shared else x for k, x in enumerate(results)]

    shifted = call.direction._replace(axis=axis + (batch_axis == 0))
    others = {name: params[name] for name in ("why", "tree_derivative", "options")}
    results = array_scan(combine, leaves, shifted, range(len(leaves)), **others)
    results = squeezed(results or scan_by_tree(combine, leaves, [], shifted))
    return call.only_kept(results), [batch_axes[k] for k in call.kept]


def _partial_eval(operands: Sequence[Array], _known: Sequence[bool], **params: Any) -> list[Array]:
    """Uses `lax.associative_scan`, so that linear_transpose sees known results as known."""
    return _by_tree(*operands, **params)


def is_tiny(call: BlockScan) -> bool:
    length = length_along(call.leaves, call.direction.axis)
    return not types.is_symbolic(length) and length in range(2, _SERIAL_TREE + 1)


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
    varied = rules.without_zeros(tangents)
    return outs, rules.tangents_of(lambda xs: by_tree(*xs, **params), primals, varied)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Any]]:
    call = _describe(*primals, **params)
    # Inline only plain calls, since a call with a custom derivative may read any of its arguments.
    outline, count = outline_of(call.body, PLAIN_CALLS), len(call.leaves)
    by_the_tree = functools.partial(jvp_by_tree, array_scan_p, _by_tree, primals, tangents, params)
    # `inclusive_tangents` reads the scan's results, so it would compound the rounding of half
    # floats. Differentiate `lax.associative_scan` for those, for a custom VJP, or on request.
    if params["tree_derivative"] or outline.has_half_floats or "custom_vjp_call" in outline.names:
        return by_the_tree(Refusal("an operator on arrays has half floats or a custom derivative"))
    if is_tiny(call):
        return by_the_tree(TOO_SHORT)

    def apply(operands: Sequence[Array]) -> list[Array]:
        with_others = dataclasses.replace(call, closed_over=operands[2 * count :])
        return with_others.by_body(operands[:count], operands[count : 2 * count])

    results = array_scan_p.bind(*primals, **params | {"kept": tuple(range(count))})
    operands = [*call.leaves, *call.closed_over]
    varied = rules.without_zeros([*tangents[-count:], *tangents[:-count]])
    scan = functools.partial(scan_tangent_arrays, params["options"])
    found = inclusive_tangents(outline, apply, operands, varied, results, call.direction, scan)
    return call.only_kept(results), [found.get(k, rules.no_tangent(results[k])) for k in call.kept]


def _jet(primals: Sequence[Array], series: Series, **params: Any) -> tuple[Any, Series]:
    return jax_compat.jet_of(functools.partial(_by_tree, **params), primals, series)


array_scan_p = _ArrayScanPrimitive("array_scan", _abstract_eval, _describe, _label_axes)
jax_compat.register_batching(array_scan_p, _batch)
jax_compat.register_partial_eval(array_scan_p, _partial_eval)
rules.drop_unused_results(array_scan_p, functools.partial(rules.narrow_wanted, listed_in="kept"))
ad.primitive_jvps[array_scan_p] = _jvp
jax_compat.register_jet(array_scan_p, _jet)
