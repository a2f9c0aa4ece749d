"""Decoupled look-back: a tile learns the total of the tiles before it while they still run.

The totals of a slice's tiles are the leaves of a tree. A tile publishes its own total, and the
total of each node whose last leaf it is. On each level it combines its ancestor's earlier siblings.
So the order of operations depends only on the tile's index, and float results are reproducible bit
for bit. docs/internals/lookback.md explains why this is correct.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.gpu.block.warp import select_element, shuffle_element, warp_scan
from jaxcompact._backends.gpu.thread.integers import join_limbs, to_int64, to_limbs
from jaxcompact._backends.gpu.thread.intrinsics import as_scalar, ballot, barrier, sleep
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import Combine, Element
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP
from jaxcompact._core.types import log2

# The bit that marks a 64-bit cell of look-back's state as written. The cell's low half holds 32
# bits of a total, so one atomic store publishes both, with no memory fence.
_WRITTEN = 1 << 32
_FIRST_PAUSE_NS = 32  # the sleep after `_wait` first polls in vain; each later sleep doubles
_Sum = Callable[[Array, Array, Element], Element]  # (first node, count, zeros) -> the nodes' total
_Poll = tuple[Array, Array, list[Array]]  # (ballot of waiting lanes, next pause, values read)


class Trees(NamedTuple):
    """The layout of look-back's trees, one for each slice of a (rows, tiles, columns) array."""

    rows: int
    tiles: int
    columns: int
    limbs: int  # the number of 32-bit values that make up one tile's total
    longest_pause_ns: int
    radix: int = WARP

    @property
    def nodes(self) -> int:
        """An upper bound on one tree's nodes, stored by level. Only complete nodes are written."""
        return self.tiles * self.radix // (self.radix - 1)

    @property
    def cells_per_limb(self) -> int:
        return self.rows * self.nodes * self.columns

    def new_state(self) -> Array:
        """The ticket counter and the cells, as uint32 pairs, since x64 may be disabled."""
        return jnp.zeros(2 * (1 + self.limbs * self.cells_per_limb), jnp.uint32)


class TileOfSlice(NamedTuple):
    row: Array
    tile: Array  # the tile's index in its slice; a scalar, since it bounds a loop
    column: Array | int = 0


