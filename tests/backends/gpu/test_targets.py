"""Each GPU generation gets a path that works. Each needs a process of its own."""

import json

import jax
import pytest

from devtools.processes import python
from jaxcompact._core.jax_compat import has_untested_pallas
from jaxcompact._selfcheck.operations import checks

TOO_OLD_FOR_AMPERE = jax.__version_info__ < (0, 11, 0)
TOO_OLD_FOR_A_T4 = jax.__version_info__ < (0, 11, 2)


def report_for(sm):
    return json.loads(python("-m", "tests.support.target_report", str(sm), JAX_PLATFORMS="cpu"))


def assert_kernels_work(report):
    assert len({kernel["name"] for kernel in report["kernels"]}) >= 7 and report["correct"]
    assert not any(kernel["spills"] for kernel in report["kernels"])


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("sm", [80, 89, 90, 100, 120])
def test_kernels_are_the_default_and_never_spill(sm):
    report = report_for(sm)
    if TOO_OLD_FOR_AMPERE and sm < 90:
        assert report["auto"] == ["portable"]
        assert "can abort before JAX 0.11.0" in report["refused"]
    else:
        assert report["auto"] == ["gpu"]
        assert_kernels_work(report)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_t4_takes_the_kernels_once_they_have_passed_their_check():
    report = report_for(75)
    assert report["unchecked"] == ["portable"]
    assert report["auto"] == ["portable" if TOO_OLD_FOR_A_T4 or has_untested_pallas() else "gpu"]
    if TOO_OLD_FOR_A_T4:
        assert "can abort before JAX 0.11.2" in report["refused"]
    else:
        assert_kernels_work(report)
    if jax.__version_info__ >= (0, 12):  # Older jnp.nonzero needs less scratch.
        assert report["scratch"]["jaxcompact"] <= report["scratch"]["jax.numpy"] / 4


CHECKS_ON_A_T4 = """
import jax, numpy as np, jaxcompact
from jaxcompact._selfcheck.operations import checks
from tests.support.emulator.program import EmulatedProgram
for _, run, arguments, expected, tolerance in checks():
    with jaxcompact.options(backend="pallas"):
        found = EmulatedProgram(run, *arguments, sm=75)(*arguments)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance)
    print("right")
"""


@pytest.mark.gpu
@pytest.mark.sweep
@pytest.mark.skipif(TOO_OLD_FOR_A_T4, reason="a T4 needs JAX 0.11.2")
def test_the_kernels_serve_the_whole_self_check_on_a_t4():
    assert python("-c", CHECKS_ON_A_T4, JAX_PLATFORMS="cpu").split() == ["right"] * len(checks())
