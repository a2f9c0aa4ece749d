"""The kernel that scans with any operator. Each lane of a vector scans one slice, in order.

It advances by blocks of positions. Where an array has a vector's slices side by side, the kernel
reads and writes it in place. Otherwise it copies each block through a staging area.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcompact._backends.simd import lang, support
from jaxcompact._backends.simd.kernel import Kernel, Task
from jaxcompact._backends.simd.lang import Buffer, Int, Value, Vector, VectorVariable
from jaxcompact._backends.simd.scans.staging import Copying, Lanes, ScanBlock, StagedArray
from jaxcompact._core.plans import Refusal
from jaxcompact._core.types import log2
from jaxcompact._operators.program import Program

# The total size in bytes of a kernel's staging areas: half of the smallest L1 cache.
_STAGING_BYTES = 1 << 14
# The kernel prefetches only this many arrays, as a scan of more is bound by arithmetic anyway.
_MOST_PREFETCHED_ARRAYS = 8


class ElementType(NamedTuple):
    dtype: np.dtype
    components: int = 1  # the adjacent scalars in an element, each a leaf of the operator

    @property
    def width(self) -> int:
        return self.dtype.itemsize * self.components


class ScanRecord(lang.Record):
    """The slices that go into a vector's lanes are the columns, and a work item is a tile of those.

    `Strides` follow for the loaded arrays, the stored ones, and any ends. If the kernel stores
    arrays, more follow for each carried leaf's carry, and for flags that say which slices have one.
    """

    first_item: Int  # the index, among the launch's work items, of this record's first one
    items: Int
    length: Int  # the positions in a slice
    block: Int  # the positions scanned in one vector of slices before moving to the next vector
    columns: Int
    tile: Int  # the columns per tile; the last tile takes all the remaining columns
    tiles: Int
    outer: tuple[Int, Int, Int]  # the lengths of the other batch axes


@dataclasses.dataclass(frozen=True)
class BlockScanKernel(Kernel):
    """Scans slices side by side, each from a carry of its own if it has one."""

    operator: Program
    arrays: tuple[ElementType, ...]  # the arrays' element types; their scalars are the leaves
    carried: tuple[int, ...]  # the leaves whose results are computed
    stored: tuple[int, ...]  # the arrays whose results are stored
    lanes: Lanes
    exclusive: bool
    # Whether each slice is scanned without its carry, which is then combined with every result.
    # That takes twice the work of starting the scan from the carry.
    applies_carry_last: bool
    fuses_products: bool  # whether LLVM may fuse a multiply and an add into an FMA
    # Whether the kernel also stores each slice's final state (its "end"). With
    # `applies_carry_last`, it instead stores whether any result in the slice was not finite.
    stores_ends: bool = False
    keeps_finite: bool = False  # whether only the output's infinite and NaN entries are overwritten

    @property
    def name(self) -> str:
        return "block_scan" if self.stored else "scan_totals"

    @property
    def dtypes_of_ends(self) -> list[np.dtype]:
        if self.applies_carry_last:
            return [np.dtype(bool)] if self.stores_ends else []
        return [self.operator.arguments[leaf] for leaf in self.carried if self.stores_ends]

    def leaves_of(self, array: int) -> range:
        first = sum(each.components for each in self.arrays[:array])
        return range(first, first + self.arrays[array].components)

    @property
    def loaded(self) -> list[int]:
        """The arrays that the carried leaves read."""
        count, results = len(self.operator.results), self.operator.results
        behind = self.operator.values_behind(results[leaf] for leaf in self.carried)
        read = {*self.carried, *(k - count for k in behind if k in range(count, 2 * count))}
        return [k for k in range(len(self.arrays)) if not read.isdisjoint(self.leaves_of(k))]

    @property
    def longest_block(self) -> int:
        """The positions that fit in the staging areas."""
        widths = sum(self.arrays[k].width for k in (*self.loaded, *self.stored))
        return max(4, 1 << log2(max(_STAGING_BYTES // (self.lanes * widths), 1)))

    @property
    def most_vectors(self) -> int:
        """The vectors of slices in one tile. The kernel has room for the carries of so many."""
        return 2 * self.lanes + 1

    def check_stack(self) -> Refusal | None:
        """Beside the operator's values, the kernel holds a carry and a result for each leaf."""
        operator = self.operator
        results = tuple(operator.results[k] for k in self.carried)
        held_bytes = 2 * sum(operator.arguments[k].itemsize for k in self.carried)
        emitted = Program(operator.arguments, operator.steps, results)
        return support.check_stack(emitted, self.lanes, len(self.loaded), held_bytes)

    def emit(self, task: Task) -> None:
        _BlockScanner(self, task).run(task)


