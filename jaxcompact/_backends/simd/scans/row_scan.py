"""Scans contiguous rows inside each vector, which reads memory once and transposes nothing.

That groups the operator's arguments in a tree, so it is only for operators that never round.

Threads share a long row in chunks that fit the L2 cache. A thread reads its chunk for the total,
finds its carry from the earlier chunks, and scans the chunk while it is still cached. No thread
waits: if an earlier chunk's total is not there yet, it computes that itself. The totals are always
combined one by one, from the row's start, so timing changes no result.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task, processor
from jaxcompact._backends.simd.lang import Buffer, Condition, Int, Variable, Vector
from jaxcompact._backends.simd.launch import Launch, nbytes
from jaxcompact._backends.simd.support import STEPS, check_stack
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.plans import Plan
from jaxcompact._core.types import ceil_div, log2, round_up
from jaxcompact._operators.program import CHEAP, Program
from jaxcompact._scans.description import BlockScan

Element = list[Vector]  # a vector for each leaf

_MOST_LANES = 64  # the most lanes in any vector: an AVX-512 register of bytes
# The values of a chunk's progress: it has published its own total, or its inclusive prefix too.
_HAS_TOTAL, _HAS_PREFIX = 1, 2


class RowScanRecord(lang.Record):
    """Chunks and positions are counted in the scan's direction. `RowLeafRecord`s follow."""

    length: Int
    chunk: Int  # the positions in each chunk but the last, a multiple of any vector's lanes
    chunks: Int
    has_inits: Int
    statuses: Buffer  # zeroed memory in which a row's chunks publish totals to other threads


class RowLeafRecord(lang.Record):
    leaf: Buffer
    init: Buffer  # one element for each row
    result: Buffer


@dataclasses.dataclass(frozen=True)
class RowScanKernel(Kernel):
    """A work item is a chunk of a row. Every leaf is an array of the same shape."""

    operator: Program
    stored: tuple[int, ...]  # the leaves whose results are stored
    reverse: bool
    exclusive: bool

    @property
    def status_fields(self) -> int:
        """A chunk's status has an int64 for its progress, and two for each leaf."""
        return 1 + 2 * len(self.operator.results)

    def emit(self, task: Task) -> None:
        _RowScanner(self, task).run(task)


def plan_row_scan(call: BlockScan, tuning: SimdTuning) -> Plan[BlockScan] | None:
    """None if the kernel that gives each lane a slice should serve the call."""
    operator, length = call.operator, call.shape[call.direction.axis]
    is_exact = not any(step.rounds for step in operator.steps) and operator.names <= CHEAP
    is_real = all(dtype in STEPS and dtype.kind != "c" for dtype in operator.dtypes_used)
    is_contiguous = math.prod(call.shape[call.direction.axis :]) == length
    if not (call.is_scalar and is_exact and is_real and is_contiguous):
        return None
    if any(x.shape != call.shape for x in call.leaves):
        return None
    # Refuse an operator with a float maximum or minimum, which takes many instructions. Allow it as
    # the operator's only step, since the kernel then compares the floats as integers.
    is_slow = not _is_float_extreme(operator) and any(
        step.name in ("max", "min", "clamp") and step.dtype.kind == "f" for step in operator.steps
    )
    if is_slow or len(operator.steps) > tuning.most_steps_in_vectors:
        return None
    lanes = _MOST_LANES // max(dtype.itemsize for dtype in operator.dtypes)
    if length < tuning.least_vector_row or check_stack(operator, lanes, len(call.leaves)):
        return None
    return Plan(functools.partial(_scan_rows, tuning), "kernel, inside vectors")


def _is_float_extreme(operator: Program) -> bool:
    return operator.only_step in ("max", "min") and operator.arguments[0].kind == "f"


