"""Moves columns by a sharded mask. Only totals and the selected rows pass between devices.

On an auto mesh each step learns for itself that the mask is sharded. Tile count then replicates its
words. A scatter or an expand counts its own shard again, and if nothing reads those words, XLA
drops them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._compaction.columns import Column, ColumnCall, MaskAxis
from jaxcompact._compaction.scatter import (
    Coordinates,
    Expand,
    expand,
    expand_p,
    scatter,
    scatter_p,
    via_flat_indices,
)
from jaxcompact._compaction.tile_count import (
    WORD,
    Counted,
    Flags,
    TileCount,
    count_flags,
    count_separately,
    count_tiles,
    tile_count_p,
)
from jaxcompact._core.broadcasts import over_batch
from jaxcompact._core.jax_compat import (
    ShapedArray,
    ad,
    core,
    mlir,
    register_batching,
    register_jet,
    xla,
)
from jaxcompact._core.shards import Exchange, OwnShard, Shards
from jaxcompact._core.types import (
    broadcast_sharded,
    ceil_div,
    index_dtype,
    spec_of,
    view,
    without_axis,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedSelection:
    """A sharded mask, with each shard counted on its own device."""

    of_each_shard: Counted  # a batch of shards
    counts: Array  # each shard's total, replicated
    shards: Shards = dataclasses.field(metadata={"static": True})
    shard_length: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, flags: Flags, shards: Shards) -> "ShardedSelection":
        with shards.on_mesh():
            x = shards.cut(flags.x)
            # Count separately, since all the counts are needed before any shard's offset is known.
            of_each_shard = count_separately(
                Flags(x, tuple(s[None] for s in flags.scalars), flags.test)
            )
            return cls(of_each_shard, shards.gather(of_each_shard.total), shards, x.shape[1])

    @property
    def length(self) -> int:
        return self.shards.count * self.shard_length

    @property
    def total(self) -> Array:
        return self.counts.sum(dtype=self.counts.dtype)

    def scatter(
        self, columns: Sequence[Column], size: int, with_total: bool, is_transposed: bool
    ) -> list[Array]:
        """Shifts each shard's rows to its output offset, among zeros, and merges the shards."""
        with self.shards.on_mesh():
            own = self._scatter_each_shard(columns, size, is_transposed)
            among_zeros = [
                Column(rows, jnp.zeros_like(column.fill)[None])
                for rows, column in zip(own, columns, strict=True)
            ]
            merged = list(map(self._merge, expand(self._from_offset(size), among_zeros, size)))
            return [*merged, self.total] if with_total else merged

    def coordinates(
        self, columns: Sequence[Column], size: int, with_total: bool, axes: tuple[MaskAxis, ...]
    ) -> list[Array]:
        find = lambda flat: self.scatter(flat, size, with_total, is_transposed=False)
        return via_flat_indices(find, columns, axes)

    def _merge(self, rows: Array) -> Array:
        if isinstance(self.shards, OwnShard):
            return _sum_bits(rows[0], self.shards.add_up)
        return merge(rows)

    def _scatter_each_shard(
        self, columns: Sequence[Column], size: int, is_transposed: bool
    ) -> list[Array]:
        """Only the last shard pads with the fill, as the shards are to be added up."""

        def fill_or_zeros(fill: Array) -> Array:
            fills, zeros = map(self.shards.copies, (fill, jnp.zeros_like(fill)))
            return self.shards.pick(self.shards.count - 1, fills, zeros)

        def of_shard(values: Array | None, fill: Array) -> Column:
            if values is None:
                return Column(None, jnp.full(1, -1, fill.dtype))
            return Column(self.shards.cut(values), fill_or_zeros(fill))

        of_shards = [of_shard(*column) for column in columns]
        own = scatter(self.of_each_shard, of_shards, size, is_transposed=is_transposed)
        if columns and columns[-1].values is None:  # A shard numbers its rows from 0.
            rows, numbers = own[-1], self.shards.numbers(self.counts.dtype)
            indices = rows + self.shard_length * numbers[:, None]
            own[-1] = jnp.where(rows < 0, fill_or_zeros(columns[-1].fill)[:, None], indices)
        return own

    def expand(self, columns: Sequence[Column]) -> list[Array]:
        """Each shard cuts its own rows out of the replicated ones, and expands those."""

        def own_rows(column: Column) -> Column:
            assert column.values is not None
            rows, fill = column.rows(0), column.fill[None]
            whole = [Column(self.shards.copies(column.values), fill)]
            (mine,) = scatter(self._from_offset(rows), whole, min(rows, self.shard_length))
            return Column(mine, fill)

        with self.shards.on_mesh():
            expanded = expand(self.of_each_shard, list(map(own_rows, columns)), self.shard_length)
            return list(map(self.shards.join, expanded))

    def _from_offset(self, slots: int) -> Counted:
        """For each shard, a mask of the output slots from the shard's offset on."""
        earlier = lax.iota(jnp.int32, self.shards.count)[None] < self.shards.numbers()[:, None]
        offsets = jnp.where(earlier, self.counts[None], 0).sum(1, self.counts.dtype, keepdims=True)
        return count_flags(Flags(lax.iota(offsets.dtype, slots)[None] >= offsets))


def merge(shards: Array) -> Array:
    """Sums over a first axis of shards, of which at most one is nonzero at each index.

    A float sum would lose the sign of -0.0, NaN payloads and subnormals, and a sum of bits can't be
    differentiated. As a primitive it is both exact and linear.
    """
    return merge_p.bind(shards)


