"""Checks and times jaxcompact beside its peers, on JAX's default device."""

import argparse
import json
import os
import pathlib
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need memory too.


from benchmarks.harness import report
from benchmarks.harness.peers import describe_machine, installed_peers, on_gpu
from benchmarks.harness.race import OURS, race
from benchmarks.suites import (
    grouping,
    indices,
    scans,
    segments,
    selection,
    simd,
    simd_scans,
    simd_wide,
    sorting,
    training,
    values,
    wide,
)

SUITES = {
    "indices": indices,
    "values": values,
    "scans": scans,
    "training": training,
    "grouping": grouping,
    "segments": segments,
    "sorting": sorting,
    "selection": selection,
    "wide": wide,
    "simd": simd,
    "simd-scans": simd_scans,
    "simd-wide": simd_wide,
}


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=["indices", "values", "scans"])
    add("--lengths", nargs="+", type=positive, help="default: 1M, 4M and 16M elements")
    add("--large", action="store_true", help="add 64M elements, as on a GPU")
    add("--rows", type=positive, default=4096, help="rows of 1,000 in the vmap cases")
    add("--scan-elements", type=positive, default=1 << 22, help="a multiple of 65,536")
    add("--only", default="", help="a regular expression for the wide, sorting or selection cases")
    add("--growth", action="store_true", help="in the wide suite, try ten times the longest length")
    add("--rounds", type=positive, default=11)
    add("--output", type=pathlib.Path, default="benchmark-results", help="a folder")
    settings = parser.parse_args(arguments)
    large = settings.large or (on_gpu() and not settings.lengths)
    settings.lengths = settings.lengths or [10**6, 4 * 10**6, 16 * 10**6]
    if large:
        settings.lengths.append(64 * 10**6)
    return settings


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main(arguments=None):
    settings, peers = parse_arguments(arguments), installed_peers()
    settings.output.mkdir(parents=True, exist_ok=True)
    results, figures = [], {}
    for suite in (SUITES[name] for name in settings.suites):
        for case in suite.cases(settings, peers):
            results.append(race(case, settings.rounds))
            ours = results[-1]["wall_ms"][OURS]
            print(f"[{len(results)}] {case.group}, {case.label}: {ours:.3g} ms", file=sys.stderr)
        figures |= suite.figures(settings)
    summary = {
        "machine": describe_machine(peers),
        "speedups": report.all_speedups(results),
        "figures": figures,
        "results": results,
    }
    table = report.render(summary)
    (settings.output / "results.md").write_text(table)
    (settings.output / "results.json").write_text(json.dumps(summary, indent=1) + "\n")
    print(table)


if __name__ == "__main__":
    main()
