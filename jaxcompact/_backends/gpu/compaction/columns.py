"""Launches a kernel that moves columns, with each block's words loaded and ranked."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.launch import Shared, launch
from jaxcompact._backends.gpu.block.lookback import TileOfSlice, Trees
from jaxcompact._backends.gpu.block.warp import add, warp_scan
from jaxcompact._backends.gpu.compaction.ranked_block import ColumnPointers, RankedBlock
from jaxcompact._backends.gpu.compaction.tile_count import (
    FlagReader,
    StagingReader,
    per_row,
    tile_count,
)
from jaxcompact._backends.gpu.compaction.tiles import BlockExtent, RowRanks, Tiling, rank_words
from jaxcompact._backends.gpu.compaction_plans import CompactionPlan, Counting
from jaxcompact._backends.gpu.thread.integers import to_int64
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP, WARPGROUP, registers_for
from jaxcompact._compaction.columns import Column
from jaxcompact._compaction.gathering import take_rows
from jaxcompact._compaction.tile_count import Counted
from jaxcompact._core.types import ceil_div, view


@dataclasses.dataclass(frozen=True)
class MoveKernel:
    """What differs between the kernels that move columns: scatter, expand and partition."""

    name: str
    # The kernel's code, called with a `RankedBlock` and the arrays of `shared`. If the block has
    # several rows, `body` must call `ranks.publish`, since the rows' totals are read from `ranks`.
    body: Callable[..., None]
    shared: Shared
    size: int  # the length of an output row
    most_rows: int  # the most rows that may share a block
    least_blocks: int = 1  # the fewest blocks per output row, so that they share its padding work


def move_columns(
    kernel: MoveKernel,
    plan: CompactionPlan,
    counted: Counted,
    columns: Sequence[Column],
    with_total: bool = False,
) -> list[Array]:
    """Returns the moved columns, then any total. XLA gathers those that don't fit a register."""
    batch_axes, reader, mask = len(counted.batch), None, [counted.words, counted.ends]
    if plan.counting is Counting.SUMS_COUNTS:
        assert counted.flags is not None
        # Store the tiles' counts as uint16, since each block reads those of all earlier tiles.
        mask = tile_count(plan, counted.flags, jnp.uint16)
    elif plan.counting is not Counting.SEPARATE:
        assert counted.flags is not None
        reader_type = StagingReader if plan.stages_values else FlagReader
        reader = reader_type(plan.flags_to_read(counted.flags), plan.tuning)
        mask = reader.buffers
    direct = [column for column in columns if _fits_a_register(column, batch_axes)]
    gathers = len(direct) < len(columns)
    if gathers:  # For XLA's gather, the kernel writes each slot's source index, or -1 for padding.
        direct.append(Column(None, jnp.full((1,) * batch_axes, -1, counted.ends.dtype)))

    first, *others = (
        direct[start : start + plan.tuning.columns_per_launch]
        for start in range(0, len(direct), plan.tuning.columns_per_launch)
    )
    moved, total = _launch(kernel, plan, counted, reader, mask, first, with_total)
    for group in others:
        moved += _launch(kernel, plan, counted, reader, mask, group, with_total=False)[0]

    def gather(column: Column) -> Array:
        sources = moved[-1]
        return take_rows(column, sources, (sources >= 0) & (sources < column.rows(batch_axes)))

    in_order = iter(moved)
    results = [next(in_order) if _fits_a_register(c, batch_axes) else gather(c) for c in columns]
    return results if total is None else [*results, total]


def _fits_a_register(column: Column, batch_axes: int) -> bool:
    """Whether a kernel can move the column. It can't address complex or sub-byte elements."""
    dtype = column.fill.dtype
    whole_bytes = dtype == jnp.bool_ or jax.dtypes.itemsize_bits(dtype) >= 8
    return column.fill.ndim == batch_axes and dtype.kind != "c" and whole_bytes


