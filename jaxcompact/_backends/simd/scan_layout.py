"""Lays a scan's slices out as vectors, tiles and units, and launches one pass over them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxcompact._backends.simd.catalogue import ScanPass
from jaxcompact._backends.simd.launch import Launch, task_units
from jaxcompact._backends.simd.records import OUTER_AXES, ScanGrid, Steps
from jaxcompact._core.types import ceil_div
from jaxcompact._operators.directions import Direction

_IN_PLACE_BLOCK = 16  # Across a wide tile, the prefetcher follows this many rows at once.
_LEAST_TILE_BYTES = 256  # Threads that took narrower tiles would share cache lines.
_WANTED_TILES = 8


class Cut(NamedTuple):
    """An axis as `whole` stretches of one length, and then a shorter one if any is left over."""

    length: int
    stretch: int
    whole: int

    @property
    def rest(self) -> int:
        return self.length - self.whole * self.stretch

    @property
    def pieces(self) -> int:
        return self.whole + (self.rest > 0)


class View(NamedTuple):
    """An array of the call. Its `shape` leaves out the axes of an element, and may broadcast."""

    buffer: int
    shape: tuple[int, ...]
    width: int
    per_piece: bool = False  # It has an entry for each piece of the axis, in the scan's order.


class _BatchAxis(NamedTuple):
    length: int
    steps: tuple[int, ...]  # in bytes, for each view


def batch_lengths(shapes: Sequence[tuple[int, ...]], axis: int) -> list[int]:
    """The lengths of the batch axes, once those that can be have been merged."""
    return [each.length for each in _batch_axes([View(0, shape, 1) for shape in shapes], axis)]


def run_pass(
    launch: Launch,
    scan: ScanPass,
    views: Sequence[View],
    direction: Direction,
    cut: Cut,
) -> list[Array]:
    """The whole stretches are one part of the call, and the rest of the axis is another."""
    axis, units, tuning = direction.axis, 0, launch.tuning
    batch = _batch_axes(views, axis)
    steps = [_steps_of(view)[axis] for view in views]
    is_reversed = [direction.reverse and not view.per_piece for view in views]
    starts = [(cut.length - 1) * s if r else 0 for s, r in zip(steps, is_reversed, strict=True)]
    steps = [-s if r else s for s, r in zip(steps, is_reversed, strict=True)]
    positions = [0 if view.per_piece else s for view, s in zip(views, steps, strict=True)]
    pieces = tuple(
        s * (1 if v.per_piece else cut.stretch) for v, s in zip(views, steps, strict=True)
    )
    for first, count, length in (0, cut.whole, cut.stretch), (cut.whole, 1, cut.rest):
        if length:
            axes = _choose_axes([*batch, _BatchAxis(count, pieces)], views)
            grid = _grid(scan, units, length, axes, _is_side_by_side(axes[0], views))
            records = [
                Steps(
                    view.buffer, starts[k] + first * pieces[k], positions[k], *_steps_along(axes, k)
                )
                for k, view in enumerate(views)
            ]
            prefetches = int(scan.lanes > 1 and launch.traffic >= tuning.least_prefetched_bytes)
            launch.add_part(scan, grid._replace(prefetches=prefetches), records)
            units += grid.units
    elements = cut.length * math.prod(each.length for each in batch)
    # A step of the operator costs about as much as moving its result.
    cost = launch.traffic + elements * sum(step.dtype.itemsize for step in scan.operator.steps)
    return launch.run(units, task_units(units, 1, cost, tuning))


def _steps_of(view: View) -> list[int]:
    sizes = (math.prod(view.shape[k + 1 :]) * view.width for k in range(len(view.shape)))
    return [0 if length == 1 else size for length, size in zip(view.shape, sizes, strict=True)]


def _batch_axes(views: Sequence[View], axis: int) -> list[_BatchAxis]:
    """Neighbouring axes are merged where every array has them as one."""
    merged: list[_BatchAxis] = []
    shape = np.broadcast_shapes(*((*v.shape[:axis], 1, *v.shape[axis + 1 :]) for v in views))
    for length, *steps in zip(shape, *map(_steps_of, views), strict=True):
        if length == 1:
            continue
        if merged and merged[-1].steps == tuple(step * length for step in steps):
            length *= merged.pop().length
        merged.append(_BatchAxis(length, tuple(steps)))
    return merged


def _is_side_by_side(axis: _BatchAxis, views: Sequence[View]) -> bool:
    """Whether the largest array has this axis as its last one."""
    largest = max(range(len(views)), key=lambda k: math.prod(views[k].shape) * views[k].width)
    return axis.length > 1 and axis.steps[largest] == views[largest].width


def _choose_axes(axes: list[_BatchAxis], views: Sequence[View]) -> list[_BatchAxis]:
    """Returns the axis of the columns, and then the outer ones.

    Slices that lie side by side are the columns. If there are none, the longest axis is.
    """
    chosen = sorted(axes, key=lambda axis: (not _is_side_by_side(axis, views), -axis.length))
    return chosen + [_BatchAxis(1, (0,) * len(views))] * (1 + OUTER_AXES - len(chosen))


def _steps_along(axes: Sequence[_BatchAxis], view: int) -> tuple[int, tuple[int, ...]]:
    column, *outer = (axis.steps[view] for axis in axes)
    return column, tuple(outer)


def _grid(
    scan: ScanPass, first_unit: int, length: int, axes: Sequence[_BatchAxis], side_by_side: bool
) -> ScanGrid[int]:
    columns, *outer = (axis.length for axis in axes)
    vectors = max(columns // scan.lanes, 1)  # The last tile has one more for any other columns.
    most, block = scan.most_vectors - 1, scan.longest_block
    if side_by_side:
        least = ceil_div(_LEAST_TILE_BYTES, scan.lanes * max(each.width for each in scan.arrays))
        most = min(most, max(least, vectors * math.prod(outer) // _WANTED_TILES))
        block = min(block, _IN_PLACE_BLOCK) if columns > scan.lanes else block
    elif length > block:  # Each slice is then read from its start to its end.
        most = 1
    tiles = ceil_div(vectors, most)
    tile = ceil_div(vectors, tiles) * scan.lanes
    units = tiles * math.prod(outer)
    return ScanGrid(first_unit, units, length, block, columns, tile, tiles, tuple(outer))
