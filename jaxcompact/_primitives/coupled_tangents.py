"""The tangents of leaves that are arrays, or that read each other in a cycle.

They obey dy[i] = J[i] dy[i - 1] + drive[i], where J[i] is the operator's Jacobian in its left
argument at (y[i - 1], x[i]). Since the operator is associative, the product of the Jacobians over a
range is the Jacobian at (the result before the range, the range's elements combined). So this
recurrence and its transpose are scans again, and no Jacobian is ever stored. A serial loop drops
the combined elements as unused, and is then the same loop as the derivative of `lax.scan`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.broadcasts import at_full_length
from jaxcompact._core.directions import Direction, at_position, first_position, previous, shifted_in
from jaxcompact._core.resets import Combine, where_flagged
from jaxcompact._dispatch.options import Options
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.tree_scan import scan_by_tree
from jaxcompact._primitives.array_scan import array_scan


class _Range(NamedTuple):
    """Neighbouring positions, as one element of the recurrence's scan."""

    before: dict[int, Array]  # the results just before the range, for leaves the Jacobian reads
    elements: list[Array]
    tangents: list[Array]  # or cotangents, of the group's leaves


def solve_coupled(
    operator: Operator,
    combine: Combine,
    group: Sequence[int],
    leaves: Sequence[Array],
    results: Sequence[Array],
    drives: list[Array],
    direction: Direction,
    options: Options,
) -> list[Array]:
    """The tangents of the leaves in `group`. They are linear in the given `drives`."""
    read = sorted(set().union(*map(operator.left_leaves_read, group)))
    count, back = len(leaves), direction._replace(reverse=not direction.reverse)
    arrays = at_full_length([*leaves, *results], direction.axis)
    leaves, results = arrays[:count], [arrays[count + k] for k in read]
    befores = dict(zip(read, previous(results, direction), strict=True))

    def by_the_left(at: _Range) -> tuple[Callable[[list[Array]], list[Array]], list[Array]]:
        """The group's results as a function of its left leaves, and those leaves' values."""

        def of_group(own: list[Array]) -> list[Array]:
            known = at.before | dict(zip(group, own, strict=True))
            combined = combine([known.get(k, x) for k, x in enumerate(at.elements)], at.elements)
            return [combined[k] for k in group]

        return of_group, [at.before[k] for k in group]

    def push_forward(at: _Range, tangents: list[Array]) -> list[Array]:
        of_group, own = by_the_left(at)
        return jax.jvp(of_group, (own,), (tangents,))[1]

    def forwards(earlier: _Range, later: _Range) -> _Range:
        tangents = map(jnp.add, push_forward(later, earlier.tangents), later.tangents)
        return _Range(earlier.before, combine(earlier.elements, later.elements), list(tangents))

    def backwards(later: _Range, earlier: _Range) -> _Range:
        (pulled_back,) = jax.vjp(*by_the_left(earlier))[1](later.tangents)
        tangents = map(jnp.add, pulled_back, earlier.tangents)
        return _Range(earlier.before, combine(earlier.elements, later.elements), list(tangents))

    first, ranges = first_position(leaves, direction), functools.partial(_Range, befores, leaves)

    def solve(_: object, drives: list[Array]) -> list[Array]:
        return _scan(forwards, ranges(drives), direction, options)

    def solve_transposed(_: object, cotangents: list[Array]) -> list[Array]:
        """J[i] transposed contributes to position i - 1, so that cotangent is shifted to i."""
        moved, last = previous(cotangents, direction), at_position(cotangents, 0, back)
        at_last = jax.tree.map(lambda x: at_position([x], 0, back)[0], ranges(moved))
        start = backwards(at_last._replace(tangents=last), at_last).tangents
        moved = where_flagged(first_position(leaves, back).flags, start, moved)
        return shifted_in(_scan(backwards, ranges(moved), back, options), last, back)

    def drives_of(tangents: list[Array]) -> list[Array]:
        """The linear map that `solve` inverts. JAX derives higher derivatives from it."""
        at = _Range(befores, first.with_stand_ins(leaves), tangents)
        carried = push_forward(at, previous(tangents, direction))
        return where_flagged(first.flags, tangents, list(map(jnp.subtract, tangents, carried)))

    return lax.custom_linear_solve(drives_of, drives, solve, solve_transposed)


def _scan(
    join: Callable[[_Range, _Range], _Range], ranges: _Range, direction: Direction, options: Options
) -> list[Array]:
    arrays, tree = jax.tree.flatten(ranges)
    as_ranges = functools.partial(jax.tree.unflatten, tree)

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return jax.tree.leaves(join(as_ranges(left), as_ranges(right)))

    # No kernel supports such an operator, so options that insist on kernels are relaxed here.
    lenient = options._replace(backend=options.backend.replace("pallas", "auto"), algorithm="auto")
    why = "it is the derivative of leaves that are arrays or read each other"
    params = {"why": why, "tree_derivative": False, "options": lenient}
    tangents = range(len(arrays) - len(ranges.tangents), len(arrays))
    scanned = array_scan(combine, arrays, direction, tangents, **params)
    return scanned or as_ranges(scan_by_tree(combine, arrays, [], direction)).tangents
