"""Moves the elements that a mask selects a vector at a time, with no branch on the data.

Each method stores at `result[to]` or reads at `source[start]`, and advances that index by the hits.
"""

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.compaction.masks import WORD_PAIR
from jaxcompact._backends.simd.kernel import processor
from jaxcompact._backends.simd.lang import Buffer, Int, IntLike, Variable, Vector


class TablePermutes:
    """For any processor. The lowest `flags` bits choose a permutation of the lanes from a table."""

    def __init__(self, width: int) -> None:
        # Every instruction set can permute 16 bytes. AVX2 can also permute eight lanes of 4 bytes.
        has_wide_lanes = processor().register_bytes >= 32 and width >= 4
        self._lanes, self._lane_dtype = (8, "uint32") if has_wide_lanes else (16, "uint8")
        self._lanes_per_element = width // np.dtype(self._lane_dtype).itemsize
        self.elements = self._lanes // self._lanes_per_element  # the elements in one vector
        self.flags = min(self.elements, lang.MOST_TABLE_FLAGS)  # the flags per table lookup

    def reach(self, flags: IntLike) -> IntLike:
        """How many elements, from the first on, the vectors for `flags` flags may load or store."""
        return (flags - 1) // self.flags * self.flags + self.elements

    def append_positions(
        self, result: Buffer, to: Variable, bits: Int, first: Int, skipped: int = 0
    ) -> None:
        """Appends the hits' positions. The lowest flag has the position `first + skipped`.

        The calls for one word share `first`, so that it is broadcast to the lanes only once.
        """
        flags = lang.low_bits(bits, self.flags)
        offsets = lang.table_row(lang.set_bits_first(self.flags), flags, result.dtype)
        result.store(to, offsets + first + skipped)
        to += lang.popcount(flags)

    def append_selected(self, result: Buffer, to: Variable, bits: Int, source: Buffer) -> None:
        flags = lang.low_bits(bits, self.flags)
        order = self._permutation(lang.set_bits_first(self.flags), flags)
        result.store(to, lang.take(self._load(source), order).view(result.dtype))
        to += lang.popcount(flags)

    def spread(
        self, result: Buffer, bits: Int, source: Buffer, start: Variable, stop: Int, fills: Vector
    ) -> None:
        """Stores `source[start:stop]` at the hits while it lasts, and `fills` elsewhere."""
        flags, masks = lang.low_bits(bits, self.flags), lang.every_mask(self.flags)
        # An unselected lane gets a negative rank, which as an unsigned number is out of range.
        ranks = self._permutation(np.where(masks == 1, masks.cumsum(axis=1) - 1, -1), flags)
        elements = lang.take(self._load(source[start:]), ranks & (self._lanes - 1))
        lanes_left = lang.clamp(stop - start, 0, self.elements) * self._lanes_per_element
        spread = (ranks < lanes_left).where(elements, fills.view(self._lane_dtype))
        result.store(0, spread.view(result.dtype))
        start += lang.popcount(flags)

    def _load(self, source: Buffer) -> Vector:
        return source.view(self._lane_dtype).load(0, self._lanes)

    def _permutation(self, of_elements: np.ndarray, flags: Int) -> Vector:
        of_lanes = lang.in_narrower_lanes(of_elements, self._lanes_per_element)
        whole_vectors = np.pad(of_lanes, [(0, 0), (0, self._lanes - of_lanes.shape[1])])
        return lang.table_row(whole_vectors, flags, self._lane_dtype)


def compress_positions(
    result: Buffer, to: Variable, bits: Int, first: Int, usual_hits: IntLike = 0
) -> None:
    """Appends the positions of a word pair's hits, with AVX-512 VBMI2.

    It compresses them as bytes, and widens as many vectors of those as there are hits. It stores at
    least `usual_hits`, so that its branches go the same way for nearly every pair of words.
    """
    offsets, lanes = Vector.iota(np.uint8, WORD_PAIR), _lanes_of(result)
    packed = lang.compress(offsets, Vector.from_bitmask(bits, WORD_PAIR), offsets)
    hits, firsts = lang.popcount(bits), Vector.full(first, result.dtype, lanes)
    stored = lang.maximum(hits, usual_hits)

    def store_from(lane: int) -> None:
        widened = packed.shuffled(range(lane, lane + lanes)).astype(result.dtype)
        result[to:].store(lane, widened + firsts)
        if lane + lanes < WORD_PAIR:
            with lang.if_(stored > lane + lanes):
                store_from(lane + lanes)

    store_from(0)
    to += hits


def compress_selected(result: Buffer, to: Variable, bits: Int, source: Buffer) -> None:
    """Appends the elements that a word pair selects, with AVX-512 VBMI2.

    It compresses within a register, since compressing straight to memory is very slow on a Zen 4.
    """
    for first in range(0, WORD_PAIR, lanes := _lanes_of(result)):
        values, flags = source.load(first, lanes), Vector.from_bitmask(bits >> first, lanes)
        result.store(to, lang.compress(values, flags, values))
        to += lang.popcount(flags.bitmask())


def _lanes_of(buffer: Buffer) -> int:
    return processor().register_bytes // buffer.dtype.itemsize
