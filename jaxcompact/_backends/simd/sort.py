"""Launches the passes of a sort, whose kernels are a quicksort on vectors.

With enough rows for the threads, one pass sorts row after row. A long row is shared instead. One
pass sorts a sample of it, from which come the splitters between buckets. The next partitions each
chunk of the row into those buckets, and a third gathers each bucket from all chunks and sorts it.
Chunks and buckets fit a cache, so the row crosses memory twice.

The kernels give all zeros one form, and all NaNs. A last pass restores those that had another.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcompact._backends.simd.catalogue import SHORT_ROW_LANES, SortPass, SortStep
from jaxcompact._backends.simd.launch import Launch, task_units
from jaxcompact._backends.simd.records import SortBuffers, SortGrid
from jaxcompact._backends.simd.support import TOO_SMALL
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._core.types import ceil_div
from jaxcompact._grouping.group_by import Group, buckets_of, from_order
from jaxcompact._sorting.primitive import Sort
from jaxcompact._sorting.single_keys import by_single_keys

_LONGEST_ROW = 1 << 32  # A key of 32 bits shares an integer of 64 with its index.
_TOO_LONG = Refusal("the vector kernels hold a key's index in 32 bits")


def plan_sort(call: Sort, tuning: SimdTuning) -> Plan[Sort] | Refusal:
    if call.length == 1 or call.keys[0].size <= tuning.few_sorted_keys:
        return TOO_SMALL
    if call.length > _LONGEST_ROW:
        return _TOO_LONG
    by_kernel = functools.partial(sort_rows, tuning, flushes_subnormals=call.flushes_subnormals)
    return Plan(functools.partial(by_single_keys, by_kernel), "kernel")


def plan_group(call: Group, tuning: SimdTuning) -> Plan[Group] | Refusal:
    length, needs_order = call.keys.shape[-1], {"indices", "positions"}.intersection(call.wanted)
    if call.is_partition or not needs_order or call.keys.size <= tuning.few_sorted_keys:
        return TOO_SMALL
    if length > _LONGEST_ROW:
        return _TOO_LONG
    if call.num_groups < min(tuning.least_sorted_groups, length):
        return NextIsBest("one counting sort is faster while its counts fit the cache")

    def run(call: Group) -> list[Array]:
        buckets = buckets_of(call.keys, call.num_groups, call.dtype).reshape(-1, length)
        with jax.enable_x64(True):
            results = sort_rows(tuning, buckets, call.dtype, stores_keys=True)
        return from_order(call, *(x.reshape(call.keys.shape) for x in results))

    return Plan(run, "kernel that sorts")


def sort_rows(
    tuning: SimdTuning,
    keys: Array,
    index_dtype: np.dtype | None,
    stores_keys: bool,
    flushes_subnormals: bool = True,
) -> tuple[Any, Any]:
    rows, length = keys.shape
    row_lanes = next((lanes for lanes in SHORT_ROW_LANES if length <= lanes), None)
    kernel = SortPass(SortStep.ROWS, keys.dtype, index_dtype, stores_keys, row_lanes)
    grid = _choose_grid(kernel, rows, length, tuning)
    if keys.dtype.kind == "f" and flushes_subnormals:
        grid = grid._replace(least_nonzero=1 << np.finfo(keys.dtype).nmant)  # the least normal one
    parts, word = kernel.words.parts, kernel.words.dtype
    types: dict[str, Any] = {
        "sorted_keys": (keys.shape, keys.dtype),
        "indices": (keys.shape, index_dtype),
        "altered": ((rows, grid.chunks), bool),
        "spare": ((parts, rows, length), word),
        "words": ((parts, rows, length), word),
        "splitters": ((parts, rows, grid.buckets * grid.oversampling), word),
        "offsets": (
            (rows, grid.chunks, grid.buckets + 1),
            np.int32 if length < 2**31 else np.int64,
        ),
    }
    arrays = {"keys": keys}

    def run(step: SortStep, units: int, reads: Sequence[str], writes: Sequence[str]) -> None:
        launch = Launch(tuning)
        buffers = {name: launch.operand(arrays[name]) for name in reads}
        for name in writes:
            in_place = name in arrays
            buffers[name] = (
                launch.result_in_place_of(arrays[name]) if in_place else launch.result(*types[name])
            )
        launch.add_part(kernel._replace(step=step), grid, SortBuffers(**buffers))
        cost = 0 if step in (SortStep.SAMPLE, SortStep.RESTORE) else keys.size * kernel.words.bytes
        results = launch.run(units, task_units(units, 1, cost * tuning.sorted_byte_cost, tuning))
        arrays.update(zip(writes, results, strict=True))

    results = ["sorted_keys"] * stores_keys + ["indices"] * (index_dtype is not None)
    # Words that don't fit the scratch are sorted in the result, unless they hold indices too.
    if index_dtype is not None and length > kernel.words.most_in_scratch:
        results.append("spare")
    if grid.buckets == 1:
        run(SortStep.ROWS, rows, ["keys"], [*results, "altered"])
    else:
        run(SortStep.SAMPLE, rows, ["keys"], ["splitters"])
        run(
            SortStep.SPLIT,
            rows * grid.chunks,
            ["keys", "splitters"],
            ["words", "offsets", "altered"],
        )
        run(SortStep.BUCKETS, rows * grid.buckets, ["words", "offsets"], results)
    if kernel.alters_keys:
        run(SortStep.RESTORE, rows, ["keys", "altered"], ["sorted_keys"])
    return arrays.get("sorted_keys"), arrays.get("indices")


def _choose_grid(kernel: SortPass, rows: int, length: int, tuning: SimdTuning) -> SortGrid[int]:
    row_bytes, offset_bytes = length * kernel.words.bytes, 4 if length < 2**31 else 8
    longest = (
        tuning.longest_whole_row_bytes if rows >= tuning.many_rows else tuning.sorted_piece_bytes
    )
    if row_bytes <= longest or kernel.row_lanes:
        return SortGrid(rows, length, 1, 1, 0, offset_bytes)
    pieces = min(ceil_div(row_bytes, tuning.sorted_piece_bytes), tuning.most_sorted_pieces)
    buckets = 1 << (pieces - 1).bit_length()
    return SortGrid(rows, length, max(pieces // 2, 2), buckets, tuning.oversampling, offset_bytes)
