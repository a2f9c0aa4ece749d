"""A counted mask, which every compaction starts from, and moving arrays by one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._arguments import is_key
from jaxcompact._backends.layout import Column
from jaxcompact._leaves import Leaf
from jaxcompact._primitives import broadcast_sharded, mesh_of, scan_counts, tile_count


class Selection(NamedTuple):
    """A counted mask, in the form that `_backends.layout` describes."""

    words: Array
    ends: Array
    total: Array


@jax.jit
def select(mask: Array) -> Selection:
    """Counts the nonzero elements of `mask`, taken in row-major order."""
    flags = jnp.ravel(mask if mask.dtype == jnp.bool_ else mask != 0)
    if flags.size == 0:  # One false flag spares every backend the empty case.
        flags = jnp.pad(flags, (0, 1))
    words, counts = tile_count(flags)
    ends = scan_counts(counts)
    return Selection(words, ends, lax.index_in_dim(ends, ends.shape[0] - 1, keepdims=False))


def move_leaves(
    move: Callable[[Array, Array, Sequence[Column], int], list[Array]],
    selection: Selection,
    leaves: Sequence[Leaf],
    size: int,
    index_fill: Array | None = None,
) -> list[Array]:
    """Scatters or expands leaves along their first axis. With `index_fill`, indices come last."""
    columns = [_to_column(*leaf) for leaf in leaves]
    if index_fill is not None:
        columns.append(Column(None, index_fill))
    moved = move(selection.words, selection.ends, columns, size)
    for k, (values, _) in enumerate(leaves):
        if is_key(values):
            moved[k] = jax.random.wrap_key_data(moved[k], impl=jax.random.key_impl(values))
    return moved


def _to_column(values: Array, fill: Array | None) -> Column:
    if is_key(values):
        values = jax.random.key_data(values)
        fill = None if fill is None else jax.random.key_data(fill)
    fill = jnp.zeros((), values.dtype) if fill is None else fill.astype(values.dtype)
    mesh, spec = mesh_of([jax.typeof(values), jax.typeof(fill)]), jax.typeof(values).sharding.spec
    return Column(values, broadcast_sharded(fill, values.shape[1:], mesh, spec[1:]))
