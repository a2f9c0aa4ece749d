"""Moves columns by a sharded mask. Only totals and the selected rows pass between devices."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact import _primitives
from jaxcompact._backends.layout import Column, Counted, Flags
from jaxcompact._sharded.shards import Shards


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedCount:
    """A mask whose shards are counted each on its own device. Its methods mirror the primitives."""

    local: Counted  # a batch of shards
    counts: Array  # replicated
    shards: Shards = dataclasses.field(metadata={"static": True})
    length: int = dataclasses.field(metadata={"static": True})  # of a shard

    @classmethod
    def of(cls, flags: Flags, shards: Shards) -> "ShardedCount":
        x = shards.cut(flags.x)
        # Without the flags, since every shard must be counted before any can be placed.
        local = _primitives.count(Flags(x, tuple(s[None] for s in flags.scalars), flags.test))
        counts = shards.place(local.total, 0, sharded=False)
        return cls(local._replace(flags=None), counts, shards, x.shape[1])

    @property
    def total(self) -> Array:
        return self.counts.sum(dtype=self.counts.dtype)

    def scatter(self, columns: Sequence[Column], size: int, total: bool = False) -> list[Array]:
        """Each shard's rows are moved up to its offset, among zeros, and the shards are merged."""
        numbers = self.shards.numbers(self.counts.dtype)

        def pads_if_last(fill: Array) -> Array:
            fills, zeros = map(self.shards.copies, (fill, jnp.zeros_like(fill)))
            return self.shards.pick(self.shards.count - 1, fills, zeros)

        def of_shard(values: Array | None, fill: Array) -> Column:
            if values is None:
                return Column(None, jnp.full(1, -1, fill.dtype))
            return Column(self.shards.cut(values), pads_if_last(fill))

        own = _primitives.scatter(self.local, [of_shard(*column) for column in columns], size)
        if columns and columns[-1].values is None:
            indices = own[-1] + self.length * numbers[:, None]
            own[-1] = jnp.where(own[-1] < 0, pads_if_last(columns[-1].fill)[:, None], indices)
        among_zeros = [
            Column(rows, jnp.zeros_like(column.fill)[None])
            for rows, column in zip(own, columns, strict=True)
        ]
        placed = _primitives.expand(self._from_offset(size), among_zeros, size)
        return [*map(_primitives.merge, placed), *[self.total] * total]

    def expand(self, columns: Sequence[Column]) -> list[Array]:
        """Each shard cuts its own rows out of the replicated ones, and expands those."""
        own = []
        for column in columns:
            assert column.values is not None
            rows, fill = column.rows(0), column.fill[None]
            whole = [Column(self.shards.copies(column.values), fill)]
            (mine,) = _primitives.scatter(self._from_offset(rows), whole, min(rows, self.length))
            own.append(Column(mine, fill))
        return list(map(self.shards.join, _primitives.expand(self.local, own, self.length)))

    def _from_offset(self, slots: int) -> Counted:
        """For each shard, a mask of the slots from its first hit's on."""
        earlier = lax.iota(jnp.int32, self.shards.count)[None] < self.shards.numbers()[:, None]
        offsets = jnp.where(earlier, self.counts[None], 0).sum(1, self.counts.dtype, keepdims=True)
        return _primitives.count(Flags(lax.iota(offsets.dtype, slots)[None] >= offsets))
