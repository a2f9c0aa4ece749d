"""Takes the constants out of a kernel, so that operators which differ only in those share one.

The call passes them as the first fields of the kernel's record. In the kernel's programs, such a
constant is a step without bytes.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxcompact._backends.simd.catalogue import AnyKernel
from jaxcompact._backends.simd.records import FIELD_BYTES
from jaxcompact._core.lengths import ceil_div
from jaxcompact._operators.program import Program, Step


@functools.lru_cache(maxsize=256)
def without_constants(kernel: AnyKernel) -> tuple[AnyKernel, tuple[int, ...]]:
    """The kernel, and the fields that hold its constants, program by program."""
    fields: list[int] = []

    def emptied(program: Program) -> Program:
        steps = dict(program.numbered_steps)
        for number in _worth_passing(program):
            padded = steps[number].constant.ljust(FIELD_BYTES * fields_for(steps[number]), b"\0")
            fields.extend(np.frombuffer(padded, np.int64).tolist())
            steps[number] = dataclasses.replace(steps[number], constant=b"")
        return Program(program.arguments, tuple(steps.values()), program.results)

    parts: list[Any] = [emptied(x) if isinstance(x, Program) else x for x in kernel]
    return type(kernel)(*parts), tuple(fields)


def is_passed(step: Step) -> bool:
    return step.primitive is None and not step.constant


def fields_for(step: Step) -> int:
    return ceil_div(step.dtype.itemsize, FIELD_BYTES)


def _worth_passing(program: Program) -> list[int]:
    """All but the constants that LLVM makes use of.

    It folds identities and infinities away, and turns a division by a known integer into a product.
    """
    divisions = (s for s in program.steps if s.name in ("div", "rem") and s.dtype.kind in "iu")
    behind_divisors = program.values_behind(step.inputs[1] for step in divisions)
    return [
        number
        for number, step in program.numbered_steps.items()
        if step.primitive is None and number not in behind_divisors
        if np.isfinite(step.value) and step.value.item() not in (0, 1, -1)
    ]
