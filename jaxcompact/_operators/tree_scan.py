"""The scan that works for any operator on any device: the tree of `lax.associative_scan`."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.broadcasts import at_full_length
from jaxcompact._core.directions import Direction, start_from_init
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.resets import Combine
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import half_float_widening


def scan_by_tree(
    combine: Combine, leaves: Sequence[Array], inits: Sequence[Array], direction: Direction
) -> list[Array]:
    """lax.associative_scan, or a loop for a symbolic length, which that refuses."""
    axis, reverse, _ = direction
    leaves = at_full_length(start_from_init(combine, leaves, inits, direction), axis)
    if not is_symbolic(leaves[0].shape[axis]):
        return lax.associative_scan(combine, leaves, reverse, axis)

    def step(
        state: tuple[Array, list[Array]], row: list[Array]
    ) -> tuple[tuple[Array, list[Array]], list[Array]]:
        started, carry = state
        carry = jax.tree.map(lambda new, x: jnp.where(started, new, x), combine(carry, row), row)
        return (jnp.ones((), bool), carry), carry

    rows = [jnp.expand_dims(jnp.moveaxis(x, axis, 0), axis + 1) for x in leaves]
    start = jnp.zeros((), bool), [x[0] for x in rows]
    _, scanned = lax.scan(step, start, rows, reverse=reverse)
    return [jnp.moveaxis(jnp.squeeze(x, axis + 1), 0, axis) for x in scanned]


def scan_widened(
    scan: Callable[[Operator, Sequence[Array], Sequence[Array]], list[Array]],
    operator: Operator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
) -> list[Array]:
    """`scan(operator, leaves, inits)` with half floats widened, so that they are rounded once."""
    widen = half_float_widening(operator)
    wide_leaves, wide_inits = ([x.astype(widen(x.dtype)) for x in xs] for xs in (leaves, inits))
    scanned = scan(operator.widened(widen), wide_leaves, wide_inits)
    return [x.astype(dtype) for x, dtype in zip(scanned, operator.dtypes, strict=True)]


def scan_operator_by_tree(
    operator: Operator, leaves: Sequence[Array], inits: Sequence[Array], direction: Direction
) -> list[Array]:
    """It uses only JAX's own primitives, so every transformation of JAX's applies to it."""

    def scan(wide: Operator, leaves: Sequence[Array], inits: Sequence[Array]) -> list[Array]:
        return scan_by_tree(wide.combine, leaves, inits, direction)

    return scan_widened(scan, operator, leaves, inits)
