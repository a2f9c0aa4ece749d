"""Which operators and predicates the kernels compute as the contract demands."""

import numpy as np

from jaxcompact._core.plans import NextIsBest, Refusal
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import why_not_widened, why_xla_may_differ
from jaxcompact._operators.program import Program

TOO_SMALL = NextIsBest("so small a call is faster without a kernel")

_EVERY_DTYPE = "add sub mul neg eq ne select_n convert_element_type square integer_pow "
_ORDERED = _EVERY_DTYPE + "lt le gt ge max min clamp abs sign div "
_INTEGER = _ORDERED + "rem and or xor not shift_left shift_right_logical shift_right_arithmetic"
_FLOAT = "is_finite floor ceil sqrt rsqrt exp exp2 expm1 log log1p logistic tanh complex"
# The steps that lang/operators.py can emit, by the dtype of their operands.
STEPS = {
    np.dtype(dtype): frozenset(steps.split())
    for dtypes, steps in {
        "bool": "eq ne lt le gt ge max min and or xor not select_n convert_element_type",
        "int8 int16 int32 int64 uint8 uint16 uint32 uint64": _INTEGER,
        "float32 float64": _ORDERED + _FLOAT,
        "complex64 complex128": _EVERY_DTYPE + "conj real imag",
    }.items()
    for dtype in dtypes.split()
}


# `check_stack` refuses a kernel whose estimated stack use exceeds this many bytes. A kernel may
# really take 32 KiB, and the margin allows for the rough estimate of register spills.
_MOST_ESTIMATED_STACK = 24 << 10
# The stack bytes that `check_stack` adds per array: the most that LLVM 15 or 22 spilled for one.
_STACK_PER_ARRAY = 350
_TESTED_LANES = 64  # the elements that a predicate tests at once, for estimating its stack use


def check_stack(program: Program, lanes: int, arrays: int, held_bytes: int = 0) -> Refusal | None:
    """For a kernel that runs `program` on so many lanes, and holds `held_bytes` more in each."""
    if (
        lanes * (program.live_bytes + held_bytes) + arrays * _STACK_PER_ARRAY
        <= _MOST_ESTIMATED_STACK
    ):
        return None
    return Refusal("a kernel would hold too many values at once for a small thread's stack")


def check_predicate(test: Program) -> Refusal | None:
    reason = why_unknown(test) or why_xla_may_differ(test, range(1, len(test.arguments)), True)
    if reason:
        return Refusal(reason, "Simple comparisons run in the kernel.")
    return check_stack(test, _TESTED_LANES, len(test.arguments))


def check_operator(operator: Operator) -> Refusal | None:
    """Half floats that may be widened must be so already. Any that remain are refused."""
    if operator.has_half_floats:
        return Refusal(f"the kernels hold half floats as float32, and {why_not_widened(operator)}")
    reason = why_unknown(operator)
    if not reason and not operator.named:
        constants = [operator.results[leaf] for leaf in operator.pass_through_leaves]
        reason = why_xla_may_differ(operator, constants, fuses_products=True)
    return Refusal(reason, "XLA's loops serve it.") if reason else None


def why_unknown(program: Program) -> str | None:
    """Names a dtype or a step that the kernels don't have, if the program uses one."""
    if unknown := set(program.dtypes_used) - STEPS.keys():
        return f"the vector kernels have no arithmetic on {min(map(str, unknown))}"
    for step in program.steps:
        operands = program.operand_dtypes(step)
        if not step.primitive:
            continue
        has_many_cases = step.name == "select_n" and operands[0] != np.bool_
        is_a_quotient = dict(step.params).get("y", 0) < 0 and step.dtype.kind == "c"
        if step.name not in STEPS[operands[-1]] or has_many_cases or is_a_quotient:
            return f"the vector kernels have no '{step.name}' on {operands[-1]}"
    return None
