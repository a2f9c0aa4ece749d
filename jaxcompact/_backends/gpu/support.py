"""Which GPUs, JAX versions and scan operators the kernels can serve."""

import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import backend

from jaxcompact._backends.operators import Operator, Step, at_least_float32

_NEWEST_GENERATION = 12
_MOST_ELEMENT_BYTES = 32
_MOST_STEPS = 64
_MOST_SLICES = 1 << 27

_ANY_REAL = "add sub mul neg abs max min eq ne lt le gt ge select_n convert_element_type "
_BITWISE = "and or xor not "
_SHIFTS = "shift_left shift_right_logical shift_right_arithmetic"
# The steps that _operator.py can run, by the dtype of their operands.
_STEPS = {
    dtype: frozenset(steps.split())
    for dtypes, steps in {
        "bool int8 uint8 int16 uint16": _ANY_REAL + _BITWISE,
        "int32 uint32 int64 uint64": _ANY_REAL + _BITWISE + _SHIFTS,
        "float16 bfloat16 float32": _ANY_REAL + "div exp log log1p",
        "float64": _ANY_REAL + "div",
        "complex64 complex128": "add sub mul select_n",
    }.items()
    for dtype in dtypes.split()
}


def obstacle(devices: Sequence[Any], forced: bool) -> str | None:
    """Why the kernels can't be used on these devices, or None. `forced` opts in to the T4."""
    # Mosaic GPU lowers for the default device, whichever one then runs the kernel.
    found = {
        getattr(d, "compute_capability", None) for d in (*devices, backend.get_default_device())
    }
    capability = found.pop()
    if found or capability is None:
        return "JAX's default device and its GPUs are not all of one GPU generation"
    major, minor = map(int, capability.split("."))
    gpu = f"this GPU is sm_{major}{minor}"
    if (major, minor) < (7, 5) or major > _NEWEST_GENERATION:
        return f"the kernels compile for sm_75 to sm_{_NEWEST_GENERATION}x, and {gpu}"
    old_jax = jax.__version_info__ < (0, 11, 2)
    if major < 9 and old_jax:  # Compiling would abort the process.
        return f"Mosaic GPU needs sm_90 before JAX 0.11.2, and {gpu}"
    if major < 8 and not forced:
        return f"JAX documents Mosaic GPU from sm_80 on, and {gpu}; backend='pallas' opts in"
    if old_jax and importlib.util.find_spec("absl") is None:
        return "Mosaic GPU needs absl-py before JAX 0.11.2: pip install absl-py"
    return None


def scan_obstacle(operator: Operator, shape: tuple[int, ...], axis: int) -> str | None:
    """Why the kernels can't run this scan, or None."""
    dtypes = [*operator.dtypes, *(step.dtype for step in operator.steps)]
    if unknown := {dtype.name for dtype in dtypes} - _STEPS.keys():
        return f"the kernels have no arithmetic on {min(unknown)}"
    element_bytes = sum(max(4, dtype.itemsize) for dtype in operator.dtypes)
    if element_bytes > _MOST_ELEMENT_BYTES or len(operator.steps) > _MOST_STEPS:
        return "the operator is too large for a thread's registers"
    if math.prod(shape) // shape[axis] > _MOST_SLICES:
        return f"the kernels number at most {_MOST_SLICES} slices"
    obstacles: list[str | None] = []
    blanks = [None] * len(operator.dtypes)
    operator.evaluate(blanks, blanks, lambda step, _, kinds: obstacles.append(_check(step, kinds)))
    return next(filter(None, obstacles), None)


def _check(step: Step, operands: list[np.dtype]) -> str | None:
    if step.primitive is None:
        return None
    source = operands[-1]
    known = step.name in _STEPS[source.name] and (step.name != "select_n" or len(operands) == 3)
    if step.name == "convert_element_type":  # XLA saturates floats, and LLVM doesn't.
        to_integer = at_least_float32(source).kind == "f" and step.dtype.kind in "iu"
        known = known and not to_integer and step.dtype.kind != "c"
    return None if known else f"Mosaic GPU can't lower the operator's '{step.name}' on {source}"
