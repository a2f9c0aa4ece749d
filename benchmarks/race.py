"""Checks contenders against an expected result, then times them in interleaved rounds."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.peers import on_gpu
from jaxcompact._options import Options, current_options

OURS = "jaxcompact"


@dataclasses.dataclass(frozen=True)
class Contender:
    call: Callable[[], Any]  # returns when the device has finished
    fetch: Callable | None  # brings the result to the host to be checked; None for a yardstick
    on_device: bool = True
    compile_s: float | None = None  # tracing and lowering included


@dataclasses.dataclass(frozen=True)
class Case:
    group: str  # cases of one group share a geometric mean
    label: str
    expected: Any
    contenders: dict[str, Contender]
    matches: Callable = np.array_equal


def jitted(fn, *args, backend="auto", algorithm="auto"):
    """Compiles at once, under whatever tuning holds now."""

    def call(*args):
        with current_options(Options(backend, algorithm)):
            return fn(*args)

    args, start = jax.block_until_ready(jax.device_put(args)), time.perf_counter()
    compiled = jax.jit(call).lower(*args).compile()
    seconds = time.perf_counter() - start
    return Contender(lambda: jax.block_until_ready(compiled(*args)), jax.device_get, True, seconds)


def from_peer(peer, fn, *args, fetch=lambda x: x):
    args = [peer.put(x) for x in args]

    def call():
        result = fn(*args)
        peer.wait()
        return result

    return Contender(call, lambda x: fetch(jax.tree.map(peer.get, x)), peer.name != "numpy")


def race(case, rounds):
    """The median milliseconds of each contender, by wall clock and, on a GPU, in kernels."""
    for name, contender in case.contenders.items():
        found = contender.call()
        if contender.fetch is None:
            continue
        if not jax.tree.all(jax.tree.map(case.matches, contender.fetch(found), case.expected)):
            raise SystemExit(f"{name} gave a wrong result for {case.group}, {case.label}")
    result = {"group": case.group, "label": case.label}
    result["wall_ms"] = _medians(_wall_ms, case.contenders, rounds)
    result["compile_s"] = {name: c.compile_s for name, c in case.contenders.items() if c.compile_s}
    if on_gpu():
        on_device = {name: c for name, c in case.contenders.items() if c.on_device}
        result["kernel_ms"] = _medians(_kernel_ms, on_device, rounds)
    return result


def _medians(clock, contenders, rounds):
    times = {name: [] for name in contenders}
    order = np.random.default_rng(0)
    for _ in range(rounds):
        # A shuffled order, so that nobody always inherits the same caches and free lists.
        for name in map(str, order.permutation(list(contenders))):
            times[name].append(clock(contenders[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def _wall_ms(contender):
    """The median of a burst, for calls too short to time alone and for a GPU that has idled."""
    times, least = [], 7 if on_gpu() and contender.on_device else 1
    while len(times) < least or sum(times) < 0.5:
        start = time.perf_counter()
        result = contender.call()
        times.append(1e3 * (time.perf_counter() - start))
        del result  # Freed outside the timed part.
    return statistics.median(times)


def _kernel_ms(contender):
    """The summed durations of the kernels that one call launches, from CUPTI."""
    from jax.experimental.mosaic.gpu import profiler

    def run():
        contender.call()

    run.trace = run.lower = NotImplemented  # The profiler would jit a function without these.
    return profiler.Cupti(finalize=False).measure(run)()[1]
