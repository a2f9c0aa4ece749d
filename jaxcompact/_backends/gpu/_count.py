"""The kernel that packs and counts flags."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends import layout
from jaxcompact._backends.gpu._block import Block
from jaxcompact._backends.gpu._flags import FlagReader
from jaxcompact._backends.gpu._intrinsics import barrier
from jaxcompact._backends.gpu._launch import launch
from jaxcompact._backends.gpu._pointer import Pointer
from jaxcompact._backends.gpu._tiles import RowRanks, Tiling, rank_words
from jaxcompact._backends.layout import Flags, word_count


def tile_count(flags: Flags, *, dtype: np.dtype) -> list[Array]:
    *batch, length = flags.x.shape
    reader, shape = FlagReader(flags), (*batch, word_count(length))
    tiling = Tiling.of(shape, layout.TILE, reader.most_rows)

    def body(
        block: Block, *pointers: Pointer, bits: Pointer, totals: Pointer, ranks: Pointer
    ) -> None:
        *inputs, words_out, counts = pointers
        share, positions = tiling.share(block), tiling.positions(block)
        words = reader.load_words(block, tiling, share, inputs, bits)
        for position, word in zip(positions, words, strict=True):
            (words_out + share.first_word).store(position, word, position < share.words)
        word_ends, total = rank_words(block, words, totals)
        if not tiling.groups_rows:
            counts.store(block.index, total.astype(dtype), block.thread == 0)
            return
        rows = RowRanks(ranks, tiling.row_words)
        rows.publish(block, word_ends)
        barrier()
        rows.store_counts(positions, share, counts)

    return launch(
        body,
        reader.buffers,
        [(shape, jnp.uint32), ((*batch, tiling.tiles), dtype)],
        name="tile_count",
        blocks=tiling.blocks,
        shared=reader.shared(tiling) | tiling.shared,
    )
