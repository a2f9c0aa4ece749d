"""Moves columns by gathering, for the plans that first find each result's source row."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._compaction.columns import Column, ColumnCall
from jaxcompact._compaction.tile_count import Counted
from jaxcompact._core.broadcasts import over_batch
from jaxcompact._core.plans import Plan
from jaxcompact._core.types import as_bits, view

SomeColumnCall = TypeVar("SomeColumnCall", bound=ColumnCall)


def scatter_by_index(find: Callable[[Array], Array], call: ColumnCall) -> list[Array]:
    """Runs a scatter as gathers. `find(fill)` returns the hits' indices, padded with `fill`."""
    counted, columns, ends = call.counted, columns_to_gather(call), call.counted.ends
    fills = [column.fills(counted.batch) for column in columns if column.values is None]
    indices = find(fills[0] if fills else jnp.zeros_like(ends[..., 0]))
    is_valid = lax.broadcasted_iota(ends.dtype, indices.shape, indices.ndim - 1) < ends[..., -1:]
    moved = [indices if c.values is None else take_rows(c, indices, is_valid) for c in columns]
    return [*moved, counted.total] if call.with_total else moved


def columns_to_gather(call: ColumnCall) -> Sequence[Column]:
    if not call.should_store_values:
        return call.columns
    return [c._replace(values=lax.optimization_barrier(c.values)) for c in call.columns]


@jax.jit  # jit lets columns of the same shape and dtype share one trace.
def take_rows(column: Column, sources: Array, is_valid: Array) -> Array:
    """The column's rows at `sources` where `is_valid`, and its fill elsewhere."""

    def take(values: Array, fill: Array, sources: Array, is_valid: Array) -> Array:
        padding = jnp.broadcast_to(fill, (*sources.shape, *fill.shape))
        if values.shape[0] == 0:
            return padding
        rows = values.at[sources].get(mode="clip", wrap_negative_indices=False)
        return lax.select(lax.broadcast_in_dim(is_valid, rows.shape, (0,)), rows, padding)

    assert column.values is not None
    rows = over_batch(take, sources.ndim - 1)(
        *map(as_bits, (column.values, column.fills(sources.shape[:-1]))), sources, is_valid
    )
    return view(rows, column.fill.dtype)


def distinct_masks(call: ColumnCall) -> int:
    """The number of masks in the batch, not counting the copies that vmap made of one mask."""
    batch = enumerate(call.counted.batch)
    return math.prod(length for axis, length in batch if axis not in call.copied_axes)


def searching_once(plan: Plan[SomeColumnCall], call: SomeColumnCall) -> Plan[SomeColumnCall]:
    """Wraps `plan` so that it finds the hits only once if the whole batch shares one mask.

    This helps plans that find indices and then gather. A kernel that moves the values itself is
    bound by memory, so it would gain nothing.
    """
    if not call.copied_axes or 0 in call.counted.words.shape:
        return plan
    run = functools.partial(_move_by_one_copy, plan.run)
    return Plan(run, f"{plan.form}, one search for the batch", plan.misses)


def _move_by_one_copy(
    move: Callable[[SomeColumnCall], list[Array]], call: SomeColumnCall
) -> list[Array]:
    batch = call.counted.batch
    first_copy = tuple(0 if axis in call.copied_axes else slice(None) for axis in range(len(batch)))
    mask = Counted(call.counted.words[first_copy], call.counted.ends[first_copy])

    def move_by_mask(columns: list[Column]) -> list[Array]:
        return move(dataclasses.replace(call, counted=mask, columns=columns, copied_axes=()))

    def move_one_member(columns: list[Column]) -> list[Array]:
        *others, last = columns
        if last.values is not None:
            return move_by_mask(columns)
        # A batched fill would make vmap repeat the search, so pad with -1 and fill afterwards.
        moved = move_by_mask([*others, Column(None, jnp.full_like(mask.total, -1))])
        rows = moved[len(others)]
        moved[len(others)] = jnp.where(rows < 0, last.fill[..., None], rows)
        return moved

    move_all = move_one_member
    for axis in sorted(call.copied_axes):
        move_all = jax.vmap(move_all, axis, axis)
    return move_all([Column(column.values, column.fills(batch)) for column in call.columns])
