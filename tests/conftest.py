"""The fixtures that run a test on each backend."""

import contextlib
import functools

import jax
import pytest

import jaxcompact
from jaxcompact._backends.cpu import native
from jaxcompact._backends.simd import loading
from jaxcompact._core import jax_compat
from tests.support import backends, tiers


def pytest_report_header():
    where = "on the GPU" if backends.has_gpu() else backends.no_kernels() or "in the emulator"
    return f"jax {jax.__version__}; Pallas kernels: {where}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := backends.no_kernels()):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    runs_kernels = item.get_closest_marker("gpu") or item.get_closest_marker("simd")
    if item.config.getoption("--require-kernels") and runs_kernels and report.skipped:
        report.outcome, report.longrepr = "failed", f"A kernel test was skipped: {report.longrepr}"
    return report


@pytest.fixture(params=tiers.each_backend())
def build(request):
    """`build(fn, *args)` compiles `fn` for one backend. The result takes and gives NumPy arrays."""
    return request.param


@pytest.fixture(
    params=[
        "auto",
        pytest.param("portable", marks=pytest.mark.portable),
        pytest.param("simd", marks=pytest.mark.simd),
    ]
)
def live_backend(request):
    """Runs the test on each backend that the default device can execute, eager calls included."""
    with backends.forcing(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def without_simd_if_marked_cpu(request):
    """Other tests take the defaults, and so the vector kernels on inputs that are large enough."""
    is_marked = request.node.get_closest_marker("cpu")
    with jaxcompact.options(simd=False) if is_marked else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def compiling_quickly_if_slow(request):
    """Most of a test's time goes to compiling. The default tier covers LLVM's optimisations."""
    marks = {mark.name for mark in request.node.iter_markers()}
    is_quick = "slow" in marks and marks.isdisjoint({"optimised", "gpu"}) and not backends.has_gpu()
    jax.config.update("jax_disable_most_optimizations", is_quick)


@pytest.fixture
def on_the_cpu():
    """For a test whose expectations would not hold where the default device is a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def checking_leaks():
    with jax.checking_leaks():
        yield


@pytest.fixture
def untested_jax(monkeypatch):
    """Makes the installed JAX newer than the newest that the CPU's loops were tested on."""

    def forget():
        jax.clear_caches()
        native.why_loops_are_slow.cache_clear()
        native.why_xla_cannot_tell.cache_clear()

    monkeypatch.setattr(jax_compat, "NEWEST_TESTED_JAX", (0, 1))
    forget()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    forget()


@pytest.fixture
def native_loops(monkeypatch):
    """For a test of which loop a CPU takes. It keeps the loops on the JAX where they are slow."""

    def forget():
        jax.clear_caches()
        native.why_loops_are_slow.cache_clear()

    if not jax_compat.NATIVE_STORES_COPY:
        yield
        return
    monkeypatch.setattr(jax_compat, "NATIVE_STORES_COPY", False)
    forget()
    yield
    forget()


@pytest.fixture
def no_native_loops(untested_jax, monkeypatch):
    """Makes the probe find that XLA interprets the loops."""
    monkeypatch.setattr(native, "compiles_natively", lambda *_: False)
    with pytest.warns(RuntimeWarning, match="XLA interprets loops"):
        native.why_loops_are_slow()


@pytest.fixture
def a_new_process():
    """What a process has built, and whether it could load the vector kernels, is forgotten."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_load", functools.cache(loading._load.__wrapped__))
        patch.setattr(loading, "has_run_on_this_system", lambda: True)
        loading.warn_once.cache_clear()
        jax.clear_caches()
        with jax.default_device(jax.devices("cpu")[0]):
            yield
    jax.clear_caches()


@pytest.fixture
def emulate():
    """The class that compiles and emulates a program."""
    if backends.has_gpu():  # Mosaic GPU would not dump a kernel that has already run.
        pytest.skip("this process uses a real GPU; set JAX_PLATFORMS=cpu to emulate")
    return backends.build_gpu