@dataclasses.dataclass(frozen=True)
class Chain:
    """Look-back's state in global memory.

    All lanes of a warp must call `look_back` or `look_back_by_lane`. Tile 0's result is undefined.
    """

    state: Pointer
    trees: Trees
    ticket: Pointer  # an int32 in shared memory

    def take_ticket(self, thread: Array) -> Array:
        """Numbers blocks as they start, so none waits for an unstarted one. Costs one barrier."""
        ticket = self.state.fetch_and_increment(0, thread == 0)
        self.ticket.store(0, ticket.astype(jnp.int32), thread == 0)
        barrier()
        return as_scalar(self.ticket.load(0))

    def look_back(self, combine: Combine, total: Element, at: TileOfSlice, lane: Array) -> Element:
        """Looks back along one slice. Each lane reads one node, so the radix must be 32."""

        def sum_nodes(first: Array, count: Array, zeros: Element) -> Element:
            (nodes,) = self._wait(at, first + lane, [lane < count], zeros)
            return shuffle_element("idx", warp_scan(combine, nodes, lane), count - 1)

        return self._climb(combine, total, at, sum_nodes, publishes=lane == 0)

    def look_back_by_lane(
        self, combine: Combine, total: Element, at: TileOfSlice, has_slice: Array
    ) -> Element:
        """Looks back along a different slice in each lane, which reads all of a level's nodes."""

        def sum_nodes(first: Array, count: Array, zeros: Element) -> Element:
            needed = [has_slice & (spread(count) > k) for k in range(self.trees.radix - 1)]
            so_far, *others = self._wait(at, first, needed, zeros)
            for node, is_needed in zip(others, needed[1:], strict=True):
                so_far = select_element(is_needed, combine(so_far, node), so_far)
            return so_far

        return self._climb(combine, total, at, sum_nodes, publishes=has_slice)

    def _climb(
        self, combine: Combine, total: Element, at: TileOfSlice, sum_nodes: _Sum, publishes: Array
    ) -> Element:
        """Returns the total of all earlier tiles, going up the tree from the tile's own leaf.

        Each node is published before the wait on the next level, so no wait spans many tiles.
        """
        tile, radix = at.tile, self.trees.radix
        self._publish(at, tile, total, publishes)
        zeros: Element = [spread(jnp.zeros((), leaf.dtype)) for leaf in total]

        def next_level(state: tuple[Array, Array, Element]) -> tuple[Array, Array, Element]:
            shift, level_start, before = state  # A node on this level covers 2**shift tiles.
            node = tile >> shift
            siblings = node & (radix - 1)
            earlier = sum_nodes(level_start + node - siblings, siblings, zeros)
            has_before = spread(node << shift != tile)
            joined = select_element(has_before, combine(earlier, before), earlier)
            before = select_element(spread(siblings) > 0, joined, before)

            level_start += jnp.int32(self.trees.tiles) >> shift
            shift += log2(radix)
            parent = tile >> shift
            is_last_leaf = spread((tile + 1) >> shift != parent)
            place = level_start + parent
            self._publish(at, place, combine(before, total), publishes & is_last_leaf)
            return shift, level_start, before

        start = jnp.int32(0), jnp.int32(0), zeros
        return lax.while_loop(lambda state: tile >> state[0] > 0, next_level, start)[2]

    def _cells(self, at: TileOfSlice, node: Array) -> list[Pointer]:
        """Pointers to the node's cells, one for each 32-bit limb of its total."""
        trees = self.trees
        line = to_int64(at.row) * trees.nodes + to_int64(node)
        first = self.state + 2 * (1 + (line * trees.columns + to_int64(at.column)))
        return [first + 2 * limb * trees.cells_per_limb for limb in range(trees.limbs)]

    def _publish(self, at: TileOfSlice, node: Array, total: Element, where: Array) -> None:
        limbs = [limb for leaf in total for limb in to_limbs(leaf)]
        for cell, limb in zip(self._cells(at, node), limbs, strict=True):
            cell.store_relaxed(0, limb.astype(jnp.uint64) | _WRITTEN, where)

    def _wait(
        self, at: TileOfSlice, first: Array, needed: Sequence[Array], like: Element
    ) -> list[Element]:
        """Each lane polls the `needed` nodes from `first` on, until all their cells are written."""
        of_first, stride = self._cells(at, first), 2 * self.trees.columns
        cells = [
            (cell + k * stride, wanted) for k, wanted in enumerate(needed) for cell in of_first
        ]

        def poll(state: _Poll) -> _Poll:
            _, pause, _ = state
            seen = [(cell.load_relaxed(0, is_needed), is_needed) for cell, is_needed in cells]
            waiting_lanes = as_scalar(ballot(_any_missing(seen)))
            if self.trees.longest_pause_ns:
                sleep(pause, waiting_lanes != 0)
            pause = jnp.minimum(2 * pause, self.trees.longest_pause_ns)
            return waiting_lanes, pause, [value.astype(jnp.uint32) for value, _ in seen]

        start = jnp.uint32(1), jnp.int32(_FIRST_PAUSE_NS), [spread(jnp.uint32(0))] * len(cells)
        limbs = iter(lax.while_loop(lambda state: state[0] != 0, poll, start)[2])
        return [join_limbs(limbs, like) for _ in needed]


def _any_missing(seen: Sequence[tuple[Array, Array]]) -> Array:
    """Whether any needed cell lacks its mark. `seen` pairs each cell with whether it is needed."""
    return functools.reduce(operator.or_, (needed & (cell < _WRITTEN) for cell, needed in seen))
