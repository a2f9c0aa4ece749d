"""Copies and pads the elements of one task's column, singly or a vector at a time."""

import numpy as np

from jaxcompact._backends.simd.catalogue import Kernel
from jaxcompact._backends.simd.code import Processor
from jaxcompact._backends.simd.code.scalars import (
    Int,
    IntLike,
    Variable,
    clamp,
    constant,
    copy,
    for_,
    if_,
    load,
    low_bits,
    maximum,
    minimum,
    popcount,
    while_,
)
from jaxcompact._backends.simd.code.vectors import (
    Numbers,
    Vector,
    as_bits_of_an_int,
    as_flags,
    call_intrinsic,
    lane_numbers,
    load_numbers,
    splat,
    store_numbers,
)
from jaxcompact._backends.simd.kernels.task import Task
from jaxcompact._compaction.tile_count import WORD

_MOST_FLAGS = 8  # per step, so that a table has 256 rows and stays in the L1 cache
_UNSELECTED = -1
LONG_WORD = 2 * WORD  # the flags in one of the processor's integers
# By a register's bytes, those of the lanes that a processor with such registers can permute.
_PERMUTED_BYTES = {16: 1, 32: 4, 64: 8}


def _every_mask(flags: int) -> np.ndarray:
    """Row b has the bits of b, lowest first."""
    return (np.arange(1 << flags)[:, None] >> np.arange(flags)) & 1


def _hits_first(flags: int) -> np.ndarray:
    """Row b starts with the positions of b's set bits."""
    return np.argsort(1 - _every_mask(flags), axis=1, kind="stable")


def _ranks(flags: int) -> np.ndarray:
    masks = _every_mask(flags)
    return np.where(masks == 1, masks.cumsum(axis=1) - 1, _UNSELECTED)


def _look_up(table: np.ndarray, row: Int, lane_bytes: int) -> Vector:
    lanes = table.shape[1]
    address = constant(table.astype(np.int8).tobytes()) + row * lanes
    return Vector.load(address, lanes, 1).widened(lane_bytes)


