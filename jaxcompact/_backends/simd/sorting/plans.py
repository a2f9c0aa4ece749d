"""Chooses between the kernels and XLA for a sort, and launches its passes."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcompact._backends.simd.kernel import Kernel
from jaxcompact._backends.simd.launch import Launch
from jaxcompact._backends.simd.sorting import sample_sort
from jaxcompact._backends.simd.sorting.packed_keys import SortRecord, SortType
from jaxcompact._backends.simd.sorting.restore import SortRestoreKernel
from jaxcompact._backends.simd.sorting.whole_rows import SHORT_ROW_LANES, SortRowsKernel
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
    (rows, length), kind = keys.shape, SortType(keys.dtype, index_dtype, stores_keys)
    chunks, buckets = _choose_chunks_and_buckets(kind, rows, length, tuning)
    flushes = keys.dtype.kind == "f" and flushes_subnormals
    least_nonzero = 1 << np.finfo(keys.dtype).nmant if flushes else 1  # the least normal float
    sizes = {"rows": rows, "length": length, "chunks": chunks, "least_nonzero": least_nonzero}
    limb, limbs = kind.packed
    types: dict[str, Any] = {
        "sorted_keys": (keys.shape, keys.dtype),
        "indices": (keys.shape, index_dtype),
        "altered": ((rows, chunks), bool),
        "spare": ((limbs, rows, length), limb),
        "partitioned": ((limbs, rows, length), limb),
        "samples": ((limbs, rows, buckets * sample_sort.OVERSAMPLING), limb),
        "offsets": ((rows, chunks, buckets + 1), np.int64),
    }
    arrays, full_cost = {"keys": keys}, keys.size * kind.packed.bytes * tuning.sorted_byte_cost

    def run(kernel: Kernel, items: int, cost: int, reads: list[str], writes: list[str]) -> None:
        launch = Launch(tuning)
        buffers = {name: launch.operand(arrays[name]) for name in reads}
        for name in writes:
            in_place = name in arrays
            buffers[name] = (
                launch.result_in_place_of(arrays[name]) if in_place else launch.result(*types[name])
            )
        of_buckets = {name: buffers.pop(name, 0) for name in ("samples", "partitioned", "offsets")}
        buckets_record = sample_sort.BucketsRecord(buckets=buckets, **of_buckets)
        launch.add_kernel(kernel, SortRecord(**sizes, **buffers), buckets_record)
        arrays.update(zip(writes, launch.run(items, cost=cost), strict=True))

    results = ["sorted_keys"] * stores_keys + ["indices"] * (index_dtype is not None)
    # Packed keys that don't fit the scratch are sorted in the result, unless they hold indices too.
    if index_dtype is not None and length > kind.packed.most_in_scratch:
        results.append("spare")
    if buckets == 1:
        row_lanes = next((lanes for lanes in SHORT_ROW_LANES if length <= lanes), None)
        run(SortRowsKernel(kind, row_lanes), rows, full_cost, ["keys"], [*results, "altered"])
    else:
        split = ["partitioned", "offsets"]
        run(sample_sort.SortSampleKernel(kind), rows, 0, ["keys"], ["samples"])
        kernel = sample_sort.SortSplitKernel(kind)
        run(kernel, rows * chunks, full_cost, ["keys", "samples"], [*split, "altered"])
        run(sample_sort.SortBucketsKernel(kind), rows * buckets, full_cost, split, results)
    if kind.alters_keys:
        run(SortRestoreKernel(kind), rows, 0, ["keys", "altered"], ["sorted_keys"])
    return arrays.get("sorted_keys"), arrays.get("indices")


def _choose_chunks_and_buckets(
    kind: SortType, rows: int, length: int, tuning: SimdTuning
) -> tuple[int, int]:
    row_bytes = length * kind.packed.bytes
    longest = tuning.longest_whole_row_bytes if rows >= tuning.many_rows else tuning.bucket_bytes
    if row_bytes <= longest or length <= SHORT_ROW_LANES[-1]:
        return 1, 1
    wanted = min(ceil_div(row_bytes, tuning.bucket_bytes), tuning.most_buckets)
    return max(wanted // 2, 2), 1 << (wanted - 1).bit_length()
