"""Times the workloads beside CUB, jnp and a plain copy. One contender's failure spares the rest."""

import functools
import math
import pathlib

import jax.numpy as jnp
import numpy as np

from benchmarks.hardware import cub, workloads
from benchmarks.hardware.checks import failure
from benchmarks.hardware.turns import turn
from benchmarks.harness import race
from benchmarks.harness.peers import on_gpu
from benchmarks.harness.race import OURS, Case, Contender, jitted
from benchmarks.harness.report import CLOCKS
from devtools.tunings import SWEEP, tuned
from jaxcompact._core.options import Options

# Each is a workload and its arguments after the length.
ONE_OF_EACH = [
    (workloads.mask, 0.5),
    (workloads.cumsum, "float32"),
    (workloads.values, 0.5),
    (workloads.predicate, 0.5),
    (workloads.cumsum, "int32"),
    (workloads.values_below, 0.5),
]
_SPARSE_AND_DENSE = [
    (workload, share)
    for workload in (workloads.mask, workloads.predicate, workloads.values, workloads.values_below)
    for share in (0.1, 0.9)
]
_OTHER_SHAPES = [
    (workloads.rows, 1000),
    (workloads.rows, 32),
    (workloads.padded, 0.1),
    (workloads.cumsum_along, (-1, 64), 0),
    (workloads.cumsum_along, (-1, 1024), 1),
    (workloads.expand, 0.5),
    (workloads.compress_gradient, 0.5),
    (workloads.cumsum_gradient, "float32"),
    (workloads.matrix_products, 3),
    (workloads.cumsum_along, (-1, 32), 1),
    (workloads.cumsum_along, (16, -1, 1024), 1),
    (workloads.recurrence, "float32"),
]
_GROUPINGS = [
    (workloads.group_by, 64),
    (workloads.partition, 0.5),
    (workloads.run_lengths, 0.1),
    (workloads.segment_sums, "even"),
    (workloads.segment_sums, "short"),
    (workloads.segment_sums, "skewed"),
    (workloads.segment_sums_of_rows, 64),
    (workloads.repeat, 4),
    (workloads.group_by, 256),
]
_BY_EACH_ALGORITHM = [*ONE_OF_EACH, (workloads.cumsum_along, (-1, 64), 0)]
# For each call that a tuning steers, the workload that is timed.
_STEERED = {
    "mask, auto, 0.5": (workloads.mask, 0.5),
    "mask, lookback, 0.5": (workloads.mask, 0.5),
    "compact by a predicate, 0.5": (workloads.values_below, 0.5),
    "rows of 1,000, 0.5": (workloads.rows, 1000),
    "values and indices, 0.5": (workloads.values_and_indices, 0.5),
    "scan, long row": (workloads.cumsum, "float32"),
    "scan, outer axis": (workloads.cumsum_along, (-1, 64), 0),
    "group_by, 64 groups": (workloads.group_by, 64),
    "segment_reduce": (workloads.segment_sums, "even"),
}


def single_pass():
    """Look-back where it exists. Elsewhere the other algorithm stands in, under its own name."""
    return "lookback" if on_gpu() else "scan_scatter"


def headline(settings):
    return _jobs(settings, [max(settings.lengths)], ONE_OF_EACH + _SPARSE_AND_DENSE)


def other_shapes(settings):
    return _jobs(settings, [max(settings.lengths)], _OTHER_SHAPES)


def groupings(settings):
    return _jobs(settings, [max(settings.lengths)], _GROUPINGS)


def algorithms(settings):
    """Shows whether "auto" picks the faster of look-back and the three steps."""
    names = sorted({"scan_scatter", single_pass()})
    return _jobs(settings, [max(settings.lengths)], _BY_EACH_ALGORITHM, names)


def other_lengths(settings):
    return _jobs(settings, [n for n in settings.lengths if n < max(settings.lengths)], ONE_OF_EACH)


