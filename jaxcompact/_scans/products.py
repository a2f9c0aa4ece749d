"""The portable `cumprod` and `linear_recurrence` of floats, which don't overflow by regrouping.

The axis is cut into runs of a few elements. The runs' totals are scanned with separate exponents,
as in `WideRange`. Each run is then a serial loop in plain floats, from the result before it.

No branch and no trip count depends on the data. On a GPU, XLA would copy such a condition to the
host, which would wait for all the work that it has queued.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.broadcasts import at_full_length, length_along, where_flagged
from jaxcompact._core.types import ceil_div, index_dtype, is_symbolic
from jaxcompact._operators import directions
from jaxcompact._operators.directions import Combine, Direction
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.wide_range import WideRange, from_real_parts, real_parts

Element = Sequence[Array]  # an array for each leaf
_ScanTotals = Callable[[Sequence[Element]], Element]

# `scan_product` cuts the axis into runs of this many elements, and scans each serially in plain
# floats. Storing the runs' totals then adds under a fifth to the memory traffic, although a total
# takes three arrays where a recurrence's element takes two.
_PLAIN_RUN = 8
# `_scan_lifted` scans the runs' totals, which have separate exponents, in this many levels of runs
# of this length. Keep these runs short, since each combine with exponents is slow to compile. Two
# levels leave 1 element in 128, few enough for the n log n work of `_scan_by_doubling`.
_LIFTED_RUN, _LIFTED_LEVELS = 4, 2


def scan_product(
    operator: Operator, leaves: Element, inits: Element, direction: Direction
) -> list[Array]:
    wide = WideRange(operator)

    def scan_totals(run: Sequence[Element]) -> list[Array]:
        totals = wide.total(list(map(real_parts, run)))
        scanned = _scan_lifted(wide, totals, direction, _LIFTED_LEVELS)
        return from_real_parts(wide.lower(scanned), operator.dtypes)

    leaves = directions.start_from_init(operator.combine, leaves, inits, direction)
    return _scan_in_runs(operator.combine, scan_totals, leaves, direction, _PLAIN_RUN)


def _scan_lifted(
    wide: WideRange, lifted: Element, direction: Direction, levels: int
) -> list[Array]:
    # Store the totals in `lifted`. Without the barrier, XLA recomputes them in each fusion.
    lifted = lax.optimization_barrier(lifted)
    if levels == 0:
        return _scan_by_doubling(wide.combine, lifted, direction)

    def scan_totals(run: Sequence[Element]) -> Element:
        return _scan_lifted(wide, functools.reduce(wide.combine, run), direction, levels - 1)

    return _scan_in_runs(wide.combine, scan_totals, lifted, direction, _LIFTED_RUN)


def _scan_in_runs(
    combine: Combine,
    scan_totals: _ScanTotals,
    leaves: Element,
    direction: Direction,
    run_length: int,
) -> list[Array]:
    """Scans each run of `run_length` elements serially, from the result before that run.

    `scan_totals` gets the first element of every run, then the second, and so on. It returns the
    scan's result at the end of each run.
    """
    axis, order = direction.axis, -1 if direction.reverse else 1
    length = length_along(leaves, axis)
    is_one_run = not is_symbolic(length) and length <= run_length
    runs, run_length = (1, length) if is_one_run else (ceil_div(length, run_length), run_length)
    padding = runs * run_length - length

    def cut(x: Array) -> Sequence[Array]:
        x = directions.pad_the_end(x, padding, direction)  # No result depends on the padding.
        x = x.reshape(*x.shape[:axis], runs, run_length, *x.shape[axis + 1 :])
        return jnp.unstack(x, axis=axis + 1)[::order]

    def as_runs(leaves: Element) -> list[Element]:
        return list(zip(*map(cut, at_full_length(leaves, axis)), strict=True))

    def join(*run: Array) -> Array:
        x = lax.collapse(jnp.stack(run[::order], axis + 1), axis, axis + 2)
        return directions.pad_the_end(x, -padding, direction)

    run = as_runs(leaves)
    if not is_one_run:
        # The barrier makes XLA redo `as_runs(leaves)` below, rather than store its result above.
        ends, leaves = lax.optimization_barrier((scan_totals(run), leaves))
        run, is_first_run = as_runs(leaves), directions.is_first(ends, direction)
        carried = combine(directions.previous(ends, direction), run[0])
        run[0] = where_flagged(is_first_run, run[0], carried)
    return list(map(join, *itertools.accumulate(run, combine)))


def _scan_by_doubling(combine: Combine, leaves: Element, direction: Direction) -> list[Array]:
    """Hillis and Steele's scan. It does more work than a tree, but compiles `combine` just once."""
    axis, reverse, _ = direction
    length = leaves[0].shape[axis]
    positions = lax.broadcasted_iota(index_dtype(), (*[1] * axis, length), axis)
    predecessors = length - 1 - positions if reverse else positions

    def double(level: Array, later: list[Array]) -> list[Array]:
        distance = 1 << level
        earlier = [jnp.roll(x, -distance if reverse else distance, axis) for x in later]
        return where_flagged(predecessors >= distance, combine(earlier, later), later)

    # The trip count is the bit length of the last index. A symbolic length is known by the time XLA
    # compiles, so XLA folds the `clz` to a constant.
    last = length - 1
    levels = 32 - lax.clz(jnp.int32(last)) if is_symbolic(last) else last.bit_length()
    return lax.fori_loop(0, levels, double, list(leaves))
