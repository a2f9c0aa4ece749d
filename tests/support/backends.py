"""Builds a function for each backend, so that one suite can test them all."""

import dataclasses
import functools

import jax

from devtools.tunings import SMALL_TASKS, simd_options
from jaxcompact._backends.gpu import support
from jaxcompact._core.options import Options, current_options
from tests.support.emulator import compiler
from tests.support.emulator.program import EmulatedProgram
from tests.support.tpu.interpreter import InterpretedProgram


def has_gpu():
    return jax.default_backend() == "gpu"


@functools.cache
def no_kernels():
    """Why the Pallas kernels can neither run nor be emulated here, or None."""
    if has_gpu():
        refusal = support.check_devices(jax.devices(), insisted=True)
        return refusal and refusal.reason
    missing = compiler.missing_tool()
    return missing and f"no GPU, and the emulator lacks {missing}: pip install '.[emulator]'"


def using_simd(tuning):
    return current_options(simd_options(tuning))


def forcing(backend, algorithm="auto"):
    """Like `jaxcompact.options`, but it also takes "portable", and "simd" alone has those."""
    if backend == "portable":
        return current_options(Options(algorithm=algorithm, candidates=()))
    if backend == "simd":
        return using_simd(SMALL_TASKS)
    return current_options(Options(backend, algorithm, simd=False))


def _build(context, device, fn):
    jitted = jax.jit(lambda *args: fn(*args))

    def run(*args):
        with context():
            return jax.device_get(jitted(*jax.device_put(args, device)))

    return run


def build_cpu(fn, *args):
    return _build(lambda: forcing("xla"), jax.devices("cpu")[0], fn)


def build_simd(fn, *args, cpu=None):
    tuning = dataclasses.replace(SMALL_TASKS, cpu=cpu)
    return _build(lambda: using_simd(tuning), jax.devices("cpu")[0], fn)


def build_portable(fn, *args):
    return _build(lambda: forcing("portable"), jax.devices()[0], fn)


def build_gpu(fn, *args, algorithm="auto"):
    if has_gpu():
        return _build(lambda: forcing("pallas", algorithm), jax.devices()[0], fn)
    with forcing("pallas", algorithm):
        return EmulatedProgram(fn, *args)


build_lookback = functools.partial(build_gpu, algorithm="lookback")
build_three_steps = functools.partial(build_gpu, algorithm="scan_scatter")


def runs_on_a_gpu(build):
    return has_gpu() and build in (build_portable, build_gpu)


def build_tpu(fn, *args):
    if jax.default_backend() == "tpu":
        return _build(lambda: forcing("auto"), jax.devices()[0], fn)
    return InterpretedProgram(fn, *args)
