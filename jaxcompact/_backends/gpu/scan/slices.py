"""A thread's view of the slice that it scans: loads and stores in the scan's own order."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.warp import prepend, select_element
from jaxcompact._backends.gpu.scan.runs import Prefix, RunScanner
from jaxcompact._backends.gpu.scan_plans import ScanPlan
from jaxcompact._backends.gpu.thread.integers import clamp_to_int32, divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import select
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import (
    Element,
    load_element,
    load_leaf,
    store_leaf,
)
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import VECTOR_LENGTH
from jaxcompact._core.broadcasts import own_index


class StridedView(NamedTuple):
    """The addresses, in one buffer, of the positions of a piece: one tile of one slice."""

    origin: Pointer  # the address of the tile's first element in scan order
    stride: int  # the distance in elements from one scan position to the next
    # The number of elements after the slice's last whole vector, or None if vectors can't be used.
    ragged: int | None


class Positions(NamedTuple):
    """The positions `first + offset`. With static offsets, they share one address and one bound.

    An access moves `width` elements from each position: 1, or a 16-byte vector of 4.
    """

    first: Array
    offsets: range
    left: Array | int  # the number of positions from `first` to the end of the tile

    def load(self, line: StridedView, width: int = 1) -> list[Array]:
        if width == 1:
            return self.load_shifted(line, 0)
        values = []
        for pointer, is_whole, is_ragged in self._vectors(line):
            vector = [limb.astype(jnp.int32) for limb in pointer.load_vector(0, is_whole)]
            for k in range(line.ragged or 0):
                vector[k] |= pointer.load(k, is_ragged).astype(jnp.int32)
            values += vector[:: line.stride]
        return values

    def load_shifted(
        self, line: StridedView, shift: int, skips_first: Array | None = None
    ) -> list[Array]:
        """Loads, for each position, the element `shift` positions earlier."""
        wanted = [offset < self.left for offset in self.offsets]
        if skips_first is not None:
            wanted[0] &= ~skips_first
        places = self._places(line, -shift)
        return [load_leaf(*place, where) for place, where in zip(places, wanted, strict=True)]

    def store(self, line: StridedView, values: Sequence[Array], width: int = 1) -> None:
        if width == 1:
            for offset, place, value in zip(self.offsets, self._places(line), values, strict=True):
                store_leaf(*place, value, offset < self.left)
            return
        for number, (pointer, is_whole, is_ragged) in enumerate(self._vectors(line)):
            vector = values[number * VECTOR_LENGTH :][:VECTOR_LENGTH][:: line.stride]
            pointer.store_vector(0, vector, is_whole)
            for k in range(line.ragged or 0):
                pointer.store(k, vector[k], is_ragged)

    def _places(self, line: StridedView, shift: int = 0) -> list[tuple[Pointer, Array | int]]:
        """A pointer and index per position. Short rows save registers by sharing an index."""
        if len(self.offsets) == 1 and abs(line.stride) == 1:
            return [(line.origin, (self.first + shift) * line.stride)]
        return [(pointer, 0) for pointer in self._pointers(line, shift)]

    def _pointers(self, line: StridedView, shift: int = 0) -> list[Pointer]:
        start = line.origin + to_int64(self.first) * line.stride
        return [start + (offset + shift) * line.stride for offset in self.offsets]

    def _vectors(self, line: StridedView) -> Iterator[tuple[Pointer, ArrayLike, ArrayLike]]:
        """Yields each vector's lowest address, whether it is whole, and whether it is partial."""
        lowest = self._pointers(line, VECTOR_LENGTH - 1 if line.stride < 0 else 0)
        for offset, pointer in zip(self.offsets, lowest, strict=True):
            is_whole = offset + VECTOR_LENGTH <= self.left
            yield pointer, is_whole, (offset < self.left) & (offset + VECTOR_LENGTH > self.left)


@dataclasses.dataclass(frozen=True)
class Scan:
    """A scan's plan, operator, shape and direction."""

    plan: ScanPlan
    scanner: RunScanner  # applies the operator to a thread's consecutive elements
    shape: tuple[int, ...]  # the shape to which the leaves broadcast
    axis: int
    reverse: bool = False
    exclusive: bool = False


class ScanBuffers(NamedTuple):
    """Each field is empty or has an entry per leaf. Exactly one of `outs` and `totals` is empty."""

    leaves: Sequence[Pointer]
    inits: Sequence[Pointer]
    carries: Sequence[Pointer]
    outs: Sequence[Pointer | None]  # None for a leaf that isn't kept
    totals: Sequence[Pointer]


