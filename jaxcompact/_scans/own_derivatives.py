"""Scans with a function that has a custom derivative, such as jnp.logaddexp.

The operator's steps compute the values. Their derivative may differ, so the function supplies it.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import zero_from_primal

from jaxcompact._core.directions import Direction, start_from_init
from jaxcompact._core.jax_compat import eval_jaxpr, without_constants
from jaxcompact._core.resets import Combine
from jaxcompact._core.types import vary_alike
from jaxcompact._dispatch.options import current_options
from jaxcompact._operators.operator import Operator
from jaxcompact._primitives.scan_tangents import inclusive_tangents
from jaxcompact._primitives.tangents import without_zeros
from jaxcompact._scans.unsharded import scan_unsharded


def scan_with_own_derivative(
    operator: Operator,
    combine: Combine,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    direction: Direction,
) -> list[Array]:
    # The results will all vary over the same mesh axes, and come back as the operator's arguments.
    leaves, count = vary_alike(*start_from_init(combine, leaves, inits, direction)), len(leaves)
    inclusive = direction._replace(exclusive=False)
    # Capture both now: JAX may trace the rule later, when the closure or the options have changed.
    traced, options = jax.make_jaxpr(combine)(leaves, leaves), current_options.value
    jaxpr = without_constants(traced)

    def step(operands: Sequence[Array]) -> list[Array]:
        return eval_jaxpr(jaxpr, [], *operands[2 * count :], *operands[: 2 * count])

    @jax.custom_jvp
    def scan(*operands: Array) -> list[Array]:
        with current_options(options):
            return scan_unsharded(operator, operands[:count], [], inclusive)

    def rule(operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        results, varied = scan(*operands), without_zeros(tangents)
        found = inclusive_tangents(operator, step, operands, varied, results, inclusive, options)
        return results, [
            found[k] if k in found else zero_from_primal(y, symbolic_zeros=True)
            for k, y in enumerate(results)
        ]

    scan.defjvp(rule, symbolic_zeros=True)
    return scan(*leaves, *traced.consts)
