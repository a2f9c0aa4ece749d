"""Compiles the public calls for one GPU generation, and prints what came of it as JSON.

JAX_PLATFORMS=cpu python -m tests.target_report 89
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from tests.emulator import compiler
from tests.emulator.program import EmulatedProgram
from tests.reference import flat_indices, random_mask


def find_rows(size):
    return jax.vmap(lambda mask: jaxcompact.findall(mask, size=size))


def check_kernels(sm):
    """Emulates long rows with int32 indices and short rows with int64 ones."""
    kernels, correct = [], True
    for shape, size, x64 in ((2, 9003), 5000, False), ((21, 1001), 600, True):
        masks = random_mask(shape, 0.5)
        with jax.enable_x64(x64):
            program = EmulatedProgram(find_rows(size), masks, sm=sm)
            correct &= np.array_equal(program(masks), flat_indices(masks, size))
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
        masks = compiler.placed_on(device, np.zeros((2, 9003), bool))
        result = {"auto": jaxcompact.explain(find_rows(5000), masks)}
    if "portable" in result["auto"]:
        result["scratch"] = {m.__name__: scratch_bytes(sm, m.nonzero) for m in (jaxcompact, jnp)}
    try:
        with jaxcompact.options(backend="pallas"):
            return result | check_kernels(sm)
    except ValueError as error:
        return result | {"refused": str(error)}


if __name__ == "__main__":
    print(json.dumps(report(int(sys.argv[1])), indent=1))
