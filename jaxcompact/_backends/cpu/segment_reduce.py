"""Reduces short segments in one fusion, and each of the others in a serial loop.

A loop pays for a mispredicted branch at each segment's end. The fusion has no branch and runs on
every core, but takes as long for an empty segment as for the longest that it serves.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.cpu import native
from jaxcompact._backends.cpu.loops import count_up, counter_for, for_each_row, read
from jaxcompact._backends.segments import (
    Segments,
    check_dtypes_suit_a_loop,
    run_on_segments,
    types_of_segments,
    widened_operator,
)
from jaxcompact._core.broadcasts import where_flagged
from jaxcompact._core.jax_compat import WIDE_LOOPS
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._core.types import ceil_div
from jaxcompact._grouping.segments import SegmentReduce
from jaxcompact._operators import precision
from jaxcompact._operators.operator import Operator

# Before JAX 0.12.2, XLA compiles only small loop bodies to native code. So `plan_segment_reduce`
# tries these numbers of columns per iteration in turn, until the body is small enough.
_NARROW_TILES = 16, 8, 4
# A float64 sum of up to this many columns loops over each one alone. With its correction for
# rounding, a row of several columns takes about seven times as long as a scalar.
_MOST_COLUMNS_APART = 4
# A segment of up to this many times the mean length is reduced in the fusion, and a longer one in
# the loop. With random segment ends, the fusion then covers 95% of the segments.
_COVERING_FACTOR = 3
_LONGEST_FUSED = 12  # A segment of more rows than this always goes to the serial loop.
_LONGEST_FUSED_MEAN = 8  # Above this mean segment length, it is faster to loop over all segments.


def plan_segment_reduce(call: SegmentReduce) -> Plan[SegmentReduce] | Refusal:
    if refusal := check_dtypes_suit_a_loop(call) or native.why_loops_are_slow():
        return refusal
    types = types_of_segments(call)
    columns = types.leaves[0].shape[2]
    fused = _choose_fused_length(call.length, types.per_matrix)
    # Each leaf's result is a fusion of its own, so XLA stores the gathered rows that they share.
    if len(call.leaves) > 1 and columns > 1 and call.length > fused:
        fused = 0
    tiles = [columns] if WIDE_LOOPS else [columns, *(n for n in _NARROW_TILES if n < columns)]
    is_compensated = precision.needs_compensation(call.operator, call.length)
    if WIDE_LOOPS and is_compensated and columns <= _MOST_COLUMNS_APART:
        tiles = [1]
    is_tested = WIDE_LOOPS and len(call.leaves) == 1 and not native.why_rules_may_differ()
    is_tested &= not is_compensated
    for tile in tiles:
        reduction = Reduction(widened_operator(call), fused, tile)
        if is_tested or native.compiles_natively(reduction.run, types):
            form = f"one fusion for up to {fused} rows, and a loop" if fused else "loop"
            return Plan(functools.partial(run_on_segments, reduction.run), form)
    return NextIsBest("XLA would interpret the loop")


def _choose_fused_length(length: int, segments: int) -> int:
    mean = length / segments
    covering = min(math.ceil(_COVERING_FACTOR * mean), _LONGEST_FUSED, length)
    return covering if mean <= _LONGEST_FUSED_MEAN else 0


class Reduction(NamedTuple):
    operator: Operator
    fused_length: int  # Segments of up to this many rows are reduced without a loop.
    tile: int  # the number of columns that one iteration of the loop reduces

    def run(self, segments: Segments) -> list[Array]:
        # Without the barrier, XLA recomputes the leaves in each gather of `_reduce_short_segments`.
        segments = lax.optimization_barrier(segments)
        results = jax.vmap(self._reduce_short_segments)(segments)
        if self.fused_length >= segments.leaves[0].shape[1]:
            return results
        return self._reduce_long_segments(segments, results)

    def _reduce_short_segments(self, matrix: Segments) -> list[Array]:
        """Reduces the first `fused_length` rows of each segment, in one matrix of the batch."""
        starts, stops = matrix.offsets[:-1], matrix.offsets[1:]
        results = [jnp.broadcast_to(x, (len(starts), x.shape[1])) for x in matrix.inits]
        # Use unsigned indices, with which XLA's gathers take a third less time.
        firsts, last = starts.astype(f"uint{8 * starts.dtype.itemsize}"), len(matrix.leaves[0]) - 1
        for number in range(self.fused_length):
            rows = jnp.minimum(firsts + number, last)
            elements = [
                x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
                for x in matrix.leaves
            ]
            combined = self.operator.by_steps(results, elements)
            results = where_flagged(number < stops - starts, combined, results)
        return results

    def _reduce_long_segments(self, segments: Segments, outs: list[Array]) -> list[Array]:
        batch, length, columns = segments.leaves[0].shape
        wide = precision.in_double_precision(self.operator, is_long=True)
        is_compensated = precision.needs_compensation(self.operator, length)
        counter = counter_for(batch, length, columns, segments.per_matrix)

        def read_tile(arrays: Sequence[Array], *corner: Any) -> list[Array]:
            """One row of a tile. dynamic_slice clamps, so the last two tiles may overlap."""
            tiles = (lax.dynamic_slice(x, corner, (1, 1, self.tile)) for x in arrays)
            return [x.astype(dtype) for x, dtype in zip(tiles, wide.dtypes, strict=True)]

        def visit_segment(matrix: Array, column: Any, number: Array, outs: list[Array]) -> Any:
            offset = lambda k: read(segments.offsets, matrix, number + k).astype(counter)
            start, stop = offset(0), offset(1)

            def add_row(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
                row, totals = state
                element = read_tile(segments.leaves, matrix, row, column)
                if is_compensated:
                    return row + 1, list(precision.add_with_error(totals[0], totals[1], element[0]))
                return row + 1, wide.by_steps(totals, element)

            def reduce_and_store(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
                # If all segments share one init, dynamic_slice clamps `number` to 0.
                totals = read_tile(segments.inits, matrix, number, column)
                totals += [jnp.zeros_like(totals[0])] if is_compensated else []
                end, totals = lax.while_loop(lambda at: at[0] < stop, add_row, (state[0], totals))
                totals = [precision.corrected(*totals)] if is_compensated else totals
                return end, [
                    lax.dynamic_update_slice(out, total.astype(out.dtype), (matrix, number, column))
                    for out, total in zip(state[1], totals, strict=True)
                ]

            # This while_loop acts as an `if`. Unlike lax.cond, it updates the results in place.
            is_long = lambda state: stop - state[0] > self.fused_length
            return lax.while_loop(is_long, reduce_and_store, (start, outs))[1]

        tiles = ceil_div(columns, self.tile)

        def visit_tile(number: Array, outs: list[Array]) -> list[Array]:
            visit = functools.partial(visit_segment, number // tiles, number % tiles * self.tile)
            return count_up(segments.per_matrix, counter, visit, outs)

        return for_each_row(batch * tiles, counter, visit_tile, outs)
