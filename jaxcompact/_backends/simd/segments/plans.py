"""Launches the two passes of a reduction of segments.

Each segment is cut into tiles, counted from its own first row. The first pass reduces the whole
tiles. The second reduces each segment from those totals, and from the rows left over at its end.
So each row is read once, and threads share the work evenly, however long some segments are. A
segment's bits depend neither on where it lies nor on the number of threads.
"""

import functools
import math

from jax import Array

from jaxcompact._backends.segments import (
    Segments,
    check_dtypes_suit_a_loop,
    run_on_segments,
    widened_operator,
)
from jaxcompact._backends.simd.launch import Launch
from jaxcompact._backends.simd.segments.segment_reduce import (
    LANES,
    LeafRecord,
    SegmentKernel,
    SegmentsRecord,
)
from jaxcompact._backends.simd.support import TOO_SMALL, check_operator, check_stack
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._core.types import ceil_div
from jaxcompact._grouping.segments import SegmentReduce
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import in_double_precision, needs_compensation

_LEAST_TILE = 32  # the fewest rows in a tile; smaller tiles' totals would add much memory traffic
# For estimating the kernel's stack use: the most lanes per leaf that it holds at once on a single
# column. Its tree reduction loads 64 rows, and also holds the first level's 32 results.
_MOST_LANES_HELD = 96


def plan_segment_reduce(call: SegmentReduce, tuning: SimdTuning) -> Plan[SegmentReduce] | Refusal:
    shape, operator = call.leaves[0].shape, widened_operator(call)
    if math.prod(shape) <= tuning.few_scanned_elements:
        return TOO_SMALL
    if refusal := check_dtypes_suit_a_loop(call) or check_operator(operator):
        return refusal
    columns, segments = math.prod(shape[call.axis + 1 :]), call.offsets.shape[-1] - 1
    if (lanes := choose_lanes(columns)) is None or columns > tuning.most_segment_columns:
        return NextIsBest("XLA's loop is faster on so few or so many columns")
    wide = in_double_precision(operator, is_long=True)
    if refusal := check_stack(wide, _MOST_LANES_HELD if lanes == 1 else lanes, len(call.leaves)):
        return refusal
    is_tiny = call.length <= segments * tuning.tiny_segment
    if lanes == 1 and is_tiny and segments < tuning.few_segments:
        return NextIsBest("one fusion is faster on a batch of a few tiny segments")
    reduce = functools.partial(run_segment_passes, operator, lanes, tuning)
    return Plan(functools.partial(run_on_segments, reduce), "kernel")


def choose_lanes(columns: int) -> int | None:
    """None if there are several columns, but too few for a vector."""
    lanes = next(n for n in LANES if n <= columns)
    return None if lanes == 1 and columns > 1 else lanes


def run_segment_passes(
    operator: Operator, lanes: int, tuning: SimdTuning, segments: Segments
) -> list[Array]:
    (batch, rows, columns), offsets = segments.leaves[0].shape, segments.offsets
    wide = in_double_precision(operator, is_long=True)
    is_compensated = needs_compensation(operator, rows)
    row_bytes = columns * sum(dtype.itemsize for dtype in operator.dtypes)
    tile = max(tuning.segment_tile_bytes // row_bytes, _LEAST_TILE)
    tiles = ceil_div(rows, tile)

    def run(launch: Launch, of_tiles: bool, items: int, leaves: list[LeafRecord]) -> list[Array]:
        record = SegmentsRecord(
            matrix_items=items,
            rows=rows,
            columns=columns,
            segments=segments.per_matrix,
            tile=tile,
            tiles=tiles,
            offsets=launch.operand(offsets),
            init_rows=segments.inits[0].shape[1],
        )
        kernel = SegmentKernel(operator, wide, offsets.dtype, lanes, of_tiles, is_compensated)
        launch.add_kernel(kernel, record, *leaves)
        # Charge each segment the same setup cost as a row of a compaction, which is about right.
        setups = 0 if of_tiles else batch * segments.per_matrix
        return launch.run(batch, items, cost=launch.traffic + setups * tuning.row_cost_bytes)

    first = Launch(tuning)
    leaves = [
        LeafRecord(leaf=first.operand(x), totals=first.result((batch, tiles, columns), dtype))
        for x, dtype in zip(segments.leaves, wide.dtypes, strict=True)
    ]
    totals, second = run(first, True, tiles, leaves), Launch(tuning)
    leaves = [
        LeafRecord(
            leaf=second.operand(x),
            totals=second.operand(total),
            init=second.operand(init),
            result=second.result((batch, segments.per_matrix, columns), x.dtype),
        )
        for x, total, init in zip(segments.leaves, totals, segments.inits, strict=True)
    ]
    return run(second, False, ceil_div(rows + segments.per_matrix, tile), leaves)
