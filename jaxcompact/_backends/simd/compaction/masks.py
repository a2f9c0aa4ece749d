"""A kernel's view of a mask: as flags that it must pack, or as words that have been counted."""

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Task
from jaxcompact._backends.simd.lang import Buffer, Int, IntLike, Variable
from jaxcompact._compaction.tile_count import WORD

WORD_PAIR = 2 * WORD  # the flags in two adjacent words, which fill one `Int`


class MaskRecord(lang.Record):
    """It is the first record of a compaction's kernel."""

    rows: Int
    row_flags: Int  # the flags in a row; any bits after them in the row's words are 0
    row_words: Int
    row_tiles: Int
    tile_words: Int
    row_stride: Int  # the stride between rows in `words` and `ends`: 1, or 0 for a shared mask
    words: Buffer
    ends: Buffer  # for each tile, the number of hits up to its end
    unpacked: Buffer  # the elements that a predicate tests, or else the mask's bytes


class PredicateScalar(lang.Record):
    """One of these follows the `MaskRecord` for each scalar argument of a predicate."""

    buffer: Buffer
    row_stride: Int  # the stride between rows in `buffer`: 1, or 0 if all rows share the scalar


def read_flags(words: Buffer, word: IntLike, flags: int) -> Int:
    """Reads one word, or a pair of them."""
    return words[word:].view(f"uint{flags}")[0]


class FlagPacker:
    """Packs flags into words. The flags are a predicate's results, or else a mask's bytes."""

    def __init__(self, task: Task, mask: MaskRecord, test: lang.Emitter | None) -> None:
        dtype, *scalar_dtypes = test.program.arguments if test else [np.dtype(bool)]
        self._scalars = [(task.read(PredicateScalar), each) for each in scalar_dtypes]
        self._test, self._mask, self._source = test, mask, mask.unpacked.view(dtype)
        self.whole_words = mask.row_flags // WORD

    def pack(self, row: Int, word: IntLike, flags: int = WORD) -> Int:
        """The buffer must have `flags` elements from this word on."""
        return self._pack(self._source[row * self._mask.row_flags + word * WORD :], row, flags)

    def pack_range(self, row: Int, start: Int, stop: Int, words: Buffer) -> Int:
        """Packs a row's words from `start` to `stop`, and returns the number of their hits."""
        word, hits, whole_stop = Variable(start), Variable(0), lang.minimum(stop, self.whole_words)
        with lang.while_(lambda: word + 1 < whole_stop):
            words[word:].view(np.uint64)[0] = bits = self.pack(row, word, WORD_PAIR)
            hits += lang.popcount(bits)
            word += 2
        with lang.if_(word < whole_stop):
            words[word] = bits = self.pack(row, word)
            hits += lang.popcount(bits)
            word += 1
        with lang.if_(word < stop):
            words[word] = bits = self._pack_partial_word(row)
            hits += lang.popcount(bits)
        return hits.now()

    def _pack_partial_word(self, row: Int) -> Int:
        """Packs the flags that end a row. At the buffer's end, it reads a padded copy of them."""
        mask, length = self._mask, self._mask.row_flags % WORD
        start = row * mask.row_flags + self.whole_words * WORD
        padded = lang.on_stack(WORD, self._source.dtype)
        with lang.if_(would_overrun := start + WORD > mask.rows * mask.row_flags):
            padded.copy_from(lang.constant(np.zeros(WORD, padded.dtype)), WORD)
            padded.copy_from(self._source[start:], length)
        elements = padded.if_else(would_overrun, self._source[start:])
        return lang.low_bits(self._pack(elements, row, WORD), length)

    def _pack(self, elements: Buffer, row: Int, lanes: int) -> Int:
        values = elements.load_components(0, lanes)
        for scalar, dtype in self._scalars:
            values.append(scalar.buffer.view(dtype).load_broadcast(row * scalar.row_stride, lanes))
        (flags,) = self._test.emit(dict(enumerate(values)), [0]) if self._test else values
        return lang.parts_of(flags)[0].bitmask()


def words_of_row(mask: MaskRecord, row: Int) -> Buffer:
    return mask.words.view(np.uint32)[row * mask.row_stride * mask.row_words :]


class CountedRow:
    """A row of a counted mask. A hit's rank is the number of hits before it."""

    def __init__(self, mask: MaskRecord, words: Buffer, ends: Buffer) -> None:
        self._mask, self.words, self.ends = mask, words, ends

    @classmethod
    def of(cls, mask: MaskRecord, count_dtype: np.dtype, row: Int) -> "CountedRow":
        ends = mask.ends.view(count_dtype)[row * mask.row_stride * mask.row_tiles :]
        return cls(mask, words_of_row(mask, row), ends)

    def total(self) -> Int:
        return self.ends[self._mask.row_tiles - 1]

    def hits_before_tile(self, tile: Int) -> Int:
        hits = Variable(0)
        with lang.if_(tile > 0):
            hits.set(self.ends[tile - 1])
        return hits.now()

    def hits_before(self, position: Int) -> Int:
        word = position // WORD
        tile = word // self._mask.tile_words
        hits = Variable(self.hits_before_tile(tile))
        with lang.for_(tile * self._mask.tile_words, word) as earlier:
            hits += lang.popcount(self.words[earlier])
        return hits + lang.popcount(lang.low_bits(self.words[word], position % WORD))

    def find(self, rank: Int) -> tuple[Int, Int, Int]:
        """The tile and the word of the hit of this rank, and that word's bits from the hit on."""
        tile = lang.binary_search(self._mask.row_tiles - 1, lambda k: self.ends[k] <= rank)
        word, last_word = Variable(tile * self._mask.tile_words), self._mask.row_words - 1
        bits, hits = Variable(self.words[word]), Variable(self.hits_before_tile(tile))
        with lang.while_(lambda: (hits + lang.popcount(bits) <= rank) & (word < last_word)):
            hits += lang.popcount(bits)
            word += 1
            bits.set(self.words[word])
        with lang.while_(lambda: (hits < rank) & (bits != 0)):
            bits.set(lang.without_lowest_bit(bits))
            hits += 1
        return tile, word.now(), bits.now()
