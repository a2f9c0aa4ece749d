"""Loads and stores one leaf of a scan, at a thread's positions in a piece."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.hardware import VECTOR_WORDS
from jaxcompact._backends.gpu.thread.integers import to_int64
from jaxcompact._backends.gpu.thread.operators import load_leaf, store_leaf
from jaxcompact._backends.gpu.thread.pointer import Pointer


class StridedView(NamedTuple):
    """The addresses of a piece's positions in one buffer."""

    origin: Pointer  # at position 0
    stride: int  # from one position to the next
    # The number of elements after the slice's last whole vector, or None if vectors can't be used.
    ragged: int | None


class Positions(NamedTuple):
    """The positions `first + offset`. With static offsets, they share one address and one bound."""

    first: Array
    offsets: range
    left: Array  # The piece has this many positions from `first` on.

    def load(
        self, line: StridedView, shift: int = 0, skips_first: Array | None = None
    ) -> list[Array]:
        """Loads, for each position, the element `shift` positions earlier."""
        wanted = [offset < self.left for offset in self.offsets]
        if skips_first is not None:
            wanted[0] &= ~skips_first
        places = self._places(line, -shift)
        return [load_leaf(*place, where) for place, where in zip(places, wanted, strict=True)]

    def store(self, line: StridedView, values: Sequence[Array]) -> None:
        for offset, place, value in zip(self.offsets, self._places(line), values, strict=True):
            store_leaf(*place, value, offset < self.left)

    def load_vectors(self, line: StridedView) -> list[Array]:
        """Loads the 16-byte vector that starts at each position."""
        values = []
        for pointer, is_whole, is_ragged in self._vectors(line):
            words = pointer.load_vector(0, is_whole)
            for k in range(line.ragged or 0):
                words[k] |= pointer.load(k, is_ragged).astype(jnp.uint32)
            values += words[:: line.stride]
        return values

    def store_vectors(self, line: StridedView, values: Sequence[Array]) -> None:
        for number, (pointer, is_whole, is_ragged) in enumerate(self._vectors(line)):
            words = values[number * VECTOR_WORDS :][:VECTOR_WORDS][:: line.stride]
            pointer.store_vector(0, words, is_whole)
            for k in range(line.ragged or 0):
                pointer.store(k, words[k], is_ragged)

    def _places(self, line: StridedView, shift: int = 0) -> list[tuple[Pointer, Array | int]]:
        """A pointer and index per position. Short rows save registers by sharing an index."""
        if len(self.offsets) == 1 and abs(line.stride) == 1:
            return [(line.origin, (self.first + shift) * line.stride)]
        return [(pointer, 0) for pointer in self._pointers(line, shift)]

    def _pointers(self, line: StridedView, shift: int = 0) -> list[Pointer]:
        start = line.origin + to_int64(self.first) * line.stride
        return [start + (offset + shift) * line.stride for offset in self.offsets]

    def _vectors(self, line: StridedView) -> Iterator[tuple[Pointer, Array, Array]]:
        """Yields each vector's lowest address, whether it is whole, and whether it is partial."""
        lowest = self._pointers(line, VECTOR_WORDS - 1 if line.stride < 0 else 0)
        for offset, pointer in zip(self.offsets, lowest, strict=True):
            is_whole = offset + VECTOR_WORDS <= self.left
            yield pointer, is_whole, (offset < self.left) & ~is_whole
