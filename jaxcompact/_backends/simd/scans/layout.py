"""Lays a scan's slices out as vectors and tiles, and launches one pass over them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxcompact._backends.simd.launch import Launch
from jaxcompact._backends.simd.scans.block_scan import BlockScanKernel, ScanRecord
from jaxcompact._backends.simd.scans.staging import OUTER_AXES, Strides
from jaxcompact._core.types import ceil_div
from jaxcompact._operators.directions import Direction

_LEAST_TILE_BYTES = 256  # the least width of a tile, so that threads don't share cache lines
# A shorter last axis would leave most lanes empty. The longest axis then fills the lanes instead,
# although its elements are copied one by one.
_LEAST_ADJACENT_LANES = 8
# Positions that lie a multiple of this many bytes apart share a few sets of the L2 cache. A block
# of them must then be this short, or it would evict the next one, which is being prefetched.
_ALIASING_STRIDE, _ALIASED_BLOCK = 8192, 32
_WANTED_TILES = 8  # `_scan_record` narrows tiles until the threads have this many to share.


class Cut(NamedTuple):
    """An axis as `whole` chunks of one length, and then a shorter one if any is left over."""

    length: int
    chunk: int
    whole: int

    @property
    def rest(self) -> int:
        return self.length - self.whole * self.chunk

    @property
    def chunks(self) -> int:
        return self.whole + (self.rest > 0)


class View(NamedTuple):
    """An array of the call. Its `shape` leaves out the axes of an element, and may broadcast."""

    buffer: int
    shape: tuple[int, ...]
    width: int
    per_chunk: bool = False  # whether its scan axis has one entry per chunk, in the scan's order
    skipped: int = 0  # the positions at the start of its scan axis that the pass leaves out


class _BatchAxis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # in bytes, for each view


def batch_lengths(shapes: Sequence[tuple[int, ...]], axis: int) -> list[int]:
    """The lengths of the batch axes, once those that can be have been merged."""
    return [each.length for each in _batch_axes([View(0, shape, 1) for shape in shapes], axis)]


def run_pass(
    launch: Launch,
    scan: BlockScanKernel,
    views: Sequence[View],
    direction: Direction,
    cut: Cut,
) -> list[Array]:
    """The whole chunks get one record, and the shorter one that may follow them gets another."""
    items, batch = 0, _batch_axes(views, direction.axis)
    walks = [_walk_along(view, direction, cut) for view in views]
    for first, count, length in (0, cut.whole, cut.chunk), (cut.whole, 1, cut.rest):
        if length:
            chunks = _BatchAxis(count, tuple(walk.chunk_stride for walk in walks))
            columns, *outer = axes = _choose_axes([*batch, chunks], views)
            record, own_items = _scan_record(scan, length, axes, _is_side_by_side(columns, views))
            strides = (
                Strides(
                    buffer=view.buffer,
                    offset=walk.start + first * walk.chunk_stride,
                    position=walk.position_stride,
                    column=columns.strides[k],
                    outer=tuple(each.strides[k] for each in outer),
                )
                for k, (view, walk) in enumerate(zip(views, walks, strict=True))
            )
            launch.add_kernel(scan, record.replace(first_item=items), *strides)
            items += own_items
    elements = cut.length * math.prod(each.length for each in batch)
    # Estimate each step of the operator to cost as much as moving the bytes of its result.
    cost = launch.traffic + elements * sum(step.dtype.itemsize for step in scan.operator.steps)
    return launch.run(items, cost=cost)


class _Walk(NamedTuple):
    """How the scan moves along its axis in one array, in bytes."""

    start: int
    position_stride: int
    chunk_stride: int


def _walk_along(view: View, direction: Direction, cut: Cut) -> _Walk:
    stride = _strides_of(view)[direction.axis]
    if view.per_chunk:
        return _Walk(0, 0, stride)
    if direction.reverse:
        return _Walk((view.skipped + cut.length - 1) * stride, -stride, -stride * cut.chunk)
    return _Walk(view.skipped * stride, stride, stride * cut.chunk)


def _strides_of(view: View) -> list[int]:
    sizes = (math.prod(view.shape[k + 1 :]) * view.width for k in range(len(view.shape)))
    return [0 if length == 1 else size for length, size in zip(view.shape, sizes, strict=True)]


def _batch_axes(views: Sequence[View], axis: int) -> list[_BatchAxis]:
    """Neighbouring axes are merged where every array has them as one."""
    merged: list[_BatchAxis] = []
    shape = np.broadcast_shapes(*((*v.shape[:axis], 1, *v.shape[axis + 1 :]) for v in views))
    for length, *strides in zip(shape, *map(_strides_of, views), strict=True):
        if length == 1:
            continue
        if merged and merged[-1].strides == tuple(stride * length for stride in strides):
            length *= merged.pop().length
        merged.append(_BatchAxis(length, tuple(strides)))
    return merged


def _is_side_by_side(axis: _BatchAxis, views: Sequence[View]) -> bool:
    """Whether the largest array has this axis as its last one, and it isn't too short for that."""
    largest = max(range(len(views)), key=lambda k: math.prod(views[k].shape) * views[k].width)
    return axis.length >= _LEAST_ADJACENT_LANES and axis.strides[largest] == views[largest].width


def _choose_axes(axes: list[_BatchAxis], views: Sequence[View]) -> list[_BatchAxis]:
    """Returns the axis of the columns, and then the outer ones.

    Slices that lie side by side are the columns. If there are none, the longest axis is.
    """
    chosen = sorted(axes, key=lambda axis: (not _is_side_by_side(axis, views), -axis.length))
    return chosen + [_BatchAxis(1, (0,) * len(views))] * (1 + OUTER_AXES - len(chosen))


def _scan_record(
    scan: BlockScanKernel, length: int, axes: Sequence[_BatchAxis], side_by_side: bool
) -> tuple[ScanRecord, int]:
    """The record, and its number of work items."""
    columns, *outer = (axis.length for axis in axes)
    # Count only whole vectors. The last tile takes any leftover columns in one extra vector.
    vectors = max(columns // scan.lanes, 1)
    most, block = scan.most_vectors - 1, scan.longest_block
    if side_by_side:
        width = max(each.width for each in scan.arrays)
        least = ceil_div(_LEAST_TILE_BYTES, scan.lanes * width)
        most = min(most, max(least, vectors * math.prod(outer) // _WANTED_TILES))
        if columns * width % _ALIASING_STRIDE == 0:
            block = min(block, _ALIASED_BLOCK)
    elif length > block:  # Use one vector per tile, so that each slice is read from start to end.
        most = 1
    tiles = ceil_div(vectors, most)
    tile = ceil_div(vectors, tiles) * scan.lanes
    items = tiles * math.prod(outer)
    sizes = {"length": length, "block": block, "columns": columns, "tile": tile, "tiles": tiles}
    return ScanRecord(items=items, outer=tuple(outer), **sizes), items
