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


class BucketsRecord(lang.Record):
    """The kernels read it after the `SortRecord`."""

    buckets: Int  # how many buckets each row is split into: a power of two
    samples: Buffer  # each row's sorted sample, as packed keys
    partitioned: Buffer  # each chunk's packed keys, bucket by bucket
    offsets: Buffer  # for each chunk, where its buckets start within it, and its length


class _Buckets(KeyPacker):
    def __init__(self, kind: SortType, task: Task) -> None:
        super().__init__(kind, task)
        self._own = task.read(BucketsRecord)
        self.count, every_key = self._own.buckets, self.record.rows * self.record.length
        self.partitioned = PackedArray(kind.packed, self._own.partitioned, every_key)
        self.sample_size = self.count * OVERSAMPLING

    def sample(self, row: Int) -> PackedArray:
        limb_stride = self.record.rows * self.sample_size
        samples = PackedArray(self.kind.packed, self._own.samples, limb_stride)
        return samples[row * self.sample_size :]

    def offsets(self, row: Int, chunk: Int) -> Buffer:
        number = row * self.record.chunks + chunk
        return self._own.offsets.view(np.int64)[number * (self.count + 1) :]


@dataclasses.dataclass(frozen=True)
class SortSampleKernel(Kernel):
    """A work item is a row."""

    kind: SortType

    def emit(self, task: Task) -> None:
        buckets = _Buckets(self.kind, task)
        length, count = buckets.record.length, buckets.sample_size
        with lang.for_(task.start, task.stop) as row:
            buckets.draw_sample(buckets.sample(row), row, lang.as_int(0), length, count)
            quicksort.sort(buckets.sample(row), count, 0, count)


@dataclasses.dataclass(frozen=True)
class SortSplitKernel(Kernel):
    """A work item is a chunk."""

    kind: SortType

    def emit(self, task: Task) -> None:
        buckets = _Buckets(self.kind, task)
        record = buckets.record
        with lang.for_(task.start, task.stop) as item:
            row, start, stop = buckets.locate_chunk(item)
            keys, length = buckets.partitioned[row * record.length + start :], stop - start
            offsets = buckets.offsets(row, item % record.chunks)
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
                    with lang.if_(is_sorted):  # Search sorted keys, as a partition would mix them.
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
            first, count = Variable(0), Variable(0)
            with lang.for_(0, record.chunks) as chunk:
                offsets = buckets.offsets(row, chunk)
                first += offsets[bucket]
                count += offsets[bucket + 1] - offsets[bucket]
            with lang.if_((kept := lang.minimum(count, record.kept - first)) > 0):
                room = buckets.room_to_sort(row * record.length + first, count)
                _gather(buckets, row, bucket, room)
                quicksort.sort(room, count, 0, kept)
                buckets.unpack_range(room, row * record.kept + first, kept)


def _gather(buckets: _Buckets, row: Int, bucket: Int, to: PackedArray) -> None:
    gathered = Variable(0)
    with lang.for_(0, buckets.record.chunks) as chunk:
        offsets = buckets.offsets(row, chunk)
        start = row * buckets.record.length + buckets.chunk_start(chunk) + offsets[bucket]
        length = offsets[bucket + 1] - offsets[bucket]
        to[gathered:].copy_from(buckets.partitioned[start:], length)
        gathered += length
