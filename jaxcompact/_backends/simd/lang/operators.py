"""Emits an operator's or a predicate's steps on vectors, with the meaning that XLA gives them.

`support.py` lists the steps that this file can emit. LLVM would call the C library for each lane of
an exponential or a logarithm. So each of those reduces its argument to a small range, and sums a
Taylor series there. They are right to a few units in the last place.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcompact._backends.simd.lang import vectors
from jaxcompact._backends.simd.lang.emitting import builder
from jaxcompact._backends.simd.lang.vectors import Complex, Value, Vector, each_part
from jaxcompact._operators.precision import side_with_flag
from jaxcompact._operators.program import Program, Step

# The number of Taylor terms that `exp` and `log` sum, by the float's size in bytes.
_EXP_TERMS, _LOG_TERMS = {4: 7, 8: 13}, {4: 5, 8: 11}
# log(2) as high + low. The high part has so few bits that its product with any exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.1219444005469058e-4
_SATURATED = 40  # Above this x, expm1(x) rounds to exp(x) and tanh(x) to 1, even in float64.


def exp(x: Vector) -> Vector:
    excess, low_power, high_power = _reduced_exp(x)
    return (excess + 1) * low_power * high_power


def expm1(x: Vector) -> Vector:
    excess, low_power, high_power = _reduced_exp(x)
    power = low_power * high_power
    result = (x > _SATURATED).where(
        (excess + 1) * low_power * high_power, excess * power + (power - 1)
    )
    return (x == 0).where(x, result)


def log(x: Vector) -> Vector:
    """x is 2**exponent * m with m near 1, and log(m) is 2 * atanh((m - 1) / (m + 1))."""
    mantissa_bits = np.finfo(x.dtype).nmant
    exponent = (x.bits() - x.like(math.sqrt(0.5)).bits()) >> mantissa_bits
    m = (x.bits() - (exponent << mantissa_bits)).view(x.dtype)
    ratio, n = (m - 1) / (m + 1), exponent.astype(np.int32).astype(x.dtype)
    series = [2 / (2 * k + 1) for k in range(_LOG_TERMS[x.dtype.itemsize])]
    result = n * _LOG_2_HIGH + (ratio * _polynomial(ratio * ratio, series) + n * _LOG_2_LOW)
    special = (x == 0).where(-np.inf, (x < 0).where(np.nan, x))
    return ((x > 0) & (x < np.inf)).where(result, special)


def log1p(x: Vector) -> Vector:
    """The factor x / ((1 + x) - 1) corrects for the rounding of 1 + x."""
    rounded = x + 1
    return ((rounded == 1) | (x == np.inf)).where(x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Vector) -> Vector:
    excess = expm1((abs(x) > _SATURATED).where(_SATURATED, abs(x)) * 2)
    return (excess / (excess + 2)).intrinsic("copysign", x)


def _reduced_exp(x: Vector) -> tuple[Vector, Vector, Vector]:
    """exp(x) is (1 + excess) * 2**n. That power is in two halves, which can't overflow."""
    info = np.finfo(x.dtype)
    limit = float(info.maxexp)  # Clamp x to this, well past where exp overflows or underflows.
    x = (x > limit).where(limit, (x < -limit).where(-limit, x))
    # Adding `shifter` rounds a float to an integer, and leaves that integer in the sum's low bits.
    shifter = x.like(1.5 * 2.0**info.nmant)
    shifted = x * math.log2(math.e) + shifter
    n, integer = shifted - shifter, shifted.bits() - shifter.bits()
    r = (x - n * _LOG_2_HIGH) - n * _LOG_2_LOW
    series = [1 / math.factorial(k) for k in range(2, _EXP_TERMS[x.dtype.itemsize] + 1)]
    power = lambda k: ((k + (info.maxexp - 1)) << info.nmant).view(x.dtype)
    half = integer >> 1
    return r + r * r * _polynomial(r, series), power(half), power(integer - half)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, coefficient)
    return result


