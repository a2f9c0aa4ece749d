"""The kernels of a counting sort: a histogram for each tile, and after a scan, the scatter.

The histogram is counted by atomic additions in shared memory, whose order can't affect an integer.

The scatter kernel sorts its tile in shared memory first, so that a group's stores coalesce. To keep
equal keys in order, a warp ranks 32 keys at a time. It votes on each bit of their buckets, and from
those votes each lane can tell which lanes hold a key of its own bucket.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.launch import launch
from jaxcompact._backends.gpu.block.warp import add
from jaxcompact._backends.gpu.grouping_plans import GroupPlan
from jaxcompact._backends.gpu.thread.integers import divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import (
    barrier,
    lanes_with_same_bit,
    popcount,
    rolled_loop,
    select,
    warp_barrier,
)
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP
from jaxcompact._core.types import ceil_div
from jaxcompact._grouping.group_by import Group, last_key, offsets_from

_PLACE_BITS = 16  # `_pack` puts a rank or a position in this many low bits, and a bucket above.


class Tile:
    """One block's keys. Each warp owns a contiguous range of them."""

    def __init__(self, plan: GroupPlan, block: Block, keys: Pointer) -> None:
        self.plan, self.block = plan, block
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

    def load_buckets(self) -> list[tuple[Array, Array]]:
        """The bucket of each key at the thread's `positions`, and whether that key exists."""
        first = self.block.positions(self.plan.items)[0]
        own_keys, left = self._keys + first, self.length - first
        offsets = range(0, self.plan.items * WARP, WARP)
        # Issue all loads before using any, so that they are in flight together.
        keys = [((own_keys + offset).load(0, offset < left), offset < left) for offset in offsets]
        return [(self._bucket_of(key, exists), exists) for key, exists in keys]

    def _bucket_of(self, key: Array, exists: Array) -> Array:
        """The last bucket takes the keys of no group, and the positions past the row's end."""
        # Compare the keys as unsigned, so that one comparison also finds the negative ones.
        key = key.astype(f"uint{8 * key.dtype.itemsize}")
        has_group = exists & (key <= last_key(self._keys.dtype, self.plan.num_groups))
        return select(has_group, key.astype(jnp.int32), jnp.int32(self.plan.num_groups))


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
    def body(block: Block, keys: Pointer, counts: Pointer, histogram: Pointer) -> None:
        tile = Tile(plan, block, keys)
        loaded = tile.load_buckets()
        for bucket in tile.own_buckets():
            histogram.store(bucket, jnp.int32(0), bucket < plan.buckets)
        barrier()
        for bucket, exists in loaded:
            histogram.add_atomically(bucket, jnp.int32(1), exists)
        barrier()
        for bucket in tile.own_buckets():
            is_real = bucket < plan.buckets
            tile.in_counts(counts).store(
                bucket * plan.tiles, histogram.load(bucket, is_real), is_real
            )

    counts = jax.ShapeDtypeStruct(plan.counts_shape, jnp.int32)
    return _launch(plan, "group_count", body, keys, counts, histogram=plan.buckets)


def _scatter(plan: GroupPlan, keys: Array, ends: Array, types: dict[str, Any]) -> dict[str, Array]:
    def body(block: Block, inputs: Any, outputs: dict[str, Pointer], **shared: Pointer) -> None:
        keys, ends = inputs
        _TileSorter(Tile(plan, block, keys), outputs, **shared).run(ends)

    warps = plan.threads // WARP
    lengths = {"warp_counts": warps * plan.buckets, "totals": warps, "shifts": plan.buckets}
    lengths |= {"ranked": plan.tile, "in_order": plan.tile}
    return _launch(plan, "group_scatter", body, [keys, ends], types, **lengths)


