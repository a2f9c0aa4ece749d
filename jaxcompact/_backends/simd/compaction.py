"""Plans each step of a compaction on the kernels, and launches it."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.simd.catalogue import Kernel, KernelKind
from jaxcompact._backends.simd.launch import Launch, nbytes, task_units
from jaxcompact._backends.simd.records import AxisColumn, Grid, KernelBuffers, Part, RowScalar
from jaxcompact._backends.simd.support import TOO_SMALL, check_predicate
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._compaction.columns import Column, ColumnCall, MaskAxis
from jaxcompact._compaction.gathering import scatter_by_index, searching_once
from jaxcompact._compaction.scatter import Coordinates, Expand, Scatter
from jaxcompact._compaction.tile_count import WORD, Flags, TileCount, word_count
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._core.types import as_bits, ceil_div
from jaxcompact._scans.block_scan import SumCounts

_POSITION_BITS = 31  # The kernel for coordinates multiplies positions in lanes of 32 bits.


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
    # A kernel needs computed values stored. That pays only for narrow rows that may all be kept.
    pays_to_store = call.size >= mask_length(call) and _widest(call) <= tuning.widest_stored_bytes
    can_read = call.values_are_stored or pays_to_store
    if has_values and (not can_read or _suits_a_gather(call, tuning)):
        if mask_length(call) <= tuning.short_gathered_row:
            return NextIsBest("one fusion gathers from so short a row, and stores no index")
        find_and_gather = functools.partial(scatter_and_gather, tuning)
        return searching_once(Plan(find_and_gather, "kernel, then XLA's gather"), call)
    return _plan_kernel(call, tuning)


def plan_coordinates(call: Coordinates, tuning: SimdTuning) -> Plan[Coordinates] | Refusal:
    is_short = _is_small(call, tuning) or mask_length(call) < tuning.shortest_long_row
    if is_short or call.copied_axes or mask_length(call) > 1 << _POSITION_BITS:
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
    # A backward pass has no flags. XLA has stored its forward values, which are as large.
    is_computed = not call.values_are_stored and call.counted.flags is not None
    if is_computed and sum(nbytes(c.values) for c in call.columns) > tuning.most_computed_bytes:
        return NextIsBest("XLA's gather computes the values, and stores none")
    return Plan(functools.partial(expand, tuning), "kernel")


def _widest(call: ColumnCall) -> int:
    """The bytes of a row, in the column that has the most."""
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
    """Whether the scatter should read the flags itself, so that XLA drops the other two steps.

    Only a task that has a whole row can do without the counts.
    """
    flags, rows = call.counted.flags, math.prod(call.counted.batch)
    if flags is None or not call.flags_are_stored or (flags.test and check_predicate(flags.test)):
        return False
    has_one_kernel = isinstance(call, Coordinates) or len(call.columns) == 1
    if not has_one_kernel or call.with_total or call.copied_axes or call.algorithm != "auto":
        return False
    moved = sum(call.size + (0 if x is None else mask_length(call)) for x, _ in call.columns)
    traffic = max(nbytes(flags.x), rows * moved * _widest(call))  # of the larger separate step
    has_whole_rows = traffic < tuning.least_shared_bytes or rows >= tuning.many_rows
    return has_whole_rows and mask_length(call) >= tuning.shortest_long_row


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
    words = launch.result((*batch, row_words), jnp.uint32)
    counts = launch.result((*batch, tiles), call.dtype)
    buffers = KernelBuffers(0, counts, words, flags=launch.operand(flags.x))
    scalars = _row_scalars(launch, flags)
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


def _row_scalars(launch: Launch, flags: Flags) -> list[RowScalar[int]]:
    return [
        RowScalar(launch.operand(x), 0)
        if x.size == 1
        else RowScalar(launch.operand(jnp.broadcast_to(x, flags.x.shape[:-1])), x.dtype.itemsize)
        for x in flags.scalars
    ]


def sum_counts(tuning: SimdTuning, call: SumCounts) -> list[Array]:
    counts, launch = call.counts, Launch(tuning)
    *batch, tiles = counts.shape
    grid = Grid(math.prod(batch), 1, row_tiles=tiles, count_bytes=counts.dtype.itemsize)
    buffers = KernelBuffers(launch.operand(counts), launch.result(counts.shape, counts.dtype))
    launch.add_part(Kernel(KernelKind.SUM_COUNTS), grid, Part(), buffers)
    return _run(launch, grid, tuning)


def scatter(tuning: SimdTuning, call: Scatter | Coordinates) -> list[Array]:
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


def _grid_of(call: ColumnCall) -> Grid[int]:
    words, ends, _ = call.counted
    return Grid(
        rows=math.prod(call.counted.batch),
        row_units=call.size,
        row_flags=mask_length(call),
        row_words=words.shape[-1],
        row_tiles=ends.shape[-1],
        tile_words=call.tile // WORD,
        count_bytes=ends.dtype.itemsize,
    )


def _move(kind: KernelKind, tuning: SimdTuning, call: ColumnCall) -> list[Array]:
    (words, ends, _), batch = call.counted, call.counted.batch
    grid, launch = _grid_of(call), Launch(tuning)
    if len(call.copied_axes) == len(batch):  # A single mask spares XLA a copy of it for each row.
        words, ends = (x[(0,) * len(batch)] for x in (words, ends))
        grid = grid._replace(mask_stride=0)
    mask = {"words": launch.operand(words), "ends": launch.operand(ends)}
    for kernel, part, buffers, last in _kernel_calls(launch, kind, call):
        launch.add_part(kernel, grid, part, buffers._replace(**mask), last)
    return _run(launch, grid, tuning)


def scatter_in_one_pass(tuning: SimdTuning, call: Scatter | Coordinates) -> list[Array]:
    flags, grid, launch = call.counted.flags, _grid_of(call), Launch(tuning)
    assert flags is not None
    ((kernel, part, buffers, last),) = _kernel_calls(launch, KernelKind.SCATTER, call)
    buffers, scalars = buffers._replace(flags=launch.operand(flags.x)), _row_scalars(launch, flags)
    kernel = kernel._replace(test=flags.test, packs=True)
    launch.add_part(kernel, grid, part, buffers, scalars, last)
    task_rows = task_units(grid.rows, 1, launch.traffic, tuning)
    return launch.run(grid.rows * call.size, task_rows * call.size)


class _KernelCall(NamedTuple):
    kernel: Kernel
    part: Part[int]
    buffers: KernelBuffers[int]  # without the mask's
    last_fields: Any = ()


def _kernel_calls(launch: Launch, kind: KernelKind, call: ColumnCall) -> list[_KernelCall]:
    """Adds the columns and their results to the launch. One kernel writes all the coordinates."""
    each = [_call_for_column(launch, kind, call, column) for column in call.columns]
    if not isinstance(call, Coordinates):
        return each
    axes = list(map(_axis_column, each, call.mask_axes))
    kernel = each[0].kernel._replace(kind=KernelKind.COORDINATES)
    return [each[0]._replace(kernel=kernel, last_fields=(len(axes), axes))]


def _call_for_column(
    launch: Launch, kind: KernelKind, call: ColumnCall, column: Column
) -> _KernelCall:
    batch = call.counted.batch
    row, dtype = column.fill.shape[len(batch) :], column.fill.dtype
    width = math.prod(row) * dtype.itemsize
    shares_fill = math.prod(column.fill.shape[: len(batch)]) == 1
    fill = column.fill if shares_fill else Column(None, as_bits(column.fill)).fills(batch)
    kernel, source, length = Kernel(KernelKind.INDICES, width), 0, 0
    if column.values is not None:
        kernel, source = Kernel.moving(kind, width), launch.operand(column.values)
        length = column.rows(len(batch))
    result = launch.result((*batch, call.size, *row), dtype)
    buffers = KernelBuffers(source, result, fill=launch.operand(fill))
    return _KernelCall(kernel, Part(width, length, 0 if shares_fill else 1), buffers)


def _axis_column(column: _KernelCall, axis: MaskAxis) -> AxisColumn[int]:
    def as_product(divisor: int) -> tuple[int, int]:
        """Granlund and Montgomery's multiplier and shift, which are exact for every position."""
        shift = _POSITION_BITS + (divisor - 1).bit_length()
        return ceil_div(1 << shift, divisor), shift

    skipped = 0, 0
    by_stride = as_product(axis.stride) if axis.stride > 1 else skipped
    by_length = skipped if axis.length is None else as_product(axis.length)
    arrays = column.buffers.result, column.buffers.fill, column.part.fill_stride
    return AxisColumn(*arrays, *by_stride, *by_length, axis.length or 0)


def _run(launch: Launch, grid: Grid[int], tuning: SimdTuning) -> list[Array]:
    rows, row_units = grid.rows, grid.row_units
    return launch.run(rows * row_units, task_units(rows, row_units, launch.traffic, tuning))
