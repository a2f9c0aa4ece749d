"""The derivative of a scan, as linear recurrences, which are scans again.

With y[i] = f(y[i - 1], x[i]), a leaf's tangent is dy[i] = slope[i] * dy[i - 1] + drive[i]. The
slope is f's derivative in that leaf's left argument, and the drive is the rest of the tangent.
So a leaf's recurrence can be solved once those of the other leaves that it reads have been.

Where leaves are arrays, or read each other in a cycle, the slope is a Jacobian J[i]. Since the
operator is associative, the product of the Jacobians over a range is the Jacobian at (the result
before the range, the range's elements combined). So no Jacobian is ever stored. A serial loop drops
the combined elements as unused, and is then the same loop as the derivative of `lax.scan`.
"""

import functools
import graphlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core import broadcasts
from jaxcompact._core.jax_compat import core, jaxpr_of
from jaxcompact._core.rules import Tangents, tangents_of
from jaxcompact._core.types import at_least_float32, spec_of
from jaxcompact._operators import directions
from jaxcompact._operators.directions import Combine, Direction, Leaves
from jaxcompact._operators.operator import STATE, NamedScan, Operator
from jaxcompact._operators.reader import named_operator

# A function `scan(operator, leaves, direction, kept)`: the `kept` leaves of an inclusive scan.
KeptScan = Callable[[Any, Sequence[Array], Direction, Sequence[int]], list[Array]]
_Apply = Callable[[Sequence[Array]], list[Array]]

# If an operator has one of these steps, a complex leaf's derivative needs a Jacobian, not a slope.
_NOT_HOLOMORPHIC = frozenset({"abs", "complex", "conj", "imag", "real", "sign"})
_CHOICES = frozenset({"clamp", "max", "min", "select_n"})  # the steps that select an operand


@functools.lru_cache(maxsize=256)
def _stages(operator: Operator) -> list[tuple[tuple[int, ...], ...]]:
    """Groups the float leaves that read each other, in stages that read only earlier stages."""
    inexact = [k for k, dtype in enumerate(operator.dtypes) if jnp.issubdtype(dtype, jnp.inexact)]
    carried = {k: set(operator.leaves_carried([k])).intersection(inexact) for k in inexact}
    group_of = {k: tuple(sorted(j for j in carried[k] if k in carried[j])) for k in inexact}
    order = graphlib.TopologicalSorter(
        {group: {group_of[j] for j in carried[k]} - {group} for k, group in group_of.items()}
    )
    order.prepare()
    stages = []
    while order.is_active():
        stages.append(order.get_ready())
        order.done(*stages[-1])
    return stages


def has_scalar_slopes(operator: Operator) -> bool:
    """Whether each leaf of an operator on scalars has one number as its slope, not a Jacobian."""
    groups = [group for stage in _stages(operator) for group in stage]
    return _is_holomorphic(operator) and all(len(group) == 1 for group in groups)


def chooses(operator: Operator) -> bool:
    """Whether a step may discard the earlier result. A slope of 0 must then stop even a NaN."""
    return not operator.names.isdisjoint(_CHOICES)


def _is_holomorphic(operator: Operator) -> bool:
    if not any(dtype.kind == "c" for dtype in operator.dtypes):
        return True
    return not any(
        step.name in _NOT_HOLOMORPHIC
        or (step.name == "convert_element_type" and step.dtype.kind == "f")
        for step in operator.steps
        if any(dtype.kind == "c" for dtype in operator.operand_dtypes(step))
    )


