"""The kernels that reduce segments in one pass, with equal work per block for any segments.

Picture each offset as a *marker* between the rows, just before the row that it names. Rows and
markers together are the *items*, and each block takes a tile of them, as in a merge-path product of
a sparse matrix. A marker ends one segment and starts the next from its init. So a scan of the items
that resets at the markers holds, just before each marker, the result of a segment.

A batch is one such sequence, with its members laid end to end. Where rows have several elements,
neighbouring threads take neighbouring columns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.launch import launch
from jaxcompact._backends.gpu.block.lookback import TileOfSlice, Trees
from jaxcompact._backends.gpu.block.spans import Spans, shared_totals
from jaxcompact._backends.gpu.block.warp import add, prepend, select_element
from jaxcompact._backends.gpu.grouping_plans import SegmentPlan
from jaxcompact._backends.gpu.scan.slices import Positions, StridedView
from jaxcompact._backends.gpu.thread.integers import divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import (
    as_scalar,
    barrier,
    popcount,
    rolled_loop,
    select,
)
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import (
    Combine,
    Element,
    in_registers,
    leaf_dtype,
    load_element,
    store_element,
)
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import CACHE_LINE_BYTES, WARP, WARPGROUP, registers_for
from jaxcompact._core.types import ceil_div, log2
from jaxcompact._grouping.segments import SegmentReduce
from jaxcompact._operators.wide_range import from_real_parts, real_parts

_MARKERS_IN_FLIGHT = 4  # the offsets that a thread loads before it uses any


def segment_reduce(plan: SegmentPlan, call: SegmentReduce) -> list[Array]:
    shape = call.leaves[0].shape
    along_axis = lambda length: (*shape[: call.axis], length, *shape[call.axis + 1 :])
    leaves = real_parts(call.leaves)
    inits = [jnp.broadcast_to(x, along_axis(x.shape[call.axis])) for x in real_parts(call.inits)]
    combine, dtypes = in_registers(call.operator), [x.dtype for x in leaves]

    def body(block: Block, inputs: Any, outs: list[Pointer], **shared: Any) -> None:
        leaves, inits, offsets, bounds = inputs
        block = block.in_starting_order() if block.chain else block
        tile = _ItemTile(plan, block, bounds, shared["staged"])
        tile.prefetch(leaves, offsets)
        tile.load_rows(leaves)
        word = tile.load_markers(offsets, inits, shared["words"])
        tile.reduce(combine, word, shared["counts"], shared["totals"])
        tile.store_results(outs)

    of_totals = [np.dtype(np.int32), *map(leaf_dtype, dtypes)]  # The first flags a marker.
    trees = Trees(1, plan.tiles, plan.inner, sum(map(registers_for, of_totals)), *plan.looks_back)
    results = launch(
        body,
        (leaves, inits, call.offsets, _markers_before_tiles(plan, call.offsets)),
        [jax.ShapeDtypeStruct(along_axis(plan.segments), dtype) for dtype in dtypes],
        name="segment_reduce",
        blocks=plan.tiles * plan.panels,
        threads=plan.threads,
        shared={
            "staged": [(plan.tile * plan.width, leaf_dtype(dtype)) for dtype in dtypes],
            "words": (plan.spans, jnp.uint32),
            "counts": (plan.threads // WARP, jnp.int32),
            "totals": [(shared_totals(plan.threads, plan.width), dtype) for dtype in of_totals],
        },
        trees=trees if plan.tiles > 1 else None,
    )
    return from_real_parts(results, call.operator.dtypes)


def _locate_marker(plan: SegmentPlan, marker: Array) -> tuple[Array, Array]:
    """The marker's member of the batch, and its index in the buffer of offsets."""
    member, number = divide(marker, plan.segments + 1)
    return member, divide(member, plan.members_per_offsets)[0] * (plan.segments + 1) + number


def _position_of(plan: SegmentPlan, offsets: Pointer, marker: Array, where: Array) -> Array:
    """The marker's index among the items."""
    member, index = _locate_marker(plan, marker)
    return member * plan.length + offsets.load(index, where).astype(jnp.int32) + marker


