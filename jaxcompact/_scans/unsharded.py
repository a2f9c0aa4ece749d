"""Scans along an axis that is not sharded."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxcompact._core.broadcasts import broadcast_alike
from jaxcompact._core.choice import check_fallback_is_allowed, note_tree
from jaxcompact._core.jax_compat import eval_jaxpr, without_constants
from jaxcompact._core.options import current_options
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.rules import without_zeros
from jaxcompact._core.types import is_on_a_mesh, is_symbolic, under_jit, vary_alike
from jaxcompact._operators import directions
from jaxcompact._operators.directions import Combine, Direction, Leaves
from jaxcompact._operators.operator import STATE, NamedScan, Operator
from jaxcompact._operators.reader import named_operator, operator_with_resets
from jaxcompact._scans.array_scan import array_scan
from jaxcompact._scans.block_scan import block_scan, block_scan_p, show_to_checkify, tangent_scans
from jaxcompact._scans.description import not_scalar, scan_by_tree
from jaxcompact._scans.read_function import ArrayOperator
from jaxcompact._scans.tangents import inclusive_tangents


def scan_unsharded(
    operator: Operator | ArrayOperator, leaves: Leaves, inits: Leaves, direction: Direction
) -> list[Array]:
    if isinstance(operator, Operator):
        return _by_the_primitive(operator, leaves, inits, direction)
    leaves = directions.start_from_init(operator.combine, leaves, inits, direction)
    inclusive, why = direction._replace(exclusive=False), operator.why_not_scalar
    length = leaves[0].shape[direction.axis]
    # Use a loop only under jit, since an eager call would recompile it each time. A loop also needs
    # a static length above 1. All other calls fall back to lax.associative_scan.
    suits_a_loop = under_jit() and not is_symbolic(length) and length > 1
    params = {"why": why, "tree_derivative": operator.has_own_derivative}
    scan = functools.partial(array_scan, operator.combine, leaves, inclusive, range(len(leaves)))
    if suits_a_loop and (results := scan(**params)):
        # checkify sees only JAX's own primitives, so apply the operator once more, as dead code.
        pairs = directions.operand_pairs(*lax.stop_gradient((results, leaves)), inclusive)
        operator.combine(*pairs)
        return results
    if suits_a_loop and is_on_a_mesh(*leaves):
        why += ", nor can it be unrolled into one, as it must be on a mesh"
    check_fallback_is_allowed(current_options.value, not_scalar(why))
    note_tree(block_scan_p.name, leaves[0], not_scalar(why))
    return scan_by_tree(operator.combine, leaves, [], inclusive)


@functools.partial(inlined_jit, static_argnames=("operator", "direction"))
def _by_the_primitive(
    operator: Operator, leaves: Leaves, inits: Leaves, direction: Direction
) -> list[Array]:
    if operator.is_recurrence:
        return _solve_recurrence(operator, leaves, inits, direction)
    # Bind a segmented sum's values apart from its flags, so the values' scan is linear in its leaf.
    groups = [[0], [1]] if operator.has_resets and operator.linear_leaf == 0 else [None]
    results = [y for kept in groups for y in block_scan(operator, leaves, inits, direction, kept)]
    show_to_checkify(operator, [*leaves, *inits], direction, results)
    return results


def _solve_recurrence(
    operator: Operator, leaves: Leaves, inits: Leaves, direction: Direction
) -> list[Array]:
    """Scans the states apart from the products of `a`, which are dead code unless they are used."""
    if direction.exclusive:
        leaves, inits = directions.shifted_in(leaves, inits, direction), []
        direction = direction._replace(exclusive=False)
    (states,) = block_scan(operator, leaves, inits, direction, kept=[STATE])
    a, _, *flags = leaves
    product = named_operator(NamedScan.CUMPROD, a.dtype)
    # Restart the decays' product at each reset, or its gradient would carry NaN between segments.
    if flags:
        a, product = broadcast_alike(a, *flags)[0], operator_with_resets(product)
    products, *flags = scan_unsharded(product, [a, *flags], [], direction)
    shown = [jnp.ones_like(states), states, *flags]
    show_to_checkify(operator, [*leaves, *inits], direction, shown)
    return [products, states, *flags]


def scan_with_own_derivative(
    operator: Operator, combine: Combine, leaves: Leaves, inits: Leaves, direction: Direction
) -> list[Array]:
    """Scans with an operator that has a custom derivative, such as jnp.logaddexp.

    The operator's steps compute the values. Their derivative may differ, so `combine` supplies it.
    """
    # Under shard_map, make all the leaves vary over the same mesh axes. The results will do so, and
    # they are fed back in as operands, so the types must match.
    leaves = vary_alike(*directions.start_from_init(combine, leaves, inits, direction))
    count, inclusive = len(leaves), direction._replace(exclusive=False)
    # Capture the jaxpr and the options now: JAX may trace the JVP rule after either has changed.
    traced, options = jax.make_jaxpr(combine)(leaves, leaves), current_options.value
    jaxpr = without_constants(traced)

    def apply(operands: Sequence[Array]) -> list[Array]:
        return eval_jaxpr(jaxpr, [], *operands[2 * count :], *operands[: 2 * count])

    @jax.custom_jvp
    def scan(*operands: Array) -> list[Array]:
        with current_options(options):
            return scan_unsharded(operator, operands[:count], [], inclusive)

    def rule(operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        results, varied = scan(*operands), without_zeros(tangents)
        scans = tangent_scans(options)
        found = inclusive_tangents(operator, apply, operands, varied, results, inclusive, *scans)
        return results, [
            found[k] if k in found else zero_from_primal(y, symbolic_zeros=True)
            for k, y in enumerate(results)
        ]

    scan.defjvp(rule, symbolic_zeros=True)
    return scan(*leaves, *traced.consts)
