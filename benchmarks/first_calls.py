"""What the vector kernels cost a process: its import, first calls, memory, and Ctrl-C.

Each figure comes from fresh processes, with the kernels at their default and with them off.
"""

import argparse
import collections
import random
import statistics

from devtools.processes import python

_START = """import gc, os, signal, sys, threading, time, jax, numpy as np
x = np.random.default_rng(0).random(10**5, np.float32)
mask, on_device = jax.device_put((x < 0.5, x))
calls = {
    "nonzero": (lambda: jaxcompact.nonzero(mask, size=9)[0], np.flatnonzero(x < 0.5)[:9]),
    "cumsum": (lambda: jaxcompact.cumsum(on_device), x.cumsum(dtype=np.float64)),
    "sort": (lambda: jaxcompact.sort(on_device), np.sort(x)),
    "argsort": (lambda: jaxcompact.argsort(on_device), x.argsort(stable=True)),
    "top_k": (lambda: jaxcompact.top_k(on_device, 9)[0], np.sort(x)[:-10:-1]),
}
start = time.perf_counter()
import jaxcompact
imported = time.perf_counter()
"""
_TIME = """calls[sys.argv[1]][0]().block_until_ready()
print(imported - start, time.perf_counter() - imported)"""
_OPERATORS = """def resident_after(constants):
    for c in constants:
        jaxcompact.associative_scan(lambda a, b: a + b + c, x[:20_000]).block_until_ready()
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
before = resident_after([])
print((resident_after(np.arange(2.5, int(sys.argv[1]) + 2).tolist()) - before) / 1e6)"""
_INTERRUPT = """call, expected = calls[sys.argv[1]]
jax.jit(abs).lower(mask)  # JAX's first lowering imports modules that an interrupt would break.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
timer = threading.Timer(float(sys.argv[2]), os.kill, (os.getpid(), signal.SIGINT))
try:
    timer.start()
    call().block_until_ready()
    timer.join()
    time.sleep(0.2)
    outcome = "swallowed"
except BaseException as error:
    outcome = type(error).__name__
print(outcome, "and then", "right" if np.allclose(call(), expected, 1e-5) else "WRONG")"""
_CALLS = "nonzero", "cumsum", "sort", "argsort", "top_k"
_SETTINGS = {"default": "", "off": "0"}


def run(code, setting, *arguments):
    variables = {"JAX_PLATFORMS": "cpu", "JAXCOMPACT_SIMD": _SETTINGS[setting]}
    return python("-c", _START + code, *map(str, arguments), **variables).strip()


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.first_calls", description=__doc__)
    parser.add_argument("--calls", nargs="+", choices=_CALLS, default=_CALLS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--operators", type=int, default=300)
    parser.add_argument("--interrupts", type=int, default=200)
    settings, first_seconds = parser.parse_args(arguments), {}
    for name in settings.calls:
        rounds = [[run(_TIME, s, name).split() for s in _SETTINGS] for _ in range(settings.rounds)]
        for setting, times in zip(_SETTINGS, zip(*rounds, strict=True), strict=True):
            imports, calls = (statistics.median(map(float, t)) for t in zip(*times, strict=True))
            first_seconds[name, setting] = calls
            print(f"{setting}: import {imports:.3f} s, first {name} {calls:.3f} s")
    for setting in _SETTINGS:
        kept = float(run(_OPERATORS, setting, settings.operators))
        print(f"{setting}: {settings.operators} operators keep {kept:.0f} MB")
    outcomes = collections.Counter()
    for name in random.choices(settings.calls, k=settings.interrupts):
        delay = random.uniform(0, first_seconds[name, "default"])
        outcomes[run(_INTERRUPT, "default", name, delay)] += 1
    print(f"interrupts: {dict(outcomes)}")


if __name__ == "__main__":
    main()
