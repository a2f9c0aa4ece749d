"""LLVM builds every kernel for every processor. An abort can't be caught, so children do that."""

import pytest

from devtools.processes import python
from tests.support.tiers import DEFAULT, SLOW, SWEEP

pytestmark = pytest.mark.simd

# LLVM 22's default pipeline aborts on this for any x86 without AVX-512.
PAIRS_WITH_RESETS = """
import jax, numpy as np, jaxcompact
from tests.support.scan_reference import compose
from tests.support.simd.targets import collecting_kernels, stack_bytes
ones, resets = np.ones(10_000, "int32"), np.zeros(10_000, bool)
scan = lambda ones, resets: jaxcompact.associative_scan(compose, (ones, ones), resets=resets)
with jaxcompact.options(simd=True), collecting_kernels(builds=False) as kernels:
    jax.jit(scan).lower(ones, resets)
print(len([stack_bytes(kernel, "haswell") for kernel in kernels]))
"""


def test_the_manuals_operator_with_resets_builds_for_avx2():
    assert int(python("-c", PAIRS_WITH_RESETS, JAX_PLATFORMS="cpu")) > 0


@pytest.mark.parametrize(
    "seed, calls",
    [
        pytest.param(0, 2, marks=DEFAULT),
        pytest.param(2, 10, marks=SLOW),
        *(pytest.param(seed, 50, marks=SWEEP) for seed in (100, 150)),
    ],
)
def test_random_calls(seed, calls):
    arguments = "--seed", str(seed), "--calls", str(calls)
    log = python("-m", "tests.support.simd.random_builds", *arguments, JAX_PLATFORMS="cpu")
    assert int(log.splitlines()[-1].split()[0]) >= 3 * calls  # A few calls reach no kernel.
