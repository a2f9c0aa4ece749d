"""Describes each step of a compaction to the kernels, and launches it."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.calls import BlockScan, ColumnCall, Expand, Scatter, TileCount
from jaxcompact._backends.gathering import scatter_by_index
from jaxcompact._backends.masks import WORD, Column, word_count
from jaxcompact._backends.simd.catalogue import Kernel, KernelKind
from jaxcompact._backends.simd.launch import Launch, task_units
from jaxcompact._backends.simd.records import Grid, KernelBuffers, Part, RowScalar
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.bits import as_bits
from jaxcompact._core.lengths import ceil_div


def tile_count(tuning: SimdTuning, call: TileCount) -> list[Array]:
    flags, launch = call.flags, Launch(tuning)
    *batch, length = flags.x.shape
    tiles, row_words = ceil_div(length, call.tile), word_count(length)
    words = launch.result((*batch, row_words), jnp.uint32)
    buffers = KernelBuffers(
        launch.operand(flags.x), launch.result((*batch, tiles), call.dtype), words
    )
    scalars = [
        RowScalar(launch.operand(x), 0)
        if x.size == 1
        else RowScalar(launch.operand(jnp.broadcast_to(x, batch)), x.dtype.itemsize)
        for x in flags.scalars
    ]
    grid = Grid(
        rows=math.prod(batch),
        row_units=tiles,
        row_flags=length,
        row_words=row_words,
        row_tiles=tiles,
        tile_words=call.tile // WORD,
        count_bytes=call.dtype.itemsize,
    )
    launch.add_part(Kernel(KernelKind.TILE_COUNT, test=flags.test), grid, Part(), buffers, scalars)
    return _run(launch, grid, tuning)


def sum_counts(tuning: SimdTuning, call: BlockScan) -> list[Array]:
    (counts,), launch = call.leaves, Launch(tuning)
    *batch, tiles = counts.shape
    grid = Grid(math.prod(batch), 1, row_tiles=tiles, count_bytes=counts.dtype.itemsize)
    buffers = KernelBuffers(launch.operand(counts), launch.result(counts.shape, counts.dtype))
    launch.add_part(Kernel(KernelKind.SUM_COUNTS), grid, Part(), buffers)
    return _run(launch, grid, tuning)


def scatter(tuning: SimdTuning, call: Scatter) -> list[Array]:
    moved = _move(KernelKind.SCATTER, tuning, call)
    return [*moved, call.counted.total] if call.with_total else moved


def scatter_and_gather(tuning: SimdTuning, call: Scatter) -> list[Array]:
    def find(fill: Array) -> Array:
        only_indices = dataclasses.replace(call, columns=[Column(None, fill)])
        return _move(KernelKind.SCATTER, tuning, only_indices)[0]

    return scatter_by_index(find, call)


def expand(tuning: SimdTuning, call: Expand) -> list[Array]:
    return _move(KernelKind.EXPAND, tuning, call)


def mask_length(call: ColumnCall) -> int:
    """The mask's length, as far as the call reveals it. The words may have room for more flags."""
    counted = call.counted
    if isinstance(call, Expand):
        return call.size
    if counted.flags:
        return counted.flags.x.shape[-1]
    lengths = [c.rows(len(counted.batch)) for c in call.columns if c.values is not None]
    most = WORD * counted.words.shape[-1]
    return min(most, max(lengths, default=most))


def _move(kind: KernelKind, tuning: SimdTuning, call: ColumnCall) -> list[Array]:
    words, ends, _ = call.counted
    batch = call.counted.batch
    shares_mask = len(call.copied_axes) == len(batch)
    if shares_mask:  # Passing a single mask spares XLA from copying it for each row.
        words, ends = (x[(0,) * len(batch)] for x in (words, ends))
    grid = Grid(
        rows=math.prod(batch),
        row_units=call.size,
        row_flags=mask_length(call),
        row_words=words.shape[-1],
        row_tiles=ends.shape[-1],
        tile_words=call.tile // WORD,
        count_bytes=ends.dtype.itemsize,
        mask_stride=0 if shares_mask else 1,
    )
    launch = Launch(tuning)
    mask = launch.operand(words), launch.operand(ends)
    for column in call.columns:
        row, dtype = column.fill.shape[len(batch) :], column.fill.dtype
        width = math.prod(row) * dtype.itemsize
        shares_fill = math.prod(column.fill.shape[: len(batch)]) == 1
        fill = column.fill if shares_fill else Column(None, as_bits(column.fill)).fills(batch)
        kernel, source, length = Kernel(KernelKind.INDICES, width), 0, 0
        if column.values is not None:
            kernel, source = Kernel.moving(kind, width), launch.operand(column.values)
            length = column.rows(len(batch))
        result = launch.result((*batch, call.size, *row), dtype)
        buffers = KernelBuffers(source, result, *mask, launch.operand(fill))
        launch.add_part(kernel, grid, Part(width, length, 0 if shares_fill else 1), buffers)
    return _run(launch, grid, tuning)


def _run(launch: Launch, grid: Grid[int], tuning: SimdTuning) -> list[Array]:
    rows, row_units = grid.rows, grid.row_units
    return launch.run(rows * row_units, task_units(rows, row_units, launch.traffic, tuning))
