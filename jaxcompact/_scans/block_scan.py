"""Block scan: a compaction's second stage (tile counts to offsets), and any scan of scalars.

The primitive's operands are the leaves, and then any inits. Its results are the `kept` leaves,
which have one shape; the others broadcast to that. Its `direction` counts the axis from the end, so
that a new leading batch axis doesn't change it.

A sum, and the recurrence h[i] = a[i] * h[i - 1] + b[i], are each linear in one leaf, with or
without resets. Their transpose is the same scan in the other direction. `tangents` expresses other
operators' derivatives as recurrences. Where those can't run, lax's tree is differentiated.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core import rules
from jaxcompact._core.auto_mesh.splits import WORKING, Labels, all_along
from jaxcompact._core.broadcasts import length_along, zeroed
from jaxcompact._core.checkify import jvp_that_shows_nans
from jaxcompact._core.jax_compat import ShapedArray, ad, jet_of, register_batching, register_jet
from jaxcompact._core.options import Options
from jaxcompact._core.plans import Call, Plan, Refusal
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.producers import Producer, memory_order
from jaxcompact._core.rules import Narrowed, Series, Tangents
from jaxcompact._core.types import at_least_float32, full_position, is_symbolic, vary_alike
from jaxcompact._operators import directions
from jaxcompact._operators.directions import Direction, Leaves
from jaxcompact._operators.operator import DECAY, NamedScan, Operator
from jaxcompact._operators.precision import half_float_widening
from jaxcompact._operators.program import CHEAP, Step
from jaxcompact._scans.array_scan import TOO_SHORT, is_tiny, jvp_by_tree, scan_tangent_arrays
from jaxcompact._scans.derivative import scan_tangents
from jaxcompact._scans.description import BlockScan, scan_widened
from jaxcompact._scans.tangents import KeptScan, has_scalar_slopes, inclusive_tangents

Entry = TypeVar("Entry")


@dataclasses.dataclass(frozen=True)
class SumCounts(Call):
    """Returns the running sums of the tiles' counts, along the last axis."""

    counts: Array
    moves_tested: bool = False  # whether the compaction moves the array that its predicate tests

    def portable_plan(self) -> Plan["SumCounts"]:
        return Plan(lambda call: [prefix_sum(call.counts)], "XLA's scan")


def sum_counts(counts: Array, moves_tested: bool = False) -> Array:
    """The running sums of the tiles' counts, which is the second stage of a compaction."""
    add = Operator((counts.dtype,) * 2, (Step(counts.dtype, lax.add_p, (0, 1)),), results=(2,))
    params = {"operator": add, "direction": Direction(-1), "kept": (0,)}
    return block_scan_p.apply(counts, **params, of_tile_counts=True, moves_tested=moves_tested)[0]


def prefix_sum(x: Array) -> Array:
    """Sums along the last axis. lax.cumsum would become a serial loop when exported for a GPU."""
    batch, length = x.ndim - 1, x.shape[-1]
    if length == 0:
        return x
    window, padding = (1,) * batch + (length,), [(0, 0)] * batch + [(length - 1, 0)]
    return lax.reduce_window(x, x.dtype.type(0), lax.add, window, (1,) * x.ndim, padding)


def block_scan(
    operator: Operator,
    leaves: Leaves,
    inits: Leaves,
    direction: Direction,
    kept: Iterable[int] | None = None,
    **params: Any,
) -> list[Array]:
    """Scans, and returns the `kept` leaves, by default all. An init is one position of its leaf.

    Leaves of one shape are scanned together, each group with just the leaves that it reads.
    """
    kept = list(range(len(leaves)) if kept is None else kept)
    params["direction"] = direction._replace(axis=direction.axis - leaves[0].ndim)
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for leaf in kept:
        by_shape.setdefault(leaves[leaf].shape, []).append(leaf)
    results: dict[int, Array] = {}
    for group in by_shape.values():
        operands, own = _only_for(group, operator, [*leaves, *inits])
        results.update(zip(group, block_scan_p.apply(*operands, **own, **params), strict=True))
    return [results[leaf] for leaf in kept]


