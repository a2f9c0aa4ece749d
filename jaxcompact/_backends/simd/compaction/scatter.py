"""The kernels that list the selected elements, or their positions."""

import abc
import dataclasses
from collections.abc import Callable

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.compaction import permutes
from jaxcompact._backends.simd.compaction.short_rows import scatter_short_rows
from jaxcompact._backends.simd.compaction.walk import Cursor, Density, HitWalker, WalkingKernel
from jaxcompact._backends.simd.kernel import Task, processor
from jaxcompact._backends.simd.lang import Buffer, Int, Variable
from jaxcompact._compaction.tile_count import WORD

# Values are prefetched one page ahead, since the processor's own prefetcher stops at a page's end.
_PREFETCH_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class IndicesKernel(WalkingKernel):
    def emit(self, task: Task) -> None:
        _IndexWalker(self, task).run()


@dataclasses.dataclass(frozen=True)
class ScatterKernel(WalkingKernel):
    def emit(self, task: Task) -> None:
        _ValueWalker(self, task).run()


class _ColumnWalker(HitWalker):
    """Writes one column. In a dense tile it stores whole vectors for every word."""

    def __init__(self, kernel: WalkingKernel, task: Task) -> None:
        super().__init__(kernel, task)
        if kernel.size.width and kernel.count_dtype is not None:
            scatter_short_rows(task, self.mask, self.column, self.append_vector)

    @abc.abstractmethod
    def sparse_flags_per_hit(self) -> int:
        """With more flags than this for each hit, listing the hits was measured to be faster."""

    @abc.abstractmethod
    def append_vector(
        self, to: Variable, row: Int, position: Int, bits: Int, skipped: int = 0
    ) -> None:
        """Appends one vector of results, for the flags from `position + skipped` on."""

    @abc.abstractmethod
    def append_word_pair(self, cursor: Cursor, bits: Int, usual_hits: Int) -> None:
        """Appends the results for two words, with AVX-512 VBMI2."""

    def readable_words(self, row: Int) -> Int:
        """The number of a row's words whose vectors load nothing out of bounds."""
        return self.mask.row_words

    def prefetch(self, row: Int, position: Int, flags: int) -> None:
        """Prefetches what a dense tile will read, as it takes `flags` flags at `position`."""

    def start_tile(
        self, cursor: Cursor, stop: Int, read: Callable[[int], Int], density: Density
    ) -> None:
        """Goes on for as long as whole vectors stay within the source and the task."""
        if not self.column.size.width:
            return
        (row, word, to, end), words = cursor, 2 if processor().has_vbmi2 else 1
        with lang.if_(~density.is_sparse(self.sparse_flags_per_hit())):
            usual_hits, reach = density.usual_hits(), self.column.permutes.reach(words * WORD)
            last_word = lang.minimum(stop, self.readable_words(row)) - words
            last_start = lang.minimum(end - 1, self.column.result_stop - reach)
            with lang.while_(lambda: (word <= last_word) & (to <= last_start)):
                bits, position = read(words * WORD), word * WORD
                self.prefetch(row, position, words * WORD)
                if processor().has_vbmi2:
                    self.append_word_pair(cursor, bits, usual_hits)
                else:
                    for skipped in range(0, WORD, self.column.permutes.flags):
                        self.append_vector(to, row, position, bits >> skipped, skipped)
                word += words


class _IndexWalker(_ColumnWalker):
    def sparse_flags_per_hit(self) -> int:
        return 512 if processor().has_vbmi2 else 32

    def write_hit(self, to: Int, row: Int, position: Int) -> None:
        self.column.result[to] = position

    def append_vector(
        self, to: Variable, row: Int, position: Int, bits: Int, skipped: int = 0
    ) -> None:
        self.column.permutes.append_positions(self.column.result, to, bits, position, skipped)

    def append_word_pair(self, cursor: Cursor, bits: Int, usual_hits: Int) -> None:
        first = cursor.word * WORD
        permutes.compress_positions(self.column.result, cursor.to, bits, first, usual_hits)


class _ValueWalker(_ColumnWalker):
    def sparse_flags_per_hit(self) -> int:
        return 24

    def write_hit(self, to: Int, row: Int, position: Int) -> None:
        in_bounds = lang.minimum(position, self.column.record.source_length - 1)
        self.column.write(to, self._source(row)[in_bounds:])

    def append_vector(
        self, to: Variable, row: Int, position: Int, bits: Int, skipped: int = 0
    ) -> None:
        source = self._source(row)[position:][skipped:]
        self.column.permutes.append_selected(self.column.result, to, bits, source)

    def append_word_pair(self, cursor: Cursor, bits: Int, usual_hits: Int) -> None:
        source = self._source(cursor.row)[cursor.word * WORD :]
        permutes.compress_selected(self.column.result, cursor.to, bits, source)

    def readable_words(self, row: Int) -> Int:
        overhang = self.column.permutes.reach(WORD) - WORD
        room = self.column.source_stop - row * self.column.record.source_length
        return (room - overhang) // WORD

    def prefetch(self, row: Int, position: Int, flags: int) -> None:
        source = self._source(row)[position:]
        for offset in range(0, flags * source.dtype.itemsize, lang.CACHE_LINE):
            source.view("uint8").prefetch(_PREFETCH_BYTES + offset)

    def _source(self, row: Int) -> Buffer:
        return self.column.source[row * self.column.record.source_length :]
