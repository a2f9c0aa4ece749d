"""The checks that other programs make: pytest and compute-sanitizer."""

import functools
import importlib.util
import itertools
import os
import pathlib
import shutil
import subprocess
import sys

from benchmarks.hardware import checks
from benchmarks.harness.peers import on_gpu
from devtools.device_checks import in_loops

_CONFORMANCE = [
    "tests/compaction/test_indices_conformance.py",
    "tests/compaction/test_values_conformance.py",
    "tests/scans/test_conformance.py",
    "tests/grouping/test_conformance.py",
    "tests/grouping/test_segment_conformance.py",
    "tests/backends/gpu/test_fused_kernels.py",
    "tests/backends/gpu/test_lookback.py",
]
_MOST_TEST_PROCESSES = 12
# These launch each default kernel. More would take minutes under the sanitizer.
_SANITIZED = (
    "compress",
    "expand",
    "findall (vmap)",
    "cumsum",
    "group_by",
    "group_by (booleans)",
    "compact",
    "segment_reduce",
)


def suite_jobs(settings):
    processes = min(os.cpu_count(), _MOST_TEST_PROCESSES)
    suites = {"conformance suite": (settings.tests, _CONFORMANCE, processes)}
    if on_gpu():
        suites["tests that need a GPU"] = "", ["tests/backends/gpu/test_hardware.py"], 3
    return {name: functools.partial(_pytest, settings, name, *run) for name, run in suites.items()}


def _log(settings, name):
    """A file for a program's whole output, written line by line in case time runs out."""
    return (pathlib.Path(settings.output) / f"{name.replace(' ', '-')}.log").open("w", buffering=1)


def _pytest(settings, name, expression, files, processes):
    markers = f"{'gpu' if on_gpu() else 'portable'} and not sweep"
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:benchmark", "-m", markers]
    command += ["-k", expression, "--tb=short", "-r", "N", *files]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(processes)]
    line, passes = "pytest printed nothing", 0
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    with process, _log(settings, name) as log:
        for line in process.stdout:
            log.write(line)
            # A run in which the kernels' tests were all skipped is no pass.
            passes += "PASSED" in line and ("gpu" in line or not on_gpu())
            has_failed = "::" in line and {"FAILED", "ERROR"} & set(line.split())
            if has_failed:  # It is reported at once, in case time runs out.
                yield {"check": name, "passed": False, "detail": line.strip()}
    passed = process.returncode == 0 and passes > 0
    yield {"check": name, "passed": passed, "detail": line.strip(" =" + os.linesep)}


def sanitizer_jobs(settings):
    tools = ("memcheck", "racecheck")
    return {
        f"compute-sanitizer's {tool}": functools.partial(_sanitize, settings, tool)
        for tool in tools
    }


def _sanitize(settings, tool):
    entry = {"check": f"compute-sanitizer's {tool}"}
    if not shutil.which("compute-sanitizer"):
        return [entry | {"passed": None, "detail": "it is not on the PATH"}]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    # XLA probes the driver with calls that may fail, and its own kernels are not ours to check.
    command += ["--report-api-errors", "no", "--kernel-name", "kns=jaxcompact"]
    command += [sys.executable, "-m", __name__]
    # Inside JAX's one large allocation, no access would be out of bounds.
    variables = {**os.environ, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    with _log(settings, tool) as log:
        status = subprocess.run(command, env=variables, stdout=log).returncode
    output = pathlib.Path(log.name).read_text()
    if "Device not supported" in output:
        return [entry | {"passed": None, "detail": "it doesn't support this device"}]
    summary = output.strip().rpartition("\n")[2].strip("= ")
    return [entry | {"passed": status == 0, "detail": summary}]


def _run_for_the_sanitizer():
    chosen = (check for check in checks.checks() if check.name in _SANITIZED)
    for check in itertools.chain(chosen, in_loops()):
        (entry,) = checks.run_check(check.name, check)
        print(entry, flush=True)
        if not entry["passed"]:
            raise SystemExit(1)


if __name__ == "__main__":
    _run_for_the_sanitizer()
