"""The derivatives of block scan and array scan.

`linear_scans` has the rules for sums and recurrences. `scan_tangents` expresses other operators'
derivatives as recurrences. In the few cases where those can't run, lax's tree is differentiated.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxcompact._backends.calls import ArrayScan, BlockScan
from jaxcompact._backends.interface import NextIsBest, Refusal
from jaxcompact._core.broadcasts import length_along
from jaxcompact._core.directions import start_from_init
from jaxcompact._core.jax_compat import ad, core
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.types import is_on_a_mesh
from jaxcompact._dispatch.choice import note_tree
from jaxcompact._dispatch.options import Options
from jaxcompact._operators.outline import outline_of
from jaxcompact._operators.precision import half_float_widening
from jaxcompact._operators.reader import PLAIN_CALLS
from jaxcompact._operators.tree_scan import scan_operator_by_tree, scan_widened
from jaxcompact._primitives.array_scan import array_scan_p, by_tree, unpack_array_scan
from jaxcompact._primitives.block_scan import block_scan, block_scan_p, unpack_scan
from jaxcompact._primitives.linear_scans import jvp_of_linear_scan, transpose_linear_scan
from jaxcompact._primitives.scan_tangents import has_scalar_slopes, inclusive_tangents
from jaxcompact._primitives.tangents import (
    Tangents,
    has_tangent,
    no_tangent,
    results_and_tangents,
    tangents_of,
    without_zeros,
)
from jaxcompact._primitives.watched import jvp_that_shows_nans

# Up to this length lax's tree is a serial scan, and its derivative is the cheapest.
_SERIAL_TREE = 3
_TOO_SHORT: Refusal = NextIsBest("the axis is so short")


def differentiable_scan(*operands: Array, **params: Any) -> list[Array]:
    """Block scan's results, computed with primitives that JAX can differentiate."""
    call = unpack_scan(*operands, **params)
    scanned = scan_operator_by_tree(call.operator, call.leaves, call.inits, call.direction)
    return call.only_kept(scanned)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    call = unpack_scan(*primals, **params)
    if not any(map(has_tangent, tangents)):
        outs = block_scan_p.bind(*primals, **params)
        return outs, list(map(no_tangent, outs))
    if call.kept == (call.operator.linear_leaf,):  # a sum, or the states of a recurrence
        return jvp_of_linear_scan(primals, tangents, **params)
    if _is_tiny(call):
        why = _TOO_SHORT
    elif has_scalar_slopes(call.operator) or _suits_an_array_scan(primals):
        return _jvp_by_recurrences(primals, tangents, **params)
    else:
        why = Refusal("the leaves read each other, on a mesh or with a symbolic shape")
    return _jvp_by_tree(block_scan_p, differentiable_scan, primals, tangents, params, why)


def _is_tiny(call: BlockScan | ArrayScan) -> bool:
    length = length_along(call.leaves, call.direction.axis)
    return not is_symbolic(length) and length in range(2, _SERIAL_TREE + 1)


def _suits_an_array_scan(arrays: Sequence[Array]) -> bool:
    return not is_on_a_mesh(*arrays) and not any(is_symbolic(n) for x in arrays for n in x.shape)


def _jvp_by_tree(
    primitive: core.Primitive,
    by_tree: Callable[..., list[Array]],
    primals: Sequence[Array],
    tangents: Sequence[Any],
    params: dict[str, Any],
    why: Refusal,
) -> tuple[list[Array], list[Any]]:
    """Uses the tree only for the tangents, since its values may overflow where the scan's don't."""
    outs = primitive.bind(*primals, **params)
    note_tree(f"derivative of {primitive.name}", outs[0], why)
    return outs, tangents_of(lambda xs: by_tree(*xs, **params), primals, without_zeros(tangents))


def _jvp_of_array_scan(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Any]]:
    call = unpack_array_scan(*primals, **params)
    # A custom derivative may read any argument of its call, so only plain calls are inlined.
    outline, count = outline_of(call.step, PLAIN_CALLS), len(call.leaves)
    by_the_tree = functools.partial(_jvp_by_tree, array_scan_p, by_tree, primals, tangents, params)
    # Slopes taken from results that are rounded to half floats would compound that error.
    if params["tree_derivative"] or outline.has_half_floats or "custom_vjp_call" in outline.names:
        return by_the_tree(Refusal("an operator on arrays has half floats or a custom derivative"))
    if _is_tiny(call):
        return by_the_tree(_TOO_SHORT)

    def step(operands: Sequence[Array]) -> list[Array]:
        with_others = dataclasses.replace(call, closed_over=operands[2 * count :])
        return with_others.combine(operands[:count], operands[count : 2 * count])

    results = array_scan_p.bind(*primals, **params | {"kept": tuple(range(count))})
    operands = [*call.leaves, *call.closed_over]
    varied = without_zeros([*tangents[-count:], *tangents[:-count]])
    found = inclusive_tangents(
        outline, step, operands, varied, results, call.direction, params["options"], is_scalar=False
    )
    return [results[k] for k in call.kept], [
        found.get(k, no_tangent(results[k])) for k in call.kept
    ]


def _jvp_by_recurrences(
    primals: Sequence[Array], tangents: Sequence[Any], *, options: Options, **params: Any
) -> tuple[list[Array], list[Any]]:
    call = unpack_scan(*primals, **params)
    operator, count = call.operator, len(call.leaves)
    scan = functools.partial(block_scan, direction=call.direction, options=options)
    if operator.widened(half_float_widening(operator)) != operator:
        # The derivative needs the results as they were before they were rounded to half floats.
        def in_wide_floats(operands: Sequence[Array]) -> list[Array]:
            return call.only_kept(scan_widened(scan, operator, operands[:count], operands[count:]))

        return results_and_tangents(in_wide_floats, primals, without_zeros(tangents))

    results = scan(operator, call.leaves, call.inits)  # Those that go unused are dropped later.
    leaves, d_leaves = _without_init(call, without_zeros(tangents))
    step = lambda operands: operator.combine(operands[:count], operands[count:])
    inclusive = call.direction._replace(exclusive=False)
    found = inclusive_tangents(operator, step, leaves, d_leaves, results, inclusive, options)
    return call.only_kept(results), [found.get(k, no_tangent(results[k])) for k in call.kept]


def _without_init(call: BlockScan, tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
    """The leaves of an inclusive scan that has the call's results, and their tangents."""
    if not call.inits:
        return call.leaves, tangents
    operator, count = call.operator, len(call.leaves)
    start = lambda xs: start_from_init(operator.combine, xs[:count], xs[count:], call.direction)
    leaves, d_leaves = results_and_tangents(start, [*call.leaves, *call.inits], tangents)
    varied = {k % count for k in tangents}
    is_reached = lambda k: not varied.isdisjoint(operator.leaves_read([k]))
    return leaves, {k: t for k, t in without_zeros(d_leaves).items() if is_reached(k)}


ad.primitive_jvps[block_scan_p] = functools.partial(jvp_that_shows_nans, _jvp)
ad.primitive_jvps[array_scan_p] = _jvp_of_array_scan
ad.primitive_transposes[block_scan_p] = transpose_linear_scan
