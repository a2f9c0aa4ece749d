"""The derivatives of block scan and array scan.

A sum is linear, and so is the recurrence h[i] = a[i] * h[i - 1] + b[i] in b. The transpose of each
is the same scan in the other direction. `scan_tangents` expresses other operators' derivatives as
recurrences. In the few cases in which those can't run, they are those of lax's tree.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad

from jaxcompact._backends.interface import ArrayScan, BlockScan
from jaxcompact._core.broadcasts import length_along
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.operators import Operator
from jaxcompact._core.outline import outline_of
from jaxcompact._core.precision import half_float_widening
from jaxcompact._core.reader import PLAIN_CALLS
from jaxcompact._core.scanning import Direction, moved_up, scan_operator_by_tree, scan_widened
from jaxcompact._core.tangents import results_and_tangents, tangents_of
from jaxcompact._core.types import full_position, is_on_a_mesh
from jaxcompact._dispatch.choice import note_portable
from jaxcompact._dispatch.options import Options
from jaxcompact._primitives.array_scan import array_scan_p, by_tree, unpack_array_scan
from jaxcompact._primitives.block_scan import block_scan, block_scan_p, unpack_scan
from jaxcompact._primitives.rules import bind, has_tangent, no_tangent
from jaxcompact._primitives.scan_tangents import (
    has_scalar_slopes,
    inclusive_tangents,
    tangents_of_scan,
    without_zeros,
)

# Up to this length lax's tree takes the positions in turn, and its derivative is the least work.
_SERIAL_TREE = 3


def differentiable_scan(*operands: Array, **params: Any) -> list[Array]:
    """What the primitive gives, from primitives that JAX can differentiate."""
    call = unpack_scan(*operands, **params)
    scanned = scan_operator_by_tree(call.operator, call.leaves, call.inits, call.direction)
    return call.only_kept(scanned)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    operator = params["operator"]
    is_linear = operator.is_sum or operator.is_recurrence
    if any(map(has_tangent, tangents)) and not is_linear:
        if _is_tiny(unpack_scan(*primals, **params)):
            why = "the axis is so short"
        elif has_scalar_slopes(operator) or _suits_an_array_scan(primals):
            return _jvp_by_recurrences(primals, tangents, **params)
        else:
            why = "its leaves read each other, on a mesh or with a symbolic shape"
        return _jvp_by_tree(block_scan_p, differentiable_scan, primals, tangents, params, why)
    outs = block_scan_p.bind(*primals, **params)
    if not any(map(has_tangent, tangents)):
        return outs, list(map(no_tangent, outs))
    if operator.is_sum:
        return outs, bind(block_scan_p, *map(ad.instantiate_zeros, tangents), **params)
    return outs, _tangent_of_recurrence(primals, tangents, outs[0], **params)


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
    why: str,
) -> tuple[list[Array], list[Any]]:
    """The tree's own values are not used: they may overflow where the scan's don't."""
    outs = primitive.bind(*primals, **params)
    reason = f"its derivative is that of lax's tree, as {why}"
    note_portable(primitive.name, jax.typeof(outs[0]), reason)
    return outs, tangents_of(lambda xs: by_tree(*xs, **params), primals, without_zeros(tangents))


def _jvp_of_array_scan(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Any]]:
    call = unpack_array_scan(*primals, **params)
    # A derivative of its own may read any argument of a call, so only plain calls are inlined.
    outline, count = outline_of(call.step, PLAIN_CALLS), len(call.leaves)
    by_the_tree = functools.partial(_jvp_by_tree, array_scan_p, by_tree, primals, tangents, params)
    # Slopes taken from results that are rounded to half floats would compound that error.
    if params["tree_derivative"] or outline.has_half_floats or "custom_vjp_call" in outline.names:
        return by_the_tree("it has half floats or a derivative of its own")
    if _is_tiny(call):
        return by_the_tree("the axis is so short")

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
    found = tangents_of_scan(
        operator, call.leaves, call.inits, tangents, results, call.direction, options
    )
    return call.only_kept(results), [found.get(k, no_tangent(results[k])) for k in call.kept]


def _tangent_of_recurrence(
    primals: Sequence[Array], tangents: Sequence[Any], states: Array, **params: Any
) -> list[Array]:
    """dh[i] = a[i] * dh[i - 1] + (da[i] * h[i - 1] + db[i]). The init of `a` is always 1."""
    (a, _, *inits), (da, db, *d_inits) = primals, tangents
    direction = unpack_scan(*primals, **params).direction
    drive = ad.instantiate_zeros(db)
    if has_tangent(da):
        start = inits[1] if inits else full_position(states, 0, direction.axis)
        (before,) = moved_up([states], [start], direction)
        drive = da * before + drive if has_tangent(db) else da * before
    starts = [inits[0], d_inits[1]] if inits and has_tangent(d_inits[1]) else []
    return bind(block_scan_p, a, drive, *starts, **params)


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    operator: Operator,
    direction: Direction,
    **params: Any,
) -> list[Any]:
    is_linear = list(map(ad.is_undefined_primal, operands))
    if not (operator.is_sum or (operator.is_recurrence and not is_linear[0])):
        raise NotImplementedError(
            f"A scan with {operator} is not known to be linear. Use jax.vjp, not linear_transpose."
        )
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None for _ in operands]
    back = direction._replace(reverse=not direction.reverse)

    def scan_back(*operands: Array) -> Array:
        return bind(block_scan_p, *operands, operator=operator, direction=back, **params)[0]

    results: list[Array | None]
    axis = direction.axis + cotangent.ndim
    if operator.is_sum:
        to_init = cotangent.sum(axis, cotangent.dtype, keepdims=True)  # It is in each result.
        inits = [jnp.zeros_like(to_init)] if direction.exclusive else []
        results = [scan_back(cotangent, *inits), to_init]
    else:  # Going back, position i takes in the next one by a[i + 1].
        a = next_a = operands[0]
        if a.shape[axis] != 1:
            (next_a,) = moved_up([a], [full_position(a, 0, axis)], back._replace(axis=axis))
        to_b = scan_back(next_a, cotangent)
        to_init = _first(a, axis, direction.reverse) * _first(to_b, axis, direction.reverse)
        results = [None, to_b, None, to_init]
    # There may be no inits.
    return [result if linear else None for linear, result in zip(is_linear, results, strict=False)]


def _first(x: Array, axis: int, reverse: bool) -> Array:
    if x.shape[axis] == 0:
        return full_position(x, 0, axis)
    return lax.index_in_dim(x, x.shape[axis] - 1 if reverse else 0, axis)


ad.primitive_jvps[block_scan_p] = _jvp
ad.primitive_jvps[array_scan_p] = _jvp_of_array_scan
ad.primitive_transposes[block_scan_p] = _transpose
