"""Moves columns by a sharded mask. Only totals and the selected rows pass between devices."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.masks import Column, Counted, Flags
from jaxcompact._core.shards import Shards, replicated
from jaxcompact._primitives.merge import merge
from jaxcompact._primitives.scatter import expand, scatter
from jaxcompact._primitives.tile_count import count_flags, count_separately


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
            return cls(of_each_shard, replicated(of_each_shard.total, 0), shards, x.shape[1])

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
            merged = list(map(merge, expand(self._from_offset(size), among_zeros, size)))
            return [*merged, self.total] if with_total else merged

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
