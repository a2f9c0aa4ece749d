"""Kernels that can't be built, or that go wrong on the device, cost speed and not the program."""

import concurrent.futures
import contextlib
import importlib
import sys
import types

import jax
import numpy as np
import pytest

import jaxcompact
from devtools.processes import python
from jaxcompact._backends import pallas
from jaxcompact._compaction.scatter import Scatter
from jaxcompact._core import jax_compat
from jaxcompact._core.plans import Backend, Plan
from tests.support.choices import backends_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM, EmulatedProgram
from tests.support.first_use import checking_in_the_emulator, unchecked
from tests.support.reference import assert_same, flat_indices, random_mask
from tests.support.tiers import quick_first
from tests.support.tpu.interpreter import InterpretedProgram

pytestmark = pytest.mark.filterwarnings("always")
MASK = random_mask(20_000, 0.5)
KERNELS = ["block_scan", "count_and_scatter", "scatter", "tile_count"]


@pytest.fixture
def untried_kernels():
    with unchecked():
        yield


def find(mask):
    return jaxcompact.findall(mask, size=99)


def planted(kernel_name, old, new):
    def edit(kernel):
        is_chosen = kernel.name == f"jaxcompact_{kernel_name}"
        return kernel.ptx.replace(old, new) if is_chosen else kernel.ptx

    return edit


def refusing_to_load(_):
    raise RuntimeError("CUDA_ERROR_UNSUPPORTED_PTX_VERSION\nand a second line")


