"""How a backend may round a program's steps: in wider floats, or otherwise than XLA does.

Wider floats make a long sum or product more accurate. But they must not reach a decision: in
float32 `10 * 0.7 >= 7` is true, and in float64 that same 0.7 makes it false.

A kernel rounds each step as written. Where XLA might not, a decision on the result could go the
other way too, so the program is left to XLA. The rules err on that side.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.types import at_least_float32
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.program import CHEAP, COSTLY, TRANSCENDENTAL, Program, Step, Widen

# Like a comparison, these steps can turn a change in an operand's last bit into a large jump.
_JUMPS = frozenset({"ceil", "floor", "rem", "round", "sign"})
# The steps of an operator on arrays that may run in a wider float dtype and keep their meaning.
# fmt: off
_WIDENING = CHEAP | COSTLY | {
    "add_any", "broadcast_in_dim", "closed_over", "concatenate", "constant", "copy", "dot_general",
    "dynamic_slice", "gather", "iota", "pad", "reduce_max", "reduce_min", "reduce_prod",
    "reduce_sum", "reshape", "rev", "slice", "squeeze", "stack", "stop_gradient", "transpose",
}
# fmt: on
# Up to this axis length, a serial float32 sum has a relative error of about 1e-5. A longer one
# could stall, so it accumulates in float64 or in chunks.
LONGEST_SINGLE_PRECISION_LOOP = 1024
# A longer float64 sum uses compensated summation, since its relative error could exceed 1e-12.
_LONGEST_PLAIN_SUM = 1 << 14
_DOUBLE = {
    np.dtype(np.float32): np.dtype(np.float64),
    np.dtype(np.complex64): np.dtype(np.complex128),
}

_APPROXIMATE = TRANSCENDENTAL | {"div", "sqrt", "rsqrt"}
_SUMS = frozenset({"add", "sub"})
_PRODUCTS = frozenset({"mul", "square", "integer_pow"})


def half_float_widening(operator: Operator) -> Widen:
    """Maps each of the operator's dtypes to the narrowest one that a backend may compute it in."""
    return (lambda dtype: dtype) if why_not_widened(operator) else at_least_float32


@functools.lru_cache(maxsize=256)
def why_not_widened(operator: Operator) -> str | None:
    """Why each step must be computed in its own dtype, or None."""
    if operator.named:
        return None
    rounded = _rounded_values(operator)
    for step in operator.steps:
        operands = operator.operand_dtypes(step)
        if step.name not in _WIDENING:
            return f"the operator's '{step.name}' may depend on its dtype"
        if step.name == "convert_element_type" and narrows(operands[0], step.dtype):
            return f"the operator narrows {operands[0]} to {step.dtype}"
        if rounded.isdisjoint(step.inputs):
            continue
        if decides(step):
            return f"the operator's '{step.name}' decides on a rounded value"
        if _may_cancel(operator, step):
            return "the operator takes a term out of its own sum, to find the rounding error"
    return None


def why_it_may_stall(operator: Operator) -> str | None:
    """Why a serial scan would have to accumulate in single precision, or None."""
    is_single = any(step.rounds and step.dtype in _DOUBLE for step in operator.steps)
    return why_not_widened(operator) if is_single else None


@functools.lru_cache(maxsize=256)
def in_double_precision(operator: Operator, is_long: bool) -> Operator:
    """The operator widened for a serial scan, in which a float32 sum would stall at 2^24 terms."""
    if why_not_widened(operator) or not any(step.rounds for step in operator.steps):
        return operator
    stay_single = _functions_of_increments(operator, is_long)
    return operator.widened(lambda dtype: _DOUBLE.get(dtype, dtype), keep_narrow=stay_single)


def with_wide_carries(operator: Operator) -> Operator:
    """The operator with just those steps in double precision that its left argument reaches.

    All other values keep their bits. That suits a backward pass, which never compares an adjoint.
    """
    from_left = set(range(len(operator.results)))
    for number, step in operator.numbered_steps.items():
        if not from_left.isdisjoint(step.inputs):
            from_left.add(number)
    others = operator.numbered_steps.keys() - from_left
    return operator.widened(lambda dtype: _DOUBLE.get(dtype, dtype), keep_narrow=others)