def _jobs(settings, lengths, cases, algorithms=()):
    jobs = {}
    for n in lengths:
        for make, *arguments in cases:
            group = make.__name__.replace("_", " ") + (", by algorithm" if algorithms else "")
            label = ", ".join([f"n={n:,}", *map(str, arguments)])
            workload = functools.partial(make, n, *arguments)
            jobs[f"{group}, {label}"] = functools.partial(
                _race_peers, settings, group, label, workload, algorithms
            )
    return jobs


def _race_peers(settings, group, label, make_workload, algorithms):
    workload = make_workload()
    builders = {OURS: lambda: jitted(workload.ours, *workload.args)}
    for name in algorithms:
        options = Options(algorithm=name)
        builders[name] = functools.partial(jitted, workload.ours, *workload.args, options=options)
    if not algorithms:
        builders["jnp"] = lambda: jitted(workload.with_jnp, *workload.args)
    library = pathlib.Path(settings.output) / cub.LIBRARY
    if workload.in_cub and on_gpu() and library.exists():
        builders["CUB"] = lambda: cub.contender(library, workload)
    builders["copy"] = lambda: _copy(workload)
    return timed(Case(group, label, workload.expected, {}), builders, settings.rounds)


def _copy(workload):
    moved = workload.expected.nbytes + sum(x.nbytes for x in workload.args)
    # Each word is read once and written once. XLA vectorises only whole vectors of them.
    words = np.zeros(moved // 8 // 4 * 4, np.uint32)
    return Contender(jitted(jnp.invert, words).call, fetch=None)


def tunings(settings):
    return {knob: functools.partial(_race_tunings, settings, knob) for knob in SWEEP}


def _race_tunings(settings, knob):
    steered, candidates = SWEEP[knob]
    # Only a short mask's counts are summed.
    n = min(max(settings.lengths), 4 << 20 if knob == "most_tiles_to_sum" else math.inf)
    make, *arguments = _STEERED[steered]
    workload = make(n, *arguments)
    algorithm = single_pass() if "lookback" in steered else "auto"

    def builder(options):
        options = options._replace(algorithm=algorithm)
        return lambda: jitted(workload.ours, *workload.args, options=options)

    builders = {OURS: builder(Options())}
    builders |= {str(value): builder(tuned(knob, value)) for value in candidates}
    case = Case(knob, f"{algorithm}, n={n:,}", workload.expected, {})
    return timed(case, builders, settings.rounds)


def timed(case, builders, rounds):
    """Enters in `case` each contender that builds and is right, and times those.

    Each is checked again afterwards, since XLA runs only a program's later calls as a CUDA graph.
    """
    subject = f"{case.group}, {case.label}"

    def drop_those_that_fail(step, names, when=""):
        for name in list(names):
            try:
                step(name)
            except Exception as error:
                case.contenders.pop(name, None)
                yield failure(f"{subject}: {name}{when}", error)

    def enter(name):
        case.contenders[name] = builders[name]()
        race.check(case, name)

    def check_again(name):
        case.contenders[name].erase()
        race.check(case, name)

    with turn(alone=False):
        yield from drop_those_that_fail(enter, builders)
    if OURS not in case.contenders:
        return
    with turn(alone=True):
        result = race.wall_times(case, rounds)
        try:
            result |= race.device_times(case, rounds) if on_gpu() else {}
        except Exception as error:
            yield failure(f"{subject}: the GPU's clock", error)
        # In the same turn, since waiting for another could lose the result to the stage's deadline.
        yield from drop_those_that_fail(check_again, case.contenders, ", in its last call")
    result["wall_ms"].pop("CUB", None)  # Our wall clock includes JAX's dispatch, and CUB's doesn't.
    for times in (result[clock] for clock in CLOCKS if clock in result):
        for name in times.keys() - case.contenders.keys():
            del times[name]
    if OURS in case.contenders:
        yield result