class _Place(NamedTuple):
    """Where a piece lies in one array."""

    slice: Array  # the slice's index in this array
    origin: Array  # the offset in the array of the tile's first element in scan order
    stride: int  # the distance in elements from one scan position to the next
    is_aligned: bool  # whether every four consecutive positions form one aligned 16-byte vector

    def line(self, buffer: Pointer, length: int) -> StridedView:
        ragged = length % VECTOR_LENGTH if self.is_aligned and buffer.dtype.itemsize == 4 else None
        return StridedView(buffer + self.origin, self.stride, ragged)


class Piece:
    """One tile of one slice. Pieces are numbered as the elements of (outer, tiles, inner)."""

    def __init__(self, scan: Scan, buffers: ScanBuffers, number: Array) -> None:
        self.scan, self.buffers, self.number = scan, buffers, number
        plan = scan.plan
        self.exists = number < plan.pieces
        rest, column = divide(number, plan.inner)
        row, self.tile = divide(rest, plan.tiles)
        start = to_int64(self.tile) * plan.tile
        self._count = clamp_to_int32(plan.length - start, plan.tile)
        position = plan.length - 1 - start if scan.reverse else start

        @functools.cache
        def place_in(shape: tuple[int, ...]) -> _Place:
            axis = scan.axis
            own_row = own_index(row, scan.shape[:axis], shape[:axis], divide)
            own_column = own_index(column, scan.shape[axis + 1 :], shape[axis + 1 :], divide)
            length, inner = shape[axis], math.prod(shape[axis + 1 :])
            varies = length == plan.length
            origin = (to_int64(own_row) * length + (position if varies else 0)) * inner
            stride = (-inner if scan.reverse else inner) if varies else 0
            from_the_start = math.prod(shape) == length and not scan.reverse
            is_aligned = abs(stride) == 1 and (from_the_start or length % VECTOR_LENGTH == 0)
            number = own_row * inner + own_column
            return _Place(number, origin + to_int64(own_column), stride, is_aligned)

        self._slices = [place_in(x.ref.shape).slice for x in buffers.leaves]
        self.leaves = [place_in(x.ref.shape).line(x, plan.length) for x in buffers.leaves]
        in_result = lambda out: place_in(scan.shape).line(out, plan.length)
        self.outs = [in_result(out) if out else None for out in buffers.outs]

    def prefetch(self, block: Block) -> None:
        for line in self.leaves:
            block.prefetch(line.origin, self._count, self.scan.plan.tile, line.stride)

    def load(self, first: Array, offsets: range) -> list[Element]:
        """The elements at `first + offset`."""
        return self.elements(
            [self.load_stripes(line, first, offsets) for line in self.leaves], first
        )

    def load_stripes(
        self, line: StridedView, first: Array, offsets: range, width: int = 1
    ) -> list[Array]:
        """Loads one leaf. An exclusive scan is an inclusive one of the elements moved up by one."""
        positions = self.positions(first, offsets)
        if self.scan.exclusive:
            return positions.load_shifted(line, 1, skips_first=self._is_first(first))
        return positions.load(line, width)

    def elements(self, leaves: Sequence[Sequence[Array]], position: Array) -> list[Element]:
        """Zips leaves into elements, and folds any `init` into the first one, at `position`."""
        first, *others = zip(*leaves, strict=True)
        if not self.buffers.inits:
            return [first, *others]
        is_first = self._is_first(position)
        pairs = zip(self.buffers.inits, self._slices, strict=True)
        init = [load_leaf(x, number, self.exists & is_first) for x, number in pairs]
        if self.scan.exclusive:
            return [select_element(is_first, init, first), *others]
        return [prepend(self.scan.scanner.combine, init, first, is_first), *others]

    def carry(self) -> Prefix | None:
        """The total of the slice's earlier tiles, if an earlier pass computed it. Else None."""
        if not self.buffers.carries:
            return None
        where, previous = self.exists & (self.tile > 0), self.number - self.scan.plan.inner
        return Prefix(load_element(self.buffers.carries, previous, where), where)

    def store(self, first: Array, offsets: range, elements: Sequence[Element]) -> None:
        for line, values in zip(self.outs, zip(*elements, strict=True), strict=False):
            if line:
                self.positions(first, offsets).store(line, values)

    def store_total(self, total: Element, where: Array | bool = True) -> None:
        """Stores the tile's total. A slice's last total includes padding, but is never used."""
        for out, value in zip(self.buffers.totals, total, strict=False):
            store_leaf(out, self.number, value, self.exists & where)

    def positions(self, first: Array, offsets: range) -> Positions:
        return Positions(first, offsets, select(spread(self.exists), self._count - first, 0))

    def _is_first(self, position: Array) -> Array:
        return (self.tile == 0) & (position == 0)
