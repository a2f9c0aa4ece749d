"""Calls work where Python starts no thread, as 3.12.1 doesn't once the main thread has ended."""

import contextvars
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from devtools.processes import python
from jaxcompact._core.jax_compat import in_fresh_thread
from jaxcompact._core.options import current_options
from jaxcompact._core.types import under_jit
from tests.support.choices import backends_of
from tests.support.meshes import make_mesh
from tests.support.reference import assert_same

LISTENER = contextvars.ContextVar("listener", default=None)


def refuse_threads(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)


def settings():
    return {
        "traces": under_jit(),
        "mesh": jax.sharding.get_abstract_mesh(),
        "x64": jax.config.jax_enable_x64,
        "device": jax.config.jax_default_device,
        "promotion": jax.config.jax_numpy_dtype_promotion,
        "options": current_options.value,
        "listener": LISTENER.get(),
    }


def test_without_a_thread_the_work_is_still_free_of_the_callers_settings(monkeypatch):
    fresh = in_fresh_thread(settings)
    refuse_threads(monkeypatch)

    def traced(x):
        LISTENER.set("the caller's")
        with jax.default_device(jax.devices("cpu")[1]), jax.numpy_dtype_promotion("standard"):
            own = settings()
            assert all(own[name] != fresh[name] for name in own.keys() - {"promotion"})
            assert in_fresh_thread(settings) == fresh
            assert in_fresh_thread(lambda: int(jnp.arange(3).sum())) == 3
            with pytest.raises(ZeroDivisionError):
                in_fresh_thread(lambda: 1 / 0)
            assert settings() == own
        return x

    with jax.set_mesh(make_mesh(2)), jax.enable_x64(True), jaxcompact.options(backend="xla"):
        mapped = jax.shard_map(traced, in_specs=jax.P(), out_specs=jax.P())
        contextvars.copy_context().run(jax.jit(mapped).trace, np.zeros(2))


@pytest.mark.simd
def test_without_a_thread_the_kernels_are_built(a_new_process, monkeypatch):
    refuse_threads(monkeypatch)
    x = np.ones(20_000, np.int32)
    assert backends_of(jaxcompact.cumsum, x) == {"simd"}
    assert_same(jaxcompact.cumsum(x), x.cumsum(dtype=x.dtype))


LATE_PROGRAM = """
import atexit, pathlib, pickle, sys, threading, warnings
import jax, numpy as np, jaxcompact
from jax.experimental import serialize_executable
from jaxcompact._core import jax_compat

warnings.simplefilter("error", RuntimeWarning)
jax.config.update("jax_num_cpu_devices", 2)
when, saved = sys.argv[1], pathlib.Path(sys.argv[2])
rows = np.random.default_rng(0).integers(-99, 99, (2, 20_000), np.int32)
sums = jax.jit(lambda x: jaxcompact.cumsum(x, axis=1))
check = lambda found: print(np.array_equal(found, rows.cumsum(1)))

def compile_and_run():
    jax_compat.NEWEST_TESTED_JAX = (0, 1)  # so that every probe runs
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
    check(sums(jax.device_put(rows, sharding)))
    with jaxcompact.options(simd=False):
        print(np.array_equal(jaxcompact.flatnonzero(rows), np.flatnonzero(rows)))
    saved.write_bytes(pickle.dumps(serialize_executable.serialize(sums.lower(rows).compile())))

def load_and_run():
    with jaxcompact.options(simd=True):
        parts, devices = pickle.loads(saved.read_bytes()), jax.devices()[:1]
        check(serialize_executable.deserialize_and_load(*parts, execution_devices=devices)(rows))

if when == "in a thread that lives on":
    threading.Thread(target=lambda: (threading.main_thread().join(), compile_and_run())).start()
else:
    atexit.register(compile_and_run if when == "at exit" else load_and_run)
"""


@pytest.mark.slow
@pytest.mark.simd
def test_first_calls_after_the_main_thread_has_ended(tmp_path):
    def run(when):
        return python("-c", LATE_PROGRAM, when, tmp_path / "saved", JAX_PLATFORMS="cpu").split()

    assert run("in a thread that lives on") == run("at exit") == ["True", "True"]
    assert run("from a saved executable, at exit") == ["True"]
