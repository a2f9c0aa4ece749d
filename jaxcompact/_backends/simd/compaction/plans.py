"""Chooses between the kernels and XLA for each primitive of a compaction, and launches them."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.simd.compaction import chunks, coordinates
from jaxcompact._backends.simd.compaction.columns import ColumnRecord, ElementSize
from jaxcompact._backends.simd.compaction.expand import ExpandKernel
from jaxcompact._backends.simd.compaction.masks import MaskRecord, PredicateScalar
from jaxcompact._backends.simd.compaction.scatter import IndicesKernel, ScatterKernel
from jaxcompact._backends.simd.compaction.sum_counts import SumCountsKernel, SumCountsRecord
from jaxcompact._backends.simd.compaction.tile_count import TileCountKernel, TileCountRecord
from jaxcompact._backends.simd.lang import Record
from jaxcompact._backends.simd.launch import Launch, nbytes
from jaxcompact._backends.simd.support import TOO_SMALL, check_predicate
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._compaction.columns import Column, ColumnCall
from jaxcompact._compaction.gathering import scatter_by_index, searching_once
from jaxcompact._compaction.scatter import Coordinates, Expand, Scatter
from jaxcompact._compaction.tile_count import WORD, Flags, TileCount, word_count
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._core.types import as_bits, ceil_div
from jaxcompact._scans.block_scan import SumCounts


def plan_tile_count(call: TileCount, tuning: SimdTuning) -> Plan[TileCount] | Refusal:
    shape = call.flags.x.shape
    if math.prod(shape) <= tuning.few_elements or shape[-1] <= tuning.tiny_row:
        return TOO_SMALL
    if not call.is_stored:
        return NextIsBest("XLA packs the flags as it computes them, and stores no mask")
    refusal = call.flags.test and check_predicate(call.flags.test)
    return refusal or Plan(functools.partial(tile_count, tuning), "kernel")


def plan_sum_counts(call: SumCounts, tuning: SimdTuning) -> Plan[SumCounts] | Refusal:
    if call.counts.shape[-1] == 1:
        return TOO_SMALL
    return Plan(functools.partial(sum_counts, tuning), "kernel")


def plan_scatter(call: Scatter, tuning: SimdTuning) -> Plan[Scatter] | Refusal:
    if _is_small(call, tuning):
        return TOO_SMALL
    has_values = any(column.values is not None for column in call.columns)
    # A kernel can't fuse the values' producer, so XLA would have to store them first. Accept that
    # cost only if each element is narrow, and the result has room for all of the elements.
    pays_to_store = call.size >= mask_length(call) and _widest(call) <= tuning.widest_stored_bytes
    can_read = call.values_are_stored or pays_to_store or call.should_store_values
    if has_values and (not can_read or _suits_a_gather(call, tuning)):
        if mask_length(call) <= tuning.short_gathered_row:
            return NextIsBest("one fusion gathers from so short a row, and stores no index")
        find_and_gather = functools.partial(scatter_and_gather, tuning)
        return searching_once(Plan(find_and_gather, "kernel, then XLA's gather"), call)
    return _plan_kernel(call, tuning)


def plan_coordinates(call: Coordinates, tuning: SimdTuning) -> Plan[Coordinates] | Refusal:
    is_short = _is_small(call, tuning) or mask_length(call) < tuning.shortest_long_row
    if is_short or call.copied_axes or mask_length(call) > 1 << coordinates.POSITION_BITS:
        return NextIsBest("XLA divides the flat indices of short rows, and of very long ones")
    return _plan_kernel(call, tuning)


def _plan_kernel(call: Scatter | Coordinates, tuning: SimdTuning) -> Plan[Any]:
    if _suits_one_pass(call, tuning):
        return Plan(functools.partial(scatter_in_one_pass, tuning), "kernel, in one pass")
    return Plan(functools.partial(scatter, tuning), "kernel")


def plan_expand(call: Expand, tuning: SimdTuning) -> Plan[Expand] | Refusal:
    if _is_small(call, tuning):
        return TOO_SMALL
    if _suits_a_gather(call, tuning) or _widest(call) > tuning.widest_expanded_bytes:
        return NextIsBest("XLA's gather moves these values faster")
    # `flags` is None only in a backward pass. Exempt that pass from the limit on stored values,
    # since XLA has already stored the forward pass's values, which are just as large.
    is_computed = not call.values_are_stored and call.counted.flags is not None
    if is_computed and sum(nbytes(c.values) for c in call.columns) > tuning.most_computed_bytes:
        return NextIsBest("XLA's gather computes the values, and stores none")
    return Plan(functools.partial(move_columns, tuning), "kernel")


def _widest(call: ColumnCall) -> int:
    """The bytes that one flag selects, in the column where they are the most."""
    fills = (column.fill for column in call.columns)
    return max(math.prod(x.shape[len(call.counted.batch) :]) * x.dtype.itemsize for x in fills)


def _is_small(call: ColumnCall, tuning: SimdTuning) -> bool:
    batch = call.counted.batch
    widest = max(math.prod(column.fill.shape[len(batch) :]) for column in call.columns)
    flags = mask_length(call)
    searched = flags // tuning.flags_per_searched_element
    elements = math.prod(batch) * max(searched, call.size * widest)
    return elements <= tuning.few_elements or flags <= tuning.tiny_row


def _suits_one_pass(call: Scatter | Coordinates, tuning: SimdTuning) -> bool:
    """Whether the scatter should pack the flags, so that XLA drops tile count and block scan."""
    flags = call.counted.flags
    if flags is None or not call.flags_are_stored or (flags.test and check_predicate(flags.test)):
        return False
    has_one_kernel = isinstance(call, Coordinates) or len(call.columns) == 1
    if not has_one_kernel or call.with_total or call.copied_axes or call.algorithm != "auto":
        return False
    # Threads can share a row only in whole tiles, which very wide elements make too large.
    has_small_tiles = _bytes_per_row(call) <= tuning.task_bytes * call.counted.ends.shape[-1]
    keeps_threads_busy = has_small_tiles or not _shares_rows(call, tuning)
    return keeps_threads_busy and mask_length(call) >= tuning.shortest_long_row


def _bytes_per_row(call: ColumnCall) -> int:
    """What one pass reads and writes for each row of the batch."""
    assert call.counted.flags is not None
    inputs = [call.counted.flags.x, *(x for x, _ in call.columns if x is not None)]
    read = sum(map(nbytes, inputs)) // math.prod(call.counted.batch)
    return read + call.size * _widest(call) * len(call.columns)


def _shares_rows(call: ColumnCall, tuning: SimdTuning) -> bool:
    rows = math.prod(call.counted.batch)
    return rows < tuning.many_rows and rows * _bytes_per_row(call) >= tuning.least_shared_bytes


def _suits_a_gather(call: ColumnCall, tuning: SimdTuning) -> bool:
    """Whether XLA's gather should move the values. Kernels can't address sub-byte dtypes."""
    flags = mask_length(call)
    is_packed = any(jax.dtypes.itemsize_bits(c.fill.dtype) < 8 for c in call.columns)
    is_sparse = flags >= call.size * tuning.shared_flags_per_slot
    is_short = flags <= tuning.few_shared_flags
    searches_once = bool(call.copied_axes) and (is_sparse or is_short or call.values_are_reordered)
    return is_packed or call.is_transposed or searches_once


def tile_count(tuning: SimdTuning, call: TileCount) -> list[Array]:
    flags, launch = call.flags, Launch(tuning)
    *batch, length = flags.x.shape
    tiles, row_words = ceil_div(length, call.tile), word_count(length)
    mask = MaskRecord(
        rows=math.prod(batch),
        row_flags=length,
        row_words=row_words,
        row_tiles=tiles,
        tile_words=call.tile // WORD,
        row_stride=1,
        words=launch.result((*batch, row_words), jnp.uint32),
    )
    counts = TileCountRecord(counts=launch.result((*batch, tiles), call.dtype))
    kernel = TileCountKernel(call.dtype, flags.test)
    launch.add_kernel(kernel, *_with_unpacked_flags(launch, mask, flags), counts)
    return launch.run(math.prod(batch), tiles)


def _with_unpacked_flags(launch: Launch, mask: MaskRecord, flags: Flags) -> list[Record]:
    """The records that a `FlagPacker` reads."""
    records: list[Record] = [mask.replace(unpacked=launch.operand(flags.x))]
    for x in flags.scalars:
        per_row = x if x.size == 1 else jnp.broadcast_to(x, flags.x.shape[:-1])
        records.append(PredicateScalar(buffer=launch.operand(per_row), row_stride=int(x.size > 1)))
    return records


def sum_counts(tuning: SimdTuning, call: SumCounts) -> list[Array]:
    counts, launch = call.counts, Launch(tuning)
    *batch, tiles = counts.shape
    ends = launch.result(counts.shape, counts.dtype)
    record = SumCountsRecord(row_tiles=tiles, counts=launch.operand(counts), ends=ends)
    launch.add_kernel(SumCountsKernel(counts.dtype), record)
    return launch.run(math.prod(batch))


def scatter(tuning: SimdTuning, call: Scatter | Coordinates) -> list[Array]:
    moved = move_columns(tuning, call)
    return [*moved, call.counted.total] if call.with_total else moved


def scatter_and_gather(tuning: SimdTuning, call: Scatter) -> list[Array]:
    def find(fill: Array) -> Array:
        only_indices = dataclasses.replace(call, columns=[Column(None, fill)])
        return move_columns(tuning, only_indices)[0]

    return scatter_by_index(find, call)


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


def move_columns(tuning: SimdTuning, call: ColumnCall) -> list[Array]:
    """Scatters or expands by a mask that has been counted."""
    (words, ends, _), batch, launch = call.counted, call.counted.batch, Launch(tuning)
    mask = _mask_record(call)
    # If all rows share one mask, pass it only once, so that XLA needn't copy it for each row.
    if len(call.copied_axes) == len(batch):
        words, ends = (x[(0,) * len(batch)] for x in (words, ends))
        mask = mask.replace(row_stride=0)
    mask = mask.replace(words=launch.operand(words), ends=launch.operand(ends))
    _add_kernels(launch, call, [mask], count_dtype=ends.dtype)
    return launch.run(math.prod(batch), call.size)


def scatter_in_one_pass(tuning: SimdTuning, call: Scatter | Coordinates) -> list[Array]:
    flags, rows, launch = call.counted.flags, math.prod(call.counted.batch), Launch(tuning)
    assert flags is not None
    mask = _with_unpacked_flags(launch, _mask_record(call), flags)
    fields = {"count_dtype": None, "test": flags.test}
    if not _shares_rows(call, tuning):
        _add_kernels(launch, call, mask, **fields)
        return launch.run(rows, call.size, splits_rows=False)
    tiles = call.counted.ends.shape[-1]
    chunk_tiles = ceil_div(tiles * tuning.task_bytes, _bytes_per_row(call))
    chunk_tiles = min(chunk_tiles, chunks.MOST_CHUNK_WORDS * WORD // call.tile)
    count = ceil_div(tiles, chunk_tiles)
    padders = ceil_div(call.size * _widest(call), tuning.task_bytes)
    mask += [chunks.ChunksRecord(chunks=count, chunk_tiles=chunk_tiles, padders=padders)]
    mask += [chunks.Status()] * (rows * count)
    _add_kernels(launch, call, mask, shares_rows=True, **fields)
    return launch.run_in_tasks(rows * (count + padders), 1)


def _mask_record(call: ColumnCall) -> MaskRecord:
    return MaskRecord(
        rows=math.prod(call.counted.batch),
        row_flags=mask_length(call),
        row_words=call.counted.words.shape[-1],
        row_tiles=call.counted.ends.shape[-1],
        tile_words=call.tile // WORD,
        row_stride=1,
    )


def _add_kernels(launch: Launch, call: ColumnCall, mask: list[Record], **fields: Any) -> None:
    """Each column has a kernel, but for coordinates, which one kernel writes for all axes."""
    sizes, records = zip(*(_add_column(launch, call, x) for x in call.columns), strict=True)
    if isinstance(call, Coordinates):
        axes = list(map(coordinates.axis_record, records, call.mask_axes))
        kernel = coordinates.CoordinatesKernel(sizes[0], **fields)
        launch.add_kernel(kernel, *mask, records[0], coordinates.AxisCount(axes=len(axes)), *axes)
        return
    for_values = ExpandKernel if isinstance(call, Expand) else ScatterKernel
    for column, size, record in zip(call.columns, sizes, records, strict=True):
        kind = IndicesKernel if column.values is None else for_values
        launch.add_kernel(kind(size, **fields), *mask, record)


def _add_column(
    launch: Launch, call: ColumnCall, column: Column
) -> tuple[ElementSize, ColumnRecord]:
    batch = call.counted.batch
    element, dtype = column.fill.shape[len(batch) :], column.fill.dtype
    shares_fill = math.prod(column.fill.shape[: len(batch)]) == 1
    fill = column.fill if shares_fill else Column(None, as_bits(column.fill)).fills(batch)
    record = ColumnRecord(
        width=(width := math.prod(element) * dtype.itemsize),
        result_length=call.size,
        fill_stride=int(not shares_fill),
        result=launch.result((*batch, call.size, *element), dtype),
        fill=launch.operand(fill),
    )
    if column.values is not None:
        source = launch.operand(column.values)
        record = record.replace(source=source, source_length=column.rows(len(batch)))
    return ElementSize.of(width), record
