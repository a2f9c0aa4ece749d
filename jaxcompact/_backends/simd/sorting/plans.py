"""Chooses between the kernels and XLA for a sort or a top-k, and among the kernels."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxcompact._backends.simd.launch import nbytes
from jaxcompact._backends.simd.sorting import counting_sort, top_k
from jaxcompact._backends.simd.sorting.launches import RowSort
from jaxcompact._backends.simd.sorting.packed_keys import SortType
from jaxcompact._backends.simd.support import TOO_SMALL
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._grouping.group_by import Group, buckets_of, from_order
from jaxcompact._sorting.primitive import Sort, take_along
from jaxcompact._sorting.single_keys import by_single_keys
from jaxcompact._sorting.top_k import INDEX, TopK, by_rows

_LONGEST_ROW = 1 << 32  # An index must fit 32 bits, since it is packed beside its key in 64.
_TOO_LONG = Refusal("the vector kernels hold a key's index in 32 bits")


def plan_sort(call: Sort, tuning: SimdTuning) -> Plan[Sort] | Refusal:
    if call.length == 1 or call.keys[0].size <= tuning.few_sorted_keys:
        return TOO_SMALL
    if call.length > _LONGEST_ROW:
        return _TOO_LONG
    by_kernel = functools.partial(sort_rows, tuning, flushes_subnormals=call.flushes_subnormals)
    return Plan(functools.partial(by_single_keys, by_kernel, takes_narrow_keys=True), "kernel")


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


def plan_top_k(call: TopK, tuning: SimdTuning) -> Plan[TopK] | Refusal:
    if call.length == 1 or call.keys.size <= tuning.few_sorted_keys:
        return TOO_SMALL
    if not call.has_plain_keys:
        return Refusal(f"the vector kernels have no keys of {call.keys.dtype}")
    form = "kernel that filters" if _filters(call.length, call.k, tuning) else "kernel that sorts"
    return Plan(functools.partial(by_rows, functools.partial(top_k_of_rows, tuning)), form)


def sort_rows(
    tuning: SimdTuning,
    keys: Array,
    index_dtype: np.dtype | None,
    stores_keys: bool,
    flushes_subnormals: bool = True,
) -> tuple[Any, Any]:
    """The sorted keys and their indices, each of which is None if it is not wanted."""
    length, kind = keys.shape[1], SortType(keys.dtype, index_dtype, stores_keys)
    sort = RowSort(tuning, kind, keys, kept=length, flushes_subnormals=flushes_subnormals)
    # Skip the survey for wide keys without indices: the quicksort is then fast by itself, both on
    # few values and on sorted keys.
    gains_by_shortcuts = index_dtype is not None or keys.dtype.itemsize < 4
    if not (gains_by_shortcuts and tuning.least_surveyed_row <= length < 1 << 31):
        return sort.by_comparisons()
    most_digits = min(counting_sort.MOST_DIGITS, length // tuning.keys_per_digit)
    verdict, rule = sort.survey(most_digits)
    iota = lambda: index_dtype and lax.broadcasted_iota(index_dtype, keys.shape, 1)
    branches = [
        lambda: (keys if stores_keys else None, iota()),
        lambda: sort.by_counting(rule, most_digits),
    ]
    if most_digits < 1 << 8 * keys.dtype.itemsize:
        branches.append(sort.by_comparisons)
    return lax.switch(verdict, branches)  # The branches are in the order of `survey.Verdict`.


def _filters(length: int, k: int, tuning: SimdTuning) -> bool:
    return length >= max(tuning.least_filtered_row, k * tuning.keys_per_filtered_key)


def top_k_of_rows(
    tuning: SimdTuning, keys: Array, k: int, wants_values: bool, wants_indices: bool
) -> tuple[Any, Any]:
    (rows, length), index_dtype = keys.shape, INDEX if wants_indices else None
    kind = SortType(keys.dtype, index_dtype, wants_values, is_top_k=True)
    if not _filters(length, k, tuning):
        return RowSort(tuning, kind, keys, kept=k).by_comparisons()
    # Each chunk selects k keys of its own, so it must be far longer than that.
    least_chunk = max(k * tuning.chunk_keys_per_selected_key, top_k.MOST_BLOCK_KEYS)
    chunks = min(tuning.many_rows // rows, nbytes(keys) // tuning.least_chunk_bytes)
    chunks = min(chunks, length // least_chunk)
    if chunks <= 1 or nbytes(keys) < tuning.least_shared_bytes:
        return RowSort(tuning, kind, keys, kept=k).by_filter(chunks=1)
    best, indices = RowSort(tuning, kind._replace(stores_keys=True), keys, kept=k).by_filter(chunks)
    # Equal keys are still in the order of their indices, so the second selection is stable too.
    values, places = top_k_of_rows(tuning, best, k, wants_values, wants_indices)
    return values, take_along(indices, places, 1) if wants_indices else None
