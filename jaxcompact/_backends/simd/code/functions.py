"""The exponential and the logarithm, for vectors. LLVM would call the C library for each lane.

Each reduces its argument to a small range, and sums a Taylor series there. They are right to a few
units in the last place.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxcompact._backends.simd.code.numbers import Numbers

# The terms after which a series changes nothing, by the bytes of the dtype.
_EXP_TERMS, _LOG_TERMS = {4: 7, 8: 13}, {4: 5, 8: 11}
# log(2) in two parts. The first has so few bits that its product with any exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.1219444005469058e-4
_SATURATED = 40  # From here on exp(x) - 1 is exp(x), even in float64.


def exp(x: Numbers) -> Numbers:
    excess, low_power, high_power = _reduced_exp(x)
    return (excess + 1) * low_power * high_power


def expm1(x: Numbers) -> Numbers:
    excess, low_power, high_power = _reduced_exp(x)
    power = low_power * high_power
    result = (x > _SATURATED).where(
        (excess + 1) * low_power * high_power, excess * power + (power - 1)
    )
    return x.equals(0).where(x, result)


def log(x: Numbers) -> Numbers:
    """x is 2**exponent * m with m near 1, and log(m) is 2 * atanh((m - 1) / (m + 1))."""
    mantissa_bits = np.finfo(x.dtype).nmant
    exponent = (x.bits() - x.like(math.sqrt(0.5)).bits()).apply("ashr", mantissa_bits)
    m = (x.bits() - exponent.apply("shl", mantissa_bits)).view(x.dtype)
    ratio, n = (m - 1) / (m + 1), exponent.astype(np.int32).astype(x.dtype)
    series = [2 / (2 * k + 1) for k in range(_LOG_TERMS[x.dtype.itemsize])]
    result = n * _LOG_2_HIGH + (ratio * _polynomial(ratio * ratio, series) + n * _LOG_2_LOW)
    special = x.equals(0).where(-np.inf, (x < 0).where(np.nan, x))
    return ((x > 0) & (x < np.inf)).where(result, special)


def log1p(x: Numbers) -> Numbers:
    """The quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    return (rounded.equals(1) | x.equals(np.inf)).where(x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Numbers) -> Numbers:
    excess = expm1((abs(x) > _SATURATED).where(_SATURATED, abs(x)) * 2)
    return (excess / (excess + 2)).intrinsic("copysign", x)


def _reduced_exp(x: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """exp(x) is (1 + excess) * 2**n. That power is in two halves, which can't overflow."""
    info = np.finfo(x.dtype)
    limit = float(info.maxexp)  # exp has overflowed or vanished well before this.
    x = (x > limit).where(limit, (x < -limit).where(-limit, x))
    # Adding this rounds to an integer, and leaves that integer in the lowest bits.
    shifter = x.like(1.5 * 2.0**info.nmant)
    shifted = x * math.log2(math.e) + shifter
    n, integer = shifted - shifter, shifted.bits() - shifter.bits()
    r = (x - n * _LOG_2_HIGH) - n * _LOG_2_LOW
    series = [1 / math.factorial(k) for k in range(2, _EXP_TERMS[x.dtype.itemsize] + 1)]
    power = lambda k: (k + (info.maxexp - 1)).apply("shl", info.nmant).view(x.dtype)
    half = integer.apply("ashr", 1)
    return r + r * r * _polynomial(r, series), power(half), power(integer - half)


def _polynomial(x: Numbers, coefficients: Sequence[float]) -> Numbers:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, coefficient)
    return result
