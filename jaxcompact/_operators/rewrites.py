"""Float arithmetic that XLA may not evaluate as it is written.

A kernel rounds each step as written. Where XLA might not, a decision on the result could go the
other way, so the program is left to XLA. The rules err on that side.
"""

from collections import Counter
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from jaxcompact._operators.precision import decides, narrows
from jaxcompact._operators.program import TRANSCENDENTAL, Program, Step

_APPROXIMATE = TRANSCENDENTAL | {"div", "sqrt", "rsqrt"}
_SUMS = frozenset({"add", "sub"})
_PRODUCTS = frozenset({"mul", "square", "integer_pow"})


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
    # How many uniform terms, and how many uniform factors, went into each float.
    terms, factors = Counter[int](), Counter[int]()
    for number, step in steps.items():
        if uniform.issuperset(step.inputs):
            uniform.add(number)
        if (
            number in decisive
            and fuses_products
            and step.dtype.kind == "c"
            and step.name in _PRODUCTS
        ):
            return "XLA may round the terms of a complex product only once"
        if number not in decisive or not jnp.issubdtype(step.dtype, jnp.floating):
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
        # A scalar may be narrowed, as Python's numbers are, but not widened again.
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
    # An integer is rounded in the same way everywhere, except to bfloat16.
    exempt = not jnp.issubdtype(source, jnp.floating) and step.dtype != jnp.bfloat16
    return narrows(source, step.dtype) and not exempt


def side_with_flag(program: Program, step: Step) -> int | None:
    """The operand of a product that is a boolean cast to a number, if there is one."""
    for side, number in enumerate(step.inputs):
        producer = program.numbered_steps.get(number)
        if producer and _is_flag(program, producer):
            return side
    return None
