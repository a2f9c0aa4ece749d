"""Compiles kernels for any processor, and reads their use of the stack from the machine code."""

import contextlib
import functools
import platform
import re
from unittest import mock

import llvmlite.binding as llvm
from llvmlite import ir

from jaxcompact._backends.simd import launch
from jaxcompact._backends.simd.runtime.compiler import Compiler

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = "avx2 fma bmi2 lzcnt movbe f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl avx512vbmi2 avx512bitalg gfni"
# For each of LLVM's processors, the features that a host needs to run its code.
TARGETS = {
    "x86-64-v2": "sse4.2 popcnt",
    "haswell": _AVX2,
    "znver3": f"{_AVX2} sse4a",
    "icelake-server": _AVX512,
    "znver4": f"{_AVX512} sse4a",
    "neoverse-n1": None,
}
MOST_STACK_BYTES = 32 << 10


def _is_unknown(cpu):
    """LLVM 15 takes a Zen 4 for a Zen 3 that has the features of AVX-512."""
    return cpu == "znver4" and llvm.llvm_version_info < (16,)


def host_can_run(cpu):
    if TARGETS[cpu] is None or _is_unknown(cpu) or platform.machine() != "x86_64":
        return False
    return all(map(llvm.get_host_cpu_features().get, TARGETS[cpu].split()))


@functools.cache
def _compiler(cpu):
    if _is_unknown(cpu):
        return Compiler("znver3", X86, ",".join(f"+{name}" for name in TARGETS[cpu].split()))
    return Compiler(cpu, X86 if TARGETS[cpu] else ARM)


def module_of(routine, processor, link=lambda _: 1 << 40, name="kernel"):
    """By default the routines that it calls get an arbitrary address, so it must not run."""
    routine.define(module := ir.Module(), name, processor, link)
    return module


@functools.cache
def stack_bytes(kernel, cpu):
    """Compiles the kernel. This counts its own frame and those of the routines that it calls."""
    callees = set()

    def link(routine):
        callees.add(routine)
        return 1 << 40  # any address

    module = module_of(kernel, _compiler(cpu).processor, link)
    deepest = max((stack_bytes(routine, cpu) for routine in callees), default=0)
    return frame_bytes(_compiler(cpu).assembly(module)) + deepest


def frame_bytes(assembly):
    """Adds up all that moves the stack pointer down, on x86-64 or on aarch64."""
    plain = re.findall(r"\t(?:subq\t\$|andq\t\$-)(\d+), %rsp|\[sp, #-(\d+)\]!", assembly)
    shifted = re.findall(r"\tsub\t(?:sp|x9), (?:sp|x9), #(\d+)(?:, lsl #(\d+))?", assembly)
    pushed = 8 * assembly.count("\tpushq\t")
    moved = sum(int(x86 or arm) for x86, arm in plain)
    return pushed + moved + sum(int(size) << int(shift or 0) for size, shift in shifted)


@contextlib.contextmanager
def collecting_kernels(builds=True):
    """Yields the set of kernels that lowering asks for. Without `builds`, none can then run."""
    kernels, library_with = set(), launch.library_with

    def collect(wanted, cpu):
        kernels.update(wanted)
        return library_with(wanted if builds else [], cpu)

    with mock.patch.object(launch, "library_with", collect):
        yield kernels
