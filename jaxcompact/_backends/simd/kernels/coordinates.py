"""Turns flat positions into coordinates along one axis, without a division."""

import numpy as np

from jaxcompact._backends.simd.code.scalars import Int, if_, select
from jaxcompact._backends.simd.code.vectors import Numbers, ValueVariable, splat
from jaxcompact._backends.simd.records import AxisDivisors

_LOW_HALF = (1 << 32) - 1


class Coordinate:
    def __init__(self, axis: AxisDivisors[Int]) -> None:
        self._axis = axis

    def of_position(self, position: Int) -> Int:
        axis = self._axis
        quotient = position * axis.stride_multiplier >> axis.stride_shift
        index = select(axis.stride_multiplier != 0, quotient, position)
        return index - (index * axis.length_multiplier >> axis.length_shift) * axis.length

    def of_positions(self, positions: Numbers) -> Numbers:
        """The first axis needs no remainder, and the last no quotient."""
        axis, index = self._axis, ValueVariable(positions.astype(np.uint32))
        with if_(axis.stride_multiplier != 0):
            index.set(_quotients(index.now(), axis.stride_multiplier, axis.stride_shift))
        with if_(axis.length_multiplier != 0):
            laps = _quotients(index.now(), axis.length_multiplier, axis.length_shift)
            index.set(index.now() - laps * splat(axis.length, np.uint32, positions.lanes))
        return index.now().astype(positions.dtype)


def _quotients(x: Numbers, multiplier: Int, shift: Int) -> Numbers:
    """A processor multiplies every other lane into 64 bits, so even and odd lanes take turns."""
    pairs = x.view(np.uint64)
    factor, distance = (splat(k, np.uint64, pairs.lanes) for k in (multiplier, shift))
    divide = lambda half: (half * (factor & _LOW_HALF)).apply("lshr", distance)
    evens, odds = divide(pairs & _LOW_HALF), divide(pairs.apply("lshr", 32))
    return (evens | odds.apply("shl", 32)).view(np.uint32)
