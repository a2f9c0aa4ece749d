"""Scans a product plainly, and once more with separate exponents if that has left the range.

Separate exponents would make every call several times slower to compile and to run.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.calls import BlockScan
from jaxcompact._core.broadcasts import at_full_length, choose, with_rank
from jaxcompact._core.directions import Direction, first_position, operand_pairs, start_from_init
from jaxcompact._core.lengths import ceil_div, is_symbolic
from jaxcompact._core.resets import where_flagged
from jaxcompact._core.types import index_dtype
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.tree_scan import scan_by_tree, scan_widened
from jaxcompact._operators.wide_range import WideRange, from_real_parts, real_parts

# XLA reserves the redo's scratch memory in every call, so it takes only a part of the axis at once.
_STRETCHES = 16


def product_scan(call: BlockScan) -> list[Array]:
    direction = call.direction._replace(exclusive=False)

    def scan(operator: Operator, leaves: Sequence[Array], inits: Sequence[Array]) -> list[Array]:
        leaves = start_from_init(operator.combine, leaves, inits, call.direction)
        if operator.scan_in_jax:
            plain = [operator.scan_in_jax(leaves[0], direction.axis, direction.reverse)]
        else:
            plain = scan_by_tree(operator.combine, leaves, [], direction)

        k = int(operator.is_recurrence)  # Nothing but a sharded scan reads a recurrence's factors.
        has_strayed = _has_strayed(operator, plain, leaves, direction)
        return [
            *plain[:k],
            _redo(has_strayed, operator, plain[k], leaves, direction),
            *plain[k + 1 :],
        ]

    return call.only_kept(scan_widened(scan, call.operator, call.leaves, call.inits))


def _has_strayed(
    operator: Operator, results: Sequence[Array], leaves: Sequence[Array], direction: Direction
) -> Array:
    """Whether some result is out of range, or far from a serial step from the one before it."""
    k, full = int(operator.is_recurrence), at_full_length(leaves, direction.axis)
    stepped = operator.combine(*operand_pairs(results, full, direction))[k]
    found = operand_pairs(results, results, direction)[1][k]
    has_overflowed = jnp.isfinite(stepped) & ~jnp.isfinite(found)
    # A product of factors that underflows loses the state before it. Unless some factor is over 1,
    # that state has by then shrunk far below its own rounding error.
    drive = abs(operand_pairs(results, full, direction)[1][k]) if operator.is_recurrence else 0
    has_lost_a_state = (
        abs(found - stepped) > (abs(stepped) + drive) / 2 + jnp.finfo(found.dtype).tiny
    )
    return has_overflowed.any() | (has_lost_a_state.any() & (abs(leaves[0]) > 1).any())


def _redo(
    is_needed: Array,
    operator: Operator,
    results: Array,
    leaves: Sequence[Array],
    direction: Direction,
) -> Array:
    """Updates the results in place, a stretch at a time. Each starts at the last one's end."""
    k, (axis, reverse, _) = int(operator.is_recurrence), direction
    length = results.shape[axis]
    stretches = 1 if is_symbolic(length) else min(_STRETCHES, length)
    size = length if stretches == 1 else min(ceil_div(length, stretches) + 1, length)

    def redo_stretch(number: Array, results: Array) -> Array:
        start = jnp.minimum(number * (size - 1), length - size)
        start = length - size - start if reverse else start

        def cut(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, size, axis) if x.shape[axis] == length else x

        stretch = at_full_length(list(map(cut, leaves)), axis)
        is_first = first_position(stretch, direction).flags
        (stretch[k],) = where_flagged(is_first, [cut(results)], [stretch[k]])
        redone = _by_doubling(operator, stretch, direction)[k]
        return lax.dynamic_update_slice_in_dim(results, redone, start, axis)

    steps = stretches * is_needed.astype(index_dtype())
    return lax.fori_loop(jnp.zeros_like(steps), steps, redo_stretch, results)


def _by_doubling(operator: Operator, leaves: Sequence[Array], direction: Direction) -> list[Array]:
    """Hillis and Steele's scan. It does more work than a tree, but compiles just one step."""
    wide, (axis, reverse, _) = WideRange(operator), direction
    lifted = wide.lift(real_parts(leaves))
    length = lifted[0].shape[axis]
    positions = lax.broadcasted_iota(index_dtype(), (*[1] * axis, length), axis)
    predecessors = with_rank(jnp.flip(positions) if reverse else positions, lifted[0].ndim)

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        distance, later = state
        earlier = [jnp.roll(x, -distance if reverse else distance, axis) for x in later]
        pairs = zip(wide.combine(earlier, later), later, strict=True)
        return 2 * distance, [choose(predecessors >= distance, *pair) for pair in pairs]

    # Past the largest index, the distance wraps around.
    is_unfinished = lambda state: (state[0] > 0) & (state[0] < length)
    _, scanned = lax.while_loop(is_unfinished, step, (jnp.ones((), index_dtype()), lifted))
    return from_real_parts(wide.lower(scanned), operator.dtypes)
