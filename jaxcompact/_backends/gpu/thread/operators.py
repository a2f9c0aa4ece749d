"""Runs a scan's operator, or a predicate, inside a kernel.

Shuffles and shared memory carry integers, so between operations each leaf is its bits in an int32
or an int64. Half floats are held as float32, and a complex leaf as two real ones. `support` lists
the steps that this file can run.
"""

import functools
import operator as python
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcompact._backends.gpu.thread.intrinsics import (
    narrow_float,
    opaque,
    rounded,
    select,
    widen_float,
)
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import registers_for
from jaxcompact._core.types import at_least_float32
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import side_with_flag, why_not_widened
from jaxcompact._operators.program import Program, Step
from jaxcompact._operators.wide_range import EXPONENT, WideRange

# One element of a scan: an integer register for each leaf.
Element = Sequence[Array]
Combine = Callable[[Element, Element], Element]

_HALVES = (jnp.float16, jnp.bfloat16)
_MAY_NEGATE = ("neg", "sub", "mul", "not")  # the integer steps that LLVM may turn into a negation


def leaf_dtype(dtype: np.dtype) -> np.dtype:
    """The integer dtype that holds a real leaf's bits."""
    return np.dtype(f"int{32 * registers_for(dtype)}")


def load_leaf(pointer: Pointer, index: ArrayLike, where: ArrayLike = True) -> Array:
    return widen_leaf(pointer.load(index, where), pointer.dtype)


def widen_leaf(stored: Array, dtype: np.dtype) -> Array:
    """Converts the bits loaded from memory to a leaf's form in registers."""
    if dtype in _HALVES:
        return widen_float(stored, dtype)
    return stored.astype(f"int{8 * stored.dtype.itemsize}")


def store_leaf(pointer: Pointer, index: ArrayLike, leaf: Array, where: ArrayLike) -> None:
    stored = narrow_float(leaf, pointer.dtype) if pointer.dtype in _HALVES else leaf
    pointer.store(index, stored, where)


def load_element(arrays: Sequence[Pointer], index: ArrayLike, where: ArrayLike) -> Element:
    return [load_leaf(array, index, where) for array in arrays]


def store_element(
    arrays: Sequence[Pointer], index: ArrayLike, element: Element, where: ArrayLike
) -> None:
    for array, leaf in zip(arrays, element, strict=True):
        store_leaf(array, index, leaf, where)


def holds(test: Program, arguments: Element) -> Array:
    """Evaluates a predicate. Unlike in a scan, half floats are rounded after every step."""

    def run(step: Step, inputs: list[Array]) -> Array:
        result = _run(test, _ROUNDED, step, inputs)
        if step.dtype not in _HALVES or step.primitive is None:
            return result
        stored = narrow_float(_to_bits(result), step.dtype)
        return _from_bits(widen_float(stored, step.dtype), step.dtype)

    return test.evaluate(list(map(_from_bits, arguments, test.arguments)), run)[0] != 0


def in_registers(operator: Operator) -> Combine:
    run = functools.partial(_run, operator, _ROUNDED if why_not_widened(operator) else {})

    def decode(element: Element) -> list[Any]:
        bits = iter(element)
        real = lambda dtype: _from_bits(next(bits), dtype)
        part = lambda dtype: real(np.finfo(dtype).dtype)
        return [(part(d), part(d)) if d.kind == "c" else real(d) for d in operator.dtypes]

    def combine(left: Element, right: Element) -> Element:
        results = operator.evaluate([*decode(left), *decode(right)], run)
        return [_to_bits(x) for r in results for x in (r if isinstance(r, tuple) else (r,))]

    return combine


class Lifting(NamedTuple):
    """A product's arithmetic on totals: elements with a separate exponent as their first leaf."""

    # Multiplies a run of ordinary elements onto a total, which may be empty.
    total: Callable[[Element, Sequence[Element]], Element]
    combine: Combine  # multiplies two totals
    lower: Callable[[Element], Element]  # applies a total's exponent, giving an ordinary element
    suits_plain_floats: Callable[[Element], Array]  # whether an element needs no exponent


