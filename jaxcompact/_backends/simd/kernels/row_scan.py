"""The kernel that scans a contiguous row inside each vector, for operators that never round.

Threads share a long row in pieces that fit the L2 cache. A thread reads its piece for the total,
finds its carry from the earlier pieces, and scans the piece while it is still cached. So memory is
read once. No thread waits: if an earlier piece's total is not there yet, it computes that itself.
The totals are always combined one by one, from the row's start, so timing changes no result.
"""

from collections.abc import Sequence

import numpy as np

from jaxcompact._backends.simd.catalogue import RowScan, is_float_extreme
from jaxcompact._backends.simd.code.scalars import (
    Condition,
    Int,
    IntLike,
    Variable,
    atomic_add,
    for_,
    if_,
    minimum,
    while_,
)
from jaxcompact._backends.simd.code.vectors import (
    Numbers,
    ValueVariable,
    in_every_lane,
    lane_numbers,
    load_components,
    parts_of,
    store_components,
)
from jaxcompact._backends.simd.kernels.record import RecordReader
from jaxcompact._backends.simd.records import FIELD_BYTES, RowBuffers, RowGrid
from jaxcompact._core.types import log2

Element = list[Numbers]  # a vector for each leaf

# A slot's progress. Its end is the total combined with the piece's carry.
_HAS_TOTAL, _HAS_END = 1, 2


class _Running:
    """Elements combined from left to right, of which there may be none yet."""

    def __init__(self, kernel: "RowScanKernel", initial: Element, is_valid: Condition) -> None:
        self._kernel, self._leaves = kernel, list(map(ValueVariable, initial))
        self.has_started = Variable(0)
        with if_(is_valid):
            self.has_started.set(1)

    def now(self) -> Element:
        return [leaf.now() for leaf in self._leaves]

    def set(self, element: Element) -> None:
        for leaf, value in zip(self._leaves, element, strict=True):
            leaf.set(value)
        self.has_started.set(1)

    def followed_by(self, element: Element) -> Element:
        has_left = in_every_lane(self.has_started != 0, element[0].lanes)
        return self._kernel.combine(self.now(), element, has_left)


