"""The kernels load when a call needs them, from plain descriptions, and are shared."""

import ctypes
import functools
import json
import pickle
import signal
import sys
import threading

import jax
import jax.numpy as jnp
import llvmlite
import numpy as np
import pytest

import jaxcompact
from devtools.processes import python
from jaxcompact._backends.simd import loading
from jaxcompact._backends.simd.descriptions import describe, read_description
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.scans.staging import StageBlock
from jaxcompact._core.options import Options, current_options
from tests.support.choices import backends_of, misses_of
from tests.support.reference import assert_same, flat_indices, random_mask
from tests.support.simd.catalogue import KERNELS

pytestmark = [pytest.mark.simd, pytest.mark.usefixtures("on_the_cpu")]

MASK = random_mask(20_011, 0.5)
find = functools.partial(jaxcompact.findall, size=9000)


def _break_the_library(patch):
    def fail(*_):
        raise OSError("no shared object")

    patch.setattr(Compiler, "__init__", fail)


FAULTS = {
    "missing": (lambda patch: patch.setitem(sys.modules, "llvmlite", None), "did not load"),
    "old": (lambda patch: patch.setattr(llvmlite, "__version__", "0.43.0"), "this is 0.43.0"),
    "broken": (_break_the_library, "no shared object"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.usefixtures("native_loops")
def test_without_a_usable_llvmlite_xla_serves_silently(a_new_process, monkeypatch, capfd, fault):
    plant, cause = FAULTS[fault]
    plant(monkeypatch)
    assert_same(find(MASK), flat_indices(MASK, 9000))
    assert backends_of(find, MASK) == {"cpu"} and capfd.readouterr() == ("", "")
    assert cause in misses_of(find, MASK) and '".[simd]"' in jaxcompact.explain(find, MASK)
    names_the_extra = pytest.raises(ImportError, match=rf'{cause}.*pip install "\.\[simd\]"')
    with names_the_extra:
        jaxcompact.options(simd=True)
    with names_the_extra, current_options(Options(simd=True)):  # as the variable does
        jaxcompact.explain(find, MASK)


@pytest.mark.usefixtures("native_loops")
def test_on_another_system_they_wait_to_be_asked_for(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "but x86-64 Linux" in misses_of(find, MASK) and backends_of(find, MASK) == {"cpu"}
    monkeypatch.undo()
    monkeypatch.setattr(loading, "has_run_on_this_system", lambda: False)
    with jaxcompact.options(simd=True):
        assert backends_of(find, MASK) == {"simd"}


@pytest.mark.usefixtures("native_loops")
def test_explain_says_that_they_are_off_only_where_they_would_serve():
    with jaxcompact.options(simd=False):
        assert "kernels are off" in misses_of(find, MASK)
        assert "JAXCOMPACT_SIMD=1" in jaxcompact.explain(find, MASK)
        assert not misses_of(jaxcompact.findall, MASK[:99], size=9)
    with jaxcompact.options(backend="xla"):
        assert not misses_of(find, MASK)


def test_small_calls_load_nothing(monkeypatch):
    monkeypatch.delattr(loading, "_library")
    x = np.arange(101, dtype=np.float32)
    assert jaxcompact.compact(x < 3, x, size=5).count == 3
    assert jax.jit(lambda x: jaxcompact.compact(x < 3, x, size=5).count)(x) == 3
    assert jaxcompact.nonzero(x)[0].size == 100 and jaxcompact.cumsum(x)[-1] == x.sum()


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.complex64, marks=pytest.mark.slow)])
def test_operators_that_differ_in_a_constant_share_their_kernels(monkeypatch, dtype):
    x, offsets = np.ones(9000, dtype), np.int32([0, 3, 9000])

    def check(constant):
        fn = lambda a, b: a + b + constant
        reduce = lambda x: jaxcompact.segment_reduce(fn, x, offsets, init=0)
        scan = functools.partial(jaxcompact.associative_scan, fn)
        assert backends_of(scan, x) == backends_of(reduce, x) == {"simd"}
        assert_same(scan(x), dtype(x.cumsum() + constant * np.arange(x.size)))
        assert_same(reduce(x), dtype(np.diff(offsets) * (1 + constant)))

    with jaxcompact.options(simd=True):
        check(2.5 if dtype == np.float32 else 2.5 + 4j)
        monkeypatch.delattr(Compiler, "load")
        check(-7.0 if dtype == np.float32 else -7 + 3j)


