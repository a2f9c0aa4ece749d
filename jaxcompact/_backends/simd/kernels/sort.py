"""The passes of a sort, which `simd/sort.py` describes. They turn keys into words and back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcompact._backends.simd.catalogue import SortPass, SortStep
from jaxcompact._backends.simd.code.scalars import (
    Int,
    Scratch,
    Variable,
    as_int,
    for_,
    if_,
    if_else,
    load,
    maximum,
    room_on_stack,
    select,
    store,
    while_,
)
from jaxcompact._backends.simd.code.vectors import (
    Numbers,
    ValueVariable,
    as_bits_of_an_int,
    first_lanes,
    lane_numbers,
    load_lanes,
    load_numbers,
    splat,
    store_lanes,
    store_numbers,
)
from jaxcompact._backends.simd.kernels.quicksort import (
    Word,
    WordAddress,
    Words,
    by_network,
    is_less,
)
from jaxcompact._backends.simd.kernels.record import RecordReader
from jaxcompact._backends.simd.kernels.task import IntegerRow
from jaxcompact._backends.simd.records import SortBuffers, SortGrid

_SCRAMBLER = (
    2654435761  # Knuth's multiplicative hash, so that a sample misses no period of the keys
)


class SortKernel:
    def __init__(
        self, kernel: SortPass, record: RecordReader, scratch: Scratch, words: Words
    ) -> None:
        self._scratch = scratch
        self._kernel, self._words, self._grid = kernel, words, record.read(SortGrid)
        self._buffers = SortBuffers(*map(record.address_of, record.read(SortBuffers)))
        self._key_bits = np.dtype(f"int{8 * kernel.key_dtype.itemsize}")

    def run(self, start: Int, stop: Int) -> None:
        run_unit = {
            SortStep.ROWS: self._sort_short_row if self._kernel.row_lanes else self._sort_row,
            SortStep.SAMPLE: self._sample_row,
            SortStep.SPLIT: self._split_chunk,
            SortStep.BUCKETS: self._sort_bucket,
            SortStep.RESTORE: self._restore_row,
        }[self._kernel.step]
        with for_(start, stop) as unit:
            run_unit(unit)

    def _sort_row(self, row: Int) -> None:
        first, count = row * self._grid.length, self._grid.length
        place = self._room_for(first, count)
        store(self._buffers.altered + row, self._pack(place, row, as_int(0), count), size=1)
        self._words.sort(place, count)
        self._unpack(place, first, count)

    def _sort_short_row(self, row: Int) -> None:
        """It stays in registers. A load would have to wait for a masked store to the stack."""
        length, greatest = self._grid.length, np.iinfo(self._words.dtype).max
        lanes = first_lanes(length, self._key_bits, self._kernel.row_lanes or 0)
        keys = self._key(row, as_int(0), lanes)
        word = [lanes.where(part, greatest) for part in self._as_word(keys, as_int(0))]
        self._store_results(row * length, by_network([word])[0], lanes)
        store(self._buffers.altered + row, _any(self._lost_bits(keys)), size=1)

    def _sample_row(self, row: Int) -> None:
        length, count = self._grid.length, self._grid.buckets * self._grid.oversampling
        with for_(0, count) as k:
            index = k * length // count + (k * _SCRAMBLER >> 8) % maximum(length // count, 1)
            self._words.store(
                self._splitters(row), k, self._as_word(self._key(row, index, 1), index)
            )
        self._words.sort(self._splitters(row), count)

    def _split_chunk(self, unit: Int) -> None:
        grid, words = self._grid, self._words
        row, chunk = unit // grid.chunks, unit % grid.chunks
        start, stop = self._chunk_start(chunk), self._chunk_start(chunk + 1)
        place = words.at(self._whole(self._buffers.words), row * grid.length + start)
        store(self._buffers.altered + unit, self._pack(place, row, start, stop - start), size=1)
        offsets, is_sorted = self._offsets(unit), words.are_sorted(place, stop - start)
        offsets[0], offsets[grid.buckets] = as_int(0), stop - start
        # Each round halves every range of buckets, by the splitter in its middle.
        step = Variable(grid.buckets >> 1)
        with while_(lambda: step > 0):
            with for_(step, grid.buckets, step * 2) as bucket:
                first, count = (
                    offsets[bucket - step],
                    offsets[bucket + step] - offsets[bucket - step],
                )
                own = words.at(place, first)
                splitter = words.at(self._splitters(row), bucket * grid.oversampling)
                with if_else(is_sorted) as (in_order, otherwise):
                    with in_order:  # A partition would spoil the order.
                        bound = words.load(splitter, 0, 1)
                        is_below = lambda k: is_less(words.load(own, k, 1), bound)
                        offsets[bucket] = first + _count_leading(is_below, count)
                    with otherwise:
                        offsets[bucket] = first + words.partition(own, count, splitter)
            step.set(step >> 1)

    def _sort_bucket(self, unit: Int) -> None:
        grid, words = self._grid, self._words
        row, bucket = unit // grid.buckets, unit % grid.buckets
        first, count = Variable(row * grid.length), Variable(0)
        with for_(0, grid.chunks) as chunk:
            offsets = self._offsets(row * grid.chunks + chunk)
            first += offsets[bucket]
            count += offsets[bucket + 1] - offsets[bucket]
        place, gathered = self._room_for(first, count), Variable(0)
        with for_(0, grid.chunks) as chunk:
            offsets = self._offsets(row * grid.chunks + chunk)
            start = row * grid.length + self._chunk_start(chunk) + offsets[bucket]
            length = offsets[bucket + 1] - offsets[bucket]
            words.copy(
                words.at(place, gathered), words.at(self._whole(self._buffers.words), start), length
            )
            gathered += length
        words.sort(place, count)
        self._unpack(place, first, count)

    def _restore_row(self, row: Int) -> None:
        """Copies the row's zeros and NaNs, in their order, over those of the result."""
        grid, width, altered = self._grid, self._key_bits.itemsize, Variable(0)
        with for_(0, grid.chunks) as chunk:
            altered.set(altered | load(self._buffers.altered + row * grid.chunks + chunk, size=1))
        with if_(altered != 0):
            result = self._buffers.sorted_keys + row * grid.length * width

            def first_place_of(word: int) -> Variable:
                at = lambda k: self._ordered(load_numbers(result + k * width, self._key_bits, 1))
                return Variable(_count_leading(lambda k: at(k) < word, grid.length))

            cursors = {word: first_place_of(word) for word in (0, self._bits_of(np.nan))}
            discarded = room_on_stack(width)
            with for_(0, grid.length) as index:
                key, to = self._key(row, index, 1), discarded
                for word, cursor in cursors.items():
                    matches = as_bits_of_an_int(self._ordered(key).equals(word))
                    to = select(matches != 0, result + cursor * width, to)
                    cursor += matches
                store_numbers(to, key)

    def _whole(self, buffer: Int) -> WordAddress:
        """For a buffer that has a word for each key of each row."""
        return WordAddress(buffer, self._grid.rows * self._grid.length * self._words.kind.width)

    def _splitters(self, row: Int) -> WordAddress:
        size = self._grid.buckets * self._grid.oversampling * self._words.kind.width
        return WordAddress(self._buffers.splitters + row * size, self._grid.rows * size)

    def _offsets(self, chunk: Int) -> IntegerRow:
        """Where each bucket starts within a chunk. The chunks are numbered across the rows."""
        width = self._grid.offset_bytes
        return IntegerRow(self._buffers.offsets + chunk * (self._grid.buckets + 1) * width, width)

    def _chunk_start(self, chunk: Int) -> Int:
        return chunk * self._grid.length // self._grid.chunks

    def _room_for(self, first: Int, count: Int) -> WordAddress:
        """Scratch memory if they fit, since that stays in the cache and takes no fresh pages."""
        kind, has_index = self._words.kind, self._kernel.index_dtype is not None
        room = self._scratch.room(kind.most_in_scratch * kind.bytes)
        in_scratch = WordAddress(room, as_int(kind.most_in_scratch * kind.width))
        buffer = self._buffers.spare if has_index else self._buffers.sorted_keys
        cases = zip(in_scratch, self._words.at(self._whole(buffer), first), strict=True)
        return WordAddress(*(select(count <= kind.most_in_scratch, *pair) for pair in cases))

    def _each_vector(self, count: Int, visit: Callable[[Int, Any], None]) -> None:
        """Calls `visit(index, lanes)`. For the last vector, `lanes` is a mask."""
        lanes = self._words.lanes
        with for_(0, whole := count & -lanes, lanes) as index:
            visit(index, lanes)
        with if_(whole < count):
            visit(whole, first_lanes(count - whole, self._words.dtype, lanes))

    def _pack(self, to: WordAddress, row: Int, start: Int, count: Int) -> Int:
        """Returns 1 if some key can't be recovered from its word, and else 0."""
        altered = ValueVariable(Numbers.full(0, self._key_bits, self._words.lanes))

        def pack(k: Int, lanes: Any) -> None:
            keys = self._key(row, start + k, lanes)
            self._words.store(to, k, self._as_word(keys, start + k), lanes)
            altered.set(altered.now() | self._lost_bits(keys))

        self._each_vector(count, pack)
        return _any(altered.now())

    def _lost_bits(self, keys: Numbers) -> Numbers:
        return keys ^ (self._as_key(self._ordered(keys)) if self._kernel.alters_keys else keys)

    def _unpack(self, source: WordAddress, first: Int, count: Int) -> None:
        def unpack(k: Int, lanes: Any) -> None:
            self._store_results(first + k, self._words.load(source, k, lanes), lanes)

        self._each_vector(count, unpack)

    def _store_results(self, index: Int, word: Word, lanes: Any) -> None:
        kernel, keys, indices = self._kernel, word[0], word[-1]
        store_in = lambda buffer, x: store_lanes(buffer + index * x.dtype.itemsize, x, lanes)
        if kernel.shares_a_part:
            keys, indices = keys.apply("ashr", 32).astype(np.int32), indices & 0xFFFFFFFF
        if kernel.stores_keys:
            store_in(self._buffers.sorted_keys, self._as_key(keys))
        if kernel.index_dtype is not None:
            store_in(self._buffers.indices, indices.astype(kernel.index_dtype))

    def _key(self, row: Int, index: Int, lanes: Any) -> Numbers:
        """The bits of the keys from this one on."""
        address = self._buffers.keys + (row * self._grid.length + index) * self._key_bits.itemsize
        return load_lanes(address, self._key_bits, lanes, 0)

    def _as_word(self, keys: Numbers, first_index: Int) -> Word:
        ordered = self._ordered(keys)
        if self._kernel.index_dtype is None:
            return [ordered]
        indices = lane_numbers(np.int64, keys.lanes) + splat(first_index, np.int64, keys.lanes)
        if self._kernel.shares_a_part:
            return [ordered.astype(np.int64).apply("shl", 32) | indices]
        return [ordered, indices]

    def _ordered(self, keys: Numbers) -> Numbers:
        """Signed integers in the keys' order. All zeros get one value, and so do all NaNs."""
        limits, dtype = np.iinfo(self._key_bits), self._kernel.key_dtype
        if dtype.kind != "f":
            return keys ^ limits.min if dtype.kind == "u" else keys
        size = keys & limits.max
        is_zero = size < splat(self._grid.least_nonzero, self._key_bits, keys.lanes)
        signed = is_zero.where(0, (keys < 0).where(-size, size))
        return (size > self._bits_of(np.inf)).where(self._bits_of(np.nan), signed)

    def _as_key(self, ordered: Numbers) -> Numbers:
        if self._kernel.key_dtype.kind != "f":
            return self._ordered(ordered)  # For integers it is its own inverse.
        return (ordered < 0).where(-ordered | np.iinfo(self._key_bits).min, ordered)

    def _bits_of(self, number: Any) -> int:
        return int(np.asarray(number, self._kernel.key_dtype).view(self._key_bits))


def _any(x: Numbers) -> Int:
    return select(as_bits_of_an_int(x.astype(bool)) != 0, 1, 0)


def _count_leading(holds: Callable[[Int], Numbers], count: Int) -> Int:
    """A binary search for the first index at which `holds` is false."""
    low, high = Variable(0), Variable(count)
    with while_(lambda: low < high):
        middle = (low + high) >> 1
        is_true = as_bits_of_an_int(holds(middle)) != 0
        low.set(select(is_true, middle + 1, low))
        high.set(select(is_true, high, middle))
    return low.now()