def inclusive_tangents(
    operator: Operator,
    apply: _Apply,
    operands: Sequence[Array],
    tangents: Tangents,
    results: Leaves,
    direction: Direction,
    scan_arrays: KeptScan,
    scan_scalars: KeptScan | None = None,
) -> Tangents:
    """The tangents of an inclusive scan without an init. `operator` says which leaf reads which.

    `apply` is the operator on arrays. `operands` are the leaves, and then any arguments that
    `apply` receives after the left and the right leaves. `tangents` are the operands' tangents. The
    last two arguments run the recurrences. Only an operator on scalars has `scan_scalars`.
    """
    count = len(results)
    leaves, others = operands[:count], operands[count:]
    d_leaves = {k: t for k, t in tangents.items() if k < count}
    if broadcasts.length_along(leaves, direction.axis) in (0, 1):
        return d_leaves
    first, passed_through = directions.is_first(leaves, direction), operator.pass_through_leaves
    # For an operator on arrays, if an extra argument of `apply` has a tangent, assume that every
    # leaf depends on it, since `leaves_read` doesn't track those arguments.
    all_vary = scan_scalars is None and len(tangents) > len(d_leaves)
    is_varied = lambda k: all_vary or not d_leaves.keys().isdisjoint(operator.leaves_read([k]))

    def masking_the_first(operands: Sequence[Array]) -> list[Array]:
        """Stops the derivatives at the first position, where the operator's result is discarded."""
        cut = lambda x: broadcasts.stop_gradient_where(first, [x])[0]
        lefts = [x if k in passed_through else cut(x) for k, x in enumerate(operands[:count])]
        rights = _with_stand_ins(first, operands[count : 2 * count], direction)
        return [*lefts, *rights, *operands[2 * count :]]

    def apply_but_first(operands: Sequence[Array]) -> list[Array]:
        own, combined = operands[count : 2 * count], apply(masking_the_first(operands))
        return [
            x if k in passed_through else broadcasts.where_flagged(first, [x], [y])[0]
            for k, (x, y) in enumerate(zip(own, combined, strict=True))
        ]

    def combine(left: Leaves, right: Leaves) -> list[Array]:
        return apply([*left, *right, *others])

    arguments = [*directions.previous(results, direction), *operands]  # y[i - 1], x[i], extras
    known = {count + k: tangent for k, tangent in tangents.items()}
    found: dict[int, Array] = {}
    for stage in _stages(operator):
        groups = [group for group in stage if is_varied(group[0])]
        if not groups:
            continue
        drives = tangents_of(apply_but_first, arguments, known)
        recurrent = [g for g in groups if len(g) > 1 or g[0] in operator.left_leaves_read(g[0])]
        solved = {k: drives[k] for group in groups for k in group}
        if scan_scalars and has_scalar_slopes(operator):
            slopes = _slopes(apply, masking_the_first(arguments), [k for (k,) in recurrent], count)
            for k, slope in slopes.items():
                solved[k] = _solve_by_slopes(operator, slope, drives[k], direction, scan_scalars)
        else:
            for group in recurrent:
                own = [drives[k] for k in group]
                own = _solve_coupled(
                    operator, combine, group, leaves, results, own, direction, scan_arrays
                )
                solved.update(zip(group, own, strict=True))
        found |= solved
        for k, tangent in solved.items():
            (known[k],) = directions.previous([tangent], direction)
    return found


def _with_stand_ins(first: Array, leaves: Leaves, direction: Direction) -> list[Array]:
    """The leaves, with the position flagged by `first` replaced by the second, with no derivative.

    Paired with `previous(results)`, every position then has operands that the scan combines. Any
    other pair might make a NaN, as a mean does of two weights of zero.
    """
    seconds = lax.stop_gradient(directions.at_position(leaves, 1, direction))
    return [
        x if x.shape[direction.axis] == 1 else broadcasts.where_flagged(first, [second], [x])[0]
        for x, second in zip(leaves, seconds, strict=True)
    ]


def _slopes(
    apply: _Apply, operands: Sequence[Array], leaves: Sequence[int], count: int
) -> dict[int, Array]:
    """The derivative of each of `leaves`, none of which reads another, in its own left argument.

    Each slope has length 1 along the axes that it can't vary along, so no broadcast is stored.
    `count` is the number of all the leaves.
    """

    def slopes(*operands: Array) -> list[Array]:
        tangents = tangents_of(apply, operands, {k: jnp.ones_like(operands[k]) for k in leaves})
        return [tangents[k] for k in leaves]

    if not leaves:
        return {}
    traced = jax.make_jaxpr(slopes)(*operands)
    full = core.jaxpr_as_fun(traced)(*operands)
    axes_read = _axes_read(jaxpr_of(traced), 2 * count)
    return dict(zip(leaves, map(_narrowed, full, axes_read), strict=True))


