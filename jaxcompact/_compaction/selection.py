"""What every compaction function does: count a mask into a `Selection`, and move arrays by it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._compaction.columns import Column, MaskAxis
from jaxcompact._compaction.scatter import expand, scatter
from jaxcompact._compaction.sharded import ShardedSelection
from jaxcompact._compaction.tile_count import Counted, Flags, count_flags, count_separately
from jaxcompact._core.exact import copy_exactly
from jaxcompact._core.shards import Shards, replicated
from jaxcompact._core.types import broadcast_sharded, index_dtype, is_key, mesh_of
from jaxcompact._operators.program import Program, Step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeSelection:
    """A counted mask that is not sharded. `ShardedSelection` has the same methods."""

    counted: Counted
    length: int = dataclasses.field(metadata={"static": True})

    @property
    def total(self) -> Array:
        return self.counted.total

    def scatter(
        self,
        columns: Sequence[Column],
        size: int,
        with_total: bool,
        is_transposed: bool = False,
        mask_axes: tuple[MaskAxis, ...] = (),
    ) -> list[Array]:
        return scatter(self.counted, columns, size, with_total, is_transposed, mask_axes)

    def expand(self, columns: Sequence[Column]) -> list[Array]:
        return expand(self.counted, columns, self.length)


Selection = WholeSelection | ShardedSelection
Fills = Sequence[Array | None] | None  # a fill for each column, where None means zeros


def row_bytes_of(leaves: Sequence[Array], leading_axes: int) -> int:
    return sum(math.prod(x.shape[leading_axes:]) * x.dtype.itemsize for x in leaves)


def tested_array(mask: Array | Flags) -> Array:
    return mask.x if isinstance(mask, Flags) else mask


def find_shards(mask: Array | Flags, values: Sequence[Array] = (), axis: int = 0) -> Shards | None:
    """The shards of the mask's first axis, or else of `axis` of `values`. None if unsharded.

    The argument checks have made sure that all the sharded arrays agree.
    """
    return Shards.of(0, tested_array(mask)) or Shards.of(axis, *values)


def count_selected(
    mask: Array | Flags | Selection,
    values: Sequence[Array] = (),
    axis: int = 0,
    length: int | None = None,
    separately: bool = False,
) -> Selection:
    """Counts the flattened mask, unless it is a `Selection` already. Call this under jit.

    The mask is cut or padded to `length`, if given, and sharded as `values` are along `axis`.
    """
    if isinstance(mask, Selection):
        return mask
    shards = find_shards(mask, values, axis)
    if not isinstance(mask, Flags):
        mask = _nonzero_elements(mask if length is None else _resized(mask, length))
    scalars = tuple(x.reshape(()) for x in mask.scalars)
    flags = dataclasses.replace(mask, x=jnp.ravel(mask.x), scalars=scalars)
    if shards:
        return ShardedSelection.of(flags, shards)
    counted = count_separately(flags) if separately else count_flags(flags)
    return WholeSelection(counted, flags.x.size)


def _resized(mask: Array, length: int) -> Array:
    if mask.size == length:
        return mask
    return lax.pad(jnp.ravel(mask), jnp.zeros((), mask.dtype), [(0, length - mask.size, 0)])


def _nonzero_elements(x: Array) -> Flags:
    if x.dtype in (jnp.bool_, jnp.int8, jnp.uint8):
        return Flags(x)
    zero = Step(x.dtype, constant=np.zeros((), x.dtype).tobytes())
    differs = Step(np.dtype(bool), lax.ne_p, inputs=(0, 1))
    return Flags(x, (), Program(arguments=(x.dtype,), steps=(zero, differs), results=(2,)))


class Scattered(NamedTuple):
    values: list[Array]
    indices: Array | None
    total: Array | None


def scatter_selected(
    selection: Selection,
    values: Sequence[Array],
    fills: Fills,
    size: int,
    index_fill: Array | int | None = None,
    with_total: bool = False,
    is_transposed: bool = False,
) -> Scattered:
    """The selected rows, their indices if `index_fill` is given, and the total if `with_total`."""
    columns = _to_columns(values, fills)
    if index_fill is not None:
        columns.append(Column(None, jnp.asarray(index_fill, index_dtype())))
    moved = selection.scatter(columns, size, with_total, is_transposed)
    total = moved.pop() if with_total else None
    indices = None if index_fill is None else moved.pop()
    return Scattered(_with_keys(moved, values), indices, total)


def expand_selected(
    selection: Selection, values: Sequence[Array], fills: Sequence[Array | None]
) -> list[Array]:
    """Expands `values` by the mask. Any device may need any row, so rows are replicated first."""
    columns = _to_columns([replicated(x, 0) for x in values], fills)
    return _with_keys(selection.expand(columns), values)


def _to_columns(values: Sequence[Array], fills: Fills) -> list[Column]:
    return [_to_column(x, None if fills is None else fills[k]) for k, x in enumerate(values)]


def _to_column(values: Array, fill: Array | None) -> Column:
    if is_key(values):
        values = jax.random.key_data(values)
        fill = None if fill is None else jax.random.key_data(fill)
    fill = jnp.zeros((), values.dtype) if fill is None else fill.astype(values.dtype)
    mesh, spec = mesh_of([jax.typeof(values), jax.typeof(fill)]), jax.typeof(values).sharding.spec
    to_row = functools.partial(broadcast_sharded, shape=values.shape[1:], mesh=mesh, spec=spec[1:])
    return Column(values, copy_exactly(to_row, fill) if values.ndim > 1 else to_row(fill))


def _with_keys(moved: Sequence[Array], values: Sequence[Array]) -> list[Array]:
    """PRNG keys are moved as their data, and become keys again here."""
    return [
        jax.random.wrap_key_data(rows, impl=jax.random.key_impl(x)) if is_key(x) else rows
        for rows, x in zip(moved, values, strict=True)
    ]
