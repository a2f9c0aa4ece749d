"""Scatter, a compaction's third primitive, and expand, which is its inverse and its transpose.

The JAX rules that the two share are in `columns.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._compaction.columns import (
    Column,
    ColumnCall,
    MaskAxis,
    OperandLayout,
    Operands,
    bind_columns,
    define_column_primitive,
)
from jaxcompact._compaction.gathering import (
    columns_to_gather,
    scatter_by_index,
    searching_once,
    take_rows,
)
from jaxcompact._compaction.tile_count import WORD, Counted
from jaxcompact._core.broadcasts import over_batch
from jaxcompact._core.histogram import count_each
from jaxcompact._core.jax_compat import ad
from jaxcompact._core.plans import Decomposition, Plan
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.types import at_least_float32
from jaxcompact._scans.block_scan import prefix_sum


@dataclasses.dataclass(frozen=True)
class Scatter(ColumnCall):
    """Each result holds the column's selected rows, padded with its fill."""

    def portable_plan(self) -> Plan["Scatter"]:
        return searching_once(Plan(_scatter_portably, "XLA's scatter and gather"), self)


@dataclasses.dataclass(frozen=True)
class Coordinates(ColumnCall):
    """A scatter in which each result holds the hits' coordinates along one axis of the mask."""

    def portable_plan(self) -> Plan["Coordinates"]:
        return Decomposition(_scatter_and_unravel, "flat indices, unravelled by division")


@dataclasses.dataclass(frozen=True)
class OnlyTotal(ColumnCall):
    """A scatter whose only used result is the number of set flags."""

    def portable_plan(self) -> Plan["OnlyTotal"]:
        return Plan(lambda call: [call.counted.total], "only the count of hits")


@dataclasses.dataclass(frozen=True)
class Expand(ColumnCall):
    """Each result holds the column's k-th row at the k-th set flag, and its fill elsewhere."""

    def portable_plan(self) -> Plan["Expand"]:
        return searching_once(Plan(_expand_portably, "XLA's gather"), self)


def scatter(
    counted: Counted,
    columns: Sequence[Column],
    size: int,
    with_total: bool = False,
    is_transposed: bool = False,
    mask_axes: tuple[MaskAxis, ...] = (),
) -> list[Array]:
    """Each column's rows at the first `size` hits, padded with its fill, then any hit count.

    Only the last column may have `values=None`, which asks for the hits' indices. With `mask_axes`,
    no column has values, and each result holds the hits' coordinates along one axis of the mask.
    """
    params = {"size": size, "copied_axes": (), "is_transposed": is_transposed}
    params["moves_tested"] = counted.flags is not None and counted.flags.is_moved
    return bind_columns(scatter_p, counted, columns, with_total, mask_axes, **params)


def expand(counted: Counted, columns: Sequence[Column], size: int) -> list[Array]:
    """Arrays of `size` rows, with a column's k-th row at the k-th hit and its fill elsewhere."""
    return bind_columns(expand_p, counted, columns, size=size, copied_axes=(), is_transposed=False)


def via_flat_indices(
    find: Callable[[list[Column]], list[Array]],
    columns: Sequence[Column],
    mask_axes: Sequence[MaskAxis],
) -> list[Array]:
    """Unravels the flat indices that `find` scatters into coordinates. Passes on any hit count."""
    dtype, unsigned = columns[0].fill.dtype, f"uint{8 * columns[0].fill.dtype.itemsize}"
    flat, *total = find([Column(None, jnp.full((1,) * columns[0].fill.ndim, -1, dtype))])

    def coordinates(column: Column, axis: MaskAxis) -> Array:
        index = lax.div(flat.astype(unsigned), jnp.asarray(axis.stride, unsigned))
        index = index if axis.length is None else lax.rem(index, jnp.asarray(axis.length, unsigned))
        return jnp.where(flat < 0, column.fill[..., None], index.astype(dtype))

    return [*map(coordinates, columns, mask_axes), *total]


def _scatter_and_unravel(call: Coordinates) -> list[Array]:
    params: Any = {"size": call.size, "copied_axes": call.copied_axes, "is_transposed": False}
    find = lambda flat: bind_columns(scatter_p, call.counted, flat, call.with_total, **params)
    return via_flat_indices(find, call.columns, call.mask_axes)


def _scatter_portably(call: Scatter) -> list[Array]:
    """Finds the set bits by scattering once per word, not once per element."""
    words, ends, _ = call.counted
    find = over_batch(functools.partial(_find_in_row, size=call.size), words.ndim - 1)
    return scatter_by_index(functools.partial(find, words, ends), call)


def _find_in_row(words: Array, ends: Array, fill: Array, size: int) -> Array:
    dtype = ends.dtype
    word_ends = prefix_sum(lax.population_count(words).astype(dtype))
    # Find the word that holds each output slot's hit: the first word whose running count exceeds
    # the slot. That word's index is the prefix sum of a histogram of the running counts. The
    # histogram has one extra bin, so that a symbolic length is never 0, and so that XLA doesn't
    # share its zeros with a zero fill, which would cost a copy.
    closings = count_each(word_ends, size + 1)
    owner = prefix_sum(closings)[:size]
    take = lambda x: x.at[owner].get(mode="clip", wrap_negative_indices=False)
    slot = lax.iota(dtype, size)
    bit = nth_highest_bit(take(words), (take(word_ends) - slot).astype(jnp.uint32))
    return jnp.where(slot < ends[-1], WORD * owner + bit.astype(dtype), fill)


