"""The kernel that writes the selected elements.

Threads list their words' hits in shared memory, in order. The block then walks its output slots
side by side, so that stores coalesce whatever the mask looks like. The outputs of a block of short
rows are adjacent, so one sweep writes them all.

If the values are in shared memory already, the block walks its flags in place of its slots.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.block.warp import select_element
from jaxcompact._backends.gpu.compaction.columns import MoveKernel, move_columns
from jaxcompact._backends.gpu.compaction.expand import publish_words, words_to_publish
from jaxcompact._backends.gpu.compaction.ranked_block import Hits, RankedBlock, Source
from jaxcompact._backends.gpu.compaction_plans import CompactionPlan
from jaxcompact._backends.gpu.thread.integers import clamp_to_int32, divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import as_scalar, barrier, select
from jaxcompact._backends.gpu.thread.operators import Element
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import VECTOR_LENGTH
from jaxcompact._compaction.scatter import Scatter
from jaxcompact._compaction.tile_count import WORD
from jaxcompact._core.types import ceil_div, log2

_SECTOR_SLOTS = 8  # the int32 slots in a 32-byte memory sector, to which `_write_vectors` aligns


def scatter(plan: CompactionPlan, call: Scatter) -> list[Array]:
    slots, shared = plan.tuning.slots_per_block, {"hits": (plan.tile, jnp.uint16)}
    most_rows, least_blocks = slots // call.size, ceil_div(call.size, slots)
    kernel = MoveKernel("scatter", _scatter, shared, call.size, most_rows, least_blocks)
    if plan.stages_values:
        kernel = dataclasses.replace(
            kernel, body=_scatter_staged, shared=words_to_publish(plan.tile)
        )
    return move_columns(kernel, plan, call.counted, call.columns, call.with_total)


def _scatter_staged(ranked: RankedBlock, shared_words: Pointer) -> None:
    """For values in shared memory. It makes no list of hits, which would take room from them."""
    rank = publish_words(ranked, shared_words)
    _write_tile(ranked, lambda offset, kept, _: ranked.write_hits(offset, kept, rank))


def _scatter(ranked: RankedBlock, hits: Pointer) -> None:
    listed = Hits(hits)
    listed.fill(ranked)
    if ranked.tiling.groups_rows:
        ranked.ranks.publish(ranked.block, ranked.word_ends)
        barrier()
        _write_rows(ranked, listed)
    else:
        barrier()
        locate = lambda k, where: Source(listed.at(k, where), real=True)
        _write_tile(ranked, lambda offset, kept, origin: ranked.write(offset, kept, locate, origin))


def _write_tile(ranked: RankedBlock, write_hits: Callable[[Array, Array, Array], None]) -> None:
    """`write_hits` takes the first slot, the number of hits that fit, and the tile's position."""
    tiling, offset = ranked.tiling, ranked.offset()
    count, origin = as_scalar(ranked.count), to_int64(ranked.extent.tile) * tiling.tile
    kept = jnp.minimum(count, clamp_to_int32(ranked.size - offset, tiling.tile))
    write_hits(offset, kept, origin)

    # Each tile writes one slot of padding for each of its unset flags. Tiles take those slots from
    # the index `length` downwards, so a tile can find its own without knowing the row's total.
    length, unset = tiling.row_words * WORD, ranked.extent.words * WORD - count
    _pad(ranked, length - (origin - offset) - to_int64(unset), unset)
    if ranked.size > length:
        slots = ceil_div(ranked.size - length, tiling.blocks_per_row)
        _pad(ranked, length + to_int64(ranked.extent.tile) * slots, jnp.int32(slots))


def _pad(ranked: RankedBlock, first: Array, slots: Array) -> None:
    count = jnp.minimum(slots, clamp_to_int32(ranked.size - first, jnp.iinfo(jnp.int32).max))
    ranked.write(first, count, lambda k, where: Source(k, real=False))


class _RowSpan(NamedTuple):
    first_rank: Array  # the rank of the hit that goes in the first slot of a 16-byte vector store
    end: Array  # the rank after the row's last hit
    fill: Array


def _write_rows(ranked: RankedBlock, hits: Hits) -> None:
    """Writes short rows. Only indices go in vectors: loads of values would not coalesce."""
    column, *others = ranked.columns
    only_indices = column.values is None and not others
    fills_vectors = column.out.dtype.itemsize == 4 and ranked.size >= VECTOR_LENGTH
    if only_indices and fills_vectors and ranked.tuning.short_rows_in_vectors:
        _write_vectors(ranked, hits)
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


def _write_vectors(ranked: RankedBlock, hits: Hits) -> None:
    size, ranks, (column,) = ranked.size, ranked.ranks, ranked.columns
    slots, is_ragged = ranked.extent.rows * size, size % VECTOR_LENGTH != 0
    # Vector stores start at a 32-byte boundary of the result. `head` counts the slots before it.
    before = (ranked.extent.row * size).astype(jnp.int32)
    head = jnp.minimum(-before & (_SECTOR_SLOTS - 1), slots)
    vectors = (slots - head) >> log2(VECTOR_LENGTH)
    common_fill = column.fill.load(0)

    def fill_of(row: Array, where: Array | bool) -> Array:
        return column.fill.load(row, where) if column.fill.varies else common_fill

    def write_vector(numbers: list[Array]) -> None:
        slot = head + numbers[0] * VECTOR_LENGTH
        row, k = divide(slot, size)
        own = _RowSpan(ranks.start(row, True) + k, ranks.end(row, True), fill_of(row, True))
        spans: list[Element] = [own] * VECTOR_LENGTH
        if is_ragged:  # The vector may cross into the next row, whose hits follow this row's.
            in_next = [k >= size - place for place in range(1, VECTOR_LENGTH)]
            passes = in_next[-1]
            later = _RowSpan(
                own.end + k - size, ranks.end(row + 1, passes), fill_of(row + 1, passes)
            )
            spans[1:] = [select_element(is_later, later, own) for is_later in in_next]
        values = []
        for place, (rank, end, fill) in enumerate(spans):
            is_real = rank + place < end
            values.append(select(is_real, hits.at(rank + place, is_real), fill))
        column.out.store_vector(slot, values, True)

    ranked.block.sweep(0, vectors, 1, write_vector)
    if size % _SECTOR_SLOTS:  # A few threads write the slots before and after the vectors.
        thread = ranked.block.thread
        slot = select(thread < head, thread, thread + vectors * VECTOR_LENGTH)
        hit, is_real, row = _locate(ranked, hits, slot, slot < slots)
        column.out.store(slot, select(is_real, hit, fill_of(row, slot < slots)), slot < slots)
