"""The kernel that writes the selected elements.

Threads list their words' hits in shared memory, in order. The block then walks its output slots
side by side, so that stores coalesce whatever the mask looks like.
"""

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.calls import Scatter
from jaxcompact._backends.gpu.compaction.columns import MoveKernel, move_columns
from jaxcompact._backends.gpu.compaction.hits import Hits
from jaxcompact._backends.gpu.compaction.ranked_block import RankedBlock, Source
from jaxcompact._backends.gpu.compaction.short_rows import write_rows
from jaxcompact._backends.gpu.compaction_plans import CompactionPlan
from jaxcompact._backends.gpu.thread.integers import clamp_to_int32, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import as_scalar, barrier
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.masks import WORD
from jaxcompact._core.lengths import ceil_div


def scatter(plan: CompactionPlan, call: Scatter) -> list[Array]:
    slots, size = plan.tuning.slots_per_block, call.size
    shared = {"hits": (plan.tile, jnp.uint16)}
    kernel = MoveKernel(
        "scatter",
        _scatter,
        shared,
        size,
        most_rows=slots // size,
        least_blocks=ceil_div(size, slots),
    )
    return move_columns(kernel, plan, call.counted, call.columns, call.with_total)


def _scatter(ranked: RankedBlock, hits: Pointer) -> None:
    listed = Hits(hits)
    listed.fill(ranked)
    if ranked.tiling.groups_rows:
        ranked.ranks.publish(ranked.block, ranked.word_ends)
    barrier()
    if ranked.tiling.groups_rows:
        write_rows(ranked, listed)
    else:
        _write_tile(ranked, listed)


def _write_tile(ranked: RankedBlock, hits: Hits) -> None:
    tiling, offset = ranked.tiling, ranked.offset()
    count, origin = as_scalar(ranked.count), to_int64(ranked.extent.tile) * tiling.tile
    kept = jnp.minimum(count, clamp_to_int32(ranked.size - offset, tiling.tile))
    ranked.write(offset, kept, lambda k, where: Source(hits.at(k, where), real=True), origin)

    # Each flag that is not set leaves one slot unused, counting down from the row's length. So a
    # tile knows its share of the padding without knowing the total.
    length, unset = tiling.row_words * WORD, ranked.extent.words * WORD - count
    _pad(ranked, length - (origin - offset) - to_int64(unset), unset)
    if ranked.size > length:
        slots = ceil_div(ranked.size - length, tiling.blocks_per_row)
        _pad(ranked, length + to_int64(ranked.extent.tile) * slots, jnp.int32(slots))


def _pad(ranked: RankedBlock, first: Array, slots: Array) -> None:
    count = jnp.minimum(slots, clamp_to_int32(ranked.size - first, jnp.iinfo(jnp.int32).max))
    ranked.write(first, count, lambda k, where: Source(k, real=False))
