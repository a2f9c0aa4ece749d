"""Finds what comes before each thread's span, in a block that scans a tile of adjacent slices.

A span is the consecutive elements of one slice that one thread scans. Neighbouring threads own
neighbouring slices, so that their accesses coalesce.
"""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.lookback import TileOfSlice
from jaxcompact._backends.gpu.thread.intrinsics import barrier, rolled_loop
from jaxcompact._backends.gpu.thread.operators import Combine, Element, load_element, store_element
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP
from jaxcompact._core.types import log2


def shared_totals(threads: int, width: int) -> int:
    """The length of each array in the `totals` of `Spans.prefixes`. The carries come last."""
    return (threads // WARP if width == 1 else threads) + width


@dataclasses.dataclass(frozen=True)
class Spans:
    block: Block
    width: int  # the slices side by side: a power of two, of at most 32

    @property
    def number(self) -> Array:
        """The index of the thread's span in its slice's tile."""
        return self.block.thread >> log2(self.width)

    @property
    def place(self) -> Array | int:
        """The index of the thread's slice among the block's."""
        return 0 if self.width == 1 else self.block.thread & (self.width - 1)

    def prefixes(
        self,
        combine: Combine,
        of_span: Element,
        totals: Sequence[Pointer],
        at: TileOfSlice,
        has_slice: Array,
    ) -> tuple[Element, Element | None]:
        """The total of the tile's earlier spans, and with look-back that of the earlier tiles.

        The first is junk in span 0, and the second in tile 0. Costs up to two barriers.
        """
        block = self.block
        carries = [x + (shared_totals(block.threads, self.width) - self.width) for x in totals]
        if self.width == 1:
            before, total = block.exclusive_scan(combine, of_span, totals)
            if not block.chain:
                return before, None
            block.look_back(combine, total, at, carries)
            barrier()
            return before, load_element(carries, 0, True)

        is_leader = self.number == 0  # A slice's first thread scans the totals of its spans.

        def add_span(earlier: Array, total: Element) -> Element:
            index = (earlier + 1) * self.width + self.place
            total = combine(total, load_element(totals, index, is_leader))
            store_element(totals, index, total, is_leader)
            return total

        def scan_totals() -> None:
            total = rolled_loop(block.threads // self.width - 1, add_span, of_span)
            if block.chain:
                carry = block.chain.look_back_by_lane(combine, total, at, is_leader & has_slice)
                store_element(carries, self.place, carry, is_leader)

        store_element(totals, block.thread, of_span, True)
        barrier()
        block.in_first_warp(scan_totals)
        barrier()
        before = load_element(totals, block.thread - self.width, ~is_leader)
        return before, load_element(carries, self.place, True) if block.chain else None