class Emitter(NamedTuple):
    """Emits the steps of a predicate or of a scan's operator."""

    program: Program
    constants: Mapping[int, Value]  # one-lane values of the run-time constants, by step number

    def combine(self, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        """Applies a scan's operator to two elements, which have a value for each leaf."""
        return self.emit(dict(enumerate([*left, *right])), range(len(left)))

    def emit(
        self, arguments: Mapping[int, Value], results: Iterable[int], fuses_products: bool = False
    ) -> list[Value]:
        """These results of the program. It emits only the steps that they depend on."""
        program = self.program
        wanted = [program.results[k] for k in results]
        values, lanes = dict(arguments), next(iter(arguments.values())).lanes
        instructions = builder().block.instructions
        first = len(instructions)
        for number in program.depth_first(wanted):
            step = program.numbered_steps[number]
            if step.primitive:
                values[number] = _emit(program, step, [values[k] for k in step.inputs])
            elif number in self.constants:
                values[number] = each_part(lambda x: x.broadcast(lanes), self.constants[number])
            else:
                values[number] = _constant(step.value, lanes)
        for instruction in instructions[first:] if fuses_products else ():
            if instruction.opname in ("fadd", "fsub", "fmul"):
                instruction.flags = ["contract"]
        return [values[k] for k in wanted]


def _constant(value: np.ndarray, lanes: int) -> Value:
    if value.dtype.kind == "c":
        return Complex(*(Vector.full(x, x.dtype, lanes) for x in (value.real, value.imag)))
    return Vector.full(value, value.dtype, lanes)


def _emit(program: Program, step: Step, inputs: list[Any]) -> Value:
    name = step.name
    if name == "convert_element_type":
        return vectors.cast(inputs[0], step.dtype)
    if name == "select_n":
        return vectors.choose(inputs[0], inputs[-1], inputs[1])
    if name in ("square", "integer_pow"):
        return _power(inputs[0], dict(step.params).get("y", 2), step.dtype)
    if isinstance(inputs[0], Complex):
        return _COMPLEX[name](*inputs)
    if name == "mul" and (side := side_with_flag(program, step)) is not None:
        # As in XLA, a false flag times infinity is 0, not NaN. Segmented sums rely on that 0.
        return (inputs[side] == 0).where(0, inputs[1 - side])
    return _REAL[name](*inputs)


def _power(x: Any, exponent: int, dtype: np.dtype) -> Any:
    """By squaring, in the order of JAX's own lowering."""
    times = _COMPLEX["mul"] if dtype.kind == "c" else operator.mul
    one = _constant(np.ones((), dtype), x.lanes)
    factors = []
    for bit in range(abs(exponent).bit_length()):
        x = times(x, x) if bit else x
        factors += [x] if abs(exponent) >> bit & 1 else []
    product = functools.reduce(times, factors or [one])
    return one / product if exponent < 0 else product


def _extreme(a: Vector, b: Vector, is_maximum: bool) -> Vector:
    """NaN propagates, and -0.0 is less than 0.0."""
    a_wins = a > b if is_maximum else a < b
    if not a.is_float:
        return a_wins.where(a, b)
    wins_a_tie = b.bits() < 0 if is_maximum else a.bits() < 0
    winner = (a_wins | (a != a) | ((a == b) & wins_a_tie)).where(a, b)
    # Flush a subnormal result to a signed 0, since XLA's threads treat subnormals as 0.
    zero = (winner.bits() & winner.like(-0.0).bits()).view(a.dtype)
    return (winner == 0).where(zero, winner)


def _sign(x: Vector) -> Vector:
    positive = (x > 0).where(1, x)
    return positive if x.dtype.kind == "u" else (x < 0).where(-1, positive)


def _divide(a: Vector, b: Vector, is_remainder: bool = False) -> Vector:
    """XLA defines a division of integers by 0, and of the least one by -1. LLVM doesn't."""
    if a.is_float:
        return a / b
    is_signed, all_ones = a.dtype.kind == "i", ~a.like(0)
    negates = (b == all_ones) & is_signed
    instruction = ("s" if is_signed else "u") + ("rem" if is_remainder else "div")
    result = a.apply(instruction, ((b == 0) | negates).where(1, b))
    if is_remainder:
        return (b == 0).where(a, result)
    return (b == 0).where(all_ones, negates.where(-a, result))


def _shift(instruction: str, x: Vector, distance: Vector) -> Vector:
    """XLA defines a shift by the width or more, and LLVM doesn't."""
    width = 8 * x.dtype.itemsize
    is_within = distance.bits("uint") < width
    shifted = x.apply(instruction, is_within.where(distance, width - 1))
    return shifted if instruction == "ashr" else is_within.where(shifted, 0)


_REAL: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{fn.__name__: fn for fn in (exp, expm1, log, log1p, tanh)},
    **{name: operator.methodcaller("intrinsic", name) for name in ("floor", "ceil", "sqrt")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": functools.partial(_extreme, is_maximum=True),
    "min": functools.partial(_extreme, is_maximum=False),
    "clamp": lambda low, x, high: _extreme(_extreme(x, low, True), high, False),
    "sign": _sign,
    "div": _divide,
    "rem": functools.partial(_divide, is_remainder=True),
    "shift_left": functools.partial(_shift, "shl"),
    "shift_right_logical": functools.partial(_shift, "lshr"),
    "shift_right_arithmetic": functools.partial(_shift, "ashr"),
    "is_finite": vectors.is_finite,
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "exp2": lambda x: exp(x * math.log(2)),
    "logistic": lambda x: 1 / (exp(-x) + 1),
    "complex": Complex,
}
_COMPLEX: dict[str, Callable[..., Value]] = {
    **{
        name: functools.partial(each_part, getattr(operator, name))
        for name in ("add", "sub", "neg")
    },
    "mul": lambda a, b: Complex(
        a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
    ),
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "conj": lambda x: Complex(x.real, -x.imag),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
}