def _markers_before_tiles(plan: SegmentPlan, offsets: Array) -> Array:
    """For each tile and for the end, the number of earlier markers, by a binary search."""

    def body(block: Block, offsets: Pointer, bounds: Pointer) -> None:
        tile = block.index * block.threads + block.thread
        start, bits = jnp.minimum(tile, plan.tiles) * plan.tile, plan.markers.bit_length()

        def try_bit(number: Array, found: Array) -> Array:
            more = found + (jnp.int32(1 << (bits - 1)) >> number)
            exists = more <= plan.markers
            is_earlier = _position_of(plan, offsets, more - 1, exists) < start
            return select(exists & is_earlier, more, found)

        bounds.store(tile, rolled_loop(bits, try_bit, spread(jnp.int32(0))), tile <= plan.tiles)

    bounds = jax.ShapeDtypeStruct((plan.tiles + 1,), jnp.int32)
    blocks = ceil_div(bounds.size, WARPGROUP)
    return launch(body, offsets, bounds, name="segment_bounds", blocks=blocks, shared={})


class _ItemTile:
    """One block's items. Each thread scans a span of them, and has a bit for each in one word.

    For each leaf, `staged` has the tile's rows, and then a cell for each of its markers. That cell
    holds the init of the segment that starts there, and later the result that ends there.
    """

    def __init__(
        self, plan: SegmentPlan, block: Block, bounds: Pointer, staged: Sequence[Pointer]
    ) -> None:
        self.plan, self.block, self.spans = plan, block, Spans(block, plan.width)
        self.number, panel = divide(block.index, plan.panels)
        self.first_column = panel * plan.width
        self.column = self.first_column + self.spans.place
        self.has_column = spread(self.column) < plan.inner
        self.first_marker, end = (as_scalar(bounds.load(self.number + k)) for k in range(2))
        self.first_item, self.markers = self.number * plan.tile, end - self.first_marker
        self.rows = jnp.minimum(plan.all_items - self.first_item, plan.tile) - self.markers
        self.staged = [array + self.spans.place for array in staged]

    def prefetch(self, leaves: Sequence[Pointer], offsets: Pointer) -> None:
        """Starts to bring the rows and the offsets into the L2 cache, all at once."""
        k = self.block.thread * (CACHE_LINE_BYTES // offsets.dtype.itemsize)
        offsets.prefetch(_locate_marker(self.plan, self.first_marker + k)[1], k < self.markers)
        for leaf in leaves:
            origin = self._own_rows(leaf, self.first_column).origin
            self.block.prefetch(origin, self.rows, self.plan.tile, self.plan.inner)

    def load_rows(self, leaves: Sequence[Pointer]) -> None:
        """Stages the rows, and zeros after them."""
        plan, rows = self.plan, select(self.has_column, self.rows, 0)
        stripes = range(0, plan.rows_in_flight * plan.spans, plan.spans)

        def copy_some(number: Array, _: None) -> None:
            first = number * stripes.stop + self.spans.number
            in_buffer = Positions(first, stripes, rows - first)
            loaded = [in_buffer.load(self._own_rows(leaf, self.column)) for leaf in leaves]
            # Don't share the loads' bound, as ptxas would run out of predicates and serialise them.
            in_tile = Positions(first, stripes, plan.tile - first)
            for array, values in zip(self.staged, loaded, strict=True):
                in_tile.store(StridedView(array, plan.width, None), values)

        rolled_loop(ceil_div(plan.tile, stripes.stop), copy_some, None)

    def load_markers(self, offsets: Pointer, inits: Sequence[Pointer], words: Pointer) -> Array:
        """Stages the inits, and returns the word that flags the span's markers. Two barriers."""

        def load_some(numbers: list[Array]) -> None:
            wanted = [(k, self.first_marker + k, k < self.markers) for k in numbers]
            positions = [_position_of(self.plan, offsets, *each[1:]) for each in wanted]
            for (k, marker, exists), position in zip(wanted, positions, strict=True):
                span, in_span = divide(position - self.first_item, self.plan.span)
                bit = jnp.uint32(1) << in_span.astype(jnp.uint32)
                words.add_atomically(span, bit, exists & (self.spans.place == 0))
                self._store(self.rows + k, self._init_after(inits, marker, exists), exists)

        words.store(self.block.thread, jnp.uint32(0), self.block.thread < self.plan.spans)
        barrier()
        self._for_markers(_MARKERS_IN_FLIGHT, load_some)
        barrier()
        return words.load(self.spans.number)

    def reduce(
        self, combine: Combine, word: Array, counts: Pointer, totals: Sequence[Pointer]
    ) -> None:
        """Puts each segment's result in the cell of the marker that ends it. Three barriers."""
        spans, has_marker = self.spans, word != 0
        # Only a span's last thread counts its markers, so all its threads get the same prefix.
        count = select(spread(spans.place == spans.width - 1), popcount(word), 0)
        (earlier_markers,), _ = self.block.exclusive_scan(add, [count], [counts])
        earlier_markers = select(spans.number > 0, earlier_markers, 0)
        first_cell = self.rows + earlier_markers
        first_row = spans.number * self.plan.span - earlier_markers
        of_span = [has_marker.astype(jnp.int32), *self._scan(combine, word, first_row, first_cell)]

        def with_resets(left: Element, right: Element) -> Element:
            return [left[0] | right[0], *prepend(combine, left[1:], right[1:], right[0] == 0)]

        at = TileOfSlice(to_int64(0), self.number, self.column)
        before, carry = spans.prefixes(with_resets, of_span, totals, at, self.has_column)
        if carry:
            before = select_element(spans.number > 0, with_resets(carry, before), carry)
        # The span's first marker ends a segment that began before the span.
        in_span = self._load(first_cell, has_marker)
        result = select_element((word & 1) != 0, before[1:], combine(before[1:], in_span))
        self._store(first_cell, result, has_marker)

    def store_results(self, outs: Sequence[Pointer]) -> None:
        """Costs one barrier. A member's first marker ends no segment."""

        def store_some(numbers: list[Array]) -> None:
            for k in numbers:
                member, number = divide(self.first_marker + k, self.plan.segments + 1)
                index = (member * self.plan.segments + number - 1) * self.plan.inner + self.column
                ends_one = (k < self.markers) & (number > 0) & self.has_column
                store_element(outs, index, self._load(self.rows + k, ends_one), ends_one)

        barrier()
        self._for_markers(1, store_some)

    def _scan(self, combine: Combine, word: Array, row: Array, cell: Array) -> Element:
        """Scans the span with resets, and returns what has built up since its last marker."""

        def take_item(number: Array, state: tuple[Array, Array, Element]) -> Any:
            row, cell, so_far = state
            is_marker = ((word >> number.astype(jnp.uint32)) & 1) != 0
            item = self._load(select(is_marker, cell, row), is_marker | (row < self.rows))
            self._store(cell, so_far, is_marker)
            so_far = prepend(combine, so_far, item, ~is_marker & (spread(number) > 0))
            markers = is_marker.astype(jnp.int32)
            return row + (1 - markers), cell + markers, so_far

        blank: Element = [spread(jnp.zeros((), array.dtype)) for array in self.staged]
        return rolled_loop(self.plan.span, take_item, (row, cell, blank))[2]

    def _for_markers(self, at_once: int, visit: Callable[[list[Array]], None]) -> None:
        """Calls `visit` with indices of the tile's markers, in each column. Some are too large."""
        width = self.plan.width
        visit_cells = lambda cells: visit([cell >> log2(width) for cell in cells])
        self.block.sweep(0, self.markers * width, at_once, visit_cells)

    def _init_after(self, inits: Sequence[Pointer], marker: Array, where: Array) -> Element:
        index, number = divide(marker, self.plan.segments + 1)
        if self.plan.inits_per_member > 1:
            index = index * self.plan.segments + number
            where &= number < self.plan.segments
        return load_element(inits, index * self.plan.inner + self.column, where & self.has_column)

    def _own_rows(self, leaf: Pointer, column: Array) -> StridedView:
        first = (self.first_item - self.first_marker) * self.plan.inner + column
        return StridedView(leaf + first, self.plan.inner, None)

    def _load(self, index: Array, where: Array) -> Element:
        return load_element(self.staged, index * self.plan.width, where)

    def _store(self, index: Array, element: Element, where: Array) -> None:
        store_element(self.staged, index * self.plan.width, element, where)
