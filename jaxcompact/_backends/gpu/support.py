"""Which GPUs, JAX versions, scan operators and predicates the kernels can serve."""

import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcompact._backends.gpu.tuning import registers_for
from jaxcompact._backends.pallas import device_to_check
from jaxcompact._compaction.tile_count import Flags
from jaxcompact._core import jax_compat
from jaxcompact._core.plans import Hazard, Refusal
from jaxcompact._core.types import at_least_float32
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import why_not_widened, why_xla_may_differ
from jaxcompact._operators.program import Program, Step

_TURING, _AMPERE, _HOPPER = (7, 5), (8, 0), (9, 0)  # compute capabilities
_NEWEST_GENERATION = 12
_DEVICE_SLOTS = 8  # Mosaic GPU has a table of this many devices, and aborts on any further GPU.
# `check_scan` refuses a scan whose element takes more 32-bit registers than this. A thread has 255
# registers, which must hold several elements and the operator's temporaries at once.
_MOST_ELEMENT_REGISTERS = 12  # enough for a scan of 3 x 3 float32 matrices, each with a vector
_MOST_STEPS = 64  # The kernels refuse an operator or a predicate with more steps than this.
_MOST_SLICES = 1 << 27  # `check_scan` refuses more slices, as an int32 numbers all their tiles.
# If a predicate's scalar operands differ by row, XLA tests rows shorter than this. A kernel would
# need a whole block for each such row, and a short row would leave that block mostly idle.
_LEAST_ROW_WITH_SCALARS = 512

_ANY_REAL = "add sub mul neg abs max min eq ne lt le gt ge select_n convert_element_type "
_ANY_REAL += "square integer_pow "
_BITWISE = "and or xor not rem "
_SHIFTS = "shift_left shift_right_logical shift_right_arithmetic"
# The steps that thread/operators.py can run, by the dtype of their operands.
_STEPS = {
    dtype: frozenset(steps.split())
    for dtypes, steps in {
        "bool int8 uint8 int16 uint16": _ANY_REAL + _BITWISE,
        "int32 uint32 int64 uint64": _ANY_REAL + _BITWISE + _SHIFTS,
        "float16 bfloat16 float32": _ANY_REAL + "div sqrt is_finite exp log log1p",
        "float64": _ANY_REAL + "div sqrt is_finite",
        "complex64 complex128": "add sub mul neg eq select_n",
    }.items()
    for dtype in dtypes.split()
}


def check_devices(devices: Sequence[Any], insisted: bool) -> Refusal | None:
    """Why the kernels can't be used on these devices, or None. `insisted` is backend="pallas".

    A refusal has advice only if the user can mend its cause, since advice becomes a warning.
    """
    found = {_capability(device) for device in devices}
    if not any(found):
        return Refusal("the devices are not NVIDIA GPUs")
    served = {c for c in found if c and _TURING <= c < (_NEWEST_GENERATION + 1, 0)}
    major, minor = capability = max(served or filter(None, found))
    gpu = f"this GPU is sm_{major}{minor}"
    if not served:
        return Refusal(f"the kernels compile for sm_75 to sm_{_NEWEST_GENERATION}x, and {gpu}")
    # Require one GPU generation, since Mosaic GPU lowers every kernel for the default device.
    if {*found, _capability(jax_compat.get_default_device())} != {capability}:
        reason = "JAX's default device and its GPUs are not all of one GPU generation"
        advice = "Name GPUs of one generation in CUDA_VISIBLE_DEVICES, and make one the default."
        return Refusal(reason, advice)
    oldest = jax_compat.OLDEST_FOR_TURING if capability < _AMPERE else jax_compat.OLDEST_FOR_AMPERE
    if capability < _HOPPER and jax_compat.is_older_than(oldest):
        reason = f"{gpu}, on which Mosaic GPU can abort before JAX {jax_compat.dotted(oldest)}"
        return Refusal(reason, _advice_on_jax())
    if capability < _AMPERE and not insisted:
        undocumented = f"JAX documents Mosaic GPU from sm_80 on, {gpu}"
        if jax_compat.has_untested_pallas():
            reason = f"{undocumented}, and the kernels are not tested on this JAX"
            return Refusal(reason, _advice_on_jax())
        if not device_to_check("cuda"):
            reason = f"{undocumented}, and the kernels' first check can't run"
            return Refusal(reason, "Use a single process on the GPU, or ask for backend='pallas'.")
    # JAX shares a lowering between devices, so every device must be one that Mosaic GPU can use.
    last = max(getattr(device, "local_hardware_id", None) or 0 for device in devices)
    if last >= _DEVICE_SLOTS:
        advice = f"Name at most {_DEVICE_SLOTS} GPUs in CUDA_VISIBLE_DEVICES."
        return Hazard(f"Mosaic GPU would abort on local device {last}", advice)
    if jax_compat.mosaic_gpu_needs_absl() and importlib.util.find_spec("absl") is None:
        return Refusal("this JAX's Mosaic GPU needs absl-py", "Run pip install absl-py.")
    return None


