"""The two kernels of a stable counting sort, for keys that `survey.py` has found countable.

The first stores each key's digit, and counts the digits in each chunk of a row. The second turns
the counts into offsets, and writes each key, and its index, to the next free place for its digit.
"""

import dataclasses

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task
from jaxcompact._backends.simd.lang import Buffer, Int, Variable, Vector
from jaxcompact._backends.simd.sorting.packed_keys import KeyPacker, SortType
from jaxcompact._backends.simd.sorting.survey import COMPARED_KEYS, DigitRule, digits_of

MOST_DIGITS = 1 << 16  # Digits are stored as uint16, and this many offsets fit an L2 cache.
LANES = 16  # The counts are cleared and summed in vectors of this length.


class CountingRecord(lang.Record):
    """Both kernels read it after the `SortRecord`."""

    most_digits: Int  # a multiple of `LANES`
    rule: Buffer  # the `DigitRule` that the survey wrote
    digits: Buffer  # a uint16 for each key
    counts: Buffer  # `most_digits` int32 for each chunk


class _CountingSort(KeyPacker):
    def __init__(self, kind: SortType, task: Task) -> None:
        super().__init__(kind, task)
        self.own = task.read(CountingRecord)
        self.digit_count = lang.RecordReader(self.own.rule).read(DigitRule).count

    def counts(self, item: Int) -> Buffer:
        return self.own.counts.view(np.int32)[item * self.own.most_digits :]

    def digits(self, row: Int) -> Buffer:
        return self.own.digits.view(np.uint16)[row * self.record.length :]


@dataclasses.dataclass(frozen=True)
class SortCountKernel(Kernel):
    """A work item is a chunk, which must have at least `COMPARED_KEYS` keys."""

    kind: SortType

    def emit(self, task: Task) -> None:
        sort = _CountingSort(self.kind, task)
        with lang.for_(task.start, task.stop) as item:
            row, start, stop = sort.locate_chunk(item)
            counts, digits = sort.counts(item), sort.digits(row)
            with lang.for_(0, sort.digit_count, LANES) as digit:
                counts.store(digit, Vector.full(0, np.int32, LANES))
            with lang.for_(start, stop, COMPARED_KEYS) as wanted:
                first = lang.minimum(wanted, stop - COMPARED_KEYS)  # The last vector overlaps.
                keys = sort.keys.load(row * sort.record.length + first, COMPARED_KEYS)
                digits.store(first, digits_of(sort.ordered(keys), sort.own.rule))
            with lang.for_(start, stop) as index:
                digit = digits[index]
                counts[digit] = counts[digit] + 1


@dataclasses.dataclass(frozen=True)
class SortPlaceKernel(Kernel):
    """A work item is a chunk."""

    kind: SortType

    def emit(self, task: Task) -> None:
        sort, offsets = _CountingSort(self.kind, task), task.scratch(MOST_DIGITS, np.int32)
        record = sort.record
        with lang.for_(task.start, task.stop) as item:
            row, start, stop = sort.locate_chunk(item)
            _find_offsets(sort, row, item % record.chunks, offsets)
            row_start = row * record.length
            with lang.for_(start, stop) as index:
                digit = sort.digits(row)[index]
                place = offsets[digit]
                offsets[digit] = place + 1
                if self.kind.index_dtype is not None:
                    record.indices.view(self.kind.index_dtype)[row_start:][place] = index
                if self.kind.stores_keys:
                    key = sort.keys[row_start:][index]
                    record.sorted_keys.view(self.kind.key_bits)[row_start:][place] = key


def _find_offsets(sort: _CountingSort, row: Int, chunk: Int, offsets: Buffer) -> None:
    """A chunk's keys go after all keys of lesser digits, and after earlier chunks' equal ones."""
    chunks, lesser, totals = sort.record.chunks, Variable(0), lang.on_stack(LANES, np.int32)
    with lang.for_(0, sort.digit_count, LANES) as first:
        total = lang.VectorVariable(Vector.full(0, np.int32, LANES))
        with lang.for_(0, chunks) as other:
            with lang.if_(other == chunk):
                offsets.store(first, total)
            total += sort.counts(row * chunks + other).load(first, LANES)
        totals.store(0, total)
        with lang.for_(0, LANES) as lane:
            offsets[first + lane] = offsets[first + lane] + lesser
            lesser += totals[lane]