def _only_for(
    kept: Sequence[int], operator: Operator, operands: Sequence[Entry]
) -> tuple[list[Entry], dict[str, Any]]:
    """The operands that a scan of the `kept` leaves needs, and the parameters for that scan."""
    read, count = operator.leaves_read(kept), len(operator.dtypes)
    indices = {leaf: index for index, leaf in enumerate(read)}
    needed = [x for k, x in enumerate(operands) if k % count in indices]
    renumbered = tuple(indices[k] for k in kept)
    return needed, {"operator": operator.restricted_to(read), "kept": renumbered}


def _unpack(*operands: Any, operator: Operator, direction: Direction, **params: Any) -> BlockScan:
    count, kept, order = len(operator.dtypes), params["kept"], params.get("memory_order")
    from_the_start = direction._replace(axis=direction.axis + operands[0].ndim)
    return BlockScan(operator, operands[:count], operands[count:], from_the_start, kept, order)


def _describe(*operands: Any, of_tile_counts: bool = False, **params: Any) -> Call:
    return (
        SumCounts(operands[0], params["moves_tested"])
        if of_tile_counts
        else _unpack(*operands, **params)
    )


def _abstract_eval(*avals: ShapedArray, kept: tuple[int, ...], **_: Any) -> list[ShapedArray]:
    return [avals[leaf].update(weak_type=False) for leaf in kept]


def _label_axes(
    *arrays: Sequence[ShapedArray], direction: Direction, of_tile_counts: bool = False, **_: Any
) -> list[Labels]:
    return all_along(*arrays, axis=direction.axis, label=None if of_tile_counts else WORKING)


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    """Results that depend on no batched operand stay unbatched, such as a shared decay."""
    operator, kept = params.pop("operator"), params.pop("kept")
    batched = {k % len(operator.dtypes) for k, dim in enumerate(dims) if dim is not None}
    reached = [k for k in kept if not batched.isdisjoint(operator.leaves_read([k]))]
    results: dict[int, tuple[Array, int | None]] = {}
    if others := sorted(set(kept) - set(reached)):
        some, own = _only_for(others, operator, operands)
        outs = block_scan_p.bind(*some, **own, **params)
        results |= {leaf: (out, None) for leaf, out in zip(others, outs, strict=True)}
    if reached:
        pairs, own = _only_for(reached, operator, list(zip(operands, dims, strict=True)))
        arrays, axes = zip(*pairs, strict=True)
        outs, batch_axis = _bind_batched(arrays, axes, **own, **params)
        results |= {leaf: (out, batch_axis) for leaf, out in zip(reached, outs, strict=True)}
    return [results[leaf][0] for leaf in kept], [results[leaf][1] for leaf in kept]


def _bind_batched(
    operands: Sequence[Array], dims: Sequence[int | None], *, direction: Direction, **params: Any
) -> tuple[list[Array], int]:
    """Leaves the batch axis where it is, since a transpose can cost more than the scan.

    JAX's own rules move a batch axis only to the front. So if the operands' batch axes differ, the
    highest index is the one that matches memory, and XLA cancels the other operands' transposes.
    """
    batch_axis, rank = max(
        (d, x.ndim) for x, d in zip(operands, dims, strict=True) if d is not None
    )
    if batch_axis >= rank + direction.axis:  # The batch axis comes after the scanned one.
        direction = direction._replace(axis=direction.axis - 1)
    operator = params["operator"]
    count = len(operator.dtypes)
    whole = {*params["kept"], *(k % count for k, dim in enumerate(dims) if dim is not None)}
    # Leaves that depend on no kept or batched leaf are `shared`: their batch axis gets length 1.
    shared = {k for k in range(count) if whole.isdisjoint(operator.leaves_read([k]))}
    broadcasting = {k for k in range(len(operands)) if k % count in shared}
    batched = rules.batch_at(batch_axis, operands, dims, broadcasting)
    return block_scan_p.bind(*batched, direction=direction, **params), batch_axis


