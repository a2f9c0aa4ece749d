"""Moves a vector of elements in one step, with no branch on the data.

A step processes a few flags, and looks up their permutation of the lanes in a table.
"""

import numpy as np

from jaxcompact._backends.masks import WORD
from jaxcompact._backends.simd.code.integers import (
    Int,
    IntLike,
    Variable,
    clamp,
    low_bits,
    popcount,
)
from jaxcompact._backends.simd.code.memory import constant
from jaxcompact._backends.simd.code.vectors import Vector

_MOST_FLAGS = 8  # per step, so that a table has 256 rows and stays in the L1 cache
_UNSELECTED = -1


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


class Lanes:
    """How elements of one width fit in a vector. A step uses the lowest flags of its `bits`."""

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

    def append_positions(self, to: Variable, bits: Int, first: Int) -> None:
        """Appends the hits' positions, given `first`, the position of the step's first flag."""
        flags = low_bits(bits, self.step_flags)
        offsets = _look_up(_hits_first(self.step_flags), flags, self.width)
        (offsets + Vector.full(first, self.step_flags, self.width)).store(to)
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
        per_element = self.width // self.lane_bytes
        lanes = per_element * elements[:, :, None] + np.arange(per_element)
        lanes = lanes.reshape(len(elements), -1)
        whole_vectors = np.pad(lanes, [(0, 0), (0, self.lanes - lanes.shape[1])])
        return _look_up(whole_vectors, flags, self.lane_bytes)