def lanes_for(carried_leaves: int) -> int:
    """More lanes hide the latency of a step, as long as the carried leaves fit in registers."""
    return 16 if carried_leaves <= 4 else 8


class _BlockScanner:
    def __init__(self, scan: BlockScanKernel, task: Task) -> None:
        self._scan, self._operator = scan, task.read_constants(scan.operator)
        self._record = task.read(ScanRecord)
        of_array = lambda k: StagedArray(task, scan.arrays[k].width, scan.lanes, True)
        per_slice = lambda width: StagedArray(task, width, scan.lanes, has_positions=False)
        dtypes = {leaf: scan.operator.arguments[leaf] for leaf in scan.carried}
        of_each_leaf = lambda: {leaf: per_slice(d.itemsize) for leaf, d in dtypes.items()}
        self._inputs = {k: of_array(k) for k in scan.loaded}
        self._outputs = {k: of_array(k) for k in scan.stored}
        self._ends = of_each_leaf() if scan.stores_ends and not scan.applies_carry_last else {}
        self._overflowed = per_slice(1) if scan.stores_ends and scan.applies_carry_last else None
        self._carries = of_each_leaf() if scan.stored else {}
        self._has_carry = per_slice(1) if scan.stored else None

        arrays = [*self._inputs.values(), *self._outputs.values()]
        self._areas = {x: task.scratch(scan.longest_block * x.row_bytes, np.uint8) for x in arrays}
        # These scratch buffers keep each slice's state from one block of positions to the next.
        per_lane = lambda dtype: task.scratch(scan.most_vectors * scan.lanes, dtype)
        per_leaf = lambda: {leaf: per_lane(dtype) for leaf, dtype in dtypes.items()}
        self._saved_states = per_leaf()
        self._saved_carries = per_leaf() if scan.applies_carry_last else self._saved_states
        self._saved_has_carry, self._saved_overflowed = per_lane(bool), per_lane(bool)

    def run(self, task: Task) -> None:
        record, lanes = self._record, self._scan.lanes
        stop = lang.minimum(task.stop - record.first_item, record.items)
        with lang.for_(lang.maximum(task.start - record.first_item, 0), stop) as item:
            tile, *outer = _unravel(item, [record.tiles, *record.outer])
            first_column, is_last_tile = tile * record.tile, tile == record.tiles - 1
            columns = lang.select(is_last_tile, record.columns - first_column, record.tile)
            valid_lanes = lang.minimum(columns, lanes)
            with lang.for_(0, record.length, record.block) as position:
                positions = lang.minimum(record.length - position, record.block)
                goes_on = position + positions < record.length
                with lang.for_(0, columns, lanes) as first_lane:
                    # The last vector overlaps the one before it, so that all its lanes are valid.
                    column = first_column + lang.minimum(first_lane, columns - valid_lanes)
                    is_last = first_lane + lanes >= columns
                    after = lang.select(goes_on, position + positions, 0)
                    block = ScanBlock(
                        outer=tuple(outer),
                        column=column,
                        position=position,
                        positions=positions,
                        length=record.length,
                        valid_lanes=valid_lanes,
                        next_column=lang.select(is_last & goes_on, first_column, column + lanes),
                        next_position=lang.select(is_last, after, position),
                    )
                    self._scan_block(block, first_lane)

    def _scan_block(self, block: ScanBlock, lane: Int) -> None:
        """The block's vector has the lanes of the saved values from `lane` on."""
        block.write(stored := ScanBlock.on_stack())

        def copy_saved(array: StagedArray, saved: Buffer, inwards: bool) -> None:
            array.stage(stored, saved[lane:], Copying.ALWAYS, inwards)

        if self._has_carry:
            with lang.if_(block.position == 0):
                for leaf, array in self._carries.items():
                    copy_saved(array, self._saved_carries[leaf], inwards=True)
                copy_saved(self._has_carry, self._saved_has_carry, inwards=True)
        for array, area in self._areas.items():
            is_read = self._scan.keeps_finite or array in self._inputs.values()
            array.stage(
                stored, area, Copying.UNLESS_IN_PLACE if is_read else Copying.NEVER, is_read
            )
        self._scan_positions(block, lane)
        for array in self._outputs.values():
            array.stage(stored, self._areas[array], Copying.UNLESS_IN_PLACE, inwards=False)
        with lang.if_(block.position + block.positions == self._record.length):
            for leaf, array in self._ends.items():
                copy_saved(array, self._saved_states[leaf], inwards=False)
            if self._overflowed:
                copy_saved(self._overflowed, self._saved_overflowed, inwards=False)

    def _scan_positions(self, block: ScanBlock, lane: Int) -> None:
        scan, rows = self._scan, {array: array.rows() for array in self._areas}
        load = lambda saved: saved.load_components(lane, scan.lanes)[0]
        state = {leaf: lang.ValueVariable(load(x)) for leaf, x in self._saved_states.items()}
        has_carry: Any = load(self._saved_has_carry)
        has_state = Vector.full(block.position > 0, bool, scan.lanes)
        starts_from_carry = bool(scan.stored) and not scan.applies_carry_last
        started = VectorVariable(has_state | has_carry if starts_from_carry else has_state)
        overflowed = VectorVariable(has_state.where(load(self._saved_overflowed), False))

        def store_results(position: Int) -> None:
            results = {leaf: each.now() for leaf, each in state.items()}
            if scan.applies_carry_last:
                carry = {leaf: load(saved) for leaf, saved in self._saved_carries.items()}
                results = self._combine(has_carry, carry, results)
                results = {k: lang.choose(started, results[k], carry[k]) for k in results}
            for k, array in self._outputs.items():
                dtype, components = scan.arrays[k]
                values = [lang.cast(results[leaf], dtype) for leaf in scan.leaves_of(k)]
                target = rows[array].at(position, dtype)
                if scan.keeps_finite:
                    olds = target.load_components(0, scan.lanes, components)
                    values = list(map(lang.choose, map(lang.is_finite, olds), olds, values))
                for value in values if self._overflowed else ():
                    overflowed.set(overflowed | ~lang.is_finite(value))
                target.store_components(0, values)

        def advance(position: Int) -> None:
            # Prefetch part of the next block at each position, to keep memory busy between copies.
            for array in list(rows)[:_MOST_PREFETCHED_ARRAYS] if scan.lanes > 1 else ():
                rows[array].prefetch(position, scan.lanes, array.row_bytes)
            element = {}
            for k, array in self._inputs.items():
                dtype, components = scan.arrays[k]
                values = rows[array].at(position, dtype).load_components(0, scan.lanes, components)
                for leaf, x in zip(scan.leaves_of(k), values, strict=True):
                    element[leaf] = lang.cast(x, scan.operator.arguments[leaf])
            if scan.exclusive:
                store_results(position)
            before = {leaf: each.now() for leaf, each in state.items()}
            for leaf, value in self._combine(started, before, element).items():
                state[leaf].set(value)
            started.set(True)
            if not scan.exclusive:
                store_results(position)

        # With one lane, the operator's latency bounds the loop. Peel off the first iteration, so
        # that the test of `started` drops out of the loop's dependency chain.
        if peeled := int(scan.lanes == 1):
            advance(lang.as_int(0))
        with lang.for_(peeled, block.positions) as position:
            advance(position)
        for leaf, saved in self._saved_states.items():
            saved.store_components(lane, [state[leaf].now()])
        if self._overflowed:
            self._saved_overflowed.store(lane, overflowed)

    def _combine(
        self, has_left: Vector, left: Mapping[int, Value], right: Mapping[int, Value]
    ) -> dict[int, Value]:
        """The carried leaves' results. A lane without a left argument keeps the right one."""
        scan, count = self._scan, len(self._scan.operator.results)
        arguments = {**left, **{count + leaf: x for leaf, x in right.items()}}
        results = self._operator.emit(arguments, scan.carried, scan.fuses_products)
        pairs = zip(scan.carried, results, strict=True)
        return {leaf: lang.choose(has_left, x, right[leaf]) for leaf, x in pairs}


def _unravel(index: Int, lengths: Sequence[Int]) -> list[Int]:
    """Splits a flat index into one for each of `lengths`, of which the first varies fastest."""
    indices = []
    for length in lengths:
        rest = index // length
        indices.append(index - rest * length)
        index = rest
    return indices