def _scan_rows(tuning: SimdTuning, call: BlockScan) -> list[Array]:
    (axis, reverse, exclusive), launch = call.direction, Launch(tuning)
    kernel = RowScanKernel(call.operator, call.kept, bool(reverse), bool(exclusive))
    length, rows = call.shape[axis], math.prod(call.shape[:axis])
    results = {k: launch.result(call.shape, call.leaves[k].dtype) for k in call.kept}
    leaves = list(map(launch.operand, call.leaves))
    record = RowScanRecord(length=length, chunk=length, chunks=1, has_inits=bool(call.inits))
    chunk = ceil_div(tuning.scan_chunk_bytes, sum(map(nbytes, call.leaves)) // (rows * length))
    chunk = round_up(chunk, _MOST_LANES)
    shares_rows = rows < tuning.many_rows and launch.tasks(rows) > 1 and length > chunk
    if shares_rows:
        chunks = ceil_div(length, chunk)
        zeros = jnp.zeros((rows * chunks * kernel.status_fields, 8), np.uint8)
        record = record.replace(
            chunk=chunk, chunks=chunks, statuses=launch.result_in_place_of(zeros)
        )
    # Without inits, pass the leaves as dummy init buffers, which the kernel loads but ignores.
    one_each = (*call.shape[:axis], 1, *call.shape[axis + 1 :])
    inits = [launch.operand(jnp.broadcast_to(x, one_each)) for x in call.inits] or leaves
    buffers = (
        RowLeafRecord(leaf=x, init=inits[k], result=results.get(k, 0)) for k, x in enumerate(leaves)
    )
    launch.add_kernel(kernel, record, *buffers)
    return launch.run_in_tasks(rows * chunks, 1)[:-1] if shares_rows else launch.run(rows)


class _RunningTotal:
    """Elements combined from left to right, of which there may be none yet."""

    def __init__(self, scanner: "_RowScanner", initial: Element, is_valid: Condition) -> None:
        self._scanner, self._leaves = scanner, list(map(lang.VectorVariable, initial))
        self.has_started = Variable(lang.as_int(is_valid))

    def now(self) -> Element:
        return [leaf.now() for leaf in self._leaves]

    def set(self, element: Element) -> None:
        for leaf, value in zip(self._leaves, element, strict=True):
            leaf.set(value)
        self.has_started.set(1)

    def followed_by(self, element: Element) -> Element:
        has_left = Vector.full(self.has_started != 0, bool, element[0].lanes)
        return self._scanner.combine(self.now(), element, has_left)


class _RowScanner:
    def __init__(self, scan: RowScanKernel, task: Task) -> None:
        self._scan, self._operator = scan, task.read_constants(scan.operator)
        self._dtypes = scan.operator.arguments[: len(scan.operator.results)]
        # A lone max or min of floats runs on integers that are ordered as the floats are. The
        # operator needs no change, since the emitter takes a step's dtype from its operands.
        self._compares_as_integers = _is_float_extreme(scan.operator)
        self._lanes = processor().register_bytes // max(dtype.itemsize for dtype in self._dtypes)
        self._record = task.read(RowScanRecord)
        self._buffers = [task.read(RowLeafRecord) for _ in self._dtypes]

    def run(self, task: Task) -> None:
        record = self._record
        row = Variable(task.start // record.chunks)
        chunk = Variable(task.start - row * record.chunks)
        with lang.for_(task.start, task.stop):
            inits = self._load([each.init for each in self._buffers], row, lanes=1)
            carry = _RunningTotal(self, inits, record.has_inits != 0)
            with lang.if_(record.chunks > 1):
                self._find_carry(row.now(), chunk.now(), carry)
            position = Variable(chunk * record.chunk)
            stop = lang.minimum(position + record.chunk, record.length)
            self._scan_range(row.now(), position, stop, carry)
            chunk += 1
            with lang.if_(chunk == record.chunks):
                row += 1
                chunk.set(0)

    def combine(self, left: Element, right: Element, has_left: Vector | None = None) -> Element:
        """A lane without a left argument keeps the right one."""
        results: list[Any] = self._operator.combine(left, right)
        return results if has_left is None else list(map(has_left.where, results, right))

    def _find_carry(self, row: Int, chunk: Int, carry: _RunningTotal) -> None:
        """Turns `carry` from the row's init into the chunk's carry, and fills in its status."""
        # Skip the last chunk's total: no chunk needs it, and `_total` can't read a partial chunk.
        has_successor = chunk + 1 < self._record.chunks
        with lang.if_(has_successor):
            self._publish(row, chunk, _HAS_TOTAL, self._total(row, chunk))
        # Look back for the nearest published prefix. It covers the chunks before `first_missing`.
        first_missing = Variable(chunk)
        with lang.while_(lambda: first_missing > 0):
            with lang.if_(self._progress(row, first_missing - 1) >= _HAS_PREFIX):
                carry.set(self._published(row, first_missing - 1, _HAS_PREFIX))
                lang.break_()
            first_missing -= 1
        with lang.for_(first_missing, chunk) as earlier:
            with lang.if_(self._progress(row, earlier) >= _HAS_TOTAL):
                carry.set(carry.followed_by(self._published(row, earlier, _HAS_TOTAL)))
            with lang.else_():
                carry.set(carry.followed_by(self._total(row, earlier)))
        with lang.if_(has_successor):
            total = self._published(row, chunk, _HAS_TOTAL)
            self._publish(row, chunk, _HAS_PREFIX, carry.followed_by(total))

    def _status(self, row: Int, chunk: Int) -> Buffer:
        number = row * self._record.chunks + chunk
        return self._record.statuses.view(np.int64)[number * self._scan.status_fields :]

    def _fields(self, row: Int, chunk: Int, progress: int) -> list[Buffer]:
        """Where a chunk's status has its total or its prefix, leaf by leaf."""
        status, leaves = self._status(row, chunk), len(self._dtypes)
        return [status[1 + (progress - 1) * leaves + leaf :] for leaf in range(leaves)]

    def _publish(self, row: Int, chunk: Int, progress: int, element: Element) -> None:
        """Stores the element, and only then raises the chunk's progress by one, to `progress`."""
        for leaf, field in enumerate(self._fields(row, chunk, progress)):
            self._store(leaf, field, 0, element[leaf])
        self._status(row, chunk).atomic_add(0, 1)

    def _published(self, row: Int, chunk: Int, progress: int) -> Element:
        return self._load(self._fields(row, chunk, progress), 0, lanes=1)

    def _progress(self, row: Int, chunk: Int) -> Int:
        """Adding 0 is an acquiring load, after which what the chunk has published is visible."""
        return self._status(row, chunk).atomic_add(0, 0)

    def _total(self, row: Int, chunk: Int) -> Element:
        """Combines neighbouring lanes of the totals so far and of the next vector, in order."""
        lanes, first = self._lanes, chunk * self._record.chunk
        totals = list(map(lang.VectorVariable, self._read(row, first)))
        with lang.for_(first + lanes, first + self._record.chunk, lanes) as position:
            pairs = list(zip(totals, self._read(row, position), strict=True))
            evens, odds = (
                [a.shuffled(range(k, 2 * lanes, 2), b) for a, b in pairs] for k in (0, 1)
            )
            for total, value in zip(totals, self.combine(evens, odds), strict=True):
                total.set(value)
        return _lanes_of(self._scan_lanes([total.now() for total in totals]), [lanes - 1])

    def _scan_range(self, row: Int, position: Variable, stop: Int, carry: _RunningTotal) -> None:
        lanes = self._lanes
        running = _RunningTotal(self, _lanes_of(carry.now(), [0] * lanes), carry.has_started != 0)
        has_vector = lambda: position + lanes <= stop

        def advance(mask: Vector | None = None) -> None:
            before = running.now()
            results = running.followed_by(self._scan_lanes(self._read(row, position, mask)))
            running.set(_lanes_of(results, [lanes - 1] * lanes))
            if self._scan.exclusive:
                shifted = range(lanes - 1, 2 * lanes - 1)
                results = [a.shuffled(shifted, b) for a, b in zip(before, results, strict=True)]
            index, results = self._index(row, position), self._in_order(results)
            for leaf in self._scan.stored:
                self._store(leaf, self._buffers[leaf].result, index, results[leaf], mask)
            position.set(position + lanes)

        with lang.if_(has_vector()):
            advance()  # Peeling one iteration lets LLVM drop the loop's test of `has_started`.
            with lang.while_(has_vector):
                advance()
        with lang.if_(position < stop):
            is_in_range = lang.first_lanes(stop - position, self._dtypes[0], lanes)
            advance(*self._in_order([is_in_range]))

    def _scan_lanes(self, element: Element) -> Element:
        """Sklansky's scan. Its first rounds stay within a register's halves, which is cheapest."""
        lanes = element[0].lanes
        for half in (1 << level for level in range(log2(lanes))):
            ends_of_lower_halves = [lane & -(2 * half) | (half - 1) for lane in range(lanes)]
            is_upper = (Vector.iota(np.int8, lanes) & half) != 0
            element = self.combine(_lanes_of(element, ends_of_lower_halves), element, is_upper)
        return element

    def _index(self, row: Int, position: Int) -> Int:
        """Where in memory the vector starts that the scan reaches at `position`."""
        length, lanes = self._record.length, self._lanes
        return row * length + (length - position - lanes if self._scan.reverse else position)

    def _in_order(self, element: Element) -> Element:
        """Turns lanes in the order of memory into the scan's order, and back."""
        return _lanes_of(element, range(element[0].lanes)[::-1]) if self._scan.reverse else element

    def _read(self, row: Int, position: Int, mask: Vector | None = None) -> Element:
        leaves, index = [each.leaf for each in self._buffers], self._index(row, position)
        return self._in_order(self._load(leaves, index, self._lanes, mask))

    def _load(
        self, buffers: Sequence[Buffer], index: lang.IntLike, lanes: int, mask: Vector | None = None
    ) -> Element:
        pairs = zip(buffers, self._dtypes, strict=True)
        element = [x.view(dtype).load(index, lanes, mask) for x, dtype in pairs]
        if self._compares_as_integers:
            return [_as_ordered_integers(element[0], self._scan.operator.only_step == "max")]
        return element

    def _store(
        self, leaf: int, buffer: Buffer, index: lang.IntLike, x: Vector, mask: Vector | None = None
    ) -> None:
        dtype = self._dtypes[leaf]
        x = lang.flipped_if_negative(x).view(dtype) if self._compares_as_integers else x
        buffer.view(dtype).store(index, x, mask)


def _lanes_of(element: Element, lanes: Sequence[int]) -> Element:
    return [x.shuffled(lanes) for x in element]


def _as_ordered_integers(x: Vector, is_maximum: bool) -> Vector:
    """Integers in the order of the floats, among which a NaN is the maximum or else the minimum.

    XLA's threads compare a subnormal number as 0, so it must also come out as 0.
    """
    limits = np.iinfo(x.bits().dtype.name)
    flushed = (x == 0).where(x.bits() & limits.min, x.bits())
    nan = limits.max if is_maximum else limits.min  # Either limit converts back to a NaN's bits.
    return (x != x).where(nan, lang.flipped_if_negative(flushed))
