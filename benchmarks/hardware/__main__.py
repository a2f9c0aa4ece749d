"""Everything that only a GPU can show, in three runs of under 10 minutes each, with no network.

Run 1 checks each default path, races CUB at the greatest length, and stresses and times look-back.
Run 2 has the test suite, the groupings and compute-sanitizer, and run 3 tunings and other shapes.
On a CPU they go through the same stages with the paths that exist there.
"""

import argparse
import concurrent.futures
import json
import math
import pathlib
import sys
import time

from benchmarks.hardware import cub
from benchmarks.hardware.stages import STAGES
from benchmarks.hardware.supervisor import run_stage
from benchmarks.harness import report
from benchmarks.harness.race import OURS
from devtools.tables import table

_VERDICTS = {True: "passed", False: "FAILED", None: "not run"}


def parse_arguments(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.hardware", description=__doc__)
    add = parser.add_argument
    add("--run", type=int, choices=sorted({s.run for s in STAGES.values()}), default=1)
    add("--lengths", nargs="+", type=int, default=[64_000_000, 4_000_000, 16_000_000, 1_000_000])
    add("--repeats", type=int, default=2000, help="of each look-back call")
    add("--rounds", type=int, default=5)
    add("--stages", nargs="+", choices=STAGES, help="these, in place of a run's own")
    add("--processes", type=int, help="the most workers at once; a small GPU needs few")
    add("--only", default="", help="a regular expression for the jobs' names")
    add("--tests", default="", help="a pytest -k expression, to run less of the suite")
    add("--seconds", type=float, help="the limit; by default the stages' own, added up")
    add("--output", type=pathlib.Path, default="benchmark-results", help="a folder")
    settings = parser.parse_args(arguments)
    settings.report = "hardware.json" if settings.stages else f"hardware-{settings.run}.json"
    settings.stages = settings.stages or [k for k, s in STAGES.items() if s.run == settings.run]
    if settings.seconds is None:
        settings.seconds = sum(STAGES[name].seconds for name in settings.stages)
    return settings


def main(arguments=None):
    start, settings = time.monotonic(), parse_arguments(arguments)
    settings.output = settings.output.resolve()
    settings.output.mkdir(parents=True, exist_ok=True)
    summary = {"machine": {}, "checks": [], "results": [], "figures": {}}

    def record(entry):
        """At once, in case the turn ends before the command does."""
        if "device" in entry:
            summary["machine"] |= entry
        else:
            summary["checks" if "check" in entry else "results"].append(entry)
        summary["speedups"] = report.all_speedups(summary["results"])
        (settings.output / settings.report).write_text(json.dumps(summary, indent=1))
        print(f"[{time.monotonic() - start:.0f} s] {_one_line(entry)}", file=sys.stderr)

    stages = {name: STAGES[name] for name in settings.stages}
    total, share = sum(stage.seconds for stage in stages.values()), 0
    with concurrent.futures.ThreadPoolExecutor(1) as background:
        # nvcc runs beside a run's first stages, for no longer than the default checks may take.
        limit = min(STAGES["defaults"].seconds, settings.seconds)
        building = background.submit(cub.build_check, settings.output, limit)
        for name, stage in stages.items():
            if stage.races_cub and building:
                record(building.result())
                building = None
            # What a stage leaves of its time goes to the next.
            share += stage.seconds / total
            command = [sys.executable, "-m", "benchmarks.hardware.worker", name]
            command.append(json.dumps(vars(settings), default=str))
            stage = stage._replace(processes=min(stage.processes, settings.processes or math.inf))
            run_stage(name, stage, command, start + share * settings.seconds, record)
    print(render(summary))
    return int(any(check["passed"] is False for check in summary["checks"]))


def _one_line(entry):
    if "check" in entry:
        return f"{entry['check']}: {_VERDICTS[entry['passed']]}"
    if "device" in entry:
        return entry["device"]
    times = entry.get("kernel_ms", entry["wall_ms"])
    listed = ", ".join(f"{name} {ms:.3g} ms" for name, ms in times.items())
    return f"{entry['group']}, {entry['label']}: {listed}"


def render(summary):
    """The timings come last, where a log that is cut short still has them."""
    checks = [[c["check"], _VERDICTS[c["passed"]], c["detail"]] for c in summary["checks"]]
    note = (
        f"The {OURS} column is the default algorithm. The copy moves as many bytes as the case "
        "must, so its bracket is the share of copy bandwidth reached."
    )
    return "\n".join([table(["check", "", ""], checks), "", report.render(summary), note])


if __name__ == "__main__":
    raise SystemExit(main())
