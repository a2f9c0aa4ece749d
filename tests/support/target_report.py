"""Compiles the public calls for one GPU generation, and prints what came of it as JSON.

JAX_PLATFORMS=cpu python -m tests.support.target_report 89
"""

import functools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from tests.support.choices import backends_of
from tests.support.emulator import compiler
from tests.support.emulator.program import EmulatedProgram
from tests.support.first_use import checking_in_the_emulator
from tests.support.grouping_reference import grouped, random_keys
from tests.support.reference import flat_indices, random_mask
from tests.support.scan_reference import compose, odd_maps, serial_scan


@jax.vmap
def round_trip(mask, x):
    kept = jaxcompact.compact(mask, x, size=mask.size)
    return kept.indices, jaxcompact.expand(mask, kept.values)


def find_below_half(x):
    return jaxcompact.findall(lambda v: v < 0.5, x, size=x.size)


def scan_maps(maps, axis):
    return jaxcompact.associative_scan(compose, maps, axis=axis)


def check_kernels(sm):
    """Emulates long and short rows of values, a predicate by both algorithms, scans and groups."""
    kernels, correct = [], True
    for shape, dtype in ((2, 9003), np.float32), ((21, 1001), np.float64):
        masks, x = random_mask(shape, 0.5), np.random.default_rng(1).random(shape, dtype)
        with jax.enable_x64(dtype == np.float64):
            program = EmulatedProgram(round_trip, masks, x, sm=sm)
            expected = flat_indices(masks, shape[1], shape[1]), x * masks
            correct &= all(map(np.array_equal, program(masks, x), expected))
        kernels += program.compiled.kernels
    x = np.random.default_rng(2).random(20_003, np.float32)
    for algorithm in "scan_scatter", "lookback":
        with jaxcompact.options(backend="pallas", algorithm=algorithm):
            program = EmulatedProgram(find_below_half, x, sm=sm)
        correct &= np.array_equal(program(x), flat_indices(x < 0.5, x.size))
        kernels += program.compiled.kernels
    for shape, axis in ((9, 20), 1), ((5, 200), 1), ((4000,), 0), ((9001,), 0), ((70, 9), 0):
        maps = odd_maps(shape)
        program = EmulatedProgram(functools.partial(scan_maps, axis=axis), maps, sm=sm)
        correct &= all(map(np.array_equal, program(maps), serial_scan(compose, maps, axis)))
        kernels += program.compiled.kernels
    keys, group = random_keys(9003, 70), functools.partial(jaxcompact.group_by, num_groups=70)
    program = EmulatedProgram(group, keys, sm=sm)
    correct &= jax.tree.all(jax.tree.map(np.array_equal, program(keys), grouped(keys, None, 70)))
    kernels += program.compiled.kernels
    described = [
        {"name": k.name, "registers": k.registers, "spills": k.spill_bytes} for k in kernels
    ]
    return {"kernels": described, "correct": correct}


def scratch_bytes(sm, nonzero, n=1 << 24):
    mask = jax.ShapeDtypeStruct((n,), bool)
    compiled = compiler.compile_for(sm, lambda mask: nonzero(mask, size=n // 10), mask)
    return compiled.executable.memory_analysis().temp_size_in_bytes


def report(sm):
    with compiler.target(sm) as device:
        mask = compiler.placed_on(device, np.zeros(9003, bool))
        result = {"unchecked": sorted(backends_of(jaxcompact.findall, mask))}
        with checking_in_the_emulator(sm):
            result["auto"] = sorted(backends_of(jaxcompact.findall, mask))
    if "portable" in result["unchecked"]:
        result["scratch"] = {m.__name__: scratch_bytes(sm, m.nonzero) for m in (jaxcompact, jnp)}
    try:
        with jaxcompact.options(backend="pallas"):
            return result | check_kernels(sm)
    except ValueError as error:
        return result | {"refused": str(error)}


if __name__ == "__main__":
    print(json.dumps(report(int(sys.argv[1])), indent=1))
