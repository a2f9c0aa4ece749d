"""Moves columns by a sharded mask. Only totals and the selected rows pass between devices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._compaction.columns import Column
from jaxcompact._compaction.scatter import expand, scatter
from jaxcompact._compaction.tile_count import Counted, Flags, count_flags, count_separately
from jaxcompact._core.jax_compat import (
    ShapedArray,
    ad,
    core,
    mlir,
    register_batching,
    register_jet,
    xla,
)
from jaxcompact._core.shards import Shards, replicated
from jaxcompact._core.types import broadcast_sharded, spec_of, view, without_axis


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


def merge(shards: Array) -> Array:
    """Sums over a first axis of shards, of which at most one is nonzero at each index.

    A float sum would lose the sign of -0.0, NaN payloads and subnormals, and a sum of bits can't be
    differentiated. As a primitive it is both exact and linear.
    """
    return merge_p.bind(shards)


def _sum_bits(x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(_sum_bits(x.real), _sum_bits(x.imag))
    if x.dtype == jnp.bool_:
        return _sum_bits(x.astype(jnp.uint8)) != 0
    bits = view(x, f"uint{jax.dtypes.itemsize_bits(x.dtype)}")
    whole_bytes = bits.astype(f"uint{8 * x.dtype.itemsize}")
    return view(lax.reduce_sum(whole_bytes, (0,)).astype(bits.dtype), x.dtype)


def _lower(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_sum_bits, multiple_results=False)(ctx, x)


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
