"""Lets threads share one pass over a long row of a mask, by a decoupled look-back.

A thread packs and counts a chunk of the row in its scratch memory, and publishes the count. It then
adds up the earlier chunks' counts, back to the nearest one that has published a running total. If a
count is slow to appear, the thread counts that chunk itself, so it never depends on another thread.
"""

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.compaction.masks import CountedRow, FlagPacker, MaskRecord
from jaxcompact._backends.simd.kernel import Task
from jaxcompact._backends.simd.lang import Int, Variable

MOST_CHUNK_WORDS = 1 << 13  # A chunk's words then take 32 KiB, and stay in the nearest caches.
# A chunk's status is 0 at first. Later it has one of these tags in its low bits, below a number.
_HAS_COUNT, _HAS_RUNNING_TOTAL, _TAG_BITS = 1, 2, 2
_MOST_POLLS = 2000  # A thread polls this often for a missing count, and then computes it itself.


class ChunksRecord(lang.Record):
    """A `Status` follows for each chunk of each row."""

    chunks: Int  # in a row
    chunk_tiles: Int
    padders: Int  # the work items that follow a row's chunks, and share the padding of its result


class Status(lang.Record):
    """Threads write to it. That is safe, as each run of a launch has its own copy of records."""

    value: Int


class ChunkCounter:
    def __init__(self, task: Task, mask: MaskRecord, packer: FlagPacker) -> None:
        self.record, self._mask, self._packer = task.read(ChunksRecord), mask, packer
        self._statuses = task.records.skip(mask.rows * self.record.chunks)
        self._words = task.scratch(MOST_CHUNK_WORDS, np.uint32)
        self._spare_words = task.scratch(MOST_CHUNK_WORDS, np.uint32)
        self._ends = task.scratch(1 + MOST_CHUNK_WORDS, np.int32)  # A tile has at least one word.

    def count(self, row: Int, chunk: Int) -> tuple[CountedRow, Int, Int]:
        """Returns a view of the chunk's tiles alone, and how many hits lie before it and in it."""
        mask, first_tile = self._mask, chunk * self.record.chunk_tiles
        words, ends = self._words[-first_tile * mask.tile_words :], self._ends[1 - first_tile :]
        ends[first_tile - 1] = hits = Variable(0)
        stop_tile = lang.minimum(first_tile + self.record.chunk_tiles, mask.row_tiles)
        with lang.for_(first_tile, stop_tile) as tile:
            stop = lang.minimum((tile + 1) * mask.tile_words, mask.row_words)
            hits += self._packer.pack_range(row, tile * mask.tile_words, stop, words)
            ends[tile] = hits
        own = row * self.record.chunks + chunk
        self._statuses.atomic_add(own, hits << _TAG_BITS | _HAS_COUNT)
        before = self.hits_before(row, chunk)
        self._statuses.atomic_add(own, before << _TAG_BITS | (_HAS_RUNNING_TOTAL - _HAS_COUNT))
        return CountedRow(mask, words, ends), before, hits.now()

    def hits_before(self, row: Int, chunk: Int) -> Int:
        hits, earlier = Variable(0), Variable(chunk - 1)
        with lang.while_(lambda: earlier >= 0):
            status, polls = Variable(0), Variable(0)
            with lang.while_(lambda: (status == 0) & (polls < _MOST_POLLS)):
                status.set(self._statuses.atomic_add(row * self.record.chunks + earlier, 0))
                polls += 1
            hits += status >> _TAG_BITS
            with lang.if_(status == 0):
                hits += self._count_again(row, earlier.now())
            earlier.set(lang.select((status & _HAS_RUNNING_TOTAL) != 0, -1, earlier - 1))
        return hits.now()

    def _count_again(self, row: Int, chunk: Int) -> Int:
        length = self.record.chunk_tiles * self._mask.tile_words
        start, stop = chunk * length, lang.minimum((chunk + 1) * length, self._mask.row_words)
        return self._packer.pack_range(row, start, stop, self._spare_words[-start:])
