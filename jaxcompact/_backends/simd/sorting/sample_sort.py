"""The three kernels by which threads share the sort of a long row.

The first sorts a sample of the row, from which come the splitters between buckets. The second
partitions each chunk of the row into those buckets, and the third gathers each bucket from all
chunks and sorts it. Chunks and buckets fit a cache, so the row crosses memory twice.
"""

import dataclasses

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task
from jaxcompact._backends.simd.lang import Buffer, Int, Variable
from jaxcompact._backends.simd.sorting import quicksort
from jaxcompact._backends.simd.sorting.packed_keys import KeyPacker, PackedArray, SortType, is_less

# The keys in a row's sample for each bucket. A bucket's size then deviates from the mean by 18%.
OVERSAMPLING = 32
_SCRAMBLER = 2654435761  # Knuth's multiplicative hash, so that a sample misses no periodic pattern


class BucketsRecord(lang.Record):
    """It follows the `SortRecord`."""

    buckets: Int  # in a row; a power of two
    samples: Buffer  # each row's sorted sample, as packed keys
    partitioned: Buffer  # each chunk's packed keys, bucket by bucket
    offsets: Buffer  # for each chunk, where its buckets start within it, and its length


class _Buckets(KeyPacker):
    def __init__(self, kind: SortType, task: Task) -> None:
        super().__init__(kind, task)
        self._own = task.read(BucketsRecord)
        self.count, self.partitioned = self._own.buckets, self.for_every_key(self._own.partitioned)
        self.sample_size = self.count * OVERSAMPLING

    def sample(self, row: Int) -> PackedArray:
        limb_stride = self.record.rows * self.sample_size
        return PackedArray(self.kind.packed, self._own.samples, limb_stride)[
            row * self.sample_size :
        ]

    def offsets(self, row: Int, chunk: Int) -> Buffer:
        number = row * self.record.chunks + chunk
        return self._own.offsets.view(np.int64)[number * (self.count + 1) :]

    def chunk_start(self, chunk: Int) -> Int:
        return chunk * self.record.length // self.record.chunks


@dataclasses.dataclass(frozen=True)
class SortSampleKernel(Kernel):
    """A work item is a row."""

    kind: SortType

    def emit(self, task: Task) -> None:
        buckets = _Buckets(self.kind, task)
        length, count = buckets.record.length, buckets.sample_size
        with lang.for_(task.start, task.stop) as row:
            with lang.for_(0, count) as k:
                index = k * length // count + (k * _SCRAMBLER >> 8) % lang.maximum(
                    length // count, 1
                )
                key = buckets.keys.load(row * length + index, lanes=1)
                buckets.sample(row).store(k, buckets.pack(key, index))
            quicksort.sort(buckets.sample(row), count)


@dataclasses.dataclass(frozen=True)
class SortSplitKernel(Kernel):
    """A work item is a chunk."""

    kind: SortType

    def emit(self, task: Task) -> None:
        buckets = _Buckets(self.kind, task)
        record = buckets.record
        with lang.for_(task.start, task.stop) as item:
            row, chunk = item // record.chunks, item % record.chunks
            start = buckets.chunk_start(chunk)
            length = buckets.chunk_start(chunk + 1) - start
            keys, offsets = (
                buckets.partitioned[row * record.length + start :],
                buckets.offsets(row, chunk),
            )
            record.altered[item] = buckets.pack_range(keys, row, start, length)
            is_sorted = quicksort.are_sorted(keys, length)
            offsets[0], offsets[buckets.count] = 0, length
            # Each round halves every range of buckets, by the splitter in its middle.
            half = Variable(buckets.count // 2)
            with lang.while_(lambda: half > 0):
                with lang.for_(half, buckets.count, 2 * half) as bucket:
                    first = offsets[bucket - half]
                    own, count = keys[first:], offsets[bucket + half] - first
                    splitter = buckets.sample(row)[bucket * OVERSAMPLING :]
                    with lang.if_(is_sorted):  # A partition would spoil the order.
                        offsets[bucket] = first + _count_less(own, count, splitter)
                    with lang.else_():
                        offsets[bucket] = first + quicksort.partition(own, count, splitter)
                half //= 2


def _count_less(sorted_keys: PackedArray, count: Int, bound: PackedArray) -> Int:
    is_before = lambda k: is_less(sorted_keys.load(k, lanes=1), bound.load(0, lanes=1)).any()
    return lang.binary_search(count, is_before)


@dataclasses.dataclass(frozen=True)
class SortBucketsKernel(Kernel):
    """A work item is a bucket."""

    kind: SortType

    def emit(self, task: Task) -> None:
        buckets = _Buckets(self.kind, task)
        record = buckets.record
        with lang.for_(task.start, task.stop) as item:
            row, bucket = item // buckets.count, item % buckets.count
            first, count, gathered = Variable(row * record.length), Variable(0), Variable(0)
            with lang.for_(0, record.chunks) as chunk:
                offsets = buckets.offsets(row, chunk)
                first += offsets[bucket]
                count += offsets[bucket + 1] - offsets[bucket]
            room = buckets.room_to_sort(first, count)
            with lang.for_(0, record.chunks) as chunk:
                offsets = buckets.offsets(row, chunk)
                start = row * record.length + buckets.chunk_start(chunk) + offsets[bucket]
                length = offsets[bucket + 1] - offsets[bucket]
                room[gathered:].copy_from(buckets.partitioned[start:], length)
                gathered += length
            quicksort.sort(room, count)
            buckets.unpack_range(room, first, count)