def with_wide_range(operator: Operator) -> Lifting:
    wide = WideRange(operator, select)
    parts = ([np.finfo(d).dtype] * 2 if d.kind == "c" else [d] for d in operator.dtypes)
    dtypes = [dtype for each in parts for dtype in each]

    def decode(bits: Array, dtype: np.dtype) -> Array:
        return bits != 0 if dtype.kind == "b" else _from_bits(bits, dtype)

    plain = lambda element: list(map(decode, element, dtypes))
    lifted = lambda total: list(map(decode, total, [EXPONENT, *dtypes]))
    encoded = lambda xs: [_flag(x) if x.dtype.kind == "b" else _to_bits(x) for x in xs]
    return Lifting(
        lambda before, run: encoded(wide.total(list(map(plain, run)), lifted(before))),
        lambda left, right: encoded(wide.combine(lifted(left), lifted(right))),
        lambda total: encoded(wide.lower(lifted(total))),
        lambda element: wide.suits_plain_floats(plain(element)),
    )


def _register_dtype(dtype: np.dtype) -> np.dtype:
    """Mosaic GPU has no arithmetic on 8 bits, so narrow integers are widened too."""
    dtype = at_least_float32(dtype)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.int32)


def _from_bits(bits: Array, dtype: np.dtype) -> Array:
    kind = _register_dtype(dtype)
    if kind.kind == "f":
        return lax.bitcast_convert_type(bits, kind)
    return _wrap(bits.astype(kind), dtype)


