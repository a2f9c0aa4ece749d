"""The rules of a primitive that moves several columns by one mask.

Its operands are the words, the ends, and then each column's values and fill; a last column of row
numbers has only a fill. It has one result per column. Columns don't depend on each other, so every
rule here applies the primitive to just the columns that it concerns.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from jaxcompact._backends.layout import Column
from jaxcompact._primitives._choice import mesh_of
from jaxcompact._primitives._rules import (
    batch,
    bind,
    define_primitive,
    has_tangent,
    no_tangent,
    result_type,
    varying_axes,
)


def define_column_primitive(step: str) -> core.Primitive:
    primitive = define_primitive(step, _abstract_eval, from_operands)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    pe.custom_partial_eval_rules[primitive] = functools.partial(_partial_eval, primitive)
    pe.dce_rules[primitive] = _drop_unused
    return primitive


def bind_columns(
    primitive: core.Primitive, words: Array, ends: Array, columns: Sequence[Column], **params: Any
) -> list[Array]:
    """One result per column.

    Columns that vary over other mesh axes are bound apart, or all results would vary over all of
    them. So are empty ones, which take the portable path.
    """
    groups: dict[Any, list[int]] = {}
    arrays = [[x for x in column if x is not None] for column in columns]
    for k, own in enumerate(arrays):
        groups.setdefault((varying_axes(words, *own), 0 in own[0].shape), []).append(k)
    results: dict[int, Array] = {}
    for group in groups.values():
        operands = (x for k in group for x in arrays[k])
        results.update(zip(group, bind(primitive, words, ends, *operands, **params), strict=True))
    return [results[k] for k in range(len(columns))]


def from_operands(operands: Sequence[Any]) -> tuple[Any, Any, list[Column]]:
    words, ends, *rest = operands
    if len(rest) % 2:
        rest.insert(-1, None)
    return words, ends, list(map(Column, rest[::2], rest[1::2]))


def _keep_columns(operands: Sequence[Any], kept: Sequence[bool]) -> list[Any]:
    """The operands, or anything that is listed like them, less the other columns'."""
    return [x for k, x in enumerate(operands) if k < 2 or kept[k // 2 - 1]]


def _touched(marks: Sequence[bool]) -> list[bool]:
    """For each column, whether a marked operand reaches its result."""
    return [any(marks[:2]) or any(marks[k : k + 2]) for k in range(2, len(marks), 2)]


def _split(
    touched: Sequence[bool],
    with_touched: Callable[[Sequence[bool]], Sequence[Any]],
    with_others: Callable[[Sequence[bool]], Sequence[Any]],
) -> list[Any]:
    """Each function's results for its own columns, back in the columns' order."""
    others = [not mark for mark in touched]
    first = iter(with_touched(touched) if any(touched) else ())
    second = iter(with_others(others) if any(others) else ())
    return [next(first if mark else second) for mark in touched]


def _abstract_eval(*avals: ShapedArray, size: int, **_: Any) -> list[ShapedArray]:
    words, _ends, columns = from_operands(avals)
    likes: list[Any] = [words if column.values is None else column.values for column in columns]
    on_mesh = lambda aval: aval.update(sharding=aval.sharding.update(mesh=mesh_of(avals)))
    return [
        result_type(on_mesh(like), size, column.fill.dtype, axis=words.ndim - 1)
        for like, column in zip(likes, columns, strict=True)
    ]


def _jvp(
    primitive: core.Primitive, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Any]]:
    outs = primitive.bind(*primals, **params)

    def move(kept: Sequence[bool]) -> list[Array]:
        moved = map(ad.instantiate_zeros, _keep_columns(tangents, kept)[2:])
        return bind(primitive, *primals[:2], *moved, **params)

    def zeros(kept: Sequence[bool]) -> list[ad.Zero]:
        return [no_tangent(out) for out, mark in zip(outs, kept, strict=True) if mark]

    return outs, _split(_touched(list(map(has_tangent, tangents))), move, zeros)


def _batch(
    primitive: core.Primitive, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int | None]]:
    touched = _touched([dim is not None for dim in dims])
    outs = _split(
        touched,
        lambda kept: batch(
            primitive, *(_keep_columns(x, kept) for x in (operands, dims)), **params
        )[0],
        lambda kept: primitive.bind(*_keep_columns(operands, kept), **params),
    )
    return outs, [0 if mark else None for mark in touched]


def _partial_eval(primitive: core.Primitive, trace: Any, *tracers: Any, **params: Any) -> list[Any]:
    """Keeps known columns known, so that jax.linear_transpose can treat them as constants."""
    process = lambda kept: trace.default_process_primitive(
        primitive, _keep_columns(tracers, kept), params
    )
    unknown = [not trace.to_jaxpr_tracer(x).pval.is_known() for x in tracers]
    return _split(_touched(unknown), process, process)


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # JAX 0.12 passes another argument before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    kept = _keep_columns(range(len(eqn.invars)), used)
    outvars = [var for var, is_used in zip(eqn.outvars, used, strict=True) if is_used]
    smaller = eqn.replace(invars=[eqn.invars[k] for k in kept], outvars=outvars)
    return [k in kept for k in range(len(eqn.invars))], smaller