def _functions_of_increments(operator: Operator, is_long: bool) -> set[int]:
    """The transcendental steps that no running total reaches, such as `exp(a - b)` in logaddexp.

    They cost twice as much in double precision, and rounding a term that is only added is harmless.
    On a long axis, steps that feed a factor of a total are left out, as their error would compound.
    """
    from_left = set(range(len(operator.results)))  # the values that depend on the left leaves
    totals, factors = set(from_left), set[int]()
    for number, step in operator.numbered_steps.items():
        if from_left.isdisjoint(step.inputs):
            continue
        from_left.add(number)
        if is_long and step.name in ("mul", "div", "dot_general"):
            pairs = itertools.permutations(step.inputs)
            factors |= operator.values_behind(one for one, other in pairs if other in totals)
        sources = [operator.numbered_steps.get(k) for k in step.inputs]
        is_difference = step.name == "sub" and all(s is None or s.primitive for s in sources)
        is_sum = step.name in ("add", "reduce_sum", "dot_general")
        if is_sum or not (is_difference or totals.isdisjoint(step.inputs)):
            totals.add(number)
    steps = operator.numbered_steps.items()
    return {k for k, step in steps if step.name in TRANSCENDENTAL} - totals - factors


def decides(step: Step) -> bool:
    """Whether the last bit of a float operand could change the step's result outright."""
    return step.name in _JUMPS or not _is_inexact(step.dtype)


def _rounded_values(operator: Operator) -> set[int]:
    """The numbers of the float values whose bits would change in a wider dtype."""
    leaves, rounded = len(operator.results), set[int]()
    while True:
        known = len(rounded)
        for number, step in operator.numbered_steps.items():
            if step.rounds or (_is_inexact(step.dtype) and not rounded.isdisjoint(step.inputs)):
                rounded.add(number)
        for leaf, result in enumerate(operator.results):
            if result in rounded:  # A scan feeds each result back in as either operand.
                rounded |= {leaf, leaves + leaf}
        if len(rounded) == known:
            return rounded


def _may_cancel(operator: Operator, step: Step) -> bool:
    """Whether the step may cancel a term, as a compensated sum does in `(a + b) - a`."""

    @functools.cache
    def terms(number: int) -> frozenset[int]:
        """The numbers of the values that are added or subtracted to form this value."""
        source = operator.numbered_steps.get(number)
        if source is None or source.name not in ("add", "sub", "neg"):
            return frozenset({number})
        return frozenset().union(*map(terms, source.inputs))

    if step.name not in ("add", "sub") or not operator.names & {"sub", "neg"}:
        return False
    first, second = map(terms, step.inputs)
    return not first.isdisjoint(second)


def narrows(source: np.dtype, target: np.dtype) -> bool:
    if not _is_inexact(target):
        return False
    after = jnp.finfo(target)
    if not _is_inexact(source):
        return source != np.bool_ and jnp.iinfo(source).bits > after.nmant + 1
    before = jnp.finfo(source)
    return after.nmant < before.nmant or after.nexp < before.nexp


def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def needs_compensation(operator: Operator, length: int) -> bool:
    """Whether a serial sum must carry its rounding error along, for want of a wider dtype."""
    is_double = operator.dtypes[0] in _DOUBLE.values()
    return operator.linear_leaf == 0 and is_double and length > _LONGEST_PLAIN_SUM


def add_with_error(total: Any, error: Any, x: Any) -> tuple[Any, Any]:
    """Knuth's two-sum: returns `total + x`, and `error` plus that addition's rounding error."""
    rounded = total + x
    x_in_rounded = rounded - total
    return rounded, error + ((total - (rounded - x_in_rounded)) + (x - x_in_rounded))