def _sum_bits(x: Array, add_up: Callable[[Array], Array]) -> Array:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(_sum_bits(x.real, add_up), _sum_bits(x.imag, add_up))
    if x.dtype == jnp.bool_:
        return _sum_bits(x.astype(jnp.uint8), add_up) != 0
    bits = view(x, f"uint{jax.dtypes.itemsize_bits(x.dtype)}")
    whole_bytes = bits.astype(f"uint{8 * x.dtype.itemsize}")
    return view(add_up(whole_bytes).astype(bits.dtype), x.dtype)


def _lower(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    with jax.enable_x64(True):
        over_shards = functools.partial(_sum_bits, add_up=lambda bits: lax.reduce_sum(bits, (0,)))
        return mlir.lower_fun(over_shards, multiple_results=False)(ctx, x)


def _transpose(cotangent: Array, x: Any) -> list[Array]:
    aval: ShapedArray = x.aval
    return [broadcast_sharded(cotangent, aval.shape, aval.sharding.mesh, spec_of(aval))]


def _batch(operands: Sequence[Array], dims: Sequence[int]) -> tuple[Array, int]:
    return merge(jnp.moveaxis(operands[0], dims[0], 1)), 0


merge_p = core.Primitive("jaxcompact_merge")
merge_p.def_impl(functools.partial(xla.apply_primitive, merge_p))
merge_p.def_abstract_eval(lambda x: without_axis(x, 0))
mlir.register_lowering(merge_p, _lower)
ad.deflinear2(merge_p, _transpose)
register_batching(merge_p, _batch)
register_jet(merge_p, lambda primals, series: (merge(*primals), list(map(merge, *series))))


def _plan_tile_count(call: TileCount, shards: int) -> Exchange:
    return functools.partial(_count_own_shard, call.flags.x.shape[-1])


def _count_own_shard(length: int, shard: OwnShard, call: TileCount) -> list[Array]:
    """Gathers the packed words, or the flags if a word would span two shards."""
    flags, axis = call.flags, call.flags.x.ndim - 1
    if length % (shard.count * WORD):
        whole = shard.gather(flags.as_bytes(), axis)[..., :length]
        return tile_count_p.apply(whole, test=None, dtype=call.dtype)
    own, _ = tile_count_p.apply(flags.x, *flags.scalars, test=flags.test, dtype=call.dtype)
    words = shard.gather(own, axis)
    return [words, count_tiles(words, call)]


def _plan_move(call: ColumnCall, shards: int) -> Exchange | None:
    lengths = _lengths_of_mask(call)
    if len(lengths) != 1:
        return None
    exchange = functools.partial(_move_own_shard, length := min(lengths))
    if isinstance(call, Expand):
        return exchange
    # An all-reduce moves each byte of the results twice, and a gather each of the inputs' once.
    row_bytes = lambda fill: math.prod(fill.shape[len(call.counted.batch) :]) * fill.dtype.itemsize
    of_results = call.size * sum(row_bytes(fill) for _, fill in call.columns)
    of_values = length * sum(row_bytes(fill) for x, fill in call.columns if x is not None)
    return exchange if 2 * of_results < of_values + length / 8 else None


def _lengths_of_mask(call: ColumnCall) -> set[int]:
    """What the arrays along the mask's axis say of its length. The words don't tell it exactly."""
    flags, axis = call.counted.flags, len(call.counted.batch)
    values = (column.rows(axis) for column in call.columns if column.values is not None)
    lengths = {call.size} if isinstance(call, Expand) else set(values)
    return lengths | {flags.x.shape[-1]} if flags else lengths


def _move_own_shard(length: int, shard: OwnShard, call: ColumnCall) -> list[Array]:
    """`length` is that of the whole mask."""
    (words, ends, flags), batch = call.counted, call.counted.batch

    def of_member(flags: Flags, columns: Sequence[Column]) -> list[Array]:
        selection = ShardedSelection.of(flags, shard)
        if isinstance(call, Expand):
            return selection.expand(columns)
        if isinstance(call, Coordinates):
            return selection.coordinates(columns, call.size, call.with_total, call.mask_axes)
        return selection.scatter(columns, call.size, call.with_total, call.is_transposed)

    with jax.enable_x64(ends.dtype == np.int64):  # The counts' dtype follows this setting.
        # A predicate might select the zeros that pad uneven shards.
        if flags is None or (flags.test and length % shard.count):
            flags = _own_flags(shard, words, ceil_div(length, shard.count))
        scalars = tuple(jnp.broadcast_to(scalar, batch) for scalar in flags.scalars)
        columns = [Column(column.values, column.fills(batch)) for column in call.columns]
        return over_batch(of_member, len(batch))(Flags(flags.x, scalars, flags.test), columns)


def _own_flags(shard: OwnShard, words: Array, length: int) -> Flags:
    """Unpacks this device's `length` flags from the words of the whole mask."""
    places = lax.broadcasted_iota(np.uint32, (*words.shape, WORD), words.ndim)
    start = shard.numbers(index_dtype())[0] * length
    bits = ((words[..., None] >> places) & 1).astype(bool).reshape(*words.shape[:-1], -1)
    bits = jnp.pad(bits, [(0, 0)] * (words.ndim - 1) + [(0, shard.count)])  # for uneven shards
    return Flags(lax.dynamic_slice_in_dim(bits, start, length, words.ndim - 1))


tile_count_p.plan_exchange = _plan_tile_count
scatter_p.plan_exchange = expand_p.plan_exchange = _plan_move
