"""Block-wide collectives: scans, votes and loops that the threads of a block run together."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from jaxcompact._backends.gpu.block import warp
from jaxcompact._backends.gpu.block.lookback import Chain, TileOfSlice
from jaxcompact._backends.gpu.thread.integers import to_int64
from jaxcompact._backends.gpu.thread.intrinsics import as_scalar, ballot, barrier, select
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import Combine, Element
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import CACHE_LINE_BYTES, WARP
from jaxcompact._core.types import log2


@dataclasses.dataclass(frozen=True)
class Block:
    index: Array  # the block's index in the grid
    thread: Array  # the thread's index in the block
    warps: int
    chain: Chain | None = None

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def lane(self) -> Array:
        return self.thread & (WARP - 1)

    @property
    def warp(self) -> Array:
        return self.thread >> log2(WARP)

    def positions(self, items: int) -> list[Array]:
        """Each thread's share of `items * threads` positions.

        Each warp owns a contiguous range and reads it in stripes of 32, so accesses coalesce.
        """
        first = self.warp * (items * WARP) + self.lane
        return [first + item * WARP for item in range(items)]

    def scan(
        self, combine: Combine, elements: Sequence[Element], totals: Sequence[Pointer]
    ) -> tuple[list[Element], Element]:
        """The inclusive scan of the elements at `positions`, and their total.

        `totals` is shared memory for one element per warp. Costs one barrier.
        """
        scanned, warp_total = warp.striped_scan(combine, elements, self.lane)
        before, total = self._scan_warps(combine, warp_total, totals)
        return [warp.prepend(combine, before, x, self.warp > 0) for x in scanned], total

    def exclusive_scan(
        self, combine: Combine, element: Element, totals: Sequence[Pointer]
    ) -> tuple[Element, Element]:
        """Like `scan` with one element per thread, but exclusive. Thread 0's prefix is junk."""
        in_warp = warp.warp_scan(combine, element, self.lane)
        before_warp, total = self._scan_warps(combine, in_warp, totals)
        earlier_lanes = warp.shuffle_element("up", in_warp, 1)
        before_lane = warp.prepend(combine, before_warp, earlier_lanes, self.warp > 0)
        return warp.select_element(self.lane > 0, before_lane, before_warp), total

    def _scan_warps(
        self, combine: Combine, warp_total: Element, totals: Sequence[Pointer]
    ) -> tuple[Element, Element]:
        """Returns the earlier warps' total and the block's. Reads `warp_total` in the last lane."""
        lane = self.lane
        for shared, leaf in zip(totals, warp_total, strict=True):
            shared.store(self.warp, leaf, lane == WARP - 1)
        barrier()
        warp_totals = [shared.load(lane, lane < self.warps) for shared in totals]
        ends = warp.warp_scan(combine, warp_totals, lane, self.warps)
        before = warp.shuffle_element("idx", ends, self.warp - 1)
        return before, warp.shuffle_element("idx", ends, self.warps - 1)

    def any(self, flag: Array, votes: Pointer) -> Array:
        """Whether any thread's flag is set. `votes` holds a ballot per warp. Costs one barrier."""
        votes.store(self.warp, ballot(flag), self.lane == 0)
        barrier()
        return warp.any_in_warp(votes.load(self.lane, self.lane < self.warps) != 0)

    def in_first_warp(self, run: Callable[[], None]) -> None:
        pl.when(as_scalar(self.warp) == 0)(run)

    def prefetch(self, origin: Pointer, count: Array, most: int, stride: int = 1) -> None:
        """Starts to bring `count` elements, which is at most `most`, into the L2 cache."""
        if stride == 0:
            return
        step = max(1, CACHE_LINE_BYTES // (abs(stride) * origin.dtype.itemsize))
        for offset in range(0, most, self.threads * step):
            position = self.thread * step + offset
            (origin + to_int64(position) * stride).prefetch(0, position < count)

    def in_starting_order(self, prefetch: Callable[[], None] = lambda: None) -> "Block":
        """This block, numbered by when it started, as look-back needs. Costs one barrier.

        Blocks start nearly in the order of the grid. So `prefetch` asks for the tile that the
        block's place in the grid names, and the ticket's latency overlaps with that of the memory.
        """
        assert self.chain is not None
        prefetch()
        return dataclasses.replace(self, index=self.chain.take_ticket(self.thread))

    def look_back(
        self, combine: Combine, total: Element, at: TileOfSlice, shared: Sequence[Pointer]
    ) -> None:
        """Stores the earlier tiles' total in `shared`, or zeros in tile 0. Add a barrier after."""

        def climb() -> None:
            assert self.chain is not None
            before = self.chain.look_back(combine, total, at, self.lane)
            for pointer, leaf in zip(shared, before, strict=True):
                pointer.store(0, select(spread(at.tile) > 0, leaf, 0), self.lane == 0)

        self.in_first_warp(climb)

    def sweep(
        self, start: ArrayLike, stop: ArrayLike, items: int, body: Callable[[list[Array]], None]
    ) -> None:
        """Calls `body` with `items` positions per thread until they cover start..stop.

        Positions may exceed `stop`. Threads diverge, so `body` must use no shuffle or barrier.
        """
        stride, stop = items * self.threads, as_scalar(spread(jnp.asarray(stop, jnp.int32)))

        def advance(position: Array) -> Array:
            body([spread(position) + item * self.threads for item in range(items)])
            return position + stride

        lax.while_loop(lambda position: position < stop, advance, as_scalar(self.thread + start))
