"""A counting sort in loops: one counts the keys, one sums the counts, and others place the keys.

A batch is one flat list in which each row has its own buckets, so a row's length doesn't matter.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.cpu.loops import count_up, read
from jaxcompact._grouping.group_by import Group, buckets_of

RecordMove = Callable[[Array, Array, Array], Array]  # (out, input index, sorted index) -> out

_FEW_COUNTS = 2048  # Up to this many groups in all rows, counting always beats a comparison sort.


def beats_a_sort(call: Group) -> bool:
    """Counting makes a few passes over the counts; a sort makes log2(length) over the keys."""
    *batch, length = call.keys.shape
    few_counts = math.prod(batch) * call.num_groups <= _FEW_COUNTS
    return few_counts or 2 * call.num_groups <= length * length.bit_length()


def counting_sort(call: Group) -> list[Array]:
    with jax.enable_x64(True):
        row, buckets, counts, starts = _count_and_sum(call.keys, call.num_groups)
        first, by_row = row * call.keys.shape[-1], (*row.shape[:-1], call.num_groups + 1)

        def place_keys(record: RecordMove) -> Array:
            """A flat index may wrap in the result's dtype. Subtracting `first` undoes that."""
            flat = _place_keys(buckets, starts, record, jnp.zeros(buckets.shape, call.dtype))
            return flat.reshape(call.keys.shape) - first.astype(call.dtype)

        # Each `place_keys` is a loop, which XLA removes if `only_wanted` discards its result.
        return call.only_wanted(
            indices=place_keys(lambda out, source, place: _put(out, place, source)),
            positions=place_keys(lambda out, source, place: _put(out, source, place)),
            counts=counts.reshape(by_row)[..., :-1].astype(call.dtype),
            offsets=(starts.reshape(by_row) - first).astype(call.dtype),
        )


def move_by_keys(keys: Array, num_groups: int, values: Array) -> Array:
    """Sorts `values` stably by `keys`, which have the same shape. Needs x64 to be on."""
    _, buckets, _, starts = _count_and_sum(keys, num_groups)
    flat = values.ravel()
    move = lambda out, source, place: _put(out, place, read(flat, source))
    return _place_keys(buckets, starts, move, jnp.zeros_like(flat)).reshape(values.shape)


def _count_and_sum(keys: Array, num_groups: int) -> tuple[Array, Array, Array, Array]:
    """Each row's number, each key's bucket, and each bucket's count and first slot."""
    *batch, length = keys.shape
    rows, row_buckets = math.prod(batch), num_groups + 1
    # Use unsigned indices, which dynamic_slice need not sign-extend or clamp from below.
    counter = np.dtype(np.uint32 if rows * max(length, row_buckets) < 2**32 else np.uint64)
    row = lax.iota(counter, rows).reshape(*batch, 1)
    buckets = row * row_buckets + buckets_of(keys, num_groups, counter)
    buckets = buckets.ravel().astype(np.min_scalar_type(rows * row_buckets))
    counts = _count(buckets, rows * row_buckets, counter)
    return row, buckets, counts, _sums_before(counts)


def _put(x: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_slice(x, value.astype(x.dtype)[None], (index,))


def _increment(counters: Array, index: Array) -> Array:
    return _put(counters, index, read(counters, index) + 1)


def _count(buckets: Array, length: int, counter: np.dtype) -> Array:
    count_key = lambda source, counts: _increment(counts, read(buckets, source).astype(counter))
    return count_up(buckets.size, counter, count_key, jnp.zeros(length, counter))


def _sums_before(counts: Array) -> Array:
    def add_count(bucket: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, sums = state
        return total + read(counts, bucket), _put(sums, bucket, total)

    start = jnp.zeros((), counts.dtype), jnp.zeros_like(counts)
    return count_up(counts.size, counts.dtype, add_count, start)[1]


def _place_keys(buckets: Array, starts: Array, record: RecordMove, out: Array) -> Array:
    """Assigns each key the next free slot of its bucket, and records that in `out` by `record`."""

    def place_key(source: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        cursors, out = state
        bucket = read(buckets, source).astype(source.dtype)
        cursors = _increment(cursors, bucket)
        # Read the cursor after its update, or XLA would copy `cursors` in every iteration.
        return cursors, record(out, source, read(cursors, bucket) - 1)

    return count_up(buckets.size, starts.dtype, place_key, (starts, out))[1]
