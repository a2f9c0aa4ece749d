"""Runs one stage of `benchmarks.hardware`, and prints each entry as a line of JSON."""

import importlib.util
import json
import os
import subprocess
import sys
import types

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need memory too.

from benchmarks import algorithms, stress
from benchmarks.peers import describe_machine, installed_peers, on_gpu
from benchmarks.race import race

SUITE = [f"tests/test_{name}_conformance.py" for name in ("indices", "values", "scans")]
SUITE += ["tests/test_lookback.py", "tests/test_fused_kernels.py"]


def conformance(settings):
    markers = "not sweep and not tpu" + ("" if on_gpu() else " and not kernel")
    names = " and ".join(filter(None, [settings.tests, "not cpu" * on_gpu()]))
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:benchmark", "-m", markers]
    command += ["-k", names, "--tb=no", "-r", "N", *SUITE]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count(), 14))]
    line, kernels = "pytest printed nothing", 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            kernels += "PASSED" in line and "pallas" in line
            if "FAILED" in line:  # At once, in case time runs out.
                yield {"check": "a conformance test", "passed": False, "detail": line.strip()}
    passed = process.returncode == 0 and (kernels > 0 or not on_gpu())
    detail = f"{line.strip(' =' + os.linesep)}; {kernels} on the kernels"
    yield {"check": "conformance suite", "passed": passed, "detail": detail}


def views(_):
    return stress.unaligned_views(installed_peers())


def races(settings):
    return stress.repeated_calls(settings.repeats, max(settings.lengths) // 8)


def timings(settings):
    peers = installed_peers()
    yield describe_machine(peers)
    yield from timed(algorithms.cases(settings.lengths, peers), settings.rounds)


def tiles(settings):
    return timed(algorithms.tile_cases(max(settings.lengths)), settings.rounds)


def timed(cases, rounds):
    for case in cases:
        try:
            yield race(case, rounds)
        except SystemExit as wrong_result:
            yield {"check": case.group, "passed": False, "detail": str(wrong_result)}


if __name__ == "__main__":
    stage = {fn.__name__: fn for fn in (conformance, views, races, timings, tiles)}[sys.argv[1]]
    for entry in stage(types.SimpleNamespace(**json.loads(sys.argv[2]))):
        print(json.dumps(entry), flush=True)