def _capability(device: Any) -> tuple[int, ...] | None:
    text = getattr(device, "compute_capability", None)
    return tuple(map(int, text.split("."))) if text else None


def _advice_on_jax() -> str:
    """How to get a JAX that gives every served GPU the kernels, with a CUDA plugin to match."""
    extra = "cuda13" if importlib.util.find_spec("jax_cuda13_plugin") else "cuda12"
    oldest = jax_compat.dotted(jax_compat.OLDEST_FOR_TURING)
    newest = jax_compat.dotted(jax_compat.NEWEST_TESTED_WITH_PALLAS)
    command = f'pip install "jax[{extra}]>={oldest},<={newest}"'
    if jax_compat.python_is_too_old_for_jax_0_11():
        return f"Move to Python 3.12 or later, which that JAX needs, and there run {command}."
    return f"Run {command}."


def check_scan(operator: Operator, shape: tuple[int, ...], axis: int) -> Refusal | None:
    """Why the kernels can't run this scan, or None."""
    if sum(map(registers_for, operator.dtypes)) > _MOST_ELEMENT_REGISTERS:
        advice = f"The kernels hold {_MOST_ELEMENT_REGISTERS} 32-bit values, over all leaves."
        return Refusal("an element is too large for a thread's registers", advice)
    if shape[axis] > 1 and math.prod(shape) // shape[axis] > _MOST_SLICES:
        return Refusal(f"the kernels number at most {_MOST_SLICES} slices")
    if reason := _program_obstacle(operator, "operator"):
        return Refusal(reason)
    return None if operator.named else _rounding_hazard(operator)


def _rounding_hazard(operator: Operator) -> Hazard | None:
    widened = [dtype for dtype in operator.dtypes_used if at_least_float32(dtype) != dtype]
    if widened and (reason := why_not_widened(operator)):
        return Hazard(f"the kernels hold {widened[0]} as float32, and {reason}")
    reason = why_xla_may_differ(
        operator, [operator.results[k] for k in operator.pass_through_leaves]
    )
    return Hazard(reason) if reason else None


def predicate_obstacle(flags: Flags) -> str | None:
    """Why a kernel can't test these elements itself, or None."""
    test = flags.test
    if test is None:
        return None
    if any(dtype.kind == "c" for dtype in test.dtypes_used):
        return "Mosaic GPU has no complex buffers"
    if flags.x.shape[-1] < _LEAST_ROW_WITH_SCALARS and any(s.size > 1 for s in flags.scalars):
        return "the rows are short, and each has scalars of its own"
    scalars = range(1, len(test.arguments))
    return _program_obstacle(test, "predicate") or why_xla_may_differ(test, scalars)


def _program_obstacle(program: Program, noun: str) -> str | None:
    if unknown := {dtype.name for dtype in program.dtypes_used} - _STEPS.keys():
        return f"the kernels have no arithmetic on {min(unknown)}"
    if len(program.steps) > _MOST_STEPS:
        return f"the {noun} is too large for a thread's registers"
    for step in program.steps:
        if step.primitive and not _lowers(step, operands := program.operand_dtypes(step)):
            return f"Mosaic GPU can't lower the {noun}'s '{step.name}' on {operands[-1]}"
    return None


def _lowers(step: Step, operands: list[np.dtype]) -> bool:
    source, target = operands[-1], step.dtype
    if step.name not in _STEPS[source.name]:
        return False
    if step.name == "convert_element_type":  # Refuse float to int: XLA saturates, LLVM doesn't.
        to_integer = at_least_float32(source).kind == "f" and target.kind in "iu"
        return not to_integer and (target.kind != "c" or source.kind != "c")
    if step.name == "integer_pow":
        return dict(step.params)["y"] == 2
    return step.name != "select_n" or len(operands) == 3
