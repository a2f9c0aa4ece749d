"""Describes each primitive's call to the kernels, as a grid and its buffers, and launches it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.calls import BlockScan, ColumnCall, Expand, Scatter, TileCount
from jaxcompact._backends.gathering import scatter_by_index
from jaxcompact._backends.masks import WORD, Column, word_count
from jaxcompact._backends.simd.catalogue import Kernel, KernelKind
from jaxcompact._backends.simd.launch import Work, launch, nbytes, task_units
from jaxcompact._backends.simd.records import Grid, KernelBuffers
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.bits import as_bits
from jaxcompact._core.lengths import ceil_div


def tile_count(tuning: SimdTuning, call: TileCount) -> list[Array]:
    flags = call.flags.as_bytes()
    *batch, length = flags.shape
    rows, tiles = math.prod(batch), ceil_div(length, call.tile)
    words = jax.ShapeDtypeStruct((*batch, word_count(length)), jnp.uint32)
    counts = jax.ShapeDtypeStruct((*batch, tiles), call.dtype)
    traffic = sum(map(nbytes, (flags, words, counts)))
    grid = Grid(
        rows=rows,
        row_units=tiles,
        task_units=task_units(rows, tiles, traffic, tuning),
        row_flags=length,
        row_words=words.shape[-1],
        row_tiles=tiles,
        tile_words=call.tile // WORD,
        count_bytes=call.dtype.itemsize,
    )
    buffers = KernelBuffers[Any](words, ends=None, source=flags, fill=None, result=counts)
    return launch(grid, [Work(Kernel(KernelKind.TILE_COUNT), buffers)], tuning)


def sum_counts(tuning: SimdTuning, call: BlockScan) -> list[Array]:
    (counts,) = call.leaves
    rows = math.prod(counts.shape[:-1])
    per_task = task_units(rows, 1, 2 * nbytes(counts), tuning)
    grid = Grid(rows, 1, per_task, row_tiles=counts.shape[-1], count_bytes=counts.dtype.itemsize)
    ends = jax.ShapeDtypeStruct(counts.shape, counts.dtype)
    buffers = KernelBuffers[Any](words=None, ends=None, source=counts, fill=None, result=ends)
    return launch(grid, [Work(Kernel(KernelKind.SUM_COUNTS), buffers)], tuning)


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
    works = [_move_column(kind, c, batch, call.size, words, ends) for c in call.columns]
    rows = math.prod(batch)
    traffic = sum(map(nbytes, jax.tree.leaves([work.buffers for work in works])))
    grid = Grid(
        rows=rows,
        row_units=call.size,
        task_units=task_units(rows, call.size, traffic, tuning),
        row_flags=mask_length(call),
        row_words=words.shape[-1],
        row_tiles=ends.shape[-1],
        tile_words=call.tile // WORD,
        count_bytes=ends.dtype.itemsize,
        mask_stride=0 if shares_mask else 1,
    )
    return launch(grid, works, tuning)


def _move_column(
    kind: KernelKind, column: Column, batch: tuple[int, ...], size: int, words: Array, ends: Array
) -> Work:
    row, dtype = column.fill.shape[len(batch) :], column.fill.dtype
    width = math.prod(row) * dtype.itemsize
    shares_fill = math.prod(column.fill.shape[: len(batch)]) == 1
    is_indices = column.values is None
    fill = column.fill if shares_fill else Column(None, as_bits(column.fill)).fills(batch)
    result = jax.ShapeDtypeStruct((*batch, size, *row), dtype)
    return Work(
        kernel=Kernel(KernelKind.INDICES, width) if is_indices else Kernel.moving(kind, width),
        buffers=KernelBuffers[Any](words, ends, column.values, fill, result),
        width=width,
        source_length=0 if is_indices else column.rows(len(batch)),
        fill_stride=0 if shares_fill else 1,
    )
