"""Tries the CPU's vector kernels where they are off, to say what they would gain."""

from collections.abc import Sequence

import jaxcompact
from jaxcompact._explain import choices_of
from jaxcompact._selfcheck import timings
from jaxcompact._selfcheck.operations import Check

_TIMED = "nonzero", "nonzero, rows of 1,000", "compress", "cumsum"


def try_vector_kernels(checks: Sequence[Check]) -> list[str]:
    if any(map(_is_served, checks)):
        return ["They are on, so the results and the times above include them."]
    try:
        with jaxcompact.options(simd=True):
            served = [check for check in checks if _is_served(check)]
            problems = [f"{c.name}: {problem}" for c in served if (problem := c.problem())]
    except ImportError as error:  # Its message says what to do.
        return [f"They are missing. {error}"]
    if problems:
        return [*problems, "Leave them off, and please report this."]
    races = timings.races(timings.timed_length())
    speedups = {name: timings.speedup(races[name], simd=True) for name in _TIMED}
    return [
        f"They are off. With them, the {len(served)} checks that they serve pass too.",
        *(f"{name:<24}{ratio:>5.1f}x the XLA path's speed" for name, ratio in speedups.items()),
        "To turn them on, set JAXCOMPACT_SIMD=1 or use jaxcompact.options(simd=True).",
    ]


def _is_served(check: Check) -> bool:
    return any(choice.backend == "simd" for choice in choices_of(check.run, *check.arguments))
