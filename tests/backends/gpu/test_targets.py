"""Each GPU generation gets a path that works. Each needs a process of its own."""

import json
import sys
import types

import jax
import pytest

from devtools.processes import python
from jaxcompact._backends.gpu import support
from jaxcompact._core import jax_compat
from jaxcompact._core.jax_compat import has_untested_pallas
from jaxcompact._selfcheck.operations import checks

OLD_JAX = jax.__version_info__ < (0, 11, 2)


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
    if OLD_JAX and sm < 90:
        assert report["auto"] == ["portable"]
        assert "needs sm_90 before JAX 0.11.2" in report["refused"]
    else:
        assert report["auto"] == ["gpu"]
        assert_kernels_work(report)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_t4_takes_the_kernels_once_they_have_passed_their_check():
    report = report_for(75)
    assert report["unchecked"] == ["portable"]
    assert report["auto"] == ["portable" if OLD_JAX or has_untested_pallas() else "gpu"]
    if OLD_JAX:
        assert "needs sm_90 before JAX 0.11.2" in report["refused"]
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
@pytest.mark.skipif(OLD_JAX, reason="Mosaic GPU needs sm_90")
def test_the_kernels_serve_the_whole_self_check_on_a_t4():
    assert python("-c", CHECKS_ON_A_T4, JAX_PLATFORMS="cpu").split() == ["right"] * len(checks())


@pytest.mark.parametrize(
    "default, others, reason",
    [
        ("7.0", ["7.0"], "this GPU is sm_70"),
        ("13.0", ["13.0"], "this GPU is sm_130"),
        ("9.0", ["9.0", "8.0"], "not all of one GPU generation"),
        (None, ["8.0"], "not all of one GPU generation"),
    ],
)
def test_devices_that_kernels_cannot_be_forced_onto(monkeypatch, default, others, reason):
    device = lambda capability: types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(support, "get_default_device", lambda: device(default))
    assert reason in support.check_devices(list(map(device, others)), insisted=True).reason


def test_on_an_untested_jax_a_t4_gets_the_kernels_only_on_request(monkeypatch):
    t4 = types.SimpleNamespace(compute_capability="7.5")
    monkeypatch.setattr(support, "get_default_device", lambda: t4)
    monkeypatch.setattr(support, "device_to_check", lambda _: t4)
    monkeypatch.setattr(jax, "__version_info__", jax_compat.NEWEST_TESTED_WITH_PALLAS)
    assert support.check_devices([t4], insisted=False) is None
    monkeypatch.setattr(jax, "__version_info__", (9, 9, 9))
    assert "sm_75" in support.check_devices([t4], insisted=False).reason
    assert support.check_devices([t4], insisted=True) is None


def test_old_jax_without_absl_gets_no_kernels(monkeypatch):
    hopper = types.SimpleNamespace(compute_capability="9.0")
    monkeypatch.setattr(support, "get_default_device", lambda: hopper)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    monkeypatch.setitem(sys.modules, "absl", None)
    assert "pip install absl-py" in support.check_devices([hopper], insisted=False).advice


@pytest.mark.parametrize("last_id, served", [(7, True), (8, False)])
def test_a_local_device_id_that_mosaic_aborts_on_gets_no_kernels(monkeypatch, last_id, served):
    ids = 0, last_id, None  # A device of another process has none.
    devices = [types.SimpleNamespace(compute_capability="9.0", local_hardware_id=k) for k in ids]
    monkeypatch.setattr(support, "get_default_device", lambda: devices[0])
    refusal = support.check_devices(devices, insisted=False)
    assert refusal is None if served else isinstance(refusal, support.Hazard)
