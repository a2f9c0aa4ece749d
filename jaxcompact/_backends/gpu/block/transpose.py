"""Redistributes a warp's items between its lanes, through the warp's own shared memory.

Memory is read and written in stripes, so that accesses coalesce. A scan wants each lane to hold a
run of consecutive items, which it combines with no shuffle.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.thread.integers import from_limbs, to_limbs
from jaxcompact._backends.gpu.thread.intrinsics import warp_barrier
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import VECTOR_LENGTH, WARP
from jaxcompact._core.types import ceil_div, log2

# The most 32-bit values that a block's `Transposer` moves in one round, through 18 KiB of shared
# memory. A block with more values takes several rounds, each for some of the lanes of every warp.
_MOST_LIMBS = 4096
# The 32-bit cells in a row of a `Transposer`'s shared memory: 32, plus 4 to avoid bank conflicts.
_PADDED_LINE = WARP + VECTOR_LENGTH


def shared_limbs(threads: int, items: int) -> int:
    if items == 1:  # Nothing is transposed, but a shared array can't be empty.
        return 1
    return threads // WARP * _stripes_per_round(threads, items) * _PADDED_LINE


def _stripes_per_round(threads: int, items: int) -> int:
    return items // ceil_div(threads * items, _MOST_LIMBS)


def _cell(position: Array) -> Array:
    return position + (position >> log2(WARP)) * VECTOR_LENGTH


@dataclasses.dataclass(frozen=True)
class Transposer:
    """Converts a warp's items between stripes and runs, as CUB's BlockExchange does.

    Each lane holds 1, 4, 8 or 16 `items`. A stripe has `width` items per lane: 1 or 4.
    """

    block: Block
    items: int
    shared: Pointer

    def stripes(self, width: int) -> tuple[Array, range]:
        """The lane's first position in the block's tile, and each stripe's offset from there."""
        first = width * self.block.positions(self.items // width)[0]
        return first, range(0, self.items * WARP, width * WARP)

    def to_runs(self, striped: Sequence[Array], width: int) -> list[Array]:
        return self._by_limb(lambda limbs: self._limbs_to_runs(limbs, width), striped)

    def to_stripes(self, run: Sequence[Array], width: int) -> list[Array]:
        return self._by_limb(lambda limbs: self._limbs_to_stripes(limbs, width), run)

    def _by_limb(
        self, deal: Callable[[Sequence[Array]], list[Array]], values: Sequence[Array]
    ) -> list[Array]:
        if self.items == 1:
            return list(values)
        dealt = map(deal, zip(*map(to_limbs, values), strict=True))
        return list(map(from_limbs, zip(*dealt, strict=True)))

    def _limbs_to_runs(self, striped: Sequence[Array], width: int) -> list[Array]:
        run = [jnp.uint32(0)] * self.items
        for number, has_turn in enumerate(self._turns()):
            stripes = striped[number * self._per_round :][: self._per_round]
            _store(self._striped_cells(width), stripes, width, True)
            warp_barrier()
            loaded = _load(self._run_cells(), VECTOR_LENGTH, has_turn)  # 0 unless `has_turn`
            run = [limb | more for limb, more in zip(run, loaded, strict=True)]
            warp_barrier()
        return run

    def _limbs_to_stripes(self, run: Sequence[Array], width: int) -> list[Array]:
        striped = []
        for has_turn in self._turns():
            _store(self._run_cells(), run, VECTOR_LENGTH, has_turn)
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
        return [first + k for k in range(0, self.items, VECTOR_LENGTH)]


def _load(cells: Sequence[Pointer], width: int, where: Array | bool) -> list[Array]:
    if width == 1:
        return [cell.load(0, where) for cell in cells]
    return [limb for cell in cells for limb in cell.load_vector(0, where)]


def _store(cells: list[Pointer], limbs: Sequence[Array], width: int, where: Array | bool) -> None:
    for k, cell in enumerate(cells):
        if width == 1:
            cell.store(0, limbs[k], where)
        else:
            cell.store_vector(0, limbs[k * width : (k + 1) * width], where)
