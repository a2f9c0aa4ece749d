"""Finds out, once, whether the backend's loops are native where XLA's rules may have changed."""

import functools
import warnings

import jax
import numpy as np
from jax import Array

from jaxcompact._backends.calls import Group
from jaxcompact._backends.cpu import repeat, scatter
from jaxcompact._backends.cpu.group import counting_sort
from jaxcompact._backends.cpu.native import (
    compiles_natively,
    why_rules_may_differ,
    why_xla_cannot_tell,
)
from jaxcompact._backends.interface import Refusal
from jaxcompact._backends.masks import WORD
from jaxcompact._core.jax_compat import WIDE_LOOPS

_LENGTH = 1 << 20  # XLA's rules are stricter for large arrays.
_INDEX = np.dtype(np.int32)


@functools.cache
def why_loops_are_slow() -> Refusal | None:
    """Returns why loops can't be relied on to be native, or None. A failure also warns, once."""
    cause = why_rules_may_differ()
    if cause is None:
        return None
    words = jax.ShapeDtypeStruct((_LENGTH // WORD,), np.uint32)
    if unreadable := why_xla_cannot_tell():
        reason = f"{cause}, and XLA can't tell whether it compiles loops ({unreadable})"
    elif not compiles_natively(_sample_loops, words, jax.ShapeDtypeStruct((_LENGTH,), _INDEX)):
        reason = f"{cause}, and XLA interprets loops"
    else:
        return None
    fix = "Remove that flag" if "XLA_FLAGS" in cause else "Upgrade jaxcompact, or take an older JAX"
    advice = f"{fix} to get the speed back."
    message = f"jaxcompact: {reason}. Using slower forms on the CPU. {advice}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return Refusal(reason, advice)


def _sample_loops(words: Array, numbers: Array) -> list[Array]:
    """Runs the backend's largest loop bodies. A toy loop would stay native under a tighter rule."""
    passes = scatter.every_pass()
    results = [scatter.find(passes, words, numbers[0], numbers[1], _LENGTH)]
    results += counting_sort(Group(numbers, 64, _INDEX, ("indices",)))
    if WIDE_LOOPS:
        results.append(repeat.numbers_in_loops(numbers, _LENGTH, max(repeat.COPIES)))
    return results
