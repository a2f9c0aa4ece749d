"""Which GPUs get the kernels on which JAX, and the warning where the user can mend a miss."""

import importlib.machinery
import sys
import types
import warnings

import jax
import numpy as np
import pytest

import jaxcompact
from jaxcompact._backends.gpu import GpuBackend, support
from jaxcompact._compaction.tile_count import Flags, TileCount
from jaxcompact._core import jax_compat
from jaxcompact._core.jax_compat import NEWEST_TESTED_WITH_PALLAS, dotted
from jaxcompact._core.plans import Hazard, Switches
from tests.support.choices import backends_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.first_use import unchecked

UNTESTED = (9, 9, 9)
TESTED_VERSIONS = f">=0.11.2,<={dotted(NEWEST_TESTED_WITH_PALLAS)}"


def gpu(capability, local_id=0):
    return types.SimpleNamespace(compute_capability=capability, local_hardware_id=local_id)


def installed_module(name):
    return types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec(name, None))


@pytest.fixture
def machine(monkeypatch):
    """`machine(capabilities, JAX's version)` pretends to have those, and returns the devices."""

    def describe(capabilities, version, absl=True, cuda13=False, python_3_11=False, check=True):
        devices = [gpu(capability, k) for k, capability in enumerate(capabilities.split())]
        monkeypatch.setattr(jax, "__version_info__", version)
        monkeypatch.setattr(jax_compat, "get_default_device", lambda: devices[0])
        monkeypatch.setattr(jax_compat, "python_is_too_old_for_jax_0_11", lambda: python_3_11)
        monkeypatch.setattr(support, "device_to_check", lambda _: devices[0] if check else None)
        for name, is_there in ("absl", absl), ("jax_cuda13_plugin", cuda13):
            monkeypatch.setitem(sys.modules, name, installed_module(name) if is_there else None)
        return devices

    with unchecked():
        yield describe


@pytest.mark.parametrize(
    "version, served",
    [
        ((0, 10, 2), "9.0 12.0"),
        ((0, 11, 0), "8.0 8.9 9.0 12.0"),
        ((0, 11, 1), "8.0 8.9 9.0 12.0"),
        ((0, 11, 2), "7.5 8.0 8.9 9.0 12.0"),
        (NEWEST_TESTED_WITH_PALLAS, "7.5 8.0 8.9 9.0 12.0"),
        (UNTESTED, "8.0 8.9 9.0 12.0"),
    ],
)
def test_the_generations_that_each_jax_serves(machine, version, served):
    generations = "7.0", "7.5", "8.0", "8.9", "9.0", "12.0", "13.0"
    is_served = lambda g: support.check_devices(machine(g, version), insisted=False) is None
    assert list(filter(is_served, generations)) == served.split()


@pytest.mark.parametrize(
    "capabilities, version, reason",
    [
        ("7.0", (0, 11, 2), "this GPU is sm_70"),
        ("13.0", (0, 11, 2), "this GPU is sm_130"),
        ("9.0 8.0", (0, 11, 2), "not all of one GPU generation"),
        ("8.0", (0, 10, 2), "can abort before JAX 0.11.0"),
        ("7.5", (0, 11, 1), "can abort before JAX 0.11.2"),
    ],
)
def test_devices_that_kernels_cannot_be_forced_onto(machine, capabilities, version, reason):
    assert reason in support.check_devices(machine(capabilities, version), insisted=True).reason


def test_a_default_device_that_is_no_gpu_gets_no_kernels(machine, monkeypatch):
    devices = machine("8.0", (0, 11, 2))
    monkeypatch.setattr(jax_compat, "get_default_device", object)
    assert "not all of one GPU generation" in support.check_devices(devices, insisted=True).reason


def test_on_an_untested_jax_a_t4_gets_the_kernels_only_on_request(machine):
    t4 = machine("7.5", UNTESTED)
    assert "sm_75" in support.check_devices(t4, insisted=False).reason
    assert support.check_devices(t4, insisted=True) is None


