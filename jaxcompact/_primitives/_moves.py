"""Step three, scatter, and its inverse, expand. Each is linear, and the other's transpose."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad

from jaxcompact._backends.layout import Column
from jaxcompact._primitives._column_rules import (
    bind_columns,
    define_column_primitive,
    from_operands,
)


def scatter(words: Array, ends: Array, columns: Sequence[Column], size: int) -> list[Array]:
    """Each column's rows at the first `size` set bits of `words`, padded with its fill.

    Only the last column may be one of row numbers.
    """
    return bind_columns(scatter_p, words, ends, columns, size=size)


def expand(words: Array, ends: Array, columns: Sequence[Column], size: int) -> list[Array]:
    """Each column's k-th row at the k-th set bit of `size`, and its fill elsewhere."""
    return bind_columns(expand_p, words, ends, columns, size=size)


def _transpose(
    inverse: core.Primitive,
    filled: Callable[..., Array],
    cotangents: Sequence[Any],
    *operands: Any,
    size: int,
    **params: Any,
) -> list[Any]:
    """`filled` says which results took the fill."""
    words, ends, columns = from_operands(operands)
    axis = words.ndim - 1
    reached = [k for k, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    rows = {k: _aval(columns[k].values).shape[axis] for k in reached}

    # Columns of one length go back together.
    to_values: dict[int, Array] = {}
    for length in dict.fromkeys(rows.values()):
        group = [k for k in reached if rows[k] == length and _is_linear(columns[k].values)]
        back = [Column(cotangents[k], ad.zeros_like_aval(_aval(columns[k].fill))) for k in group]
        moved = bind_columns(inverse, words, ends, back, size=length, **params)
        to_values.update(zip(group, moved, strict=True))

    to_fills = {}
    for k in (k for k in reached if _is_linear(columns[k].fill)):
        where = filled(words, ends, rows[k], size=size, **params)
        where = lax.expand_dims(where, range(axis + 1, cotangents[k].ndim))
        to_fills[k] = jnp.where(where, cotangents[k], 0).sum(axis, dtype=cotangents[k].dtype)

    results: list[Any] = [None, None]
    for k, column in enumerate(columns):
        results += [to_values.get(k), to_fills.get(k)][column.values is None :]
    return results


def _is_linear(x: Any) -> bool:
    return ad.is_undefined_primal(x)


def _aval(x: Any) -> Any:
    return x.aval if _is_linear(x) else jax.typeof(x)


def _filled_by_scatter(words: Array, ends: Array, rows: int, *, size: int, **_: Any) -> Array:
    slots = lax.expand_dims(lax.iota(ends.dtype, size), range(ends.ndim - 1))
    return slots >= ends[..., -1:]


def _filled_by_expand(words: Array, ends: Array, rows: int, **params: Any) -> Array:
    no = jnp.zeros_like(ends[..., :1], bool)  # Made from `ends`, to keep the batch's sharding.
    probe = Column(jnp.repeat(no, rows, axis=-1), ~no[..., 0])
    return bind_columns(expand_p, words, ends, [probe], **params)[0]


scatter_p = define_column_primitive("scatter")
expand_p = define_column_primitive("expand")
ad.primitive_transposes[scatter_p] = functools.partial(_transpose, expand_p, _filled_by_scatter)
ad.primitive_transposes[expand_p] = functools.partial(_transpose, scatter_p, _filled_by_expand)
