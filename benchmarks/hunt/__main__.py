"""Races random calls against JAX's best spelling of the same job, and prints each that loses."""

import argparse
import statistics
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import race
from benchmarks.harness.race import OURS
from benchmarks.hunt.compactions import draw_compaction
from benchmarks.hunt.hazards import add_hazards, is_no_worse, needs_more_scratch
from benchmarks.hunt.installed import compiled_both_ways, draw_stock_call, is_unchanged
from benchmarks.hunt.jobs import log_uniform
from benchmarks.hunt.known_cliffs import known_cliffs
from benchmarks.hunt.reductions import draw_reduction
from benchmarks.hunt.scans import SERIAL, draw_scan
from benchmarks.hunt.sorts import draw_sort
from benchmarks.hunt.surroundings import surround
from jaxcompact._core.options import Options

OFF = "simd off"
LOSS, CLIFF = 0.8, 0.5  # JAX's time over ours
# `install` may leave a call to JAX, so it must do better.
INSTALLED_LOSS, INSTALLED_CLIFF = 0.9, 0.7
NOISE_MS = 0.03  # A smaller difference is no loss.
_ROUNDS, _ROUNDS_AFTER_A_LOSS = 5, 31
_HOPELESS = 3  # A rival that takes this many times as long as the best at first is not timed again.
# A scan should compile within this many seconds, or this many times what lax.scan takes.
_COMPILE_S, _COMPILE_RATIO = 1.5, 3
# The largest error, as a share of the result's norm, for floats of 16 bits and for wider ones.
_HALF_TOLERANCE, _TOLERANCE = 5e-2, 1e-3


class Outcome(NamedTuple):
    ours_ms: float
    rival: str
    rival_ms: float
    compile_s: dict[str, float]
    scratch_bytes: int = 0
    scratch_bytes_without_simd: float = np.inf

    @property
    def ratio(self):
        return self.rival_ms / self.ours_ms

    def is_under(self, ratio):
        return self.ratio < ratio and self.ours_ms - self.rival_ms > NOISE_MS

    @property
    def wastes_memory(self):
        return needs_more_scratch(self.scratch_bytes, self.scratch_bytes_without_simd)

    @property
    def compiles_slowly(self):
        limit = max(_COMPILE_S, _COMPILE_RATIO * self.compile_s.get(SERIAL, np.inf))
        return self.compile_s[OURS] > limit


def draw(seed, number, most_elements, has_hazards=False, half_gradients=False):
    """Each case has a generator of its own, so that it can be drawn again alone."""
    rng = np.random.default_rng([seed, number])
    if not half_gradients:
        return _draw(rng, most_elements, has_hazards)
    wants_gradient = number % 2 == 1
    while True:  # Some jobs have no gradient.
        job = _draw(rng, most_elements, has_hazards, gradient_share=wants_gradient)
        if ("its gradient" in job.label) == wants_gradient:
            return job