def flagged_first(x: Numbers, flags: Numbers) -> Numbers:
    """The lanes of a whole register in another order, with the flagged ones first."""
    width, size = x.dtype.itemsize, x.lanes * x.dtype.itemsize
    if x.lanes > _MOST_FLAGS:  # Only AVX-512 has so many, and it has an instruction for this.
        others = _compress(x, ~flags, x).shuffled(reversed(range(x.lanes)))
        return _compress(x, flags, others)
    lane_bytes = _PERMUTED_BYTES[size]
    order = _look_up(
        _by_lanes(_hits_first(x.lanes), width // lane_bytes), as_bits_of_an_int(flags), lane_bytes
    )
    return Numbers(Vector(x.value).view(lane_bytes).take(order).view(width).value, x.dtype)


def _compress(x: Numbers, flags: Numbers, others: Numbers) -> Numbers:
    """The flagged lanes of `x`, and then the remaining lanes of `others`."""
    name = f"llvm.x86.avx512.mask.compress.v{x.lanes}i{8 * x.dtype.itemsize}"
    return Numbers(call_intrinsic(name, x.value.type, x.value, others.value, flags.value), x.dtype)


def _by_lanes(elements: np.ndarray, per_element: int) -> np.ndarray:
    """Turns a table of permutations of whole elements into one of their lanes."""
    lanes = per_element * elements[:, :, None] + np.arange(per_element)
    return lanes.reshape(len(elements), -1)


class Lanes:
    """Moves a vector of elements of one width in one step, with no branch on the data.

    A step takes the lowest flags of its `bits`, and looks up their permutation of the lanes.
    """

    def __init__(self, width: int, register_bytes: int) -> None:
        self.width = width
        # Each instruction set can permute 16 bytes. AVX2 can also permute eight lanes of 4 bytes.
        self.lanes, self.lane_bytes = (8, 4) if register_bytes >= 32 and width >= 4 else (16, 1)
        self.vector_bytes = self.lanes * self.lane_bytes
        self.step_flags = min(self.vector_bytes // width, _MOST_FLAGS)
        self.steps_in_word = range(0, WORD, self.step_flags)

    def reach(self, flags: IntLike) -> IntLike:
        """How many bytes from their start the steps for `flags` flags may load or store."""
        return (flags - 1) // self.step_flags * (self.step_flags * self.width) + self.vector_bytes

    def splat(self, element: Int) -> Vector:
        copies = Vector.full(element, self.vector_bytes // self.width, self.width)
        return copies.view(self.lane_bytes)

    def append_positions(self, to: Variable, bits: Int, first: Int, skipped: int = 0) -> None:
        """Appends the hits' positions. The step's first flag has the position `first + skipped`.

        A word's steps share `first`, so that it is copied into the lanes only once.
        """
        flags = low_bits(bits, self.step_flags)
        offsets = _look_up(_hits_first(self.step_flags), flags, self.width)
        in_lanes = lambda x: Vector.full(x, self.step_flags, self.width)
        (offsets + in_lanes(first) + in_lanes(skipped)).store(to)
        to += popcount(flags) * self.width

    def append_selected(self, to: Variable, bits: Int, source: Int) -> None:
        flags = low_bits(bits, self.step_flags)
        self._load(source).take(self._order(_hits_first(self.step_flags), flags)).store(to)
        to += popcount(flags) * self.width

    def spread(self, to: Int, bits: Int, source: Variable, source_end: Int, fill: Vector) -> None:
        """Stores `source`'s next elements at the hits while they last, and `fill` elsewhere."""
        flags = low_bits(bits, self.step_flags)
        ranks = self._order(_ranks(self.step_flags), flags)
        elements = self._load(source).take(ranks & self._full(self.lanes - 1))
        lanes_left = clamp(source_end - source, 0, self.vector_bytes) // self.lane_bytes
        ranks.where_below(self._full(lanes_left), elements, fill).store(to)
        source += popcount(flags) * self.width

    def _full(self, x: IntLike) -> Vector:
        return Vector.full(x, self.lanes, self.lane_bytes)

    def _load(self, address: Int) -> Vector:
        return Vector.load(address, self.lanes, self.lane_bytes)

    def _order(self, elements: np.ndarray, flags: Int) -> Vector:
        """The lane permutation for `flags`, given a table of permutations of whole elements."""
        lanes = _by_lanes(elements, self.width // self.lane_bytes)
        whole_vectors = np.pad(lanes, [(0, 0), (0, self.lanes - lanes.shape[1])])
        return _look_up(whole_vectors, flags, self.lane_bytes)


class CompressingLanes:
    """Appends the hits of a long word by the processor's own instruction.

    That compresses within a register. Its form that stores to memory is very slow on a Zen 4.
    """

    def __init__(self, width: int) -> None:
        self.width, self._dtype = width, np.dtype(f"uint{8 * width}")
        self._lanes = LONG_WORD // width  # A register has as many bytes as a long word has flags.

    def append_positions(
        self, to: Variable, bits: Int, first: Int, usual_hits: IntLike = 0
    ) -> None:
        """Compresses positions as bytes, and widens as many vectors of those as there are hits.

        It stores at least `usual_hits`, so that its branches go the same way for nearly every word.
        """
        offsets = lane_numbers(np.uint8, LONG_WORD)
        packed, hits = _compress(offsets, as_flags(bits, LONG_WORD), offsets), popcount(bits)
        firsts = splat(first, self._dtype, self._lanes)

        def store_from(lane: int) -> None:
            widened = packed.shuffled(range(lane, lane + self._lanes)).astype(self._dtype)
            store_numbers(to + lane * self.width, widened + firsts)
            if (after := lane + self._lanes) < LONG_WORD:
                with if_(maximum(hits, usual_hits) > after):
                    store_from(after)

        store_from(0)
        to += hits * self.width

    def append_selected(self, to: Variable, bits: Int, source: Int) -> None:
        for first in range(0, LONG_WORD, self._lanes):
            values = load_numbers(source + first * self.width, self._dtype, self._lanes)
            flags = as_flags(bits >> first, self._lanes)
            store_numbers(to, _compress(values, flags, values))
            to += popcount(as_bits_of_an_int(flags)) * self.width


class Elements:
    def __init__(self, task: Task, kernel: Kernel, processor: Processor) -> None:
        self._grid, self._part, self._buffers = task.grid, task.part, task.buffers
        self._kernel, self._chunk = kernel, kernel.chunk
        self.width: IntLike = kernel.width or task.part.width
        self.lanes = Lanes(kernel.width, processor.register_bytes) if kernel.width else None
        self.processor = processor
        # Stores must stay below the address `task_end`, and loads below `source_end`.
        self.task_end = task.buffers.result + task.stop * self.width
        self.source_end = self.source(task.grid.rows)

    def of_task(self, task: Task) -> "Elements":
        """Another column of the same kind."""
        return Elements(task, self._kernel, self.processor)

    def source(self, row: Int) -> Int:
        return self._buffers.source + row * (self._part.source_length * self.width)

    def result(self, row: Int) -> Int:
        return self._buffers.result + row * (self._grid.row_units * self.width)

    def fill(self, row: Int) -> Int:
        return self._buffers.fill + row * (self._part.fill_stride * self.width)

    def fills(self, row: Int) -> Vector:
        assert self.lanes
        return self.lanes.splat(load(self.fill(row), self.lanes.width))

    def copy(self, to: Int, source: Int) -> None:
        if self._chunk is None:
            copy(to, source, self.width)
            return
        last_chunk = self._part.width - self._chunk
        copy(to, source, self._chunk)
        copy(to + last_chunk, source + last_chunk, self._chunk)

    def pad(self, start: Int, end: Int, row: Int) -> None:
        """Writes the row's fill between two addresses, and perhaps a little beyond."""
        to, fill = Variable(start), self.fill(row)
        if lanes := self.lanes:
            fills = self.fills(row)
            last_start = minimum(end - 1, self.task_end - lanes.vector_bytes)
            with while_(lambda: to <= last_start):
                fills.store(to)
                to += lanes.vector_bytes
        with for_(to, end, self.width) as address:
            self.copy(address, fill)
