"""Redistributes a warp's items between its lanes, through the warp's own shared memory.

Memory is read and written in stripes, so that accesses coalesce. A scan wants each lane to hold a
run of consecutive items, which it combines with no shuffle.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.block.steps import Block
from jaxcompact._backends.gpu.thread.intrinsics import from_words, to_words, warp_barrier
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import VECTOR_WORDS, WARP
from jaxcompact._core.types import ceil_div, log2

# A block with more words transposes in two rounds of half the lanes, so it needs at most 18 KiB.
_MOST_WORDS = 4096
# With a gap after every 32 words, no access has a bank conflict.
_PADDED_LINE = WARP + VECTOR_WORDS


def shared_words(threads: int, items: int) -> int:
    if items == 1:  # Nothing is transposed, but a shared array can't be empty.
        return 1
    return threads // WARP * _stripes_per_round(threads, items) * _PADDED_LINE


def _stripes_per_round(threads: int, items: int) -> int:
    return items // ceil_div(threads * items, _MOST_WORDS)


def _cell(position: Array) -> Array:
    return position + (position >> log2(WARP)) * VECTOR_WORDS


@dataclasses.dataclass(frozen=True)
class Transposer:
    """Each lane holds 1, 4, 8 or 16 `items`. A stripe has `width` items per lane: 1 or 4."""

    block: Block
    items: int
    shared: Pointer

    def stripes(self, width: int) -> tuple[Array, range]:
        """The lane's first position in the block's tile, and each stripe's offset from there."""
        first = width * self.block.positions(self.items // width)[0]
        return first, range(0, self.items * WARP, width * WARP)

    def to_runs(self, striped: Sequence[Array], width: int) -> list[Array]:
        return self._by_word(lambda words: self._words_to_runs(words, width), striped)

    def to_stripes(self, run: Sequence[Array], width: int) -> list[Array]:
        return self._by_word(lambda words: self._words_to_stripes(words, width), run)

    def _by_word(
        self, deal: Callable[[Sequence[Array]], list[Array]], values: Sequence[Array]
    ) -> list[Array]:
        if self.items == 1:
            return list(values)
        dealt = map(deal, zip(*map(to_words, values), strict=True))
        return list(map(from_words, zip(*dealt, strict=True)))

    def _words_to_runs(self, striped: Sequence[Array], width: int) -> list[Array]:
        run = [jnp.uint32(0)] * self.items
        for number, has_turn in enumerate(self._turns()):
            part = striped[number * self._per_round :][: self._per_round]
            _store(self._striped_cells(width), part, width, True)
            warp_barrier()
            loaded = _load(self._run_cells(), VECTOR_WORDS, has_turn)  # zeros in other turns
            run = [word | more for word, more in zip(run, loaded, strict=True)]
            warp_barrier()
        return run

    def _words_to_stripes(self, run: Sequence[Array], width: int) -> list[Array]:
        striped = []
        for has_turn in self._turns():
            _store(self._run_cells(), run, VECTOR_WORDS, has_turn)
            warp_barrier()
            striped += _load(self._striped_cells(width), width, True)
            warp_barrier()
        return striped

    @property
    def _per_round(self) -> int:
        return _stripes_per_round(self.block.threads, self.items)

    @property
    def _lanes_per_round(self) -> int:
        return WARP * self._per_round // self.items

    def _turns(self) -> list[Array]:
        turn = self.block.lane >> log2(self._lanes_per_round)
        return [turn == number for number in range(self.items // self._per_round)]

    def _from(self, position: Array) -> Pointer:
        return self.shared + (self.block.warp * (self._per_round * _PADDED_LINE) + _cell(position))

    def _striped_cells(self, width: int) -> list[Pointer]:
        first = self._from(self.block.lane * width)
        return [first + k * _PADDED_LINE for k in range(0, self._per_round, width)]

    def _run_cells(self) -> list[Pointer]:
        first = self._from((self.block.lane & (self._lanes_per_round - 1)) * self.items)
        return [first + k for k in range(0, self.items, VECTOR_WORDS)]


def _load(cells: Sequence[Pointer], width: int, where: Array | bool) -> list[Array]:
    if width == 1:
        return [cell.load(0, where) for cell in cells]
    return [word for cell in cells for word in cell.load_vector(0, where)]


def _store(
    cells: Sequence[Pointer], words: Sequence[Array], width: int, where: Array | bool
) -> None:
    for k, cell in enumerate(cells):
        if width == 1:
            cell.store(0, words[k], where)
        else:
            cell.store_vector(0, words[k * width : (k + 1) * width], where)
