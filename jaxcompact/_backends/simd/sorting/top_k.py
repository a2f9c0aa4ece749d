"""The kernel that selects a few of a row's keys, and reads the row once.

It compares a block of keys at a time with a bound, and appends those that pass to the *candidates*.
When those fill their buffer, a quickselect keeps the k best, and the k-th becomes the bound.

Rising keys would all pass such a bound. So the first bound comes from a sample of the whole row, as
in Floyd and Rivest's selection. In the rare case that fewer than k keys pass it, the row is read
again without one. Packing reverses the order, so here the best keys are the least.
"""

import dataclasses
import math

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task, processor
from jaxcompact._backends.simd.lang import Int, Variable, Vector
from jaxcompact._backends.simd.sorting import quicksort
from jaxcompact._backends.simd.sorting.packed_keys import KeyPacker, PackedArray, SortType

# A block is as many keys as a register has bytes, so at most this many. No chunk may be shorter.
MOST_BLOCK_KEYS = 64
# The buffer holds this many candidates beyond 2 * k, so that it seldom fills even for a small k.
_LEAST_SPARE_CANDIDATES = 128


class TopKRecord(lang.Record):
    """The kernel reads it after the `SortRecord`."""

    capacity: Int  # how many candidates a chunk's buffer holds
    sample_size: Int
    sample_rank: Int  # The first bound is the sample's key of this rank, counted from 0.


def top_k_record(chunk_length: int, k: int) -> tuple[TopKRecord, int]:
    """The record, and its capacity."""
    # A larger sample takes longer to draw, and a smaller one lets more keys pass.
    size = math.isqrt(2 * chunk_length)
    expected = k * size / chunk_length  # how many of the k best keys the sample has, on average
    # By a Poisson tail bound, the sample has more than `rank` of them in under 1% of the rows.
    rank = min(int(expected + 2.5 * math.sqrt(expected)) + 1, k - 1, size - 1)
    capacity = max(size, 2 * k + _LEAST_SPARE_CANDIDATES) + MOST_BLOCK_KEYS
    return TopKRecord(capacity=capacity, sample_size=size, sample_rank=rank), capacity


@dataclasses.dataclass(frozen=True)
class TopKKernel(Kernel):
    """A work item is a chunk of a row. It writes its k best keys, and their indices in the row."""

    kind: SortType

    def emit(self, task: Task) -> None:
        packer, own = KeyPacker(self.kind, task), task.read(TopKRecord)
        k = packer.record.kept
        with lang.for_(task.start, task.stop) as item:
            row, start, stop = packer.locate_chunk(item)
            candidates = packer.room_to_sort(item * own.capacity, own.capacity)
            packer.draw_sample(candidates, row, start, stop - start, own.sample_size)
            quicksort.sort(candidates, own.sample_size, own.sample_rank, own.sample_rank + 1)
            bound, count = Variable(packer.ordered_at(candidates, own.sample_rank)), Variable(0)
            with lang.while_(lambda: count < k):
                count.set(_collect(packer, candidates, own.capacity, row, start, stop, bound))
                bound.set(np.iinfo(self.kind.key_bits).max)
            quicksort.sort(candidates, count, 0, k)
            packer.unpack_range(candidates, item * k, k)


def _collect(
    packer: KeyPacker,
    candidates: PackedArray,
    capacity: Int,
    row: Int,
    start: Int,
    stop: Int,
    first_bound: Int,
) -> Int:
    """Collects keys up to `first_bound`, the k best of them included. Returns their number."""
    keys, k = packer.keys[row * packer.record.length :], packer.record.kept
    block, lanes = processor().register_bytes, candidates.kind.lanes
    bound = lang.VectorVariable(Vector.full(first_bound, keys.dtype, block))
    count = Variable(0)
    with lang.for_(start, stop, block) as position:
        # The last block and the last vector overlap the ones before, to stay within the chunk.
        passes = packer.ordered(keys.load(lang.minimum(position, stop - block), block)) <= bound
        with lang.if_(passes.any()):
            with lang.for_(position, lang.minimum(position + block, stop), lanes) as wanted:
                vector = keys.load(first := lang.minimum(wanted, stop - lanes), lanes)
                flags = packer.ordered(vector) <= bound.broadcast(lanes)
                flags = flags & (Vector.iota(keys.dtype, lanes) >= wanted - first)
                packed = [lang.flagged_first(limb, flags) for limb in packer.pack(vector, first)]
                candidates.store(count, packed)
                count += lang.popcount(flags.bitmask())
            with lang.if_(count + block > capacity):
                quicksort.sort(candidates, count, k - 1, k)
                count.set(k)
                # A later key must be strictly better than the k-th, since a tie goes to the first.
                kth = packer.ordered_at(candidates, k - 1)
                with lang.if_(kth == int(np.iinfo(keys.dtype.name).min)):
                    lang.break_()
                bound.set(kth - 1)
    return count.now()
