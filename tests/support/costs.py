"""What each kernel costs on sm_90, by the assembler's and the emulator's counts. No timings.

JAX_PLATFORMS=cpu python -m tests.support.costs  (the test and emulator extras)
"""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxcompact
from devtools.tables import table
from devtools.tunings import SWEEP, tuned
from jaxcompact._core.options import Options, current_options
from tests.support import variants
from tests.support.emulator import sass
from tests.support.emulator.program import EmulatedProgram
from tests.support.scan_reference import compose

LENGTH, SCAN_LENGTH = 1 << 20, 1 << 18


class Workload(NamedTuple):
    call: Callable
    args: tuple
    algorithm: str = "auto"


def _uniform(shape):
    return np.random.default_rng(0).random(shape, np.float32)


def indices(selectivity, algorithm="auto", shape=(LENGTH,), predicate=False):
    x = _uniform(shape)
    size = int((x < selectivity).sum(-1).max())
    test = [lambda v: v < selectivity] if predicate else []
    find = functools.partial(jaxcompact.findall, *test, size=size)
    call = jax.vmap(find) if len(shape) > 1 else find
    return Workload(call, (x if predicate else x < selectivity,), algorithm)


def values(selectivity, algorithm="auto"):
    x = _uniform(LENGTH // 2)
    call = functools.partial(jaxcompact.compress, size=int((x < selectivity).sum()))
    return Workload(call, (x < selectivity, x), algorithm)


def values_and_indices(selectivity):
    call, args, _ = values(selectivity)
    return Workload(functools.partial(jaxcompact.compact, **call.keywords), args)


def expansion(selectivity):
    x = _uniform(LENGTH // 2)
    return Workload(jaxcompact.expand, (x < selectivity, x[x < selectivity]))


def scan(shape, algorithm="auto", dtype=np.int32):
    x = (100 * _uniform(shape)).astype(dtype)
    return Workload(functools.partial(jaxcompact.cumsum, axis=1), (x,), algorithm)


def grouping(num_groups):
    keys = (num_groups * _uniform(SCAN_LENGTH)).astype(np.int32)
    return Workload(lambda keys: jaxcompact.group_by(keys, num_groups=num_groups).indices, (keys,))


def partition():
    mask = _uniform(LENGTH // 2) < 0.5
    return Workload(lambda mask: jaxcompact.group_by(mask, num_groups=2).indices, (mask,))


def segment_sums(mean_length):
    x, rng = _uniform(SCAN_LENGTH), np.random.default_rng(0)
    offsets = np.sort(rng.integers(0, x.size, x.size // mean_length + 1, np.int32))
    add_up = functools.partial(jaxcompact.segment_reduce, jax.numpy.add, init=0)
    return Workload(add_up, (x, offsets))


def tested_values(algorithm):
    x = _uniform(LENGTH // 2)
    keep = functools.partial(jaxcompact.compact, lambda v: v < 0.5, size=int((x < 0.5).sum()))
    return Workload(lambda x: keep(x).values, (x,), algorithm)


WORKLOADS = {
    **{
        f"{name}, {algorithm}, {selectivity}": functools.partial(make, selectivity, algorithm)
        for name, make in {
            "mask": indices,
            "predicate": functools.partial(indices, predicate=True),
            "values": values,
        }.items()
        for algorithm in ("auto", "lookback")
        for selectivity in (0.1, 0.5, 0.9)
    },
    "values and indices, 0.5": functools.partial(values_and_indices, 0.5),
    "compact by a predicate, 3 steps, 0.5": functools.partial(tested_values, "scan_scatter"),
    "compact by a predicate, 0.5": functools.partial(tested_values, "auto"),
    "expand, 0.5": functools.partial(expansion, 0.5),
    "rows of 1,000, 0.5": functools.partial(indices, 0.5, shape=(512, 1000)),
    "rows of 32, 0.5": functools.partial(indices, 0.5, shape=(8192, 32)),
    "scan, 3 passes": functools.partial(scan, (1, SCAN_LENGTH), "scan_scatter"),
    "scan, long row": functools.partial(scan, (1, SCAN_LENGTH), "auto", np.float32),
    "scan, outer axis, 3 passes": functools.partial(scan, (1, 4096, 64), "scan_scatter"),
    "scan, outer axis": functools.partial(scan, (1, 4096, 64), "auto", np.float32),
    "scan, rows of 32": functools.partial(scan, (2048, 32)),
    "scan, rows of 1,024": functools.partial(scan, (64, 1024)),
    "scan, middle axis": functools.partial(scan, (16, 64, 64)),
    **{f"group_by, {n} groups": functools.partial(grouping, n) for n in (4, 64, 256)},
    "partition, 0.5": partition,
    "segment_reduce": functools.partial(segment_sums, 256),
}


def occupancy(kernel):
    """The share of an sm_90 multiprocessor's 2,048 threads that the kernel can fill."""
    registers = -(-kernel.registers // 8) * 8
    by_registers = 4 * (16384 // (32 * registers)) * 32 // kernel.threads  # in four partitions
    by_memory = 228 * 1024 // (kernel.shared_bytes + 1024)
    return min(32, by_registers, by_memory, 2048 // kernel.threads) * kernel.threads / 2048


def measure(name, options=None):
    """The call's totals, and a row for each of its kernels."""
    call, args, algorithm = WORKLOADS[name]()
    with current_options((options or Options())._replace(algorithm=algorithm)):
        program = EmulatedProgram(call, *args)
    result = program(*args, profile=True)
    minimum = sum(x.nbytes for x in jax.tree.leaves((args, result)))
    kernels = [
        {
            "kernel": kernel.name.removeprefix("jaxcompact_"),
            "traffic": counts["sector_bytes"] / minimum,
            "registers": kernel.registers,
            "spilled bytes": kernel.spill_bytes,
            "shared bytes": kernel.shared_bytes,
            "occupancy": occupancy(kernel),
            "loaded": counts["load_bytes"] / minimum,
            "loads in flight": sass.loads_in_flight(sass.machine_code(kernel)),
            "barriers": kernel.ptx.count("bar.sync"),
            "bank conflicts per request": counts["bank_conflicts"]
            / (counts["shared_requests"] or 1),
            "shuffles per element": counts["shuffles"] / args[0].size,
            "instructions per element": 32 * counts["warp_instructions"] / args[0].size,
        }
        for kernel, counts in program.runs
    ]
    # XLA's kernel that zeroes look-back's state is a launch too, and moves bytes.
    traffic = (program.traffic["sector_bytes"] + program.traffic["state_bytes"]) / minimum
    return {"launches": program.compiled.launches, "traffic": traffic}, kernels


def render(names, options=None):
    cell = lambda value: f"{value:.3f}" if isinstance(value, float) else str(value)
    rows = []
    for name in names:
        totals, kernels = measure(name, options)
        for k, kernel in enumerate(kernels):
            first = [name, *map(cell, totals.values())] if k == 0 else [""] * 3
            rows.append([*first, *map(cell, kernel.values())])
    return table(["call", "launches", "total traffic", *kernels[0]], rows)


# The algorithm and the shape that reach each kernel. The scan is along the second axis.
RECURRENCES = {
    "3 passes": ("scan_scatter", (1, 1 << 15)),
    "look-back": ("auto", (1, 1 << 15)),
    "a block per row": ("auto", (8, 1000)),
    "a warp per row": ("auto", (64, 100)),
    "rows in a warp": ("auto", (256, 32)),
    "outer axis": ("auto", (1, 512, 64)),
}


def recurrence_instructions(form):
    """Executed for each element, by the plain operator and by `linear_recurrence`."""
    algorithm, shape = RECURRENCES[form]
    decay, drive = 1 - _uniform((2, *shape))

    def count(scan):
        with jaxcompact.options("pallas", algorithm):
            program = EmulatedProgram(scan, decay, drive)
        program(decay, drive, profile=True)
        return 32 * program.traffic["warp_instructions"] / drive.size

    plain = lambda *pair: jaxcompact.associative_scan(compose, pair, axis=1)[1]
    return count(plain), count(functools.partial(jaxcompact.linear_recurrence, axis=1))


def render_recurrences():
    rows = [[form, *(f"{x:.0f}" for x in recurrence_instructions(form))] for form in RECURRENCES]
    return table(["form", "plain operator", "linear_recurrence"], rows)


def footprint(call, form):
    """The worst of each figure among a variant's kernels."""
    kernels = variants.kernels(call, form)
    return {
        "registers": max(kernel.registers for kernel in kernels),
        "spilled bytes": max(kernel.spill_bytes for kernel in kernels),
        "shared bytes": max(kernel.shared_bytes for kernel in kernels),
        "occupancy": min(map(occupancy, kernels)),
    }


def render_variants(chosen):
    figures = {variant: footprint(*variant) for variant in chosen}
    rows = [[*variant, *(f"{x:g}" for x in row.values())] for variant, row in figures.items()]
    return table(["call", "form", *figures[chosen[0]]], rows)


def main():
    parser = argparse.ArgumentParser("python -m tests.support.costs", description=__doc__)
    parser.add_argument("--only", default="", help="calls whose names contain this")
    parser.add_argument("--sweep", action="store_true", help="compare tunings instead")
    parser.add_argument("--variants", action="store_true", help="compile every variant instead")
    parser.add_argument("--recurrences", action="store_true", help="count their instructions")
    settings = parser.parse_args()
    if settings.recurrences:
        print(render_recurrences())
    elif settings.variants:
        if not (chosen := [v for v in variants.VARIANTS if settings.only in ", ".join(v)]):
            parser.error("--only matches no variant")
        print(render_variants(chosen))
    elif settings.sweep:
        for knob, (workload, candidates) in SWEEP.items():
            for value in candidates:
                print(f"\n{knob} = {value}\n\n{render([workload], tuned(knob, value))}", flush=True)
    elif names := [name for name in WORKLOADS if settings.only in name]:
        print(render(names))
    else:
        parser.error(f"--only must be part of one of: {'; '.join(WORKLOADS)}")


if __name__ == "__main__":
    main()
