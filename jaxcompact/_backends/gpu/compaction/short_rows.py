"""Scatter for a block of short rows. Their outputs are adjacent, so one sweep writes them all."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.block.warp import select_element
from jaxcompact._backends.gpu.compaction.hits import Hits
from jaxcompact._backends.gpu.compaction.ranked_block import ColumnBuffers, RankedBlock, Source
from jaxcompact._backends.gpu.hardware import VECTOR_WORDS
from jaxcompact._backends.gpu.thread.integers import divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import select
from jaxcompact._backends.gpu.thread.operators import Element
from jaxcompact._core.lengths import log2

_SECTOR_WORDS = 8  # Memory moves in sectors of 32 bytes.


class _RowSpan(NamedTuple):
    first_rank: Array  # of the vector's first slot
    end: Array  # the rank after the row's last hit
    fill: Array


def write_rows(ranked: RankedBlock, hits: Hits) -> None:
    """Values are written slot by slot, since with a vector per thread loads would not coalesce."""
    column, *others = ranked.columns
    only_indices = column.values is None and not others
    fills_vectors = column.out.dtype.itemsize == 4 and ranked.size >= VECTOR_WORDS
    if only_indices and fills_vectors and ranked.tuning.short_rows_in_vectors:
        _write_vectors(ranked, hits, column)
    else:
        locate = lambda slot, where: Source(*_locate(ranked, hits, slot, where))
        ranked.write(to_int64(0), ranked.extent.rows * ranked.size, locate)


def _locate(
    ranked: RankedBlock, hits: Hits, slot: Array, where: Array
) -> tuple[Array, Array, Array]:
    """Returns the slot's hit, whether that hit exists, and its row: the fields of a `Source`."""
    row, k = divide(slot, ranked.size)
    start, end = ranked.ranks.start(row, where), ranked.ranks.end(row, where)
    is_real = start + k < end
    return hits.at(start + k, where & is_real), is_real, row


def _write_vectors(ranked: RankedBlock, hits: Hits, column: ColumnBuffers) -> None:
    size, ranks = ranked.size, ranked.ranks
    slots, is_ragged = ranked.extent.rows * size, size % VECTOR_WORDS != 0
    # Vectors start at a sector boundary of the whole result. The slots before it are the head.
    before = (ranked.extent.row * size).astype(jnp.int32)
    head = jnp.minimum(-before & (_SECTOR_WORDS - 1), slots)
    vectors = (slots - head) >> log2(VECTOR_WORDS)
    common_fill = column.fill.load(0)

    def fill_of(row: Array, where: Array | bool) -> Array:
        return column.fill.load(row, where) if column.fill.varies else common_fill

    def write_vector(numbers: list[Array]) -> None:
        slot = head + numbers[0] * VECTOR_WORDS
        row, k = divide(slot, size)
        own = _RowSpan(ranks.start(row, True) + k, ranks.end(row, True), fill_of(row, True))
        spans: list[Element] = [own] * VECTOR_WORDS
        if is_ragged:  # The vector may cross into the next row, whose hits follow this row's.
            in_next = [k >= size - place for place in range(1, VECTOR_WORDS)]
            passes = in_next[-1]
            later = _RowSpan(
                own.end + k - size, ranks.end(row + 1, passes), fill_of(row + 1, passes)
            )
            spans[1:] = [select_element(is_later, later, own) for is_later in in_next]
        values = []
        for place, (rank, end, fill) in enumerate(spans):
            is_real = rank + place < end
            values.append(select(is_real, hits.at(rank + place, is_real), fill))
        column.out.store_vector(slot, values)

    ranked.block.sweep(0, vectors, 1, write_vector)
    if size % _SECTOR_WORDS:  # A few threads write the head, and the tail after the vectors.
        thread = ranked.block.thread
        slot = select(thread < head, thread, thread + vectors * VECTOR_WORDS)
        hit, is_real, row = _locate(ranked, hits, slot, slot < slots)
        column.out.store(slot, select(is_real, hit, fill_of(row, slot < slots)), slot < slots)