def _axes_read(jaxpr: core.Jaxpr, aligned: int) -> list[set[int]]:
    """For each result, the axes along which any of its inputs may vary.

    The first `aligned` arguments keep their axis order. Other arrays may end up along any axis.
    """
    leaves: list[Any] = jaxpr.invars[:aligned]
    others: list[Any] = [*jaxpr.constvars, *jaxpr.invars[aligned:]]
    every_axis = set(range(leaves[0].aval.ndim))
    axes = {var: {k for k in every_axis if var.aval.shape[k] != 1} for var in leaves}
    axes |= {var: set() if var.aval.size == 1 else every_axis for var in others}

    def of(variables: Sequence[Any]) -> set[int]:
        return set().union(*(axes[var] for var in variables if isinstance(var, core.Var)))

    for eqn in jaxpr.eqns:
        axes.update(dict.fromkeys(eqn.outvars, of(eqn.invars)))
    return [of([var]) for var in jaxpr.outvars]


def _narrowed(slope: Array, axes_read: set[int]) -> Array:
    for axis, names in enumerate(spec_of(jax.typeof(slope))):
        if axis not in axes_read and not names and slope.shape[axis] != 0:
            slope = lax.index_in_dim(slope, 0, axis)
    return slope


def _solve_by_slopes(
    operator: Operator, slope: Array, drive: Array, direction: Direction, scan: KeptScan
) -> Array:
    named = NamedScan.CUT_RECURRENCE if chooses(operator) else NamedScan.RECURRENCE
    dtype = at_least_float32(drive.dtype)
    recurrence, pair = named_operator(named, dtype), [slope.astype(dtype), drive.astype(dtype)]
    (solved,) = scan(recurrence, pair, direction, [STATE])
    return solved.astype(drive.dtype)


class _Range(NamedTuple):
    """A range of positions along the axis, as one element in the scan of the tangents."""

    before: dict[int, Array]  # the result just before the range, for each leaf the Jacobian reads
    elements: list[Array]
    tangents: list[Array]  # the tangents of the leaves being solved for, or their cotangents


def _solve_coupled(
    operator: Operator,
    combine: Combine,
    group: Sequence[int],
    leaves: Leaves,
    results: Leaves,
    drives: list[Array],
    direction: Direction,
    scan: KeptScan,
) -> list[Array]:
    """The tangents of the leaves in `group`. They are linear in the given `drives`."""
    read = sorted(set().union(*map(operator.left_leaves_read, group)))
    count, back = len(leaves), direction.opposite
    arrays = broadcasts.at_full_length([*leaves, *results], direction.axis)
    leaves, results = arrays[:count], [arrays[count + k] for k in read]
    befores = dict(zip(read, directions.previous(results, direction), strict=True))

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

    ranges = functools.partial(_Range, befores, leaves)

    def solve(_: object, drives: list[Array]) -> list[Array]:
        return _scan_ranges(forwards, ranges(drives), direction, scan)

    def solve_transposed(_: object, cotangents: list[Array]) -> list[Array]:
        """J[i] transposed contributes to position i - 1, so that cotangent is shifted to i."""
        moved = directions.previous(cotangents, direction)
        last = directions.at_position(cotangents, 0, back)
        at_last = jax.tree.map(lambda x: directions.at_position([x], 0, back)[0], ranges(moved))
        start = backwards(at_last._replace(tangents=last), at_last).tangents
        moved = broadcasts.where_flagged(directions.is_first(leaves, back), start, moved)
        return directions.shifted_in(_scan_ranges(backwards, ranges(moved), back, scan), last, back)

    def drives_of(tangents: list[Array]) -> list[Array]:
        """The linear map that `solve` inverts. JAX derives higher derivatives from it."""
        # Compute `first` inside `drives_of`, since under shard_map it can't be closed over.
        first = directions.is_first(leaves, direction)
        at = _Range(befores, _with_stand_ins(first, leaves, direction), tangents)
        carried = push_forward(at, directions.previous(tangents, direction))
        return broadcasts.where_flagged(first, tangents, list(map(jnp.subtract, tangents, carried)))

    return lax.custom_linear_solve(drives_of, drives, solve, solve_transposed)


def _scan_ranges(
    join: Callable[[_Range, _Range], _Range], ranges: _Range, direction: Direction, scan: KeptScan
) -> list[Array]:
    arrays, tree = jax.tree.flatten(ranges)
    as_ranges = functools.partial(jax.tree.unflatten, tree)

    def combine(left: Leaves, right: Leaves) -> list[Array]:
        return jax.tree.leaves(join(as_ranges(left), as_ranges(right)))

    return scan(combine, arrays, direction, range(len(arrays) - len(ranges.tangents), len(arrays)))
