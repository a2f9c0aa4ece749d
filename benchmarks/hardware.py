"""Everything that only a GPU can show, in one command that takes under 8 minutes and no network.

It tries look-back for races, runs the conformance suite, tries unaligned views, and times both
algorithms and several tile sizes beside jnp, PyTorch, CuPy and a plain copy. On a CPU it runs the
same steps with the paths that exist there.
"""

import argparse
import importlib.util
import json
import os
import pathlib
import subprocess
import sys
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need memory too.

from benchmarks import algorithms, report, stress
from benchmarks.peers import describe_machine, installed_peers
from benchmarks.race import OURS, race

ROOT = pathlib.Path(__file__).parents[1]
SUITE = [f"tests/test_{name}_conformance.py" for name in ("indices", "values", "scans")]
SUITE += ["tests/test_lookback.py", "tests/test_fused_kernels.py"]


def conformance(settings, deadline):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:benchmark", "-m", "not sweep"]
    command += ["-k", settings.tests, *SUITE]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count(), 12))]
    try:
        limit = max(deadline - time.monotonic(), 0)
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        yield {"check": "conformance suite", "passed": False, "detail": "ran out of time"}
    else:
        lines = done.stdout.splitlines() or [done.stderr]
        detail = "; ".join([line for line in lines if line.startswith("FAILED")] + lines[-1:])
        yield {"check": "conformance suite", "passed": done.returncode == 0, "detail": detail}


def parse_arguments(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.hardware", description=__doc__)
    add = parser.add_argument
    add("--lengths", nargs="+", type=int, default=[64_000_000, 1_000_000, 16_000_000, 4_000_000])
    add("--repeats", type=int, default=2000, help="of each look-back call")
    add("--rounds", type=int, default=5)
    add("--tests", default="not cpu and not portable", help="a pytest -k expression")
    add("--seconds", type=float, default=440, help="no case starts after this long")
    add("--output", type=pathlib.Path, default="benchmark-results", help="a folder")
    return parser.parse_args(arguments)


def main(arguments=None):
    start, settings, peers = time.monotonic(), parse_arguments(arguments), installed_peers()
    summary = {"machine": describe_machine(peers), "checks": [], "results": [], "cut short": []}
    timed = lambda cases: (race(case, settings.rounds) for case in cases)
    until = lambda share: start + share * settings.seconds
    # Each stage has its list in the summary, and must end by its share of the time.
    stages = {
        "races": (
            "checks",
            0.1,
            stress.repeated_calls(settings.repeats, max(settings.lengths) // 8),
        ),
        "unaligned views": ("checks", 0.15, stress.unaligned_views(peers)),
        "conformance": ("checks", 0.5, conformance(settings, until(0.49))),
        "tile sizes": ("results", 0.6, timed(algorithms.tile_cases(max(settings.lengths)))),
        "timings": ("results", 1, timed(algorithms.cases(settings.lengths, peers))),
    }
    settings.output.mkdir(parents=True, exist_ok=True)
    path = settings.output / "hardware.json"
    for name, (kind, share, entries) in stages.items():
        while time.monotonic() < until(share):
            if (entry := next(entries, None)) is None:
                break
            summary[kind].append(entry)
            print(f"[{time.monotonic() - start:.0f} s] {name}: {entry}", file=sys.stderr)
            path.write_text(json.dumps(summary, indent=1))  # A hang must not lose what came before.
        else:
            summary["cut short"].append(name)
    summary["speedups"] = report.all_speedups(summary["results"])
    summary["figures"] = {}
    path.write_text(json.dumps(summary, indent=1))
    print(render(summary))
    unchecked = any(stages[name][0] == "checks" for name in summary["cut short"])
    return int(unchecked or not all(check["passed"] for check in summary["checks"]))


def render(summary):
    checks = [
        [check["check"], "passed" if check["passed"] else "FAILED", check["detail"]]
        for check in summary["checks"]
    ]
    notes = [
        f"The {OURS} column is the default algorithm. The copy moves as many bytes as the case "
        "must, so its bracket is the share of copy bandwidth reached.",
        *(f"Time ran out during: {name}." for name in summary["cut short"]),
    ]
    return "\n".join([report.render(summary), report.table(["check", "", ""], checks), "", *notes])


if __name__ == "__main__":
    raise SystemExit(main())