def corrected(total: Array, error: Array) -> Array:
    return jnp.where(jnp.isfinite(total), total + error, total)


def why_xla_may_differ(
    program: Program, scalars: Collection[int] = (), fuses_products: bool = False
) -> str | None:
    """Why a decision in the program might differ between XLA and a kernel, or None.

    `scalars` are the indices of the arguments that are the same for every element. On a CPU, XLA
    `fuses_products` into the sums that read them, and rounds the two only once.
    """
    steps = program.numbered_steps
    uniform = set(scalars)
    flags = {k for k, step in steps.items() if _is_flag(program, step)}
    narrowed = {k for k, step in steps.items() if _narrows_a_float(program, step)}
    decisive = program.values_behind(narrowed | {k for k, step in steps.items() if decides(step)})
    # For each float value, count the additions (`terms`) and products (`factors`) behind it that
    # have a uniform operand, such as a constant. XLA may fold two of these, as in v + 1 - 1.
    terms, factors = Counter[int](), Counter[int]()
    for number, step in steps.items():
        if uniform.issuperset(step.inputs):
            uniform.add(number)
        if number not in decisive:
            continue
        if fuses_products and step.dtype.kind == "c" and step.name in _PRODUCTS:
            return "XLA may round the terms of a complex product only once"
        if not jnp.issubdtype(step.dtype, jnp.floating):
            continue
        operands = step.inputs * 2 if step.name in ("square", "integer_pow") else step.inputs
        has_uniform = not uniform.isdisjoint(operands)
        terms[number] = sum(terms[k] for k in operands) + (has_uniform and step.name in _SUMS)
        factors[number] = sum(factors[k] for k in operands)
        factors[number] += has_uniform and step.name in _PRODUCTS

        if step.name in _APPROXIMATE or dict(step.params).get("y", 2) != 2:
            return f"a kernel's '{step.name}' could round otherwise than XLA's"
        behind = {steps[k].name for k in program.values_behind(operands) if k in steps}
        if fuses_products and step.name in _SUMS and behind & _PRODUCTS:
            return "XLA may round a product and a sum only once, as in a * b + c"
        if number in narrowed and number not in uniform:
            return f"XLA may skip the rounding to {step.dtype}"
        # The check above allows narrowing a uniform scalar. Refuse that too if it is cast again.
        if step.name == "convert_element_type" and narrowed & program.values_behind(operands):
            return f"XLA may skip a rounding on the way back to {step.dtype}"
        if step.dtype == jnp.bfloat16 and step.name in _SUMS | _PRODUCTS:
            return "XLA may keep the results of bfloat16 arithmetic in float32"
        if step.name in _SUMS and terms[number] > 1:
            return "XLA may add up constant terms first, as in v + 1 - 1"
        if step.name in _SUMS | _PRODUCTS and factors[number] > 1:
            return "XLA may gather constant factors, as in v * 0.1 * 10"
        if step.name in _PRODUCTS and flags & program.values_behind(operands):
            return "XLA may make false times infinity 0"
    return None


def _is_flag(program: Program, step: Step) -> bool:
    """Whether the step casts a boolean to a number. XLA turns a product with that into a select."""
    return step.name == "convert_element_type" and program.operand_dtypes(step) == [np.bool_]


def _narrows_a_float(program: Program, step: Step) -> bool:
    if step.name != "convert_element_type":
        return False
    (source,) = program.operand_dtypes(step)
    # Exempt a cast from an integer, since XLA and a kernel round it alike. But don't exempt one to
    # bfloat16, since XLA may keep a bfloat16 value in float32 and so skip the rounding.
    exempt = not jnp.issubdtype(source, jnp.floating) and step.dtype != jnp.bfloat16
    return narrows(source, step.dtype) and not exempt


def side_with_flag(program: Program, step: Step) -> int | None:
    """The operand of a product that is a boolean cast to a number, if there is one."""
    for side, number in enumerate(step.inputs):
        producer = program.numbered_steps.get(number)
        if producer and _is_flag(program, producer):
            return side
    return None