def _narrow(used: Sequence[bool], indices: range, params: dict[str, Any]) -> Narrowed:
    kept = list(itertools.compress(params["kept"], used))
    return Narrowed(*_only_for(kept, params["operator"], indices))


def _inspect(producers: Sequence[Producer], *, operator: Operator, **_: Any) -> dict[str, Any]:
    return {"memory_order": memory_order(producers[: len(operator.dtypes)])}


def _by_tree(*operands: Array, **params: Any) -> list[Array]:
    return _unpack(*operands, **params).by_tree()


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    call = _unpack(*primals, **params)
    if not any(map(rules.has_tangent, tangents)):
        return rules.constant_jvp(block_scan_p, primals, tangents, **params)
    if call.kept == (call.operator.linear_leaf,):  # a sum, or the states of a recurrence
        return _jvp_of_linear_scan(primals, tangents, **params)
    if is_tiny(call):
        why = TOO_SHORT
    elif has_scalar_slopes(call.operator) or not any(is_symbolic(x.size) for x in primals):
        return _jvp_by_recurrences(primals, tangents, **params)
    else:
        why = Refusal("the leaves read each other, and a shape is symbolic")
    return jvp_by_tree(block_scan_p, _by_tree, primals, tangents, params, why)


def _jvp_by_recurrences(
    primals: Sequence[Array], tangents: Sequence[Any], *, options: Options, **params: Any
) -> tuple[list[Array], list[Any]]:
    call = _unpack(*primals, **params)
    operator, count = call.operator, len(call.leaves)
    scan = functools.partial(block_scan, direction=call.direction, options=options)
    if operator.widened(half_float_widening(operator)) != operator:
        # Differentiate the scan in float32, since the derivative needs results that aren't rounded
        # to half floats.
        wide = lambda xs: call.only_kept(scan_widened(scan, operator, xs[:count], xs[count:]))
        return rules.results_and_tangents(wide, primals, rules.without_zeros(tangents))

    results = scan(operator, call.leaves, call.inits)  # DCE drops the unused results.
    leaves, d_leaves = _without_init(call, rules.without_zeros(tangents))
    inclusive = BlockScan(operator, leaves, [], call.direction._replace(exclusive=False), call.kept)
    found = scan_tangents(_tangents_by_recurrences, inclusive, results, d_leaves, options)
    return call.only_kept(results), [found.get(k, rules.no_tangent(results[k])) for k in call.kept]


def _tangents_by_recurrences(
    call: BlockScan, results: Leaves, tangents: Tangents, options: Options
) -> Tangents:
    operator, count, scans = call.operator, len(call.leaves), tangent_scans(options)
    apply = lambda operands: operator.combine(operands[:count], operands[count:])
    return inclusive_tangents(
        operator, apply, call.leaves, tangents, results, call.direction, *scans
    )


def tangent_scans(options: Options) -> tuple[KeptScan, KeptScan]:
    """The arguments `scan_arrays` and `scan_scalars` for `inclusive_tangents`."""
    lenient = options.for_derivatives()
    of_scalars = lambda operator, xs, *rest: block_scan(operator, xs, [], *rest, options=lenient)
    return functools.partial(scan_tangent_arrays, options), of_scalars


def _without_init(call: BlockScan, tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
    """The leaves of an inclusive scan that has the call's results, and their tangents."""
    if not call.inits:
        return call.leaves, tangents
    operator, count = call.operator, len(call.leaves)
    combine, direction = operator.combine, call.direction
    start = lambda xs: directions.start_from_init(combine, xs[:count], xs[count:], direction)
    leaves, d_leaves = rules.results_and_tangents(start, [*call.leaves, *call.inits], tangents)
    reached = operator.with_tangents(range(count), tangents)
    return leaves, {k: t for k, t in rules.without_zeros(d_leaves).items() if k in reached}


def _jvp_of_linear_scan(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Array]]:
    call, (states,) = _unpack(*primals, **params), block_scan_p.bind(*primals, **params)
    (linear,), count = call.kept, len(call.leaves)
    # A recurrence's init of `a` is always 1, so its tangent is ignored.
    decay = [DECAY] if call.operator.is_recurrence else []
    nonzero = rules.without_zeros(tangents)
    varied = {k: nonzero[k] for k in (*decay, linear, count + linear) if k in nonzero}
    # The states stand in for the linear leaf, so that a backward pass needn't keep that.
    call = dataclasses.replace(call, leaves=_replacing(call.leaves, linear, states))
    arguments = call, call.leaves, varied, params["options"]
    if call.operator.is_recurrence and DECAY in varied:  # Only then does the tangent read `states`.
        return [states], [scan_tangents(_tangent_of_linear_scan, *arguments)[linear]]
    return [states], [_tangent_of_linear_scan(*arguments)[linear]]


