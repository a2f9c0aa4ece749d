"""Puts a test's cases in their tiers, which may differ by backend.

The emulator is slower than XLA, and the TPU's interpreter is slower still.
"""

import functools
import platform

import pytest

from tests.support import backends

DEFAULT, SLOW, SWEEP = (), (pytest.mark.slow,), (pytest.mark.sweep,)

_ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="this is no x86 processor")
# What the vector kernels are compiled for.
SIMD_CPUS = [
    pytest.param(None, id="host"),
    pytest.param("haswell", id="avx2", marks=[_ON_X86, *SLOW]),
    pytest.param("x86-64-v2", id="sse4.2", marks=[_ON_X86, *SLOW]),
]


def each_backend(gpu=DEFAULT, simd=SLOW):
    """Values for `build`, given the tiers of the GPU kernels and of the vector kernels."""
    return [
        pytest.param(backends.build_cpu, id="cpu", marks=pytest.mark.cpu),
        pytest.param(backends.build_portable, id="portable", marks=pytest.mark.portable),
        pytest.param(backends.build_gpu, id="gpu", marks=[pytest.mark.gpu, *gpu]),
        pytest.param(backends.build_simd, id="simd-host", marks=[pytest.mark.simd, *simd]),
    ]


def each_compacting_backend(gpu=DEFAULT, tpu=None):
    """It adds the vector kernels for other processors, and the TPU if that has a tier."""
    builders = each_backend(gpu, simd=DEFAULT)
    for cpu in SIMD_CPUS[1:]:
        build = functools.partial(backends.build_simd, cpu=cpu.values[0])
        builders.append(
            pytest.param(build, id=f"simd-{cpu.id}", marks=[pytest.mark.simd, *cpu.marks])
        )
    if tpu is not None:
        builders.append(pytest.param(backends.build_tpu, id="tpu", marks=[pytest.mark.tpu, *tpu]))
    return builders


def on_backends(gpu=DEFAULT):
    """A decorator that takes the place of the `build` fixture."""
    return pytest.mark.parametrize("build", each_backend(gpu))


def on_compacting_backends(gpu=DEFAULT, tpu=None):
    return pytest.mark.parametrize("build", each_compacting_backend(gpu, tpu))


def compaction_cases(cases, quick):
    """A decorator for `build` and `case`. On kernels, a case that isn't quick is a tier later."""
    params = [
        pytest.param(*build.values, case, id=f"{build.id}-{case}", marks=build.marks)
        for case in cases
        for build in each_compacting_backend(*((DEFAULT, SLOW) if case in quick else (SLOW, SWEEP)))
    ]
    return pytest.mark.parametrize("build, case", params)


def quick_first(cases, quick):
    """Parameters of which all but the `quick` ones are slow."""
    return [pytest.param(case, marks=DEFAULT if case in quick else SLOW) for case in cases]
