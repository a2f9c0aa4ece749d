"""Asserts that the installed jaxcompact gives one GPU generation the kernels by default.

The calls are those that the notebook times. Each is compiled, and then run in the emulator.

python .ci/check_kernels.py 75
"""

import pathlib
import sys
import warnings

import jax
import numpy as np

import jaxcompact

# The clone joins the path only now, so that it supplies the emulator and not the package.
sys.path.append(str(pathlib.Path(__file__).parents[1]))
from tests.support.choices import backends_of
from tests.support.emulator import compiler
from tests.support.emulator.program import EmulatedProgram
from tests.support.first_use import checking_in_the_emulator
from tests.support.reference import flat_indices

warnings.filterwarnings("error", module="jaxcompact")
sm, size = int(sys.argv[1]), 60_000
x = np.random.default_rng(0).integers(0, 100, 100_000, np.int32)
mask = x < 50
rows, kept = mask.reshape(-1, 1000), np.pad(x[mask], (0, size - mask.sum()))


def find(mask):
    return jaxcompact.nonzero(mask, size=mask.size, fill_value=-1)[0]


cases = {
    "nonzero": (find, [mask], flat_indices(mask, mask.size, -1)),
    "nonzero, vmap": (jax.vmap(find), [rows], flat_indices(rows, rows.shape[1], -1)),
    "compress": (lambda mask, x: jaxcompact.compress(mask, x, size=size), [mask, x], kept),
    "cumsum": (jaxcompact.cumsum, [x], np.cumsum(x)),
}
with checking_in_the_emulator(sm), compiler.target(sm) as device:
    for name, (call, arguments, expected) in cases.items():
        assert backends_of(call, *compiler.placed_on(device, arguments)) == {"gpu"}, name
        program = EmulatedProgram(call, *arguments, sm=sm)
        np.testing.assert_array_equal(program(*arguments), expected, name)
        assert program.launched, name
        assert all(f".target sm_{sm}" in kernel.ptx for kernel in program.compiled.kernels), name
        print(f"JAX {jax.__version__}, sm_{sm}: {name} is right, by {', '.join(program.launched)}")