def _launch(
    kernel: MoveKernel,
    plan: CompactionPlan,
    counted: Counted,
    reader: FlagReader | None,
    mask: list[Array],
    columns: Sequence[Column],
    with_total: bool,
) -> tuple[list[Array], Array | None]:
    batch, dtype = counted.batch, counted.ends.dtype
    most_rows = min(kernel.most_rows, reader.most_rows) if reader else kernel.most_rows
    tiling = Tiling.of(counted.words.shape, plan.tile, most_rows, kernel.least_blocks)
    offset_terms = WARPGROUP // WARP if plan.counting is Counting.SUMS_COUNTS else 1
    shared = {**kernel.shared, **tiling.shared, "offset": (offset_terms, dtype)}
    if reader:
        shared |= reader.shared(tiling)
    elif tiling.tiles == 1:  # A row's only tile has offset 0, so pass the words without the ends.
        mask = mask[:1]
    fills = [per_row(_to_buffer(column.fill), batch) for column in columns]
    values = [None if c.values is None else _to_buffer(c.values) for c in columns]

    def body(block: Block, inputs: Any, outputs: Any, **scratch: Pointer) -> None:
        # `mask_in` has the FlagReader's buffers, or else the words and any tile ends or counts.
        (mask_in, fills_in, values_in), (outs, total_out) = inputs, outputs
        totals, ranks, offset = map(scratch.__getitem__, ("totals", "ranks", "offset"))
        if plan.counting is Counting.LOOK_BACK:
            assert reader is not None
            block = block.in_starting_order(lambda: reader.prefetch(block, tiling, mask_in))
        extent = tiling.extent(block)
        if reader:
            words = reader.load_words(block, tiling, extent, mask_in, scratch)
        else:
            mine = mask_in[0] + extent.first_word
            words = [mine.load(place, place < extent.words) for place in tiling.positions(block)]
            if tiling.tiles > 1:
                find = _sum_counts if plan.counting is Counting.SUMS_COUNTS else _load_offset
                find(block, tiling, extent, mask_in[1] + extent.row * tiling.tiles, offset)
        word_ends, count = rank_words(block, words, totals)
        if plan.counting is Counting.LOOK_BACK:
            at = TileOfSlice(extent.row, extent.tile)
            block.look_back(add, [count.astype(dtype)], at, [offset])

        def from_first_row(k: int) -> ColumnPointers:
            source, length = values_in[k], 0
            if source is not None:
                length = columns[k].rows(len(batch))
                source += extent.row * length
                if plan.stages_values:  # Index the staged tile by position in the row.
                    source = scratch["staged"] + -to_int64(extent.tile) * tiling.tile
            out = outs[k] + extent.row * kernel.size
            return ColumnPointers(source, length, fills_in[k].at_row(extent.row), out)

        ranked = RankedBlock(
            block=block,
            tiling=tiling,
            tuning=plan.tuning,
            extent=extent,
            words=words,
            word_ends=word_ends,
            count=count,
            ranks=RowRanks(ranks, tiling.row_words),
            size=kernel.size,
            offset_terms=[offset + k for k in range(offset_terms)],
            columns=[from_first_row(k) for k in range(len(columns))],
        )
        kernel.body(ranked, **{name: scratch[name] for name in kernel.shared})
        if total_out is not None:
            _store_total(ranked, total_out)

    out_types = [jax.ShapeDtypeStruct((*batch, kernel.size), fill.dtype) for fill in fills]
    total_type = jax.ShapeDtypeStruct((tiling.rows,), dtype) if with_total else None
    pause = plan.tuning.longest_pause_ns
    trees = Trees(tiling.rows, tiling.blocks_per_row, 1, registers_for(dtype), pause)
    outs, total = launch(
        body,
        (mask, fills, values),
        (out_types, total_type),
        name=f"count_and_{kernel.name}" if reader else kernel.name,
        blocks=tiling.blocks,
        shared=shared,
        trees=trees if plan.counting is Counting.LOOK_BACK else None,
    )
    moved = [view(out, column.fill.dtype) for out, column in zip(outs, columns, strict=True)]
    return moved, total.reshape(batch) if with_total else None


def _to_buffer(x: Array) -> Array:
    """Views 8-bit floats as uint8, since Mosaic GPU supports only some of them."""
    return view(x, jnp.uint8) if x.dtype.itemsize == 1 and x.dtype.kind not in "biu" else x


def _load_offset(
    block: Block, tiling: Tiling, extent: BlockExtent, ends: Pointer, offset: Pointer
) -> None:
    index, first = jnp.minimum(extent.tile, tiling.tiles) - 1, block.thread == 0
    offset.store(0, ends.load(index, first & (index >= 0)), first)


def _sum_counts(
    block: Block, tiling: Tiling, extent: BlockExtent, counts: Pointer, terms: Pointer
) -> None:
    """Each warp stores its partial sum of the earlier tiles' counts in `terms`."""
    earlier = jnp.minimum(extent.tile, tiling.tiles)
    tiles = block.positions(ceil_div(tiling.tiles, block.threads))
    first, *others = (counts.load(tile, tile < earlier) for tile in tiles)
    (term,) = warp_scan(add, [sum(others, first)], block.lane)
    terms.store(block.warp, term.astype(terms.dtype), block.lane == WARP - 1)


def _store_total(ranked: RankedBlock, totals: Pointer) -> None:
    block, tiling, extent = ranked.block, ranked.tiling, ranked.extent
    if tiling.groups_rows:
        ranked.ranks.store_counts(tiling.positions(block), extent, totals)
    else:
        total = ranked.offset().astype(totals.dtype) + ranked.count.astype(totals.dtype)
        out = totals + extent.row
        out.store(0, total, (block.thread == 0) & (extent.tile == tiling.tiles - 1))
