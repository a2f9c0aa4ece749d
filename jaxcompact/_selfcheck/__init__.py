"""Checks jaxcompact against NumPy on JAX's default device, and times a few calls beside JAX's.

It exits with 1 if an operation fails, and says which options avoid the failure.
"""

import importlib.metadata
import itertools
import platform
import re
import sys
from collections.abc import Sequence

import jax

import jaxcompact
from jaxcompact._backends.cpu.native import why_loops_are_slow, why_rules_may_differ
from jaxcompact._backends.pallas import advice_on_pallas
from jaxcompact._core.choice import Choice
from jaxcompact._core.jax_compat import has_untested_pallas
from jaxcompact._core.options import current_options
from jaxcompact._core.plans import Refusal
from jaxcompact._explain import choices_of, format_choices
from jaxcompact._selfcheck import timings
from jaxcompact._selfcheck.operations import Check, checks, installed_check

_PACKAGES = re.compile(r"jax|jaxlib|numpy|llvmlite|libtpu|jax-.*-plugin")
_MOST_NAMES = 3  # The most operations that a line of `_unusual` names. More are only counted.

_TIMED = "nonzero", "nonzero, rows of 1,000", "compress", "cumsum"


def main(verbose: bool = False) -> int:
    everything = [*checks(), installed_check()]
    print(f"Checking {len(everything)} calls against NumPy...", file=sys.stderr, flush=True)
    problems = [(check, _run(check, verbose)) for check in everything]
    failed = [check for check, problem in problems if problem]
    if failed:
        lines = [f"{_label(check)}{problem}" for check, problem in problems if problem]
        _section(f"{len(failed)} of {len(everything)} checks FAILED", [*lines, _remedy(failed)])
    else:
        print(f"All checks passed, on {jax.devices()[0].device_kind} with JAX {jax.__version__}.")
        _section("Speed", timings.timing_table())
    choices = {check.name: _choices(check) for check in everything}
    _section("Unusual", _unusual(choices))
    if not failed and jax.default_backend() == "cpu":
        _section("The vector kernels", try_vector_kernels(everything))
    if verbose or failed:
        _section("Versions and devices", [*_versions(), *_devices()])
        distinct = dict.fromkeys(itertools.chain(*choices.values()))
        _section("Paths", format_choices(list(distinct)).splitlines())
    if failed:
        print("Please report this, with all of the output above.")
    return 1 if failed else 0


def _section(title: str, lines: Sequence[str]) -> None:
    if lines:
        print(f"{title}:", *(f"  {line}" for line in lines), sep="\n", flush=True)


def _versions() -> list[str]:
    installed = {
        f"{name} {package.version}"
        for package in importlib.metadata.distributions()
        if _PACKAGES.fullmatch(name := (package.name or "").lower().replace("_", "-"))
    }
    system = f"Python {platform.python_version()} on {platform.platform()}"
    x64 = f"jax_enable_x64 is {jax.enable_x64.value}"
    return [", ".join([f"jaxcompact {jaxcompact.__version__}", *sorted(installed)]), system, x64]


def _unusual(choices: dict[str, list[Choice]]) -> list[str]:
    """Report lines for an untested JAX version, and for each reason a check took a slower path."""
    lines = []
    if jax.default_backend() != "cpu" and has_untested_pallas():
        lines.append(f"The kernels are not tested on JAX {jax.__version__}. {advice_on_pallas()}")
    elif jax.default_backend() == "cpu" and why_rules_may_differ() and not why_loops_are_slow():
        lines.append(f"{why_rules_may_differ()}, but XLA still compiles the loops.")
    names: dict[Refusal, dict[str, None]] = {}
    for name, own in choices.items():
        for miss in (miss for choice in own for miss in choice.misses):
            names.setdefault(miss, {})[name] = None
    for miss, slower in names.items():
        subject = ", ".join(slower) if len(slower) <= _MOST_NAMES else f"{len(slower)} operations"
        lines.append(f"Slower paths serve {subject}, as {miss.reason}. {miss.advice}".rstrip())
    return lines


def _devices() -> list[str]:
    def describe(device: jax.Device) -> str:
        capability = getattr(device, "compute_capability", None)
        generation = f", compute capability {capability}" if capability else ""
        return f"{device}: {device.device_kind}{generation}"

    return [describe(device) for device in jax.local_devices()]


def _choices(check: Check) -> list[Choice]:
    try:
        return choices_of(check.run, *check.arguments)
    except Exception:  # `_run` has already reported whatever this check raises.
        return []


def _label(check: Check) -> str:
    return f"{check.name:<30}{'x'.join(map(str, check.arguments[0].shape)):<12}"


def _run(check: Check, verbose: bool) -> str | None:
    if verbose:  # Print the name before running, so that a crash shows which check caused it.
        print(_label(check), end="", file=sys.stderr, flush=True)
    problem = check.problem()
    if verbose:
        print(problem or "ok", file=sys.stderr)
    return problem


def _remedy(failed: Sequence[Check]) -> str:
    if current_options.value.simd is not False and jax.default_backend() == "cpu":
        with jaxcompact.options(simd=False):
            if not any(check.problem() for check in failed):
                return "The same checks pass without the vector kernels: set JAXCOMPACT_SIMD=0."
    with jaxcompact.options(backend="xla"):
        remaining = dict.fromkeys(check.name for check in failed if check.problem())
    if remaining:
        return f"No option avoids it. Use JAX's own functions in place of {', '.join(remaining)}."
    return 'The same checks pass under this line: with jaxcompact.options(backend="xla"):'


def try_vector_kernels(checks: Sequence[Check]) -> list[str]:
    if any(map(_is_served, checks)):
        return ["They are on, so the results and the times above include them."]
    try:
        with jaxcompact.options(simd=True):
            served = [check for check in checks if _is_served(check)]
            problems = [f"{c.name}: {problem}" for c in served if (problem := c.problem())]
    except ImportError as error:  # The error's message says what to install.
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
