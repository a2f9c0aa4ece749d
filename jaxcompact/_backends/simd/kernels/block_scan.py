"""The kernel that scans with any operator. Each lane of a vector scans one slice, in order.

It advances by blocks of positions. Where an array has a vector's slices side by side, the kernel
reads and writes it in place. Otherwise a mover copies each block through a staging area.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcompact._backends.simd.catalogue import Mover, ScanPass
from jaxcompact._backends.simd.code.scalars import (
    Int,
    Scratch,
    Variable,
    as_int,
    for_,
    if_,
    maximum,
    minimum,
    select,
)
from jaxcompact._backends.simd.code.steps import cast, choose
from jaxcompact._backends.simd.code.vectors import (
    Numbers,
    Value,
    ValueVariable,
    in_every_lane,
    is_finite,
    load_components,
    store_components,
)
from jaxcompact._backends.simd.kernels.record import RecordReader, room_for, write_record
from jaxcompact._backends.simd.kernels.streams import Copying, ScanBlock, Stream
from jaxcompact._backends.simd.records import ScanGrid

_MOST_PREFETCHED = 8  # With more arrays than this the arithmetic, and not memory, bounds a scan.


class BlockScanKernel:
    """The record has the `Steps` of the loaded arrays, of the stored ones, and of any ends.

    If it stores arrays, a carry for each carried leaf follows, and a flag that is true where a
    slice has a carry.
    """

    def __init__(
        self, scan: ScanPass, record: RecordReader, scratch: Scratch, link: Callable[[Mover], int]
    ) -> None:
        self._scan, self._operator = scan, record.emitter_for(scan.operator)
        self._grid = record.read(ScanGrid)
        of_array = lambda k: Stream(record, scan.arrays[k].width, scan.lanes, link, True)
        per_slice = lambda width: Stream(record, width, scan.lanes, link, has_positions=False)
        self._dtypes = {leaf: scan.operator.arguments[leaf] for leaf in scan.carried}
        of_each_leaf = lambda: {leaf: per_slice(d.itemsize) for leaf, d in self._dtypes.items()}
        self._inputs = {k: of_array(k) for k in scan.loaded}
        self._outputs = {k: of_array(k) for k in scan.stored}
        self._ends = of_each_leaf() if scan.stores_ends and not scan.applies_carry else {}
        self._left_range = per_slice(1) if scan.stores_ends and scan.applies_carry else None
        self._carries = of_each_leaf() if scan.stored else {}
        self._has_carry = per_slice(1) if scan.stored else None

        streams = [*self._inputs.values(), *self._outputs.values()]
        self._staged = {each: scratch.room(scan.longest_block * each.row_bytes) for each in streams}
        # Between its blocks, each vector of a unit keeps its state and its carries in these.
        rooms = lambda: {leaf: _Slots(scan, scratch, dtype) for leaf, dtype in self._dtypes.items()}
        self._state_slots = rooms()
        self._carry_slots = rooms() if scan.applies_carry else self._state_slots
        self._flag_slots, self._range_slots = (
            _Slots(scan, scratch, np.dtype(bool)) for _ in range(2)
        )

    def run(self, start: Int, stop: Int) -> None:
        grid, lanes = self._grid, self._scan.lanes
        own_stop = minimum(stop - grid.first_unit, grid.units)
        with for_(maximum(start - grid.first_unit, 0), own_stop) as unit:
            tile, *outer = _unravel(unit, [grid.tiles, *grid.outer])
            first_column = tile * grid.tile
            columns = select(tile == grid.tiles - 1, grid.columns - first_column, grid.tile)
            valid_lanes = minimum(columns, lanes)
            with for_(0, grid.length, grid.block) as position:
                positions, vector = minimum(grid.length - position, grid.block), Variable(0)
                with for_(0, columns, lanes) as wanted:
                    # The last vector overlaps the one before it, so that all its lanes are valid.
                    column = first_column + minimum(wanted, columns - valid_lanes)
                    is_last = wanted + lanes >= columns
                    goes_on = position + positions < grid.length
                    block = ScanBlock(
                        *(outer, column, position, positions, valid_lanes),
                        next_column=select(is_last & goes_on, first_column, column + lanes),
                        next_position=select(
                            is_last, select(goes_on, position + positions, 0), position
                        ),
                    )
                    self._scan_block(block, vector.now())
                    vector += 1

    def _scan_block(self, block: ScanBlock, vector: Int) -> None:
        write_record(where := room_for(ScanBlock), block)
        if self._has_carry:
            with if_(block.position == 0):
                for leaf, stream in self._carries.items():
                    slot = self._carry_slots[leaf].address(vector)
                    stream.move(where, slot, Copying.ALWAYS, stages=True)
                slot = self._flag_slots.address(vector)
                self._has_carry.move(where, slot, Copying.ALWAYS, stages=True)
        for stream in self._inputs.values():
            stream.move(where, self._staged[stream], Copying.UNLESS_IN_PLACE, stages=True)
        for stream in self._outputs.values():
            if self._scan.keeps_finite:
                stream.move(where, self._staged[stream], Copying.UNLESS_IN_PLACE, stages=True)
            else:
                stream.move(where, self._staged[stream], Copying.NEVER, stages=False)
        self._scan_positions(block, vector)
        for stream in self._outputs.values():
            stream.move(where, self._staged[stream], Copying.UNLESS_IN_PLACE, stages=False)
        with if_(block.position + block.positions == self._grid.length):
            for leaf, stream in self._ends.items():
                slot = self._state_slots[leaf].address(vector)
                stream.move(where, slot, Copying.ALWAYS, stages=False)
            if self._left_range:
                slot = self._range_slots.address(vector)
                self._left_range.move(where, slot, Copying.ALWAYS, stages=False)

    def _scan_positions(self, block: ScanBlock, vector: Int) -> None:
        scan = self._scan
        rows = {stream: stream.rows() for stream in self._staged}
        state = {
            leaf: ValueVariable(slots.load(vector)) for leaf, slots in self._state_slots.items()
        }
        has_carry: Any = self._flag_slots.load(vector)
        has_state = in_every_lane(block.position > 0, scan.lanes)
        starts_from_carry = bool(scan.stored) and not scan.applies_carry
        started = ValueVariable(has_state | has_carry if starts_from_carry else has_state)
        left_range = ValueVariable(has_state.where(self._range_slots.load(vector), False))

        def store_results(position: Int) -> None:
            results = {leaf: each.now() for leaf, each in state.items()}
            if scan.applies_carry:
                carry = {leaf: slots.load(vector) for leaf, slots in self._carry_slots.items()}
                results = self._combine(has_carry, carry, results)
                results = {k: choose(started.now(), results[k], carry[k]) for k in results}
            for k, stream in self._outputs.items():
                values = [cast(results[leaf], scan.arrays[k].dtype) for leaf in scan.leaves_of(k)]
                address = rows[stream].at(position)
                if scan.keeps_finite:
                    olds = load_components(address, *scan.arrays[k], scan.lanes)
                    values = list(map(choose, map(is_finite, olds), olds, values))
                for value in values if self._left_range else ():
                    left_range.set(left_range.now() | ~is_finite(value))
                store_components(address, values)

        def advance(position: Int) -> None:
            # The movers read and write in bursts. Without this, memory would be idle in between.
            with if_(self._grid.prefetches != 0):
                for stream in list(rows)[:_MOST_PREFETCHED]:
                    stream.prefetch_share(rows[stream], position)
            element = {}
            for k, stream in self._inputs.items():
                values = load_components(rows[stream].at(position), *scan.arrays[k], scan.lanes)
                for leaf, x in zip(scan.leaves_of(k), values, strict=True):
                    element[leaf] = cast(x, scan.operator.arguments[leaf])
            if scan.exclusive:
                store_results(position)
            before = {leaf: each.now() for leaf, each in state.items()}
            for leaf, value in self._combine(started.now(), before, element).items():
                state[leaf].set(value)
            started.set(Numbers.full(True, bool, scan.lanes))
            if not scan.exclusive:
                store_results(position)

        # One lane waits for each step in turn. Once its first position is peeled off the loop, the
        # choice of whether it has started no longer lengthens that wait.
        if peeled := int(scan.lanes == 1):
            advance(as_int(0))
        with for_(peeled, block.positions) as position:
            advance(position)
        for leaf, slots in self._state_slots.items():
            store_components(slots.address(vector), [state[leaf].now()])
        if self._left_range:
            store_components(self._range_slots.address(vector), [left_range.now()])

    def _combine(
        self, has_left: Numbers, left: Mapping[int, Value], right: Mapping[int, Value]
    ) -> dict[int, Value]:
        """The carried leaves' results. A lane without a left argument keeps the right one."""
        scan, count = self._scan, len(self._scan.operator.results)
        arguments = {**left, **{count + leaf: x for leaf, x in right.items()}}
        results = self._operator.emit(arguments, scan.carried, scan.fuses_products)
        pairs = zip(scan.carried, results, strict=True)
        return {leaf: choose(has_left, x, right[leaf]) for leaf, x in pairs}


class _Slots:
    """Room for one value of each vector in a unit."""

    def __init__(self, scan: ScanPass, scratch: Scratch, dtype: np.dtype) -> None:
        self._dtype, self._lanes = dtype, scan.lanes
        self._first = scratch.room(scan.most_vectors * scan.lanes * dtype.itemsize)

    def address(self, vector: Int) -> Int:
        return self._first + vector * (self._lanes * self._dtype.itemsize)

    def load(self, vector: Int) -> Value:
        return load_components(self.address(vector), self._dtype, 1, self._lanes)[0]


def _unravel(index: Int, lengths: Sequence[Int]) -> list[Int]:
    """The first of the indices varies fastest."""
    indices = []
    for length in lengths:
        rest = index // length
        indices.append(index - rest * length)
        index = rest
    return indices