FAULTS = {
    "a driver that is too old": (refusing_to_load, "UNSUPPORTED_PTX_VERSION)"),
    "wrong flags": (planted("tile_count", "2139062143", "2139062142"), "indices are wrong"),
    "a wrong scan": (planted("block_scan", "shfl.sync.up", "shfl.sync.idx"), "first check"),
    "a wrong scatter": (planted("scatter", "bar.sync", "// bar.sync"), "first check"),
    "a wrong fused kernel": (
        planted("count_and_scatter", "2139062143", "2139062142"),
        "indices are wrong",
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("fault", quick_first(FAULTS, ["wrong flags"]))
def test_a_fault_leaves_the_portable_path_and_one_warning(emulate, fault):
    edit, cause = FAULTS[fault]
    jax.clear_caches()
    with checking_in_the_emulator(edit=edit), pytest.warns(RuntimeWarning) as warned:
        program = EmulatedProgram(lambda mask: (find(mask), jaxcompact.cummax(mask)), MASK)
        with pytest.raises(ValueError, match="failed their first check"):
            emulate(find, MASK)
    assert len(warned) == 1 and cause in str(warned[0].message) and not program.compiled.kernels
    assert_same(program(MASK), (flat_indices(MASK, 99), np.maximum.accumulate(MASK)))


def in_shard_map(mask):
    mesh = jax.sharding.Mesh(compiler.devices(SM), ("i",))
    return jax.shard_map(find, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(mask)


SURROUNDINGS = {
    "jit": (jax.jit(find), contextlib.nullcontext),
    "shard_map": (in_shard_map, contextlib.nullcontext),
    "a transfer guard": (find, lambda: jax.transfer_guard("disallow_explicit")),
    "x64": (find, lambda: jax.enable_x64(True)),
}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", SURROUNDINGS)
def test_sound_kernels_are_checked_once_wherever_the_first_call_is(emulate, name):
    call, context = SURROUNDINGS[name]
    with checking_in_the_emulator() as programs, compiler.target(SM) as device, context():
        for _ in range(2):
            assert backends_of(call, compiler.placed_on(device, MASK)) == {"gpu"}
    (program,) = programs
    assert sorted(program.launched) == [f"jaxcompact_{kernel}" for kernel in KERNELS]


class OnTheCpu(Backend):
    """With this, the check compiles and runs for real."""

    platform = "cpu"

    def plan(self, call):
        return call.portable_plan()


class OffByOne(OnTheCpu):
    def plan(self, call):
        plan, error = super().plan(call), int(isinstance(call, Scatter))
        return Plan(lambda call: [x + error for x in plan.run(call)], plan.form)


def test_callers_in_many_threads_get_one_verdict(untried_kernels):
    with pytest.warns(RuntimeWarning) as warned, concurrent.futures.ThreadPoolExecutor(4) as pool:
        verdicts = set(pool.map(pallas.why_kernels_fail, [OffByOne] * 4))
    assert len(warned) == len(verdicts) == 1 and "indices are wrong" in verdicts.pop().reason


def test_it_runs_on_the_callers_default_device(untried_kernels, monkeypatch):
    seen, last = [], jax.devices("cpu")[-1]

    def compile_and_note(program, masks):
        seen.extend([jax_compat.get_default_device(), masks["scan_scatter"].device])
        return jax.jit(program)

    monkeypatch.setattr(pallas, "_compile", compile_and_note)
    with jax.default_device(last):
        assert pallas.why_kernels_fail(OnTheCpu) is None
    assert seen == [last, last] and last != jax.devices("cpu")[0]


@pytest.mark.parametrize("used, chosen", [([], 0), ([2], 2), ([1, 2], 1), ([0, 2], 0)])
def test_it_avoids_a_device_on_which_the_process_has_nothing(monkeypatch, used, chosen):
    stats = [{"bytes_in_use": 256 * (k in used)} for k in range(3)]
    devices = [types.SimpleNamespace(id=k, memory_stats=stats[k].copy) for k in range(3)]
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices)
    monkeypatch.setattr(jax_compat, "get_default_device", lambda: devices[0])
    assert pallas.device_to_check("cpu").id == chosen


@pytest.mark.parametrize("text", ["RESOURCE_EXHAUSTED: no room", "INTERNAL: out of memory"])
def test_memory_that_runs_out_leaves_no_verdict(untried_kernels, monkeypatch, text):
    def run_out(*_):
        raise jax.errors.JaxRuntimeError(text)

    with monkeypatch.context() as patch, pytest.raises(jax.errors.JaxRuntimeError):
        patch.setattr(pallas, "_compile", run_out)
        pallas.why_kernels_fail(OnTheCpu)
    assert pallas.why_kernels_fail(OnTheCpu) is None


@pytest.mark.slow
def test_settings_for_the_whole_process_do_not_fail_it():
    code = f"""import runpy
tests = runpy.run_path({__file__!r})
print(tests["pallas"].why_kernels_fail(tests["OnTheCpu"]))"""
    strict = {"JAX_TRANSFER_GUARD": "disallow_explicit", "JAX_NUMPY_DTYPE_PROMOTION": "strict"}
    modes = {"JAX_DISABLE_JIT": "1", "JAX_ENABLE_X64": "1", "JAX_DEBUG_NANS": "1"}
    assert python("-c", code, JAX_PLATFORMS="cpu", **strict, **modes) == "None\n"


@pytest.mark.gpu
@pytest.mark.slow
def test_the_real_kernels_pass_where_the_whole_process_checks_for_leaks(emulate):
    """The check runs in its own thread, which `jax.checking_leaks()` would not reach."""
    jax.clear_caches()
    jax.config.update("jax_check_tracer_leaks", True)
    try:
        with checking_in_the_emulator() as programs, compiler.target(SM) as device:
            assert backends_of(find, compiler.placed_on(device, MASK)) == {"gpu"}
    finally:
        jax.config.update("jax_check_tracer_leaks", False)
    assert len(programs) == 1


def test_it_runs_nothing_across_processes_or_without_a_device(untried_kernels, monkeypatch):
    assert pallas.device_to_check("rocm") is None
    monkeypatch.setattr(jax, "process_count", lambda _: 2)
    assert pallas.why_kernels_fail(OffByOne) is None


def lose_the_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxcompact._backends.gpu.compaction.tile_count", None)


def lose_a_function(monkeypatch):
    monkeypatch.delattr("jax.experimental.pallas.mosaic_gpu.inline_mgpu")


def break_the_lowering_of_a_newer_jax(monkeypatch):
    monkeypatch.setattr(jax_compat, "NEWEST_TESTED_WITH_PALLAS", (0, 1))
    monkeypatch.setattr("jaxcompact._backends.gpu.thread.intrinsics.nvvm", None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "move", [lose_the_module, lose_a_function, break_the_lowering_of_a_newer_jax]
)
def test_a_moved_pallas_leaves_the_portable_path_and_one_warning(
    emulate, untried_kernels, monkeypatch, move
):
    importlib.import_module("jaxcompact._backends.gpu.compaction.scatter")
    move(monkeypatch)
    mask = random_mask(20_000 + len(move.__name__), 0.5)
    both = lambda mask: (jaxcompact.findall(mask, size=99), jaxcompact.cummax(mask))
    with pytest.warns(RuntimeWarning, match="portable path") as warned:
        program = EmulatedProgram(both, mask)
    assert len(warned) == 1 and not program.compiled.kernels
    assert_same(program(mask), (flat_indices(mask, 99), np.maximum.accumulate(mask)))
    with pytest.raises(ValueError, match="failed their first check"):
        emulate(both, mask)


def test_a_moved_pallas_on_a_tpu(untried_kernels, monkeypatch):
    monkeypatch.delattr("jax.experimental.pallas.tpu.PrefetchScalarGridSpec")
    with pytest.warns(RuntimeWarning, match="PrefetchScalarGridSpec"):
        assert_same(InterpretedProgram(jaxcompact.findall)(np.array([0, 1])), np.int32([1]))


@pytest.mark.gpu
def test_a_newer_jax_whose_pallas_works_keeps_the_kernels(emulate, untried_kernels, monkeypatch):
    monkeypatch.setattr(jax_compat, "NEWEST_TESTED_WITH_PALLAS", (0, 1))
    with compiler.target(SM) as device:
        mask = compiler.placed_on(device, np.zeros(9, bool))
        assert backends_of(jaxcompact.findall, mask) == {"gpu"}