def _tangent_of_linear_scan(
    call: BlockScan, results: Leaves, tangents: Tangents, options: Options
) -> Tangents:
    """dh[i] = a[i] * dh[i - 1] + (da[i] * h[i - 1] + db[i]), or the same without `a` for a sum."""
    (linear,), axis = call.kept, call.direction.axis
    states = results[linear]
    drive = tangents[linear] if linear in tangents else jnp.zeros_like(states)
    if call.operator.is_recurrence and DECAY in tangents:
        start = call.inits[linear] if call.inits else full_position(states, 0, axis)
        (before,) = directions.shifted_in([states], [start], call.direction)
        # Multiply in at least float32, as the transpose sums this product over broadcast axes.
        wide = at_least_float32(before.dtype)
        product = tangents[DECAY].astype(wide) * _unless_reset(call, before).astype(wide)
        by_decay = _unless_reset(call, product.astype(before.dtype))
        drive = by_decay + drive if linear in tangents else by_decay
    leaves, inits, init = _replacing(call.leaves, linear, drive), [], len(call.leaves) + linear
    if call.direction.exclusive or init in tangents:
        start = tangents[init] if init in tangents else jnp.zeros_like(call.inits[linear])
        inits = _replacing(call.inits, linear, start)
    direction = call.direction._replace(axis=axis - states.ndim)
    params = {"operator": call.operator, "direction": direction, "kept": call.kept}
    return {linear: block_scan_p.apply(*leaves, *inits, **params, options=options)[0]}


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    operator, (cotangent, *_) = params["operator"], cotangents
    linear, count = operator.linear_leaf, len(operator.dtypes)
    wanted = [k for k, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if params["kept"] != (linear,) or any(k % count != linear for k in wanted):
        raise NotImplementedError(
            f"A scan with {operator} is not known to be linear. Use jax.vjp, not linear_transpose."
        )
    if isinstance(cotangent, ad.Zero):
        return [None for _ in operands]
    call = _unpack(*_replacing(operands, linear, cotangent), **params)
    to_leaf, to_init = (_transpose_sum if operator.is_sum else _transpose_recurrence)(call, params)
    found = {linear: to_leaf, count + linear: to_init}
    return [found[k] if k in wanted else None for k in range(len(operands))]


def _transpose_sum(call: BlockScan, params: dict[str, Any]) -> tuple[Array, Array]:
    """The cotangents of the leaf and the init. `call` has the result's cotangent as its leaf."""
    (cotangent,), axis = call.leaves, call.direction.axis
    inits = [full_position(cotangent, 0, axis)] if call.direction.exclusive else []
    backwards = params | {"direction": params["direction"].opposite}
    (to_leaf,) = block_scan_p.apply(cotangent, *inits, **backwards)
    # The init is a term of every result, so its cotangent is the sum of the results' cotangents.
    to_init = cotangent.sum(axis, at_least_float32(cotangent.dtype), keepdims=True)
    return to_leaf, to_init.astype(cotangent.dtype)


def _transpose_recurrence(call: BlockScan, params: dict[str, Any]) -> tuple[Array, Array]:
    """Scans in reverse, with position i using the decay and the reset flag of position i + 1."""
    (linear,), (axis, reverse, exclusive) = call.kept, call.direction
    back = Direction(axis, not reverse)

    def of_the_next(x: Array) -> Array:
        # In an exclusive scan, element i already acts on result i + 1, so it needs no shift.
        if exclusive or x.shape[axis] == 1:
            return x
        return directions.shifted_in([x], [full_position(x, 0, axis)], back)[0]

    leaves = [x if k == linear else of_the_next(x) for k, x in enumerate(call.leaves)]
    backwards = params | {"direction": params["direction"].opposite._replace(exclusive=False)}
    (to_results,) = block_scan_p.apply(*leaves, **backwards)
    zero = full_position(to_results, 0, axis)
    if to_results.shape[axis] == 0:
        return to_results, zero
    if exclusive:  # The init is result 0, and element i first enters result i + 1.
        (to_leaf,), to_first = directions.shifted_in([to_results], [zero], back), to_results
    else:
        to_leaf, to_first = to_results, _unless_reset(call, to_results)
    # The first decay multiplies a recurrence's init. Callers have made any recurrence inclusive.
    if call.operator.is_recurrence:
        to_first = call.leaves[DECAY] * to_first
    return to_leaf, directions.at_position([to_first], 0, call.direction)[0]


def _unless_reset(call: BlockScan, x: Array) -> Array:
    return zeroed(call.leaves[-1], [x])[0] if call.operator.has_resets else x


def _replacing(arrays: Sequence[Any], index: int, new: Array) -> list[Array]:
    return [new if k == index else x for k, x in enumerate(arrays)]


def show_to_checkify(
    operator: Operator, operands: Sequence[Array], direction: Direction, results: Leaves
) -> None:
    """Repeats enough of a scan with JAX's own primitives, as checkify checks no others.

    Nothing uses the outcome, so it is dropped before the program is compiled.
    """
    operands, results = lax.stop_gradient((vary_alike(*operands), results))
    if scan := operator.scan_in_jax:  # Run JAX's scan at length 1, so checkify sees NaN results.
        if jnp.issubdtype(results[0].dtype, jnp.inexact):
            scan(results[0][None], axis=0)
    elif operator.names <= CHEAP:
        show_nans_to_checkify(operator, results)
    elif length_along(results, direction.axis) != 0:
        # A division by 0 may leave no trace in the results, so apply the operator again.
        widen, count = half_float_widening(operator), len(results)
        combine = operator.widened(widen).by_steps
        operands, results = ([x.astype(widen(x.dtype)) for x in xs] for xs in (operands, results))
        leaves = directions.start_from_init(combine, operands[:count], operands[count:], direction)
        combine(*directions.operand_pairs(results, leaves, direction))


def show_nans_to_checkify(operator: Operator, results: Leaves) -> None:
    """Applies the operator to the results' NaNs, and to 1 elsewhere, for checkify to report."""
    nans = [lax.select(x != x, x, jnp.ones_like(x)) for x in results]
    operator.by_steps(nans, nans)


def _jet(primals: Sequence[Array], series: Series, **params: Any) -> tuple[Any, Series]:
    if not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in primals):
        return rules.constant_jet(block_scan_p, primals, series, **params)
    if params["operator"].is_sum:
        return rules.linear_jet(block_scan_p, len(primals), primals, series, **params)
    if params["operator"].named is NamedScan.CUMLOGSUMEXP:
        raise NotImplementedError(
            "jet supports neither jaxcompact.cumlogsumexp nor lax.cumlogsumexp. If exp(a) can't "
            "overflow, write jnp.log(jaxcompact.cumsum(jnp.exp(a)))."
        )
    return jet_of(functools.partial(_by_tree, **params), primals, series)


block_scan_p = PlannedPrimitive("block_scan", _abstract_eval, _describe, _label_axes, _inspect)
register_batching(block_scan_p, _batch)
rules.drop_unused_results(block_scan_p, _narrow)
ad.primitive_jvps[block_scan_p] = functools.partial(jvp_that_shows_nans, _jvp)
ad.primitive_transposes[block_scan_p] = _transpose
register_jet(block_scan_p, _jet)
