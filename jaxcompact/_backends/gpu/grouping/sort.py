"""Launches the histogram and scatter kernels, with a scan of the tiles' counts between them.

The scatter kernel sorts its tile in shared memory first, so that a group's stores coalesce.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.calls import Group
from jaxcompact._backends.gpu.block.launch import launch
from jaxcompact._backends.gpu.block.steps import Block
from jaxcompact._backends.gpu.grouping.histogram import Tile
from jaxcompact._backends.gpu.grouping_plans import GroupPlan
from jaxcompact._backends.gpu.hardware import WARP
from jaxcompact._backends.gpu.thread.integers import divide
from jaxcompact._backends.gpu.thread.intrinsics import barrier
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.groups import offsets_from

_PLACE_BITS = 16  # A shared word holds a bucket in its high bits, and a rank or position below.


def counting_sort(plan: GroupPlan, scan: Callable[[Array], Array], call: Group) -> list[Array]:
    keys = call.keys
    if jax.dtypes.itemsize_bits(keys.dtype) < 8:  # XLA packs dtypes of under 8 bits.
        keys = keys.astype(jnp.int8)
    ends = scan(_count(plan, keys))
    group_ends = ends.reshape(*keys.shape[:-1], plan.buckets, plan.tiles)[..., :-1, -1]
    like_keys = jax.ShapeDtypeStruct(keys.shape, call.dtype)
    types: dict[str, jax.ShapeDtypeStruct]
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

    return launch(
        body,
        keys,
        jax.ShapeDtypeStruct(plan.counts_shape, jnp.int32),
        name="group_count",
        blocks=plan.rows * plan.tiles,
        threads=plan.threads,
        shared=Tile.shared(plan),
    )


def _scatter(
    plan: GroupPlan, keys: Array, ends: Array, types: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, Array]:
    def body(
        block: Block, inputs: Sequence[Pointer], outputs: dict[str, Pointer], **shared: Pointer
    ) -> None:
        keys, ends = inputs
        tile = Tile(plan, block, keys, shared["warp_counts"], shared["ranked"])
        _TileSorter(tile, outputs, **shared).run(ends)

    shared = {
        "totals": (plan.threads // WARP, jnp.int32),
        "shifts": (plan.buckets, jnp.int32),
        "in_order": (plan.tile, jnp.int32),
    }
    return launch(
        body,
        [keys, ends],
        types,
        name="group_scatter",
        blocks=plan.rows * plan.tiles,
        threads=plan.threads,
        shared=Tile.shared(plan) | shared,
    )


@dataclasses.dataclass(frozen=True)
class _TileSorter:
    """Sorts one tile in shared memory and writes it out. A slot is an index in the sorted tile."""

    tile: Tile
    outputs: dict[str, Pointer]
    # Shared memory:
    warp_counts: Pointer  # each warp's count in each bucket, later replaced by its first slot there
    totals: Pointer  # for the block's scan
    shifts: Pointer  # for each bucket, the offset from its slots to its indices in the result
    ranked: Pointer  # for each key, its bucket and its rank in that bucket within its warp
    in_order: Pointer  # for each slot, its key's bucket and position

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
        add = lambda left, right: [left[0] + right[0]]
        slot_ends, _ = tile.block.scan(add, [[each[-1]] for each in warp_ends], [self.totals])
        for bucket, by_warp, (slot_end,) in zip(
            tile.own_buckets(), warp_ends, slot_ends, strict=True
        ):
            is_real, start = bucket < plan.buckets, slot_end - by_warp[-1]
            self.shifts.store(bucket, ends.load(bucket * plan.tiles, is_real) - slot_end, is_real)
            for warp, first in enumerate([start, *(start + end for end in by_warp[:-1])]):
                self.warp_counts.store(tile.warp_cell(warp, bucket), first, is_real)

    def _for_each_key(self, visit: Callable[[Array, Array], None]) -> None:
        def step(places: list[Array]) -> None:
            for place in places:
                visit(place, place < self.tile.length)

        self.tile.block.sweep(0, self.tile.length, self.tile.plan.items_per_step, step)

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


def _unpack(word: Array) -> tuple[Array, Array]:
    return word >> _PLACE_BITS, word & ((1 << _PLACE_BITS) - 1)