def _draw(rng, most_elements, has_hazards, **keywords):
    elements = log_uniform(rng, min(10_000 if has_hazards else 1000, most_elements), most_elements)
    batch = log_uniform(rng, 2, elements // 8) if rng.random() < 0.3 else 1
    steps = log_uniform(rng, 2, min(1000, elements // batch // 8)) if rng.random() < 0.15 else 1
    share = rng.random()
    family = draw_reduction if share < 0.1 else draw_scan if share < 0.62 else draw_compaction
    family = draw_sort if share > 0.88 else family
    job = family(rng, max(elements // batch // steps, 4))
    return surround(rng, add_hazards(rng, job) if has_hazards else job, batch, steps, **keywords)


def draw_installed(seed, number, most_elements):
    rng = np.random.default_rng([seed, number])
    elements = log_uniform(rng, 8, most_elements)
    batch = log_uniform(rng, 2, elements // 8) if rng.random() < 0.25 else 1
    steps = log_uniform(rng, 2, min(1000, elements // batch // 8)) if rng.random() < 0.15 else 1
    return surround(rng, draw_stock_call(rng, max(elements // batch // steps, 4)), batch, steps)


def check(job, arrays, found, without_simd=None):
    """Whether `found` is right, or if there is a result `without_simd`, no worse than that."""

    def widened(x):
        is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
        return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) if is_inexact else x

    def matches(ours, expected, off=None):
        if not (job.rounds and jnp.issubdtype(ours.dtype, jnp.inexact)):
            return (
                ours.tobytes() == off.tobytes()
                if off is not None
                else np.array_equal(ours, expected)
            )
        tolerance = _HALF_TOLERANCE if ours.dtype.itemsize == 2 else _TOLERANCE
        if off is not None:
            return is_no_worse(ours, off, widened(expected), tolerance)
        return np.linalg.norm(widened(ours) - expected) <= tolerance * np.linalg.norm(expected)

    with jax.enable_x64(job.rounds or jax.enable_x64.value):
        inputs = list(map(widened, arrays)) if job.rounds else arrays
        expected = jax.jit(job.spellings[job.reference])(*inputs)
    results = [found, expected] if without_simd is None else [found, expected, without_simd]
    return jax.tree.all(jax.tree.map(matches, *jax.device_get(results)))


def run(job, settings):
    """The outcome of the race, or None if our result is wrong."""
    arrays, off = job.arrays(), Options(simd=False)
    options = {
        OURS: off if settings.no_simd else Options(simd=settings.against_off or None),
        OFF: off,
    }
    with jax.enable_x64(any(x.dtype == np.float64 for x in arrays)):
        spellings = job.spellings
        if settings.against_off:
            spellings = dict.fromkeys([OURS, OFF], spellings[OURS])
        contenders = {
            name: race.jitted(fn, *arrays, options=options.get(name))
            for name, fn in spellings.items()
        }
        results = (contenders[name].call() for name in (OURS, OFF) if name in contenders)
        if not check(job, arrays, *results):
            return None
        return time_against_rivals(job, contenders)


def run_installed(job, settings):
    arrays = job.arrays()
    with jax.enable_x64(any(x.dtype.itemsize == 8 for x in arrays)):
        contenders = compiled_both_ways(
            job, arrays, Options(simd=False if settings.no_simd else None)
        )
        is_right = is_unchanged(job, arrays, *(each.call() for each in contenders.values()))
        return time_against_rivals(job, contenders) if is_right else None


def time_against_rivals(job, contenders):
    scratch = [contenders[name].scratch_bytes for name in (OURS, OFF) if name in contenders]
    compile_s = {name: contender.compile_s for name, contender in contenders.items()}

    def timed(names, rounds):
        case = race.Case("hunt", job.label, None, {name: contenders[name] for name in names})
        return race.wall_times(case, rounds)["wall_ms"]

    def outcome(names, rounds):
        times = timed([OURS, *names], rounds)
        rival = min(names, key=times.get)
        return Outcome(times[OURS], rival, times[rival], compile_s, *scratch)

    first = timed(contenders.keys() - {OURS}, 2)
    rivals = [name for name, ms in first.items() if ms < _HOPELESS * min(first.values())]
    found = outcome(rivals, _ROUNDS)
    return outcome(rivals, _ROUNDS_AFTER_A_LOSS) if found.is_under(1) else found


def describe(outcome, loss=LOSS):
    if outcome is None:
        return "WRONG"
    times = f"{outcome.ours_ms:.3g} ms, {outcome.rival} {outcome.rival_ms:.3g}"
    serial = f", {SERIAL} {outcome.compile_s[SERIAL]:.2f}" if SERIAL in outcome.compile_s else ""
    flags = " LOSS" * outcome.is_under(loss) + " SLOW TO COMPILE" * outcome.compiles_slowly
    if outcome.wastes_memory:
        flags += (
            f" SCRATCH {outcome.scratch_bytes:,} bytes, {outcome.scratch_bytes_without_simd:,} off"
        )
    compiled = f"compiled in {outcome.compile_s[OURS]:.2f} s{serial}"
    return f"{outcome.ratio:.2f}x{flags} ({times}; {compiled})"


def summarise(outcomes, loss, cliff):
    timed = [outcome for outcome in outcomes if outcome]
    under = lambda ratio: sum(outcome.is_under(ratio) for outcome in timed)
    mean = statistics.geometric_mean([outcome.ratio for outcome in timed] or [np.nan])
    return (
        f"{len(outcomes)} cases on JAX {jax.__version__}: {len(outcomes) - len(timed)} wrong, "
        f"{under(loss)} under {loss}x, {under(cliff)} under {cliff}x, "
        f"{sum(outcome.compiles_slowly for outcome in timed)} slow to compile, "
        f"{sum(outcome.wastes_memory for outcome in timed)} with too much scratch; "
        f"geometric mean {mean:.2f}x"
    )


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hunt", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--cases", type=int, default=100, help="how many to draw")
    add("--only", type=int, nargs="+", help="the numbers of the cases to run again")
    add("--known", action="store_true", help="race the known cliffs in place of random calls")
    add("--elements", type=int, default=1 << 21, help="the most elements in one array")
    add("--half-gradients", action="store_true", help="differentiate every other case")
    add("--no-simd", action="store_true", help="turn the vector kernels off")
    add("--against-off", action="store_true", help="race them on against off, with harder draws")
    add("--installed", action="store_true", help="race JAX's own calls, installed against stock")
    return parser.parse_args(arguments)


def main(arguments=None):
    settings = parse_arguments(arguments)
    known = known_cliffs(np.random.default_rng(settings.seed)) if settings.known else []
    rerun = f"python -m benchmarks.hunt --seed {settings.seed} --elements {settings.elements}"
    switches = "known", "no_simd", "against_off", "installed", "half_gradients"
    rerun += "".join(f" --{s.replace('_', '-')}" for s in switches if getattr(settings, s))
    outcomes = []
    loss, cliff = (INSTALLED_LOSS, INSTALLED_CLIFF) if settings.installed else (LOSS, CLIFF)
    for number in settings.only or range(len(known) or settings.cases):
        drawn = settings.seed, number, settings.elements
        if settings.installed:
            outcome = run_installed(job := draw_installed(*drawn), settings)
        else:
            flags = settings.against_off, settings.half_gradients
            outcome = run(job := known[number] if known else draw(*drawn, *flags), settings)
        outcomes.append(outcome)
        print(f"[{number}] {job.label}: {describe(outcome, loss)}", flush=True)
        if (
            not outcome
            or outcome.is_under(loss)
            or outcome.compiles_slowly
            or outcome.wastes_memory
        ):
            print(f"    {rerun} --only {number}", flush=True)
        jax.clear_caches()  # Thousands of executables would exhaust the process's memory maps.
    print(summarise(outcomes, loss, cliff))
    return int(None in outcomes)


if __name__ == "__main__":
    sys.exit(main())
