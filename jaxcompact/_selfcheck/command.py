"""Checks jaxcompact against NumPy on JAX's default device, and prints a report for bug reports.

It exits with 1 if an operation fails, and says which options avoid the failure.
"""

import argparse
import importlib.metadata
import platform
import re
import textwrap
from collections.abc import Sequence

import jax

import jaxcompact
from jaxcompact._backends.cpu.native import why_rules_may_differ
from jaxcompact._backends.cpu.probe import loop_obstacle
from jaxcompact._dispatch import trial
from jaxcompact._dispatch.options import current_options
from jaxcompact._selfcheck.kernel_trial import kernels_are_opt_in, try_kernels
from jaxcompact._selfcheck.operations import Check, checks
from jaxcompact._selfcheck.timings import timing_table
from jaxcompact._selfcheck.vector_kernels import try_vector_kernels

_PACKAGES = re.compile(r"jax|jaxlib|numpy|llvmlite|libtpu|jax-.*-plugin")


def main(arguments: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser("python -m jaxcompact", description=__doc__).parse_args(arguments)
    _section("Versions", _versions())
    _section("Devices", _devices())
    everything = checks()
    _section("Paths", _paths(everything))
    _section("Results against NumPy", [])
    failed = [check for check in everything if not _report(check)]
    if failed:
        _section("FAILED", [_remedy(failed), "Please report this, with all of the output above."])
        return 1
    _section("Times", timing_table())
    if jax.default_backend() == "cpu":
        _section("The vector kernels", try_vector_kernels(everything))
    if kernels_are_opt_in():
        _section("The kernels, which are opt-in on this GPU", ["Trying them in another process..."])
        print(textwrap.indent("\n".join(try_kernels()), "  "))
    print("All checks passed.")
    return 0


def _section(title: str, lines: Sequence[str]) -> None:
    print(f"{title}:", *(f"  {line}" for line in lines), sep="\n", flush=True)


def _versions() -> list[str]:
    installed = {
        f"{name} {package.version}"
        for package in importlib.metadata.distributions()
        if _PACKAGES.fullmatch(name := (package.name or "").lower().replace("_", "-"))
    }
    system = f"Python {platform.python_version()} on {platform.platform()}"
    x64 = f"jax_enable_x64 is {jax.enable_x64.value}"
    return [
        ", ".join([f"jaxcompact {jaxcompact.__version__}", *sorted(installed)]),
        system,
        x64,
        *_untested_jax(),
    ]


def _untested_jax() -> list[str]:
    if jax.default_backend() == "cpu":
        if obstacle := loop_obstacle():
            return [f"Calls take slower forms, as {obstacle}."]
        cause = why_rules_may_differ()
        return [f"{cause}, but XLA still compiles the loops."] if cause else []
    if jax.__version_info__ <= trial.NEWEST_TESTED_JAX:
        return []
    tested = ".".join(map(str, trial.NEWEST_TESTED_JAX))
    return [
        f"JAX {jax.__version__} is newer than {tested}, the newest tested for this device.",
        f"The kernels are used if they still build. Upgrade jaxcompact, or install jax<={tested}.",
    ]


def _devices() -> list[str]:
    def describe(device: jax.Device) -> str:
        capability = getattr(device, "compute_capability", None)
        generation = f", compute capability {capability}" if capability else ""
        return f"{device}: {device.device_kind}{generation}"

    return [describe(device) for device in jax.local_devices()]


def _paths(everything: Sequence[Check]) -> list[str]:
    """Each distinct choice, and under it the operations that make it."""
    users: dict[str, dict[str, None]] = {}
    for check in everything:
        try:
            lines = jaxcompact.explain(check.run, *check.arguments).splitlines()
        except Exception:  # Running the check reports it.
            lines = [": unknown, because lowering fails"]
        for line in lines:
            users.setdefault(line.split(": ", 1)[1], {})[check.name] = None
    indented = lambda text: textwrap.wrap(text, 96, initial_indent="  ", subsequent_indent="  ")
    return [line for path, names in users.items() for line in (path, *indented(", ".join(names)))]


def _report(check: Check) -> bool:
    problem = check.problem()
    shape = "x".join(map(str, check.arguments[0].shape))
    print(f"  {check.name:<30}{shape:<12}{problem or 'ok'}", flush=True)
    return problem is None


def _remedy(failed: Sequence[Check]) -> str:
    if current_options.value.simd:
        with jaxcompact.options(simd=False):
            if not any(check.problem() for check in failed):
                return "The same checks pass without the vector kernels: unset JAXCOMPACT_SIMD."
    with jaxcompact.options(backend="xla"):
        remaining = dict.fromkeys(check.name for check in failed if check.problem())
    if remaining:
        return f"No option avoids it. Use JAX's own functions in place of {', '.join(remaining)}."
    return 'The same checks pass under this line: with jaxcompact.options(backend="xla"):'
