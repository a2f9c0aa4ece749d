"""JAX's settings for every test, the benchmarks' included."""

import gc
import os
import shutil
import sys

import pytest

# Without a driver, an installed CUDA plugin would log an error at start-up.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.pop("JAXCOMPACT_SIMD", None)  # The tests choose the backend themselves.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

jax.config.update("jax_num_cpu_devices", 8)
# What passes under the strictest settings passes under the default ones.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--require-kernels", action="store_true", help="fail skipped kernel tests")


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("it needs Linux, for /proc, glibc or the scheduler's calls")
    if item.get_closest_marker("posix") and sys.platform == "win32":
        pytest.skip("it needs a POSIX system, for its signals, locks, mprotect or shell")


def pytest_collection_finish():
    """Tracing makes many small objects. Collecting them less often saves several percent."""
    gc.freeze()
    gc.set_threshold(100_000)
