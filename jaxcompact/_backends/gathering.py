"""Moves columns by gathering, once a backend has found each result's source row."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.calls import Scatter
from jaxcompact._backends.masks import Column
from jaxcompact._core.bits import as_bits
from jaxcompact._core.types import view

Returned = TypeVar("Returned")


def over_batch(fn: Callable[..., Returned], batch_axes: int) -> Callable[..., Returned]:
    """Nests vmaps, which keep the batch axes apart for XLA to partition. A reshape would not."""
    for _ in range(batch_axes):
        fn = jax.vmap(fn)
    return fn


def scatter_by_index(find: Callable[[Array], Array], call: Scatter) -> list[Array]:
    """Runs a scatter as gathers. `find(fill)` returns the hits' indices, padded with `fill`."""
    counted, columns, ends = call.counted, call.columns, call.counted.ends
    fills = [column.fills(counted.batch) for column in columns if column.values is None]
    indices = find(fills[0] if fills else jnp.zeros_like(ends[..., 0]))
    is_valid = lax.broadcasted_iota(ends.dtype, indices.shape, indices.ndim - 1) < ends[..., -1:]
    moved = [indices if c.values is None else take_rows(c, indices, is_valid) for c in columns]
    return [*moved, counted.total] if call.with_total else moved


@jax.jit  # Under jit, leaves of the same type share one trace.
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