def _to_bits(x: Array) -> Array:
    kind = np.dtype(f"int{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(x, kind) if x.dtype.kind == "f" else x.astype(kind)


def _wrap(x: Array, dtype: np.dtype) -> Array:
    """Brings a widened integer back into the range of `dtype`."""
    if dtype.kind == "b":
        return _flag(x != 0)
    if dtype.kind not in "iu" or dtype.itemsize >= 4:
        return x
    spare = 32 - 8 * dtype.itemsize
    return (x << spare) >> spare if dtype.kind == "i" else x & np.iinfo(dtype).max


def _flag(condition: Array) -> Array:
    return select(condition, jnp.int32(1), jnp.int32(0))


def _constant(value: np.ndarray) -> Array:
    """Builds a constant from its bits, since MLIR refuses a uint64 of 2**63 or more."""
    held = value.astype(_register_dtype(value.dtype))
    return _from_bits(spread(held.view(f"int{8 * held.dtype.itemsize}")), value.dtype)


def _run(
    program: Program, exact: Mapping[str, Callable[..., Array]], step: Step, inputs: list[Any]
) -> Any:
    """Runs one step. `exact` overrides the float operations that must not fuse into an FMA."""
    name, dtype = step.name, step.dtype
    if name == "constant" and dtype.kind == "c":
        return _constant(step.value.real), _constant(step.value.imag)
    if name == "constant":
        return _constant(step.value)
    # This cast's input is real, since support.py refuses a cast from complex to complex.
    if name == "convert_element_type" and dtype.kind == "c":
        part = np.finfo(dtype).dtype
        return inputs[0].astype(part), _constant(np.zeros((), part))
    if any(d.kind == "c" for d in (dtype, *program.operand_dtypes(step))):
        return _COMPLEX[name](*inputs)
    if name in _COMPARISONS:
        return _flag(_COMPARISONS[name](*inputs))
    if name == "is_finite":
        return _flag(lax.abs(inputs[0]) < np.inf)
    if name == "convert_element_type":
        if dtype.kind == "b":
            return _flag(~(inputs[0] == 0))
        return _wrap(inputs[0].astype(_register_dtype(dtype)), dtype)
    if name == "not" and dtype.kind == "b":
        return inputs[0] ^ 1
    if not jnp.issubdtype(dtype, jnp.floating):
        result = _REAL[name](*inputs)
        return _wrap(_hide_negation(result) if name in _MAY_NEGATE else result, dtype)
    if name == "mul" and (side := side_with_flag(program, step)) is not None:
        # As in XLA, compute a float times a boolean as a select, so that false times infinity is 0
        # and not NaN. Segmented sums rely on that 0.
        return select(inputs[side] == 0, inputs[side], inputs[1 - side])
    return exact.get(name, _REAL[name])(*inputs)


def _extreme(beats: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """A maximum or minimum that propagates NaN. PTX has that for float32 on sm_80 and up only."""
    return lambda a, b: select(beats(a, b) | ~(a == a), a, b)


def _hide_negation(x: Array) -> Array:
    """ptxas 13.0 drops a negation when it fuses two 32-bit integer maxima, or minima, into one."""
    return opaque(x) if x.dtype.itemsize == 4 else x


def _negate(x: Array) -> Array:
    return x * -1 if x.dtype.kind == "f" else 0 - x


def _log1p(x: Array) -> Array:
    """Mosaic GPU has no log1p. The quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    corrected = lax.log(rounded) * (x / (rounded - 1))
    return select((rounded == 1) | (x == np.inf), x, corrected)


def _shift(move: Callable[[Array, Array], Array], arithmetic: bool) -> Callable[..., Array]:
    """XLA defines shifts by the integer's width or more, and LLVM doesn't."""

    def shift(x: Array, distance: Array) -> Array:
        bits = 8 * x.dtype.itemsize
        kind = f"{'int' if arithmetic else 'uint'}{bits}"
        within = distance.astype(f"uint{bits}") < bits
        moved = move(x.astype(kind), select(within, distance, bits - 1).astype(kind))
        return (moved if arithmetic else select(within, moved, 0)).astype(x.dtype)

    return shift


def _remainder(a: Array, b: Array) -> Array:
    """XLA defines the remainders by 0 and by -1, and LLVM doesn't."""
    undefined = (b == 0) | (b == -1) if b.dtype.kind == "i" else b == 0
    return select(b == 0, a, lax.rem(a, select(undefined, 1, b)))


def _select_n(flag: Array, if_false: Array, if_true: Array) -> Array:
    return select(flag != 0, if_true, if_false)


def _each_part(fn: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    return lambda *values: tuple(map(fn, *values))


# "ne" negates "eq", since Mosaic GPU's != is false for NaN.
_COMPARISONS = {name: getattr(python, name) for name in ("eq", "lt", "le", "gt", "ge")} | {
    "ne": lambda a, b: ~(a == b)
}
_REAL: dict[str, Callable[..., Array]] = {
    "add": python.add,
    "sub": python.sub,
    "mul": python.mul,
    "div": python.truediv,
    "and": python.and_,
    "or": python.or_,
    "xor": python.xor,
    "not": python.invert,
    "neg": _negate,
    "rem": _remainder,
    "square": lambda x: x * x,
    "integer_pow": lambda x: x * x,  # support.py refuses every exponent but 2.
    "abs": lambda x: lax.abs(x) if x.dtype.kind == "f" else select(x < 0, _hide_negation(0 - x), x),
    "max": _extreme(python.gt),
    "min": _extreme(python.lt),
    "sqrt": functools.partial(rounded, "sqrt"),
    "exp": lax.exp,
    "log": lax.log,
    "log1p": _log1p,
    "select_n": _select_n,
    "shift_left": _shift(python.lshift, arithmetic=False),
    "shift_right_logical": _shift(python.rshift, arithmetic=False),
    "shift_right_arithmetic": _shift(python.rshift, arithmetic=True),
}
_ROUNDED: dict[str, Callable[..., Array]] = {
    "add": functools.partial(rounded, "add"),
    "sub": functools.partial(rounded, "sub"),
    "mul": functools.partial(rounded, "mul"),
    "square": lambda x: rounded("mul", x, x),
    "integer_pow": lambda x: rounded("mul", x, x),
}
_COMPLEX: dict[str, Callable[..., Any]] = {
    "add": _each_part(python.add),
    "sub": _each_part(python.sub),
    "neg": _each_part(_negate),
    "eq": lambda a, b: _flag((a[0] == b[0]) & (a[1] == b[1])),
    "mul": lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]),
    "select_n": lambda flag, *cases: _each_part(_select_n)((flag, flag), *cases),
}
