"""The kernels of a counting sort: a histogram for each tile, and after a scan, the scatter.

The histogram needs no atomics. Lane l of a warp counts the buckets l, l + 32 and so on, in its
registers. The warp votes on each bit of its 32 keys. From those votes any lane can tell which lanes
hold a key of any one bucket.

The scatter kernel sorts its tile in shared memory first, so that a group's stores coalesce.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.launch import launch
from jaxcompact._backends.gpu.block.warp import add
from jaxcompact._backends.gpu.grouping_plans import GroupPlan
from jaxcompact._backends.gpu.thread import intrinsics
from jaxcompact._backends.gpu.thread.integers import divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import as_scalar, ballot, barrier, popcount, select
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP
from jaxcompact._core.types import ceil_div, log2
from jaxcompact._grouping.group_by import Group, last_key, offsets_from

# Receives a key's position in the tile, its bucket, and its rank in that bucket within its warp.
OnKey = Callable[[Array, Array, Array], None]

_PLACE_BITS = 16  # `_pack` puts a rank or a position in this many low bits, and a bucket above.


class Tile:
    """One block's keys. Each warp owns a contiguous range of them."""

    def __init__(
        self, plan: GroupPlan, block: Block, keys: Pointer, warp_counts: Pointer, ranked: Pointer
    ) -> None:
        """`ranked` is shared memory for each key's bucket, which an `OnKey` may overwrite."""
        self.plan, self.block, self._warp_counts, self._ranked = plan, block, warp_counts, ranked
        self.row, self.number = divide(block.index, plan.tiles)
        self.first = self.number * plan.tile
        self.length = jnp.minimum(plan.length - self.first, plan.tile)
        self._keys = self.in_row(keys) + self.first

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
        load = lambda warp, k: self._warp_counts.load(self.warp_cell(warp, k), k < buckets)
        return [[load(warp, k) for warp in range(block.warps)] for k in self.own_buckets()]

    def _count_in_warp(self, on_key: OnKey | None) -> list[Array]:
        plan, lane = self.plan, self.block.lane
        first = self.block.positions(plan.items)[0]
        self._stage_buckets(first)

        def count_keys(number: Array, carried: list[Array]) -> list[Array]:
            counts = list(map(spread, carried))
            start = first + number * (plan.items_at_once * WARP)
            positions = [start + k * WARP for k in range(plan.items_at_once)]
            buckets = list(map(self._ranked.load, positions))
            for position, bucket in zip(positions, buckets, strict=True):
                votes = _Votes(bucket, position < self.length, plan.num_groups.bit_length())
                if on_key:
                    on_key(position, bucket, _count_of(bucket, counts) + votes.before(bucket, lane))
                counts = list(map(operator.add, counts, votes.counts(lane, len(counts))))
            return list(map(as_scalar, counts))

        zeros = [as_scalar(lane * 0)] * ceil_div(plan.buckets, WARP)
        counts = intrinsics.rolled_loop(plan.items // plan.items_at_once, count_keys, zeros)
        return list(map(spread, counts))

    def _stage_buckets(self, first: Array) -> None:
        """Each thread loads all of its keys at once, and keeps their buckets in shared memory.

        Inside the counting loop, ptxas would serialise the loads, each after the previous use.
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
    count, *others = (intrinsics.shuffle("idx", each, bucket & (WARP - 1)) for each in counts)
    for register, other in enumerate(others, 1):
        count = select(bucket >> log2(WARP) == register, other, count)
    return count


def counting_sort(plan: GroupPlan, scan: Callable[[Array], Array], call: Group) -> list[Array]:
    keys = call.keys
    if jax.dtypes.itemsize_bits(keys.dtype) < 8:  # Widen sub-byte keys, which XLA stores packed.
        keys = keys.astype(jnp.int8)
    ends = scan(_count(plan, keys))
    group_ends = ends.reshape(*keys.shape[:-1], plan.buckets, plan.tiles)[..., :-1, -1]
    like_keys = jax.ShapeDtypeStruct(keys.shape, call.dtype)
    types: dict[str, Any]
    types = {name: like_keys for name in call.wanted if name in ("indices", "positions")}
    placed = _scatter(plan, keys, ends, types) if types else {}
    offsets = offsets_from(group_ends).astype(call.dtype)
    return call.only_wanted(counts=jnp.diff(offsets), offsets=offsets, **placed)


def _count(plan: GroupPlan, keys: Array) -> Array:
    def body(block: Block, keys: Pointer, counts: Pointer, **shared: Pointer) -> None:
        tile = Tile(plan, block, keys, **shared)
        for bucket, by_warp in zip(tile.own_buckets(), tile.histogram(), strict=True):
            total = sum(by_warp[1:], by_warp[0])
            tile.in_counts(counts).store(bucket * plan.tiles, total, bucket < plan.buckets)

    counts = jax.ShapeDtypeStruct(plan.counts_shape, jnp.int32)
    return _launch(plan, "group_count", body, keys, counts)


def _scatter(plan: GroupPlan, keys: Array, ends: Array, types: dict[str, Any]) -> dict[str, Array]:
    def body(block: Block, inputs: Any, outputs: dict[str, Pointer], **shared: Pointer) -> None:
        keys, ends = inputs
        tile = Tile(plan, block, keys, shared["warp_counts"], shared["ranked"])
        _TileSorter(tile, outputs, **shared).run(ends)

    lengths = {"totals": plan.threads // WARP, "shifts": plan.buckets, "in_order": plan.tile}
    return _launch(plan, "group_scatter", body, [keys, ends], types, **lengths)


def _launch(plan: GroupPlan, name: str, *body_and_buffers: Any, **lengths: int) -> Any:
    """Launches a block per tile, with `Tile`'s shared int32 arrays and others of `lengths`."""
    lengths = {"warp_counts": plan.threads // WARP * plan.buckets, "ranked": plan.tile, **lengths}
    shared = {key: (length, jnp.int32) for key, length in lengths.items()}
    blocks = plan.rows * plan.tiles
    return launch(*body_and_buffers, name=name, blocks=blocks, threads=plan.threads, shared=shared)


@dataclasses.dataclass(frozen=True)
class _TileSorter:
    """Sorts one tile in shared memory and writes it out. A slot is an index in the sorted tile."""

    tile: Tile
    outputs: dict[str, Pointer]
    # The remaining fields are arrays in shared memory.
    warp_counts: Pointer  # each warp's key count per bucket, later the first slot for those keys
    totals: Pointer  # each warp's total, for the block-wide scan of the bucket counts
    shifts: Pointer  # for each bucket, the offset from its slots to its indices in the result
    ranked: Pointer  # for each key, its bucket and its rank in that bucket within its warp
    in_order: Pointer  # for each slot, its key's bucket and index in the unsorted tile

    def run(self, ends: Pointer) -> None:
        note = lambda position, bucket, rank: self.ranked.store(position, _pack(bucket, rank))
        self._place_buckets(self.tile.histogram(note), self.tile.in_counts(ends))
        barrier()
        self._for_each_key(self._place_key)
        if "indices" in self.outputs:
            barrier()
            self._for_each_key(self._write_index)

    def _place_buckets(self, histogram: Sequence[Sequence[Array]], ends: Pointer) -> None:
        tile, plan = self.tile, self.tile.plan
        warp_ends = [list(itertools.accumulate(by_warp)) for by_warp in histogram]
        slot_ends, _ = tile.block.scan(add, [[each[-1]] for each in warp_ends], [self.totals])
        buckets = tile.own_buckets()
        for bucket, by_warp, (slot_end,) in zip(buckets, warp_ends, slot_ends, strict=True):
            is_real, start = bucket < plan.buckets, slot_end - by_warp[-1]
            self.shifts.store(bucket, ends.load(bucket * plan.tiles, is_real) - slot_end, is_real)
            for warp, first in enumerate([start, *(start + end for end in by_warp[:-1])]):
                self.warp_counts.store(tile.warp_cell(warp, bucket), first, is_real)

    def _for_each_key(self, visit: Callable[[Array, Array], None]) -> None:
        def visit_all(places: list[Array]) -> None:
            for place in places:
                visit(place, place < self.tile.length)

        self.tile.block.sweep(0, self.tile.length, self.tile.plan.items_at_once, visit_all)

    def _place_key(self, position: Array, is_real: Array) -> None:
        tile = self.tile
        bucket, rank = _unpack(self.ranked.load(position, is_real))
        warp, _ = divide(position, tile.plan.items * WARP)
        slot = self.warp_counts.load(tile.warp_cell(warp, bucket), is_real) + rank
        if "indices" in self.outputs:
            self.in_order.store(slot, _pack(bucket, position), is_real)
        if "positions" in self.outputs:
            place = slot + self.shifts.load(bucket, is_real)
            self._write("positions", tile.first + position, place, is_real)

    def _write_index(self, slot: Array, is_real: Array) -> None:
        bucket, position = _unpack(self.in_order.load(slot, is_real))
        place = slot + self.shifts.load(bucket, is_real)
        self._write("indices", place, self.tile.first + position, is_real)

    def _write(self, name: str, index: Array, value: Array, where: Array) -> None:
        out = self.tile.in_row(self.outputs[name])
        out.store(index, value.astype(out.dtype), where)


def _pack(bucket: Array, place: Array) -> Array:
    return (bucket << _PLACE_BITS) | place


def _unpack(packed: Array) -> tuple[Array, Array]:
    return packed >> _PLACE_BITS, packed & ((1 << _PLACE_BITS) - 1)
