"""Calls on meshes of CPU devices: JAX_PLATFORMS=cpu python -m benchmarks.suites.sharding PART

costs:   bytes communicated and memory per device along a sharded axis, from the compiled programs
batches: a sharded batch on an auto mesh, raced against a hand-written shard_map
random:  random calls with random shardings, checked and raced against the portable path
"""

import argparse
import secrets
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jaxcompact
from benchmarks.harness.race import OURS, Case, jitted, race
from devtools.hlo import collectives, peak_bytes
from devtools.random_shardings import NAMES, draw_call
from devtools.sharded_calls import BATCHED_CALLS, CALLS, batch_of, compile_call, sharded_over
from devtools.tables import table
from jaxcompact._core.options import Options


def costs(length, size):
    rows = []
    for name in CALLS:
        for devices in 2, 4, 8:
            pair = [compile_call(name, m, devices, length, size) for m in (jaxcompact, jnp)]
            sent = [f"{sum(collectives(compiled)):,}" for compiled in pair]
            rows.append([name, str(devices), *sent, *(f"{peak_bytes(c) / 1e6:.0f}" for c in pair)])
    return table(["call", "devices", "bytes in collectives", "jnp", "peak MB", "jnp"], rows)


def batches(shapes=((512, 8192), (16, 262_144), (32_768, 128)), rounds=15):
    """Our time over the shard_map's, on two devices."""
    sharding, rows = sharded_over(2, AxisType.Auto), []
    for name, fn in BATCHED_CALLS.items():
        by_hand = jax.shard_map(fn, mesh=sharding.mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
        ratios, sent = [], 0
        for shape in shapes:
            args = jax.device_put(batch_of(*shape), sharding)
            contenders = {OURS: jitted(fn, *args), "shard_map": jitted(by_hand, *args)}
            expected = jax.device_get(contenders["shard_map"].call())
            times = race(Case(name, "", expected, contenders, _are_close), rounds)["wall_ms"]
            ratios.append(f"{times[OURS] / times['shard_map']:.2f}")
            sent += sum(collectives(jax.jit(fn).lower(*args).compile()))
        rows.append([name, *ratios, str(sent)])
    return table(["call", *(f"{b:,} x {n:,}" for b, n in shapes), "bytes in collectives"], rows)


def _are_close(found, expected):
    return np.allclose(found, expected, rtol=1e-4)


def random_calls(seed, cases, only=None, rounds=7):
    """Prints each call's speed over the portable path's, and returns a summary."""
    speedups = []
    for number in only or range(cases):
        rng = np.random.default_rng([seed, number])
        call = draw_call(rng, NAMES[number % len(NAMES)], elements=10 ** rng.uniform(3.5, 5.5))
        leaves = lambda *args, call=call: jax.tree.leaves(call.fn(*args))
        contenders = {
            OURS: jitted(leaves, *call.args),
            "portable": jitted(leaves, *call.args, options=Options(candidates=())),
        }
        times = race(Case("", call.label, call.in_numpy(), contenders), rounds)["wall_ms"]
        speedups.append(times["portable"] / times[OURS])
        print(f"{number}: {speedups[-1]:.2f}x, {times[OURS]:.2f} ms, {call.label}", flush=True)
    return (
        f"Seed {seed}: all {len(speedups)} are right. The geometric mean is "
        f"{statistics.geometric_mean(speedups):.2f}x, and the least {min(speedups):.2f}x. "
        f"{sum(speedup < 0.8 for speedup in speedups)} are under 0.8x."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=["costs", "batches", "random"])
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10_000))
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of random cases")
    settings = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    parts = {
        "costs": lambda: costs(length=1 << 26, size=1 << 20),
        "batches": batches,
        "random": lambda: random_calls(settings.seed, settings.cases, settings.only),
    }
    print(parts[settings.part]())