def nth_highest_bit(word: Array, n: Array) -> Array:
    """The position of the n-th set bit from the top, counting from 1."""
    position = jnp.zeros_like(word)
    for width in (16, 8, 4, 2, 1):  # Binary search for the bit's position in the 32-bit word.
        higher = position + width
        position = jnp.where(lax.population_count(word >> higher) >= n, higher, position)
    return position


def _expand_portably(call: Expand) -> list[Array]:
    """Each output position computes its rank among the hits, and gathers the row of that rank."""
    words, ends, _ = call.counted
    axis, dtype = words.ndim - 1, ends.dtype
    word_ends = prefix_sum(lax.population_count(words).astype(dtype))
    shape = (*words.shape, WORD)
    from_here = words[..., None] >> lax.broadcasted_iota(jnp.uint32, shape, axis + 1)
    ranks = word_ends[..., None] - lax.population_count(from_here).astype(dtype)
    flatten = lambda x: x.reshape(*words.shape[:-1], words.shape[-1] * WORD)[..., : call.size]
    ranks, selected = flatten(ranks), flatten((from_here & 1) == 1)
    columns = columns_to_gather(call)
    return [take_rows(c, ranks, selected & (ranks < c.rows(axis))) for c in columns]


def _scatter_call(*arrays: Array, layout: OperandLayout, **params: Any) -> ColumnCall:
    operands = Operands.from_list(layout, arrays)
    params |= {"with_total": operands.with_total, "mask_axes": operands.mask_axes}
    kind = Coordinates if operands.mask_axes else Scatter if operands.columns else OnlyTotal
    return kind(operands.counted, operands.columns, **params)


def _expand_call(*arrays: Array, layout: OperandLayout, **params: Any) -> Expand:
    operands = Operands.from_list(layout, arrays)
    return Expand(operands.counted, operands.columns, **params)


def _transpose(
    inverse: PlannedPrimitive,
    filled: Callable[..., Array],
    cotangents: Sequence[Any],
    *arrays: Any,
    layout: OperandLayout,
    size: int,
    **params: Any,
) -> list[Any]:
    """Transposes scatter or expand. `filled` returns which rows of a result hold the fill."""
    operands = Operands.from_list(layout, arrays)
    counted, columns, axis = operands.counted, operands.columns, operands.words.ndim - 1
    reached = [k for k in range(len(columns)) if not isinstance(cotangents[k], ad.Zero)]
    rows = {k: _aval(columns[k].values).shape[axis] for k in reached}

    # Bind `inverse` once for each group of columns that have the same number of rows.
    to_values: dict[int, Array] = {}
    for length in dict.fromkeys(rows.values()):
        group = [k for k in reached if rows[k] == length and _is_linear(columns[k].values)]
        back = [Column(cotangents[k], ad.zeros_like_aval(_aval(columns[k].fill))) for k in group]
        moved = bind_columns(inverse, counted, back, size=length, **params)
        to_values.update(zip(group, moved, strict=True))

    results: list[Any] = [None, None, *(None for _ in operands.flags)]  # The mask has no cotangent.
    for k, column in enumerate(columns):
        if column.values is not None:
            results.append(to_values.get(k))
        if k in rows and _is_linear(column.fill):
            where = filled(counted, rows[k], size=size, **params)
            results.append(_sum_for_fill(cotangents[k], where, _aval(column.fill)))
        else:
            results.append(None)
    return results


def _sum_for_fill(cotangent: Array, filled: Array, fill: Any) -> Array:
    """Sums the cotangent over the `filled` rows, and over the fill's broadcast batch axes."""
    axis = filled.ndim - 1
    filled = lax.expand_dims(filled, range(axis + 1, cotangent.ndim))
    summed = [*(a for a in range(axis) if fill.shape[a] == 1), axis]
    sums = jnp.where(filled, cotangent, 0).sum(summed, at_least_float32(fill.dtype), keepdims=True)
    return sums.squeeze(axis).astype(fill.dtype)


def _is_linear(x: Any) -> bool:
    return ad.is_undefined_primal(x)


def _aval(x: Any) -> Any:
    return x.aval if _is_linear(x) else jax.typeof(x)


def _filled_by_scatter(counted: Counted, rows: int, *, size: int, **_: Any) -> Array:
    ends = counted.ends
    slots = lax.expand_dims(lax.iota(ends.dtype, size), range(ends.ndim - 1))
    return slots >= ends[..., -1:]


def _filled_by_expand(counted: Counted, rows: int, **params: Any) -> Array:
    """Finds the filled positions by expanding rows of False with a fill of True."""
    no = jnp.zeros_like(counted.ends[..., :1], bool)  # zeros_like keeps the batch's sharding.
    probe = Column(jnp.repeat(no, rows, axis=-1), ~no[..., 0])
    return bind_columns(expand_p, counted, [probe], **params)[0]


scatter_p = define_column_primitive("scatter", _scatter_call, expands=False)
expand_p = define_column_primitive("expand", _expand_call, expands=True)
ad.primitive_transposes[scatter_p] = functools.partial(_transpose, expand_p, _filled_by_scatter)
ad.primitive_transposes[expand_p] = functools.partial(_transpose, scatter_p, _filled_by_expand)
