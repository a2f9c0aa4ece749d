"""Tries the kernels on a GPU where they are opt-in, which is the T4, and says whether to use them.

JAX doesn't document Mosaic GPU there, so it might abort or hang. Hence the child process.
"""

import json
import os
import statistics
import subprocess
import sys

import jax

import jaxcompact
from jaxcompact._backends.gpu import support
from jaxcompact._selfcheck import timings
from jaxcompact._selfcheck.operations import checks

_CHILD = f"from {__name__} import print_outcome; print_outcome()"
_MOST_SECONDS = 600  # Nearly all of it goes to compiling, on a notebook's two cores.
_WORTHWHILE = 1.2  # A smaller speed-up may be noise.
_STAY = 'Do not opt in: keep the default, backend="auto".'


def kernels_are_opt_in() -> bool:
    if jax.default_backend() != "gpu":
        return False
    by_default, on_request = (
        support.check_devices(jax.devices(), insisted) for insisted in (False, True)
    )
    return by_default is not None and on_request is None


def try_kernels() -> list[str]:
    """Runs the trial, and returns the lines to print: its outcome, and then the advice."""
    # This process may hold most of the GPU's memory already.
    variables = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-c", _CHILD]
    try:
        child = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [f"The trial did not finish in {_MOST_SECONDS} seconds.", _STAY]
    if child.returncode:
        return [
            f"The trial exited with {child.returncode}:",
            *child.stderr.splitlines()[-3:],
            _STAY,
        ]
    return _advise(**json.loads(child.stdout.splitlines()[-1]))


def _advise(problems: list[str], speedups: dict[str, float]) -> list[str]:
    if problems:
        return [*problems, _STAY]
    lines = ["Every result is right. The kernels' speed-up over the default path:"]
    lines += [f"{name:<24}{speedup:>9.1f}x" for name, speedup in speedups.items()]
    if statistics.geometric_mean(speedups.values()) < _WORTHWHILE:
        return [*lines, _STAY]
    return [*lines, 'Opt in, for the calls that gain: with jaxcompact.options(backend="pallas"):']


def print_outcome() -> None:
    """Runs in the child process: checks and times the kernels, and prints the outcome as JSON."""
    with jaxcompact.options(backend="pallas"):
        problems = [f"{check.name}: {text}" for check in checks() if (text := check.problem())]
    races = {} if problems else timings.races(timings.timed_length())
    speedups = {name: timings.speedup(race, backend="pallas") for name, race in races.items()}
    print(json.dumps({"problems": problems, "speedups": speedups}))
