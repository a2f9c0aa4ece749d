"""Everything that only a GPU can show, in one command that takes under 8 minutes and no network.

It runs the conformance suite, tries unaligned views, tries look-back for races, and times both
algorithms and several tile sizes beside jnp, PyTorch, CuPy and a plain copy. On a CPU it runs the
same stages with the paths that exist there.
"""

import argparse
import json
import os
import pathlib
import signal
import subprocess
import sys
import time

from benchmarks import report
from benchmarks.race import OURS

ROOT = pathlib.Path(__file__).parents[1]
# The share of the time by which each stage must end. Each has a process of its own, so that a
# hang or a crash costs only that stage.
STAGES = {"conformance": 0.35, "views": 0.42, "races": 0.55, "timings": 0.9, "tiles": 1.0}
CHECKING = ("conformance", "views", "races")


def parse_arguments(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.hardware", description=__doc__)
    add = parser.add_argument
    add("--lengths", nargs="+", type=int, default=[64_000_000, 1_000_000, 16_000_000, 4_000_000])
    add("--repeats", type=int, default=2000, help="of each look-back call")
    add("--rounds", type=int, default=5)
    add("--tests", default="", help="a pytest -k expression, to run less of the suite")
    add("--seconds", type=float, default=460, help="the limit for the whole command")
    add("--output", type=pathlib.Path, default="benchmark-results", help="a folder")
    return parser.parse_args(arguments)


def run_stage(name, command, seconds):
    """The entries that the command prints as lines of JSON, and one more if it ends badly."""
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, **options) as process:
        try:
            output = process.communicate(timeout=max(seconds, 0))[0]
            problem = f"exited with {process.returncode}" if process.returncode else None
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, problem = process.communicate()[0], "ran out of time"
    lines = output.splitlines(keepends=True)
    entries = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]
    if problem:  # Timings may be left incomplete, but checks may not.
        excused = name not in CHECKING and problem == "ran out of time"
        entries.append({"check": name, "passed": None if excused else False, "detail": problem})
    return entries


def main(arguments=None):
    start, settings = time.monotonic(), parse_arguments(arguments)
    summary = {"machine": {}, "checks": [], "results": [], "figures": {}}
    settings.output.mkdir(parents=True, exist_ok=True)
    for name, share in STAGES.items():
        print(f"[{time.monotonic() - start:.0f} s] {name}", file=sys.stderr)
        given = json.dumps(vars(settings), default=str)
        command = [sys.executable, "-m", "benchmarks.stages", name, given]
        for entry in run_stage(name, command, start + share * settings.seconds - time.monotonic()):
            if "device" in entry:
                summary["machine"] |= entry
            else:
                summary["checks" if "check" in entry else "results"].append(entry)
        summary["speedups"] = report.all_speedups(summary["results"])
        (settings.output / "hardware.json").write_text(json.dumps(summary, indent=1))
    print(render(summary))
    return int(any(check["passed"] is False for check in summary["checks"]))


def render(summary):
    verdicts = {True: "passed", False: "FAILED", None: "incomplete"}
    checks = [[c["check"], verdicts[c["passed"]], c["detail"]] for c in summary["checks"]]
    note = (
        f"The {OURS} column is the default algorithm. The copy moves as many bytes as the case "
        "must, so its bracket is the share of copy bandwidth reached."
    )
    return "\n".join([report.render(summary), note, "", report.table(["check", "", ""], checks)])


if __name__ == "__main__":
    raise SystemExit(main())
