"""The kernels of a stable partition, which follow tile count and block scan.

A tile's offset among the true keys also gives its offset among the false ones. So one pass over the
packed words places both.
"""

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.compaction.columns import MoveKernel, move_columns
from jaxcompact._backends.gpu.compaction.expand import publish_words, words_to_publish
from jaxcompact._backends.gpu.compaction.ranked_block import Hits, RankedBlock, Source
from jaxcompact._backends.gpu.compaction_plans import CompactionPlan
from jaxcompact._backends.gpu.thread.integers import clamp_to_int32, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import as_scalar, barrier, select
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._compaction.columns import Column
from jaxcompact._compaction.tile_count import WORD, Counted
from jaxcompact._grouping.group_by import Group, partition_offsets


def partition(plan: CompactionPlan, counted: Counted, call: Group) -> list[Array]:
    length = call.keys.shape[-1]
    falses = length - counted.total
    offsets = partition_offsets(falses, length, call.num_groups)
    results = {"counts": jnp.diff(offsets), "offsets": offsets}
    kernels = {
        "indices": (_write_indices, {"hits": (plan.tile, jnp.uint16)}),
        "positions": (_write_positions, words_to_publish(plan.tile)),
    }
    for name, (body, shared) in kernels.items():
        if name in call.wanted:
            kernel = MoveKernel(f"partition_{name}", body, shared, length, most_rows=1)
            # A partition has no padding, so use the column's fill to pass the number of false keys.
            (results[name],) = move_columns(kernel, plan, counted, [Column(None, falses)])
    return call.only_wanted(**results)


def _extent(ranked: RankedBlock) -> tuple[Array, Array, Array]:
    """The tile's first position, its number of keys, and the whole row's number of false keys."""
    first = to_int64(ranked.extent.tile) * ranked.tiling.tile
    falses = to_int64(as_scalar(ranked.columns[0].fill.load(0)))
    return first, clamp_to_int32(ranked.size - first, ranked.tiling.tile), falses


def _write_indices(ranked: RankedBlock, hits: Pointer) -> None:
    """Lists the tile's true keys, then its false ones. Bits past the row's end are listed last."""
    listed, trues = Hits(hits), as_scalar(ranked.count)
    listed.fill(ranked)
    positions = ranked.tiling.positions(ranked.block)
    for position, word, end in zip(positions, ranked.words, ranked.word_ends, strict=True):
        listed.list_word(~word, position * WORD, ranked.count + (position + 1) * WORD - end)
    barrier()
    (first, keys, falses), offset = _extent(ranked), ranked.offset()
    ranked.write(falses + offset, trues, lambda k, where: Source(listed.at(k, where), True), first)
    false_key = lambda k, where: Source(listed.at(ranked.count + k, where), True)
    ranked.write(first - offset, keys - trues, false_key, first)


def _write_positions(ranked: RankedBlock, shared_words: Pointer) -> None:
    rank = publish_words(ranked, shared_words)
    (first, keys, falses), offset = _extent(ranked), ranked.offset()
    first_true, first_false = (x.astype(jnp.int32) for x in (falses + offset, first - offset))

    def locate(k: Array, where: Array) -> Source:
        trues_before, is_true = rank(k, where)
        place = select(is_true, first_true + trues_before, first_false + k - trues_before)
        return Source(place, True)

    ranked.write(first, keys, locate)