@pytest.mark.slow
@pytest.mark.linux
def test_a_kernel_keeps_little_memory():
    code = """import os
from jaxcompact._backends.simd.scans.staging import StageBlock
from jaxcompact._backends.simd.loading import library_with
def resident_after(widths):
    library_with([StageBlock(width, 16, True, True) for width in widths], None)
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
before = resident_after(range(9, 30))
print((resident_after(range(30, 130)) - before) // 100)"""
    assert int(python("-c", code, JAX_PLATFORMS="cpu")) < 300_000


@pytest.mark.posix
def test_ctrl_c_during_a_build_is_raised_and_the_next_call_is_right(a_new_process, monkeypatch):
    load, interrupted = Compiler.load, threading.Event()

    def interrupt_and_load(*args):
        monkeypatch.setattr(Compiler, "load", load)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert interrupted.wait(60)
        return load(*args)

    monkeypatch.setattr(Compiler, "load", interrupt_and_load)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
    with pytest.raises(KeyboardInterrupt):
        find(MASK)
    interrupted.set()
    assert backends_of(find, MASK) == {"simd"}
    assert_same(find(MASK), flat_indices(MASK, 9000))


def test_xla_is_given_one_native_handler(a_new_process, monkeypatch):
    registered = []
    monkeypatch.setattr(jax.ffi, "pycapsule", lambda f: ctypes.cast(f, ctypes.c_void_p).value)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda _, f, **__: registered.append(f))
    loaded = []
    load = lambda *args, load=Compiler.load: loaded.extend(found := load(*args)) or found
    monkeypatch.setattr(Compiler, "load", load)
    assert loading.why_kernels_cannot_load(None) is None and registered == loaded[:1]


def test_a_description_reads_back():
    for kernel in *KERNELS, StageBlock(36, 8, False, True):
        assert read_description(describe(kernel)) == kernel


def _with_step(step):
    return json.dumps(["TileCountKernel", ["int32", [["float32"], [step], [1]]]])


@pytest.mark.parametrize(
    "text",
    [
        '["os.system", "true"]',
        '["StageBlock", [1e9, 16, true, true]]',
        '["StageBlock", [1000000000, 16, true, true]]',
        '["StageBlock", [4, 17, true, true]]',
        '["StageBlock", [4, 16, true]]',
        '["StageBlock", [4, 16, 1, true]]',
        '["ExpandKernel", [[3, null], "int32"]]',
        _with_step(["sort", "bool", [0], 2, ""]),
        _with_step(["is_finite", "object", [0], 2, ""]),
        _with_step(["is_finite", "bool", [-1], 2, ""]),
    ],
)
def test_any_other_description_is_refused(text):
    assert read_description(_with_step(["is_finite", "bool", [0], 2, ""])).test.names
    with pytest.raises((KeyError, TypeError, ValueError)):
        read_description(text)


def test_a_program_with_a_pickle_for_a_description_runs_none_of_it(tmp_path, capfd):
    class Touch:
        __reduce__ = lambda _: (open, (str(tmp_path / "touched"), "w"))

    name = loading.library_with([KERNELS[0]], None).name
    call = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((1,), np.int32))
    kernels = np.frombuffer(pickle.dumps(Touch(), protocol=0), np.uint8)
    unknown_kernel = np.int64([1, 1, 1, 0, 12345, 0, 0])
    with pytest.raises(Exception, match="could not build"):
        call(jnp.zeros(1), kernels=kernels, records=unknown_kernel).block_until_ready()
    assert not list(tmp_path.iterdir()) and "JSONDecodeError" in capfd.readouterr().err
