"""Keeps a piece (one tile of one slice) in shared memory while a block scans it.

Global memory is read and written in stripes, so that accesses coalesce. In between, each thread
scans a span of consecutive elements, one short run at a time. Registers therefore don't limit a
tile's size, and with large tiles the memory stays busy while blocks wait in look-back.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.scan.runs import Span
from jaxcompact._backends.gpu.scan.slices import Piece, Positions, StridedView
from jaxcompact._backends.gpu.scan_plans import Staging
from jaxcompact._backends.gpu.thread.intrinsics import barrier, rolled_loop
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import Element
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import VECTOR_LENGTH
from jaxcompact._core.types import ceil_div

# Given the elements per access (1 or 4), returns a thread's first position and its offsets.
_Stripes = Callable[[int], tuple[Array, range]]


@dataclasses.dataclass(frozen=True)
class StagedPiece:
    """A block's pieces are interleaved in shared memory, as adjacent slices are in a buffer."""

    piece: Piece
    arrays: Sequence[Pointer]  # for each leaf, the piece's first element in shared memory
    span_number: Array  # the thread's index among the threads that share the piece

    def load(self) -> None:
        """Copies the piece from global memory. Costs one barrier."""

        def copy(stripes: _Stripes) -> None:
            widths = [1 if self.piece.scan.exclusive else self._width(x) for x in self.piece.leaves]
            # Load every leaf before storing any, so that the loads are in flight together.
            loaded = [
                self.piece.load_stripes(leaf, *stripes(width), width)
                for leaf, width in zip(self.piece.leaves, widths, strict=True)
            ]
            for line, values, width in zip(self._lines, loaded, widths, strict=True):
                self._positions(*stripes(width)).store(line, values, width)

        self._in_stripes(copy)
        barrier()

    def store(self) -> None:
        """Copies the results to global memory. Costs one barrier."""

        def copy(stripes: _Stripes) -> None:
            for line, out in zip(self._lines, self.piece.outs, strict=True):
                if out:
                    width = self._width(out)
                    values = self._positions(*stripes(width)).load(line, width)
                    self.piece.positions(*stripes(width)).store(out, values, width)

        barrier()
        self._in_stripes(copy)

    def any(self, test: Callable[[Element], Array]) -> Array:
        """Whether `test` holds for any element of the thread's span."""

        def test_run(number: Array, found: Array) -> Array:
            return functools.reduce(operator.or_, map(test, self._load_run(number)), found)

        return rolled_loop(self._runs, test_run, spread(jnp.bool_(False)))

    @property
    def span(self) -> Span:
        """The thread's own elements, which its results replace."""
        return Span(self._runs, self._load_run, self._store_run)

    @property
    def _staging(self) -> Staging:
        assert self.piece.scan.plan.staging is not None
        return self.piece.scan.plan.staging

    @property
    def _items(self) -> int:
        return self.piece.scan.plan.items

    @property
    def _runs(self) -> int:
        return self._staging.span // self._items

    @property
    def _lines(self) -> list[StridedView]:
        return [StridedView(x, self.piece.scan.plan.pieces_per_block, 0) for x in self.arrays]

    def _positions(self, first: Array, offsets: range) -> Positions:
        return Positions(first, offsets, self._staging.length - first)

    def _width(self, in_buffer: StridedView) -> int:
        """The elements that one access to this buffer moves."""
        fills_vectors = self._staging.copied_at_once % VECTOR_LENGTH == 0
        is_alone = self.piece.scan.plan.pieces_per_block == 1
        return VECTOR_LENGTH if in_buffer.ragged is not None and fills_vectors and is_alone else 1

    def _in_stripes(self, copy: Callable[[_Stripes], None]) -> None:
        span, spans, at_once = self._staging

        def copy_some(number: Array, _: None) -> None:
            first, length = number * (at_once * spans), at_once * spans
            copy(lambda width: (first + self.span_number * width, range(0, length, spans * width)))

        rolled_loop(ceil_div(span, at_once), copy_some, None)

    def _first_of_run(self, number: Array) -> Array:
        return self.span_number * self._staging.span + number * self._items

    def _run(self, number: Array) -> tuple[Positions, int]:
        """The positions of one of the thread's runs, and the elements that one access moves."""
        width = VECTOR_LENGTH if self._items == VECTOR_LENGTH else 1
        offsets = range(0, self._items, width)
        return Positions(self._first_of_run(number), offsets, left=self._items), width

    def _load_run(self, number: Array) -> list[Element]:
        run, width = self._run(number)
        return self.piece.elements([run.load(line, width) for line in self._lines], run.first)

    def _store_run(self, number: Array, results: Sequence[Element]) -> None:
        (run, width), by_leaf = self._run(number), zip(*results, strict=True)
        for line, values, out in zip(self._lines, by_leaf, self.piece.outs, strict=True):
            if out:
                run.store(line, values, width)