def _launch(plan: GroupPlan, name: str, *body_and_buffers: Any, **lengths: int) -> Any:
    """Launches a block per tile, with shared int32 arrays of these `lengths`."""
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
        tile, plan = self.tile, self.tile.plan
        own_counts = self.warp_counts + tile.block.warp * plan.buckets
        self._stage_buckets()
        for bucket in (tile.block.lane + first for first in range(0, plan.buckets, WARP)):
            own_counts.store(bucket, jnp.int32(0), bucket < plan.buckets)
        warp_barrier()
        self._for_own_keys(functools.partial(self._rank_key, own_counts))
        barrier()
        self._place_buckets(tile.in_counts(ends))
        barrier()
        self._for_own_keys(functools.partial(self._place_key, own_counts))
        if "indices" in self.outputs:
            barrier()
            tile.block.sweep(0, tile.length, plan.items_at_once, self._write_indices)

    def _stage_buckets(self) -> None:
        """Loads the keys before the loop over them, in which ptxas would serialise the loads."""
        own = self.ranked + self.tile.block.positions(self.tile.plan.items)[0]
        for number, (bucket, _) in enumerate(self.tile.load_buckets()):
            own.store(number * WARP, bucket)

    def _for_own_keys(self, visit: Callable[[Array, Array], None]) -> None:
        """Calls `visit` with each of the thread's positions in turn, and its entry of `ranked`."""
        plan = self.tile.plan
        first = self.tile.block.positions(plan.items)[0]

        def visit_some(number: Array, _: None) -> None:
            start = first + number * (plan.items_at_once * WARP)
            positions = [start + k * WARP for k in range(plan.items_at_once)]
            entries = list(map(self.ranked.load, positions))
            for position, entry in zip(positions, entries, strict=True):
                visit(position, entry)

        rolled_loop(plan.items // plan.items_at_once, visit_some, None)

    def _rank_key(self, own_counts: Pointer, position: Array, bucket: Array) -> None:
        bits = range(max(1, self.tile.plan.num_groups.bit_length()))
        alike = functools.reduce(operator.and_, (lanes_with_same_bit(bucket, bit) for bit in bits))
        own_bit = jnp.uint32(1) << self.tile.block.lane.astype(jnp.uint32)
        rank = own_counts.load(bucket) + popcount(alike & (own_bit - 1))
        self.ranked.store(position, _pack(bucket, rank))
        warp_barrier()
        is_last_alike = (alike ^ own_bit) < own_bit
        own_counts.store(bucket, rank + 1, is_last_alike)
        warp_barrier()

    def _place_buckets(self, ends: Pointer) -> None:
        tile, plan, buckets = self.tile, self.tile.plan, self.tile.own_buckets()
        of_warps = [self.warp_counts + warp * plan.buckets for warp in range(tile.block.warps)]
        counts = [[each.load(k, k < plan.buckets) for each in of_warps] for k in buckets]
        warp_ends = [list(itertools.accumulate(by_warp)) for by_warp in counts]
        slot_ends, _ = tile.block.scan(add, [[each[-1]] for each in warp_ends], [self.totals])
        for bucket, by_warp, (slot_end,) in zip(buckets, warp_ends, slot_ends, strict=True):
            is_real, start = bucket < plan.buckets, slot_end - by_warp[-1]
            # The positions past the row's end take the last slots, and are not counted in `ends`.
            shift = ends.load(bucket * plan.tiles, is_real) - jnp.minimum(slot_end, tile.length)
            self.shifts.store(bucket, shift, is_real)
            firsts = [start, *(start + end for end in by_warp[:-1])]
            for of_warp, first in zip(of_warps, firsts, strict=True):
                of_warp.store(bucket, first, is_real)

    def _place_key(self, first_slots: Pointer, position: Array, entry: Array) -> None:
        bucket, rank = _unpack(entry)
        slot = first_slots.load(bucket) + rank
        if "indices" in self.outputs:
            self.in_order.store(slot, _pack(bucket, position))
        if "positions" in self.outputs:
            place = slot + self.shifts.load(bucket)
            self._write("positions", self.tile.first + position, place, position < self.tile.length)

    def _write_indices(self, slots: list[Array]) -> None:
        for slot in slots:
            is_real = slot < self.tile.length
            bucket, position = _unpack(self.in_order.load(slot, is_real))
            place = slot + self.shifts.load(bucket)
            self._write("indices", place, self.tile.first + position, is_real)

    def _write(self, name: str, index: Array, value: Array, where: Array) -> None:
        out = self.tile.in_row(self.outputs[name])
        out.store(index, value.astype(out.dtype), where)


def _pack(bucket: Array, place: Array) -> Array:
    return (bucket << _PLACE_BITS) | place


def _unpack(packed: Array) -> tuple[Array, Array]:
    return packed >> _PLACE_BITS, packed & ((1 << _PLACE_BITS) - 1)
