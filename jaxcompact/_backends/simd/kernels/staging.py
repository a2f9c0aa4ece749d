"""Copies a block of a scan between an array and a staging area.

In the staging area the slices lie side by side, one in each lane, and a row holds one position.
The area stays in the L1 cache, so the copy costs little beside the access to the array.
"""

from typing import NamedTuple

import numpy as np

from jaxcompact._backends.simd.catalogue import VECTOR_WIDTHS, Mover
from jaxcompact._backends.simd.code.components import load_numbers, store_numbers, transpose
from jaxcompact._backends.simd.code.control import for_, if_, return_
from jaxcompact._backends.simd.code.integers import Int, IntLike, as_int, minimum, select
from jaxcompact._backends.simd.code.memory import copy

_SIDES = 16, 8, 4  # of the squares that are transposed in registers


class MovedBlock(NamedTuple):
    staged: Int  # the address of the first row
    memory: Int  # the address of the first slice's first position
    position_step: Int
    lane_step: Int
    positions: Int
    valid_lanes: Int  # The other lanes of the staging area hold junk.


def move_block(mover: Mover, block: MovedBlock, register_bytes: int) -> None:
    width, row_bytes = mover.width, mover.lanes * mover.width
    # A reversed block is walked from its other end, so that its addresses rise.
    backwards, last = block.position_step < 0, block.positions - 1
    row_step = select(backwards, -row_bytes, row_bytes)
    block = block._replace(
        staged=block.staged + select(backwards, last * row_bytes, 0),
        memory=block.memory + select(backwards, last * block.position_step, 0),
        position_step=select(backwards, as_int(0) - block.position_step, block.position_step),
    )
    if width in VECTOR_WIDTHS:
        dtype = np.dtype(f"int{8 * width}")
        if mover.stages:
            with if_(block.lane_step == 0):
                with for_(0, block.positions) as k:
                    shared = load_numbers(block.memory + k * block.position_step, dtype, 1)
                    store_numbers(block.staged + k * row_step, shared.shuffled([0] * mover.lanes))
                return_(0)
        fits = lambda side: side <= mover.lanes and (side == 4 or side * width <= register_bytes)
        for side in filter(fits, _SIDES) if mover.has_positions else ():
            with if_((block.position_step == width) & (block.positions >= side)):
                _transpose_squares(mover, block, row_step, dtype, side)
                return_(0)

    def copy_lanes(position: Int, first: IntLike, count: int) -> None:
        staged = block.staged + position * row_step + first * width
        memory = block.memory + position * block.position_step + block.lane_step * first
        copy(*((staged, memory) if mover.stages else (memory, staged)), count * width)

    # Slices that lie side by side and fill half a vector move as two halves, which may overlap.
    if half := mover.lanes // 2:
        with if_((block.lane_step == width) & (block.valid_lanes >= half)):
            with for_(0, block.positions) as k:
                copy_lanes(k, 0, half)
                copy_lanes(k, block.valid_lanes - half, half)
            return_(0)
    with for_(0, block.positions) as k, for_(0, block.valid_lanes) as lane:
        copy_lanes(k, lane, 1)


def _transpose_squares(
    mover: Mover, block: MovedBlock, row_step: Int, dtype: np.dtype, side: int
) -> None:
    """For slices that are contiguous. The last square overlaps the one before it."""
    with for_(0, block.valid_lanes, side) as first_lane:
        # A lane that has no slice stands for the last one that has.
        lanes = (minimum(first_lane + k, block.valid_lanes - 1) for k in range(side))
        slices = [block.memory + lane * block.lane_step for lane in lanes]
        with for_(0, block.positions, side) as wanted:
            first = minimum(wanted, block.positions - side)
            in_memory = [start + first * mover.width for start in slices]
            corner = block.staged + first * row_step + first_lane * mover.width
            staged = [corner + row_step * k for k in range(side)]
            sources, targets = (in_memory, staged) if mover.stages else (staged, in_memory)
            square = transpose([load_numbers(address, dtype, side) for address in sources])
            # From the last lane down, so that a slice's own results overwrite the junk.
            for address, vector in reversed(list(zip(targets, square, strict=True))):
                store_numbers(address, vector)