def test_old_jax_without_absl_gets_no_kernels(machine):
    assert support.check_devices(machine("9.0", (0, 10, 2), absl=False), insisted=True)
    assert not support.check_devices(machine("9.0", (0, 11, 0), absl=False), insisted=True)


@pytest.mark.parametrize("last_id, served", [(7, True), (8, False)])
def test_a_local_device_id_that_mosaic_aborts_on_gets_no_kernels(machine, last_id, served):
    devices = [*machine("9.0", (0, 11, 2)), gpu("9.0", last_id), gpu("9.0", None)]
    refusal = support.check_devices(devices, insisted=False)  # Another process's device has no id.
    assert refusal is None if served else isinstance(refusal, Hazard)


def warnings_of(call):
    """The texts of the warnings from two calls."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(), call()
    return [str(w.message) for w in caught if w.category is RuntimeWarning]


def warnings_on(devices, backend="auto"):
    call = TileCount(Flags(jax.ShapeDtypeStruct((9003,), bool)), np.dtype(np.int32))
    return warnings_of(lambda: GpuBackend().plan_on(devices, call, Switches(backend, None)))


@pytest.mark.parametrize(
    "capabilities, version, setting, fix",
    [
        ("7.5", (0, 11, 1), {"cuda13": True}, f'Run pip install "jax[cuda13]{TESTED_VERSIONS}".'),
        ("8.0", (0, 10, 2), {}, f'Run pip install "jax[cuda12]{TESTED_VERSIONS}".'),
        ("8.9", (0, 10, 2), {"python_3_11": True}, "Move to Python 3.12"),
        ("7.5", UNTESTED, {}, f'Run pip install "jax[cuda12]{TESTED_VERSIONS}".'),
        ("7.5", (0, 11, 2), {"check": False}, "Use a single process"),
        ("9.0", (0, 10, 2), {"absl": False, "python_3_11": True}, "Run pip install absl-py."),
        ("9.0 7.0", (0, 11, 2), {}, "Name GPUs of one generation"),
        ("9.0 " * 9, (0, 11, 2), {}, "Name at most 8 GPUs"),
    ],
)
def test_a_miss_that_the_user_can_mend_warns_once(machine, capabilities, version, setting, fix):
    (message,) = warnings_on(machine(capabilities, version, **setting))
    assert f"portable path. {fix}" in message


def test_the_advice_is_for_the_python_that_is_running(monkeypatch):
    for version, is_too_old in ((3, 11, 9), True), ((3, 12, 0), False):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "version_info", version)
            advice = support._advice_on_jax()
        assert ("Python 3.12" in advice) == is_too_old


@pytest.mark.parametrize("capabilities", ["7.0", "13.0", "6.1 7.0"])
def test_a_gpu_that_no_jax_would_serve_is_not_warned_of(machine, capabilities):
    assert warnings_on(machine(capabilities, (0, 10, 2), absl=False)) == []


def test_lowering_for_a_gpu_where_there_is_none_does_not_warn():
    assert warnings_on(jax.devices("cpu")) == []


def test_insisting_on_the_kernels_warns_only_where_it_raises_no_error(machine):
    assert warnings_on(machine("8.0", (0, 10, 2)), "pallas") == []
    assert len(warnings_on(machine("9.0 " * 9, (0, 11, 2)), "pallas")) == 1


@pytest.mark.gpu
def test_a_public_call_warns_only_if_it_would_have_had_a_kernel(emulate, monkeypatch):
    monkeypatch.setattr(jax_compat, "mosaic_gpu_needs_absl", lambda: True)
    monkeypatch.setitem(sys.modules, "absl", None)
    with unchecked(), compiler.target(SM) as device:
        x = compiler.placed_on(device, np.zeros(9003, np.int32))
        with jaxcompact.options(backend="xla"):
            assert warnings_of(lambda: backends_of(jaxcompact.findall, x)) == []
        assert warnings_of(lambda: backends_of(jaxcompact.sort, x)) == []
        (message,) = warnings_of(lambda: backends_of(jaxcompact.findall, x))
        assert "pip install absl-py" in message
        assert backends_of(jaxcompact.cumsum, x) == {"portable"}
