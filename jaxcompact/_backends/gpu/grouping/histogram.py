"""Counts a tile's keys by bucket, with no atomics.

Lane l of a warp counts the buckets l, l + 32 and so on, in its registers. The warp votes on each
bit of its 32 keys. From those votes any lane can tell which lanes hold a key of any one bucket.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.block.steps import Block
from jaxcompact._backends.gpu.grouping_plans import GroupPlan
from jaxcompact._backends.gpu.hardware import WARP
from jaxcompact._backends.gpu.thread.integers import divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import (
    as_scalar,
    ballot,
    barrier,
    popcount,
    rolled_loop,
    select,
    shuffle,
)
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.groups import last_key
from jaxcompact._core.lengths import ceil_div, log2

# Receives a key's position in the tile, its bucket, and its rank in that bucket within its warp.
OnKey = Callable[[Array, Array, Array], None]


class Tile:
    """One block's keys. Each warp owns a contiguous range of them."""

    def __init__(
        self, plan: GroupPlan, block: Block, keys: Pointer, warp_counts: Pointer, ranked: Pointer
    ) -> None:
        """`ranked` holds each key's bucket, until an `OnKey` replaces that."""
        self.plan, self.block, self._warp_counts, self._ranked = plan, block, warp_counts, ranked
        self.row, self.number = divide(block.index, plan.tiles)
        self.first = self.number * plan.tile
        self.length = jnp.minimum(plan.length - self.first, plan.tile)
        self._keys = self.in_row(keys) + self.first

    @staticmethod
    def shared(plan: GroupPlan) -> dict[str, Any]:
        warp_counts = plan.threads // WARP * plan.buckets
        return {"warp_counts": (warp_counts, jnp.int32), "ranked": (plan.tile, jnp.int32)}

    def in_row(self, buffer: Pointer) -> Pointer:
        """Points at this tile's row, in a buffer with an entry for each key."""
        return buffer + to_int64(self.row) * self.plan.length

    def in_counts(self, buffer: Pointer) -> Pointer:
        """Points at this tile's count of bucket 0. Later buckets are `tiles` entries apart."""
        return buffer + (to_int64(self.row) * self.plan.counts_shape[1] + to_int64(self.number))

    def own_buckets(self) -> list[Array]:
        """The indices of each thread's buckets. Some may be past the last bucket."""
        return self.block.positions(ceil_div(self.plan.buckets, self.block.threads))

    def warp_cell(self, warp: Any, bucket: Array) -> Array:
        return warp * self.plan.buckets + bucket

    def histogram(self, on_key: OnKey | None = None) -> list[list[Array]]:
        """Returns each warp's count for each of `own_buckets`. Costs one barrier."""
        block, buckets = self.block, self.plan.buckets
        for k, count in enumerate(self._count_in_warp(on_key)):
            bucket = block.lane + k * WARP
            self._warp_counts.store(self.warp_cell(block.warp, bucket), count, bucket < buckets)
        barrier()
        return [
            [
                self._warp_counts.load(self.warp_cell(warp, bucket), bucket < buckets)
                for warp in range(block.warps)
            ]
            for bucket in self.own_buckets()
        ]

    def _count_in_warp(self, on_key: OnKey | None) -> list[Array]:
        plan, lane = self.plan, self.block.lane
        first = self.block.positions(plan.items)[0]
        self._stage_buckets(first)

        def step(number: Array, carried: list[Array]) -> list[Array]:
            counts = list(map(spread, carried))
            start = first + number * (plan.items_per_step * WARP)
            positions = [start + k * WARP for k in range(plan.items_per_step)]
            buckets = list(map(self._ranked.load, positions))
            for position, bucket in zip(positions, buckets, strict=True):
                votes = _Votes(bucket, position < self.length, plan.num_groups.bit_length())
                if on_key:
                    on_key(position, bucket, _count_of(bucket, counts) + votes.before(bucket, lane))
                counts = list(map(operator.add, counts, votes.counts(lane, len(counts))))
            return list(map(as_scalar, counts))

        zeros = [as_scalar(lane * 0)] * ceil_div(plan.buckets, WARP)
        return list(map(spread, rolled_loop(plan.items // plan.items_per_step, step, zeros)))

    def _stage_buckets(self, first: Array) -> None:
        """Each thread loads all of its keys at once, and keeps their buckets in shared memory.

        In the loop that counts them, ptxas would put each load after the use of the one before.
        """
        offsets, left = range(0, self.plan.items * WARP, WARP), self.length - first
        own_keys, own_buckets = self._keys + first, self._ranked + first
        keys = [(own_keys + offset).load(0, offset < left) for offset in offsets]
        for offset, key in zip(offsets, keys, strict=True):
            (own_buckets + offset).store(0, self._bucket_of(key))

    def _bucket_of(self, key: Array) -> Array:
        """Keys are compared as unsigned, so one comparison also finds the negative ones."""
        key = key.astype(f"uint{8 * key.dtype.itemsize}")
        has_group = key <= last_key(self._keys.dtype, self.plan.num_groups)
        return select(has_group, key.astype(jnp.int32), jnp.int32(self.plan.num_groups))


class _Votes:
    """For each bit of a bucket index, a ballot of the lanes whose bucket has that bit set."""

    def __init__(self, bucket: Array, has_key: Array, bits: int) -> None:
        self._with_keys = ballot(has_key)
        self._by_bit = [ballot(((bucket >> bit) & 1) != 0) for bit in range(bits)]

    def before(self, bucket: Array, lane: Array) -> Array:
        """The number of earlier lanes with this bucket."""
        earlier = (jnp.uint32(1) << lane.astype(jnp.uint32)) - 1
        return popcount(self._matching(bucket, self._by_bit) & earlier)

    def counts(self, lane: Array, registers: int) -> list[Array]:
        """The key counts of buckets `lane`, `lane + 32` and so on, which share their low bits."""
        low_bits, high_bits = self._by_bit[: log2(WARP)], self._by_bit[log2(WARP) :]
        alike = self._matching(lane, low_bits)

        def count(k: int) -> Array:
            masks = (votes if (k >> bit) & 1 else ~votes for bit, votes in enumerate(high_bits))
            return popcount(functools.reduce(operator.and_, masks, alike))

        return list(map(count, range(registers)))

    def _matching(self, bucket: Array, by_bit: Sequence[Array]) -> Array:
        lanes = self._with_keys
        for bit, votes in enumerate(by_bit):
            lanes &= select(((bucket >> bit) & 1) != 0, votes, ~votes)
        return lanes


def _count_of(bucket: Array, counts: Sequence[Array]) -> Array:
    """Fetches a bucket's count from the lane that holds it."""
    count, *others = (shuffle("idx", each, bucket & (WARP - 1)) for each in counts)
    for register, other in enumerate(others, 1):
        count = select(bucket >> log2(WARP) == register, other, count)
    return count
