"""The kernel that packs and counts flags."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcompact._backends.gpu.block.launch import launch
from jaxcompact._backends.gpu.block.steps import Block
from jaxcompact._backends.gpu.compaction.flags import FlagReader
from jaxcompact._backends.gpu.compaction.tiles import RowRanks, Tiling, rank_words
from jaxcompact._backends.gpu.compaction_plans import CompactionPlan
from jaxcompact._backends.gpu.thread.intrinsics import barrier
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.masks import Flags, word_count


def tile_count(plan: CompactionPlan, flags: Flags, dtype: DTypeLike) -> list[Array]:
    """Returns the packed words, and each tile's count in `dtype`."""
    *batch, length = flags.x.shape
    reader = FlagReader(plan.flags_to_read(flags), plan.tuning)
    words_type = jax.ShapeDtypeStruct((*batch, word_count(length)), jnp.uint32)
    tiling = Tiling.of(words_type.shape, plan.tile, reader.most_rows)
    counts_type = jax.ShapeDtypeStruct((*batch, tiling.tiles), dtype)

    def body(
        block: Block,
        inputs: Sequence[Pointer],
        outputs: Sequence[Pointer],
        *,
        bits: Pointer,
        totals: Pointer,
        ranks: Pointer,
    ) -> None:
        words_out, counts = outputs
        extent, positions = tiling.extent(block), tiling.positions(block)
        words = reader.load_words(block, tiling, extent, inputs, bits)
        for position, word in zip(positions, words, strict=True):
            (words_out + extent.first_word).store(position, word, position < extent.words)
        word_ends, total = rank_words(block, words, totals)
        if not tiling.groups_rows:
            counts.store(block.index, total.astype(counts.register_dtype), block.thread == 0)
            return
        rows = RowRanks(ranks, tiling.row_words)
        rows.publish(block, word_ends)
        barrier()
        rows.store_counts(positions, extent, counts)

    return launch(
        body,
        reader.buffers,
        [words_type, counts_type],
        name="tile_count",
        blocks=tiling.blocks,
        shared=reader.shared(tiling) | tiling.shared,
    )
