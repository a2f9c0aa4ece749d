"""Scans along an axis that is not sharded."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.interface import not_scalar
from jaxcompact._core.broadcasts import broadcast_alike, length_along
from jaxcompact._core.directions import Direction, operand_pairs, shifted_in, start_from_init
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.types import is_on_a_mesh, under_jit, vary_alike
from jaxcompact._dispatch.choice import check_fallback_is_allowed, note_tree
from jaxcompact._dispatch.options import current_options
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.operator import STATE, Operator
from jaxcompact._operators.precision import half_float_widening
from jaxcompact._operators.program import CHEAP
from jaxcompact._operators.reader import named_operator, operator_with_resets
from jaxcompact._operators.tree_scan import scan_by_tree
from jaxcompact._primitives.array_scan import array_scan
from jaxcompact._primitives.block_scan import block_scan, block_scan_p
from jaxcompact._scans.read_function import ArrayOperator


def scan_unsharded(
    operator: Operator | ArrayOperator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    direction: Direction,
) -> list[Array]:
    if isinstance(operator, Operator):
        return _by_the_primitive(operator, leaves, inits, direction)
    leaves = start_from_init(operator.combine, leaves, inits, direction)
    inclusive, why = direction._replace(exclusive=False), operator.why_not_scalar
    length = leaves[0].shape[direction.axis]
    # An eager call runs the tree one operation at a time, which compiles nothing the second time.
    suits_a_loop = under_jit() and not is_symbolic(length) and length > 1
    params = {"why": why, "tree_derivative": operator.has_own_derivative}
    scan = functools.partial(array_scan, operator.combine, leaves, inclusive, range(len(leaves)))
    if suits_a_loop and (results := scan(**params)):
        # checkify sees only JAX's own primitives, so apply the operator once more, as dead code.
        operator.combine(*operand_pairs(*lax.stop_gradient((results, leaves)), inclusive))
        return results
    if is_on_a_mesh(*leaves):
        why += ", and its arrays are on a mesh"
    check_fallback_is_allowed(current_options.value, not_scalar(why))
    note_tree(block_scan_p.name, leaves[0], not_scalar(why))
    return scan_by_tree(operator.combine, leaves, [], inclusive)


@functools.partial(inlined_jit, static_argnames=("operator", "direction"))
def _by_the_primitive(
    operator: Operator, leaves: Sequence[Array], inits: Sequence[Array], direction: Direction
) -> list[Array]:
    if operator.is_recurrence:
        return _solve_recurrence(operator, leaves, inits, direction)
    # A segmented sum's values and flags are scanned separately, since only the values are linear.
    parts = [[0], [1]] if operator.has_resets and operator.linear_leaf == 0 else [None]
    results = [y for kept in parts for y in block_scan(operator, leaves, inits, direction, kept)]
    _show_to_checkify(operator, [*leaves, *inits], direction, results)
    return results


def _solve_recurrence(
    operator: Operator, leaves: Sequence[Array], inits: Sequence[Array], direction: Direction
) -> list[Array]:
    """Scans the states apart from the products of `a`, which are dead code unless they are used."""
    if direction.exclusive:
        leaves, inits = shifted_in(leaves, inits, direction), []
        direction = direction._replace(exclusive=False)
    (states,) = block_scan(operator, leaves, inits, direction, kept=[STATE])
    a, _, *flags = leaves
    product = named_operator(NamedScan.CUMPROD, a.dtype)
    if flags:  # Without its own resets, the product's gradient would carry NaN across them.
        a, product = broadcast_alike(a, *flags)[0], operator_with_resets(product)
    products, *flags = scan_unsharded(product, [a, *flags], [], direction)
    shown = [jnp.ones_like(states), states, *flags]
    _show_to_checkify(operator, [*leaves, *inits], direction, shown)
    return [products, states, *flags]


def _show_to_checkify(
    operator: Operator, operands: Sequence[Array], direction: Direction, results: Sequence[Array]
) -> None:
    """Repeats enough of a scan with JAX's own primitives, as checkify checks no others.

    Nothing uses the outcome, so it is dropped before the program is compiled.
    """
    operands, results = lax.stop_gradient((vary_alike(*operands), results))
    if scan := operator.scan_in_jax:  # A scan of length 1 shows checkify the NaNs, and adds none.
        if jnp.issubdtype(results[0].dtype, jnp.inexact):
            scan(results[0][None], axis=0)
    elif operator.names <= CHEAP:
        show_nans_to_checkify(operator, results)
    elif length_along(results, direction.axis) != 0:  # Results can hide a division by zero.
        widen, count = half_float_widening(operator), len(results)
        combine = operator.widened(widen).by_steps
        operands, results = ([x.astype(widen(x.dtype)) for x in xs] for xs in (operands, results))
        leaves = start_from_init(combine, operands[:count], operands[count:], direction)
        combine(*operand_pairs(results, leaves, direction))


def show_nans_to_checkify(operator: Operator, results: Sequence[Array]) -> None:
    """Runs an operator that doesn't divide on the results' NaNs, and on 1 elsewhere."""
    nans = [lax.select(x != x, x, jnp.ones_like(x)) for x in results]
    operator.by_steps(nans, nans)
