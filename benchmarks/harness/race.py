"""Checks contenders against an expected result, then times them in interleaved rounds."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.harness.device_clock import Times, time_on_gpu
from benchmarks.harness.peers import on_gpu
from jaxcompact._core.options import current_options

OURS = "jaxcompact"

_ROTATED_BYTES = 256 << 20  # Twice the largest L2 cache, the B200's.
_MOST_COPIES = 256  # So inputs of under 1 MiB may stay in the cache.
_BURST = 7  # A GPU that has idled takes a few calls to speed up.


class WrongResult(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Contender:
    call: Callable[[], Any]  # returns when the device has finished
    fetch: Callable | None  # brings the result to the host to be checked; None for a yardstick
    on_device: bool = True
    compile_s: float | None = None  # tracing and lowering included
    # Overwrites the memory of earlier results, in which a call that wrote nothing would look right.
    erase: Callable[[], Any] = lambda: None
    scratch_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Case:
    group: str  # cases of one group share a geometric mean
    label: str
    expected: Any
    contenders: dict[str, Contender]
    matches: Callable = np.array_equal


def rotating(args, put):
    """An endless round of copies of `args`. On a GPU, each has left the L2 cache by its turn."""
    nbytes = sum(x.nbytes for x in jax.tree.leaves(args))
    copies = min(-(-_ROTATED_BYTES // max(nbytes, 1)), _MOST_COPIES) if on_gpu() else 1
    return itertools.cycle([put(args) for _ in range(copies)])


def put_with_jax(args):
    return jax.block_until_ready(jax.device_put(args))


def jitted(fn, *args, options=None):
    """Compiles at once, under these `Options` or the current ones."""

    def call(*args):
        with current_options(options or current_options.value):
            return fn(*args)

    inputs, start = rotating(args, put_with_jax), time.perf_counter()
    compiled = jax.jit(call).lower(*next(inputs)).compile()
    seconds = time.perf_counter() - start
    run = lambda: jax.block_until_ready(compiled(*next(inputs)))
    # JAX's allocator gives a new array the memory of the last one of that size.
    junk = lambda: jax.tree.map(lambda x: jax.numpy.ones(x.shape, x.dtype), compiled.out_info)
    erase, scratch = lambda: jax.block_until_ready(junk()), compiled.memory_analysis()
    return Contender(run, jax.device_get, True, seconds, erase, scratch.temp_size_in_bytes)


def from_peer(peer, fn, *args, fetch=lambda x: x):
    inputs = rotating(args, lambda args: list(map(peer.put, args)))

    def call():
        result = fn(*next(inputs))
        peer.wait()
        return result

    return Contender(call, lambda x: fetch(jax.tree.map(peer.get, x)), peer.name != "numpy")


def race(case, rounds):
    """The median milliseconds of each contender, by wall clock and, on a GPU, by the device's."""
    for name in case.contenders:
        check(case, name)
    return wall_times(case, rounds) | (device_times(case, rounds) if on_gpu() else {})


def check(case, name):
    contender = case.contenders[name]
    found = contender.call()
    if contender.fetch is None:
        return
    if not jax.tree.all(jax.tree.map(case.matches, contender.fetch(found), case.expected)):
        raise WrongResult(f"{name} gave a wrong result for {case.group}, {case.label}")


def wall_times(case, rounds):
    names = _interleaved(case.contenders, rounds)
    return {
        "group": case.group,
        "label": case.label,
        "wall_ms": _medians(case.contenders, names, [_wall_ms(case.contenders[n]) for n in names]),
        "compile_s": {name: c.compile_s for name, c in case.contenders.items() if c.compile_s},
    }


def device_times(case, rounds):
    contenders = {name: c for name, c in case.contenders.items() if c.on_device}
    names = [name for name in _interleaved(contenders, rounds) for _ in range(_BURST)]
    by_clock = zip(*time_on_gpu([contenders[name].call for name in names]), strict=True)
    medians = (_medians(contenders, names, times) for times in by_clock)
    return dict(zip(Times._fields, medians, strict=True))


def _interleaved(contenders, rounds):
    """Each round is shuffled, so that nobody always inherits the same caches and free lists."""
    order = np.random.default_rng(0)
    return [str(name) for _ in range(rounds) for name in order.permutation(list(contenders))]


def _medians(contenders, names, times):
    """`times` are those of the contenders that `names` lists."""
    pairs = list(zip(names, times, strict=True))
    return {name: statistics.median(ms for who, ms in pairs if who == name) for name in contenders}


def _wall_ms(contender):
    """The median of a burst, for calls too short to time alone and for a GPU that has idled."""
    times, least = [], _BURST if on_gpu() and contender.on_device else 1
    while len(times) < least or sum(times) < 0.5:
        start = time.perf_counter()
        result = contender.call()
        times.append(1e3 * (time.perf_counter() - start))
        del result  # Freed outside the timed part.
    return statistics.median(times)