class RowScanKernel:
    def __init__(self, scan: RowScan, record: RecordReader, register_bytes: int) -> None:
        self._scan, self._operator = scan, record.emitter_for(scan.operator)
        self._dtypes = scan.operator.arguments[: len(scan.operator.results)]
        # Such floats are held as integer keys. The emitter takes a step's dtype from its operands.
        self._on_keys = is_float_extreme(scan.operator)
        self._lanes = register_bytes // max(dtype.itemsize for dtype in self._dtypes)
        self._grid = record.read(RowGrid)
        self._slots = record.address_of(self._grid.slots)
        self._buffers = [
            RowBuffers(*map(record.address_of, record.read(RowBuffers))) for _ in self._dtypes
        ]

    def run(self, start: Int, stop: Int) -> None:
        grid = self._grid
        row = Variable(start // grid.pieces)
        piece = Variable(start - row * grid.pieces)
        with for_(start, stop):
            inits = [each.init + row * size for each, size in self._sizes()]
            carry = _Running(self, self._load(inits, 1), grid.has_inits != 0)
            with if_(grid.pieces > 1):
                self._find_carry(row.now(), piece.now(), carry)
            position = Variable(piece * grid.piece)
            end = minimum(position + grid.piece, grid.length)
            for lanes in self._lanes, 1:
                self._scan_by(lanes, row.now(), position, end, carry)
            piece += 1
            with if_(piece == grid.pieces):
                row += 1
                piece.set(0)

    def combine(self, left: Element, right: Element, has_left: Numbers | None = None) -> Element:
        """A lane without a left argument keeps the right one."""
        results: list = self._operator.emit(dict(enumerate([*left, *right])), range(len(right)))
        return results if has_left is None else list(map(has_left.where, results, right))

    def _find_carry(self, row: Int, piece: Int, carry: _Running) -> None:
        """Turns `carry` from the row's init into the piece's carry, and fills the piece's slot."""
        is_needed = piece + 1 < self._grid.pieces  # No piece follows the last, which is shorter.
        with if_(is_needed):
            self._publish(row, piece, _HAS_TOTAL, self._total(row, piece))

        known = Variable(piece)  # The pieces before this one are in the carry.
        with while_(lambda: self._lacks_end(row, known - 1)):
            known += -1
        with if_(known > 0):
            carry.set(self._load(self._fields(row, known - 1, _HAS_END), 1))
        with for_(known, piece) as earlier:
            has_total = self._progress(row, earlier) >= _HAS_TOTAL
            with if_(has_total):
                published = self._load(self._fields(row, earlier, _HAS_TOTAL), 1)
                carry.set(carry.followed_by(published))
            with if_(~has_total):
                carry.set(carry.followed_by(self._total(row, earlier)))
        with if_(is_needed):
            total = self._load(self._fields(row, piece, _HAS_TOTAL), 1)
            self._publish(row, piece, _HAS_END, carry.followed_by(total))

    def _slot(self, row: Int, piece: Int) -> Int:
        return self._slots + (row * self._grid.pieces + piece) * self._scan.slot_bytes

    def _fields(self, row: Int, piece: Int, progress: int) -> list[Int]:
        """The addresses of a slot's total or end, leaf by leaf."""
        leaves = len(self._dtypes)
        first = self._slot(row, piece) + (1 + (progress - 1) * leaves) * FIELD_BYTES
        return [first + leaf * FIELD_BYTES for leaf in range(leaves)]

    def _publish(self, row: Int, piece: Int, progress: int, element: Element) -> None:
        """Raises the slot's progress by one, to `progress`, once the element is stored."""
        for address, value in zip(self._fields(row, piece, progress), element, strict=True):
            self._store(address, value)
        atomic_add(self._slot(row, piece), 1)

    def _progress(self, row: Int, piece: Int) -> Int:
        """Adding 0 is a load after which the stores before a `_publish` are visible."""
        return atomic_add(self._slot(row, piece), 0)

    def _lacks_end(self, row: Int, piece: Int) -> Condition:
        progress = Variable(_HAS_END)
        with if_(piece >= 0):
            progress.set(self._progress(row, piece))
        return progress < _HAS_END

    def _total(self, row: Int, piece: Int) -> Element:
        """Each step pairs up the lanes of the totals so far and of the next vector, in order."""
        lanes, first = self._lanes, piece * self._grid.piece
        totals = list(map(ValueVariable, self._read(row, first, lanes)))
        with for_(first + lanes, first + self._grid.piece, lanes) as position:
            pairs = list(zip(totals, self._read(row, position, lanes), strict=True))
            half = lambda k: [a.now().shuffled(range(k, 2 * lanes, 2), b) for a, b in pairs]
            for total, value in zip(totals, self.combine(half(0), half(1)), strict=True):
                total.set(value)
        return _lanes_of(self._scan_lanes([total.now() for total in totals]), [lanes - 1])

    def _scan_by(
        self, lanes: int, row: Int, position: Variable, stop: Int, carry: _Running
    ) -> None:
        """Advances `position` and `carry` by as many whole vectors as there are before `stop`."""
        running = _Running(self, _lanes_of(carry.now(), [0] * lanes), carry.has_started != 0)
        with while_(lambda: position + lanes <= stop):
            before = running.now()
            results = running.followed_by(self._scan_lanes(self._read(row, position, lanes)))
            running.set(_lanes_of(results, [lanes - 1] * lanes))
            if self._scan.exclusive:
                shifted = range(lanes - 1, 2 * lanes - 1)
                results = [a.shuffled(shifted, b) for a, b in zip(before, results, strict=True)]
            self._write(row, position, results)
            position += lanes
        with if_(running.has_started != 0):
            carry.set(_lanes_of(running.now(), [0]))

    def _scan_lanes(self, element: Element) -> Element:
        """Sklansky's scan. Its first rounds stay within a register's halves, which is cheapest."""
        lanes = element[0].lanes
        for half in (1 << level for level in range(log2(lanes))):
            ends_of_lower_halves = [lane & -(2 * half) | (half - 1) for lane in range(lanes)]
            is_upper = (lane_numbers(np.int8, lanes) & half).astype(bool)
            element = self.combine(_lanes_of(element, ends_of_lower_halves), element, is_upper)
        return element

    def _sizes(self) -> list[tuple[RowBuffers[Int], int]]:
        return [(each, d.itemsize) for each, d in zip(self._buffers, self._dtypes, strict=True)]

    def _index(self, row: Int, position: IntLike, lanes: int) -> Int:
        """Of the vector's first element in memory."""
        length = self._grid.length
        return row * length + (length - position - lanes if self._scan.reverse else position)

    def _in_order(self, element: Element) -> Element:
        lanes = range(element[0].lanes)
        return _lanes_of(element, lanes[::-1]) if self._scan.reverse else element

    def _load(self, addresses: Sequence[Int], lanes: int) -> Element:
        pairs = zip(addresses, self._dtypes, strict=True)
        element = [parts_of(*load_components(at, dtype, 1, lanes))[0] for at, dtype in pairs]
        return (
            [_as_key(element[0], self._scan.operator.steps[0].name)] if self._on_keys else element
        )

    def _store(self, address: Int, value: Numbers) -> None:
        store_components(address, [_flipped_if_negative(value) if self._on_keys else value])

    def _read(self, row: Int, position: Int, lanes: int) -> Element:
        index = self._index(row, position, lanes)
        return self._in_order(self._load([x.leaf + index * n for x, n in self._sizes()], lanes))

    def _write(self, row: Int, position: Int, results: Element) -> None:
        index, results = self._index(row, position, results[0].lanes), self._in_order(results)
        for leaf in self._scan.stored:
            buffers, size = self._sizes()[leaf]
            self._store(buffers.result + index * size, results[leaf])


def _lanes_of(element: Element, lanes: Sequence[int]) -> Element:
    return [x.shuffled(lanes) for x in element]


def _as_key(x: Numbers, extreme: str) -> Numbers:
    """Integers in the order of the floats, in which a NaN wins the "max" or the "min".

    XLA's threads compare a subnormal number as 0, so it must also come out as 0.
    """
    limits = np.iinfo(x.bits().dtype.name)
    flushed = x.equals(0).where(x.bits() & limits.min, x.bits())
    winner = limits.max if extreme == "max" else limits.min  # These are the keys of two NaNs.
    return x.equals(x).where(_flipped_if_negative(flushed), winner)


def _flipped_if_negative(bits: Numbers) -> Numbers:
    """Turns a float's sign and magnitude into two's complement order, and back."""
    return (bits < 0).where(bits ^ np.iinfo(bits.dtype.name).max, bits)
