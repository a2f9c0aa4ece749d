"""Moves columns by a sharded mask. Only hit counts and the selected rows pass between devices.

On an auto mesh, each primitive learns separately from XLA's partitioner that the mask is sharded.
Tile count then all-gathers its words. Scatter and expand count their own shard again if they have
the flags, and XLA drops the all-gather if nothing else reads the words.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._compaction import tile_count
from jaxcompact._compaction.columns import Column, ColumnCall, MaskAxis
from jaxcompact._compaction.scatter import (
    Expand,
    expand,
    expand_p,
    scatter,
    scatter_p,
    via_flat_indices,
)
from jaxcompact._compaction.tile_count import WORD, Counted, Flags, TileCount
from jaxcompact._core.broadcasts import over_batch
from jaxcompact._core.shards import Exchange, OwnShard, Shards
from jaxcompact._core.types import ceil_div, index_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedSelection:
    """A sharded mask, with each shard counted on its own device."""

    of_each_shard: Counted  # the counted masks, with one batch axis that runs over the shards
    counts: Array  # each shard's total, replicated
    shards: Shards = dataclasses.field(metadata={"static": True})
    shard_length: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, flags: Flags, shards: Shards) -> "ShardedSelection":
        with shards.on_mesh():
            x = shards.cut(flags.x)
            # Count in a call of its own, not fused into the scatter, since a shard's output offset
            # depends on the other shards' counts.
            of_each_shard = tile_count.count_separately(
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
        self,
        columns: Sequence[Column],
        size: int,
        with_total: bool,
        is_transposed: bool = False,
        mask_axes: tuple[MaskAxis, ...] = (),
    ) -> list[Array]:
        """Shifts each shard's rows to its output offset, among zeros, and merges the shards."""
        if mask_axes:
            find = lambda flat: self.scatter(flat, size, with_total)
            return via_flat_indices(find, columns, mask_axes)
        with self.shards.on_mesh():
            own = self._scatter_each_shard(columns, size, is_transposed)
            among_zeros = [
                Column(rows, jnp.zeros_like(column.fill)[None])
                for rows, column in zip(own, columns, strict=True)
            ]
            shifted = expand(self._from_offset(size), among_zeros, size)
            merged = list(map(self.shards.merge, shifted))
            return [*merged, self.total] if with_total else merged

    def _scatter_each_shard(
        self, columns: Sequence[Column], size: int, is_transposed: bool
    ) -> list[Array]:
        """Compacts each shard. The results get summed, so all but the last are padded with 0."""

        def fill_or_zeros(fill: Array) -> Array:
            fills, zeros = map(self.shards.copies, (fill, jnp.zeros_like(fill)))
            return self.shards.pick(self.shards.count - 1, fills, zeros)

        def of_shard(values: Array | None, fill: Array) -> Column:
            if values is None:
                return Column(None, jnp.full(1, -1, fill.dtype))
            return Column(self.shards.cut(values), fill_or_zeros(fill))

        of_shards = [of_shard(*column) for column in columns]
        own = scatter(self.of_each_shard, of_shards, size, is_transposed=is_transposed)
        # Turn indices within a shard into indices of the whole mask.
        if columns and columns[-1].values is None:
            rows, numbers = own[-1], self.shards.numbers(self.counts.dtype)
            indices = rows + self.shard_length * numbers[:, None]
            own[-1] = jnp.where(rows < 0, fill_or_zeros(columns[-1].fill)[:, None], indices)
        return own

    def expand(self, columns: Sequence[Column]) -> list[Array]:
        """Each shard takes its own hits' rows from the replicated values, and expands them."""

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
        return tile_count.count_flags(Flags(lax.iota(offsets.dtype, slots)[None] >= offsets))


def _plan_tile_count(call: TileCount, shards: int) -> Exchange:
    return functools.partial(_count_own_shard, call.flags.x.shape[-1])


def _count_own_shard(length: int, shard: OwnShard, call: TileCount) -> list[Array]:
    """Tile count on one device. All-gathers the words, or the flags if a word spans two shards."""
    flags, axis = call.flags, call.flags.x.ndim - 1
    if length % (shard.count * WORD):
        whole = shard.gather(flags.as_bytes(), axis)[..., :length]
        return tile_count.tile_count_p.apply(whole, test=None, dtype=call.dtype)
    own, _ = tile_count.tile_count_p.apply(
        flags.x, *flags.scalars, test=flags.test, dtype=call.dtype
    )
    words = shard.gather(own, axis)
    return [words, tile_count.count_tiles(words, call)]


def _plan_move(call: ColumnCall, shards: int) -> Exchange | None:
    lengths = _lengths_of_mask(call)
    if len(lengths) != 1:
        return None
    exchange = functools.partial(_move_own_shard, length := min(lengths))
    if isinstance(call, Expand):
        return exchange
    # Choose the plan that sends fewer bytes. `exchange` compacts each shard and all-reduces the
    # results, which sends them twice. With None, XLA all-gathers the values and packed flags once.
    row_bytes = lambda fill: math.prod(fill.shape[len(call.counted.batch) :]) * fill.dtype.itemsize
    of_results = call.size * sum(row_bytes(fill) for _, fill in call.columns)
    of_values = length * sum(row_bytes(fill) for x, fill in call.columns if x is not None)
    return exchange if 2 * of_results < of_values + length / 8 else None


def _lengths_of_mask(call: ColumnCall) -> set[int]:
    """The mask's length according to each array along it. Words only give it rounded up to 32."""
    flags, axis = call.counted.flags, len(call.counted.batch)
    values = (column.rows(axis) for column in call.columns if column.values is not None)
    lengths = {call.size} if isinstance(call, Expand) else set(values)
    return lengths | {flags.x.shape[-1]} if flags else lengths


def _move_own_shard(length: int, shard: OwnShard, call: ColumnCall) -> list[Array]:
    """Runs a scatter or an expand on one device's shard. `length` is the whole mask's length."""
    (words, ends, flags), batch = call.counted, call.counted.batch

    def of_member(flags: Flags, columns: Sequence[Column]) -> list[Array]:
        selection = ShardedSelection.of(flags, shard)
        if isinstance(call, Expand):
            return selection.expand(columns)
        return selection.scatter(
            columns, call.size, call.with_total, call.is_transposed, call.mask_axes
        )

    # Set x64 so that the counts and indices computed below get the same integer dtype as `ends`.
    with jax.enable_x64(ends.dtype == np.int64):
        # Unpack this shard's flags from `words` if the call has no flags. Do so too if a predicate
        # would test uneven shards, since it might be true for the zeros that pad those shards.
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
    # Pad, since with uneven shards the last slice would reach past the end.
    bits = jnp.pad(bits, [(0, 0)] * (words.ndim - 1) + [(0, shard.count)])
    return Flags(lax.dynamic_slice_in_dim(bits, start, length, words.ndim - 1))


tile_count.tile_count_p.plan_exchange = _plan_tile_count
scatter_p.plan_exchange = expand_p.plan_exchange = _plan_move
