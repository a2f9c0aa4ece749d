"""The derivative of a scan, as linear recurrences.

With y[i] = f(y[i - 1], x[i]), a leaf's tangent is dy[i] = slope[i] * dy[i - 1] + drive[i]. The
slope is f's derivative in that leaf's left argument, and the drive is the rest of the tangent.
So a leaf's recurrence can be solved once those of the other leaves that it reads have been. Where
the slope is no scalar, `coupled_tangents` solves it.
"""

import functools
import graphlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.broadcasts import length_along
from jaxcompact._core.directions import Direction, first_position, previous
from jaxcompact._core.jax_compat import core, jaxpr_of
from jaxcompact._core.resets import stop_gradient_where, where_flagged
from jaxcompact._core.types import spec_of
from jaxcompact._dispatch.options import Options
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.operator import STATE, Operator
from jaxcompact._operators.program import at_least_float32
from jaxcompact._operators.reader import named_operator
from jaxcompact._primitives.block_scan import block_scan
from jaxcompact._primitives.coupled_tangents import solve_coupled
from jaxcompact._primitives.tangents import Tangents, tangents_of

# With one of these steps, a complex leaf's derivative is not a product with one complex slope.
_NOT_HOLOMORPHIC = frozenset({"abs", "complex", "conj", "imag", "real", "sign"})
# With one of these steps, a result may ignore what came before it, and so must its derivative.
_CHOICES = frozenset({"clamp", "max", "min", "select_n"})


@functools.lru_cache(maxsize=256)
def _stages(operator: Operator) -> list[tuple[tuple[int, ...], ...]]:
    """The inexact leaves, in groups that read each other. A stage's groups read earlier stages."""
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
    step: Callable[[Sequence[Array]], list[Array]],
    operands: Sequence[Array],
    tangents: Tangents,
    results: Sequence[Array],
    direction: Direction,
    options: Options,
    is_scalar: bool = True,
) -> Tangents:
    """The tangents of an inclusive scan without an init. `operator` says which leaf reads which.

    `step` computes the values. `operands` are the leaves, and then any arguments that `step`
    receives after the left and the right leaves. `tangents` are the operands' tangents.
    """
    count = len(results)
    leaves, others = operands[:count], operands[count:]
    d_leaves = {k: t for k, t in tangents.items() if k < count}
    if length_along(leaves, direction.axis) in (0, 1):
        return d_leaves
    first = first_position(leaves, direction)
    by_slopes = is_scalar and has_scalar_slopes(operator)
    # Any leaf may depend on the extra arguments of `step`, which `operator` doesn't track.
    is_varied = lambda k: (
        not d_leaves.keys().isdisjoint(operator.leaves_read([k]))
        or (not is_scalar and len(tangents) > len(d_leaves))
    )

    def masking_the_first(operands: Sequence[Array]) -> list[Array]:
        """Stops the derivatives at the first position, whose step is computed and then dropped."""
        cut = lambda k, x: (
            x if k in operator.pass_through_leaves else stop_gradient_where(first.flags, [x])[0]
        )
        lefts = [cut(k, x) for k, x in enumerate(operands[:count])]
        return [*lefts, *first.with_stand_ins(operands[count : 2 * count]), *operands[2 * count :]]

    def step_but_first(operands: Sequence[Array]) -> list[Array]:
        own, combined = operands[count : 2 * count], step(masking_the_first(operands))
        return [
            x if k in operator.pass_through_leaves else where_flagged(first.flags, [x], [y])[0]
            for k, (x, y) in enumerate(zip(own, combined, strict=True))
        ]

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return step([*left, *right, *others])

    arguments = [*previous(results, direction), *operands]  # y[i - 1], x[i], and the extra ones
    known = {count + k: tangent for k, tangent in tangents.items()}
    found: dict[int, Array] = {}
    for stage in _stages(operator):
        groups = [group for group in stage if is_varied(group[0])]
        if not groups:
            continue
        drives = tangents_of(step_but_first, arguments, known)
        recurrent = [g for g in groups if len(g) > 1 or g[0] in operator.left_leaves_read(g[0])]
        solved = {k: drives[k] for group in groups for k in group}
        if by_slopes:
            slopes = _slopes(step, masking_the_first(arguments), [k for (k,) in recurrent], count)
            solved |= {
                k: _solve(operator, slopes[k], drives[k], direction, options) for k in slopes
            }
        else:
            for group in recurrent:
                own = [drives[k] for k in group]
                own = solve_coupled(
                    operator, combine, group, leaves, results, own, direction, options
                )
                solved.update(zip(group, own, strict=True))
        found |= solved
        for k, tangent in solved.items():
            (known[k],) = previous([tangent], direction)
    return found


def _slopes(
    step: Callable[[list[Array]], list[Array]],
    operands: Sequence[Array],
    leaves: Sequence[int],
    count: int,
) -> dict[int, Array]:
    """The derivative of each of `leaves` in its own left argument. They don't read each other.

    Each slope has length 1 along the axes that it can't vary along, so no broadcast is stored.
    `count` is the number of all the leaves.
    """

    def slopes(*operands: Array) -> list[Array]:
        tangents = tangents_of(step, operands, {k: jnp.ones_like(operands[k]) for k in leaves})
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


def _solve(
    operator: Operator, slope: Array, drive: Array, direction: Direction, options: Options
) -> Array:
    named = NamedScan.CUT_RECURRENCE if operator.names & _CHOICES else NamedScan.RECURRENCE
    dtype = at_least_float32(drive.dtype)
    recurrence, pair = named_operator(named, dtype), [slope.astype(dtype), drive.astype(dtype)]
    (solved,) = block_scan(
        recurrence, pair, [], direction, [STATE], options=options.for_derivatives()
    )
    return solved.astype(drive.dtype)
