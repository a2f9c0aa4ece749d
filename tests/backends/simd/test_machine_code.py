"""Each instruction set gets its own vector instructions. These tests compile, and run nothing."""

import re

import numpy as np
import pytest

from jaxcompact._backends.simd.catalogue import ElementType, Kernel, KernelKind, ScanPass
from jaxcompact._backends.simd.code import Compiler, Processor
from jaxcompact._backends.simd.kernels import define_kernel
from jaxcompact._backends.simd.runtime.handler import define_handler
from jaxcompact._operators.operator import NamedScan
from jaxcompact._operators.precision import in_double_precision
from jaxcompact._operators.reader import named_operator
from tests.support.simd.catalogue import KERNELS

pytestmark = [pytest.mark.simd, pytest.mark.slow]

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PERMUTES = {
    ("haswell", X86): r"\t(vpshufb|vpermd|vpermps)\t",
    ("x86-64-v2", X86): r"\tpshufb\t",
    ("neoverse-n1", ARM): r"\ttbl\t",
}


def assembly(kernel, cpu, triple):
    compiler = Compiler(cpu, triple)
    return compiler.assembly(define_kernel(kernel, compiler.processor, link=hash).module)


@pytest.mark.parametrize("cpu, triple", PERMUTES)
def test_every_kernel_compiles_and_moves_its_lanes_by_permutes(cpu, triple):
    for kernel in KERNELS:
        permutes = re.findall(PERMUTES[cpu, triple], assembly(kernel, cpu, triple))
        if kernel.width and kernel.kind in (KernelKind.SCATTER, KernelKind.EXPAND):
            assert len(permutes) >= 4, kernel  # A word takes at least four steps.


@pytest.mark.parametrize("cpu", ["icelake-server", "znver4"])
@pytest.mark.parametrize(
    "kind, width, instruction",
    [("INDICES", 4, "b"), ("SCATTER", 1, "b"), ("SCATTER", 4, "(d|ps)"), ("SCATTER", 8, "(q|pd)")],
)
def test_with_vbmi2_a_scatter_compresses_into_a_register(cpu, kind, width, instruction):
    code = assembly(Kernel(KernelKind[kind], width), cpu, X86)
    assert re.search(rf"\tvp?compress{instruction}\t%zmm\d+, %zmm\d+ ", code)
    assert not re.search(r"\tvp?compress\w+\t.*\(", code)  # To memory, it is slow on a Zen 4.


def test_a_processor_without_a_permute_would_fail_that():
    assert "pshufb" not in assembly(Kernel(KernelKind.SCATTER, 4), "x86-64", X86)


def test_the_handler_compiles_for_aarch64():
    assert re.search(
        r"\tldaddal\t", Compiler("neoverse-n1", ARM).assembly(define_handler(rebuild=1))
    )


def test_the_ir_names_no_instruction_set():
    text = "".join(
        str(define_kernel(kernel, Processor(32), link=hash).module) for kernel in KERNELS
    )
    assert set(re.findall(r'@"llvm\.(\w+)', text)) == {"ctpop", "cttz", "memcpy"}


@pytest.mark.parametrize(
    "cpu, triple, vector_add",
    [
        ("haswell", X86, r"\tvaddpd\t.*%ymm"),
        ("x86-64-v2", X86, r"\taddpd\t"),
        ("neoverse-n1", ARM, r"\tfadd\tv\d+\.2d"),
    ],
)
def test_a_scan_computes_in_vectors_and_calls_no_library(cpu, triple, vector_add):
    operator = in_double_precision(
        named_operator(NamedScan.CUMLOGSUMEXP, np.dtype("float32")), True
    )
    scan = ScanPass(
        operator, (ElementType(np.dtype("float32")),), (0,), (0,), 16, False, False, True
    )
    code = assembly(scan, cpu, triple)
    assert re.search(vector_add, code) and not re.search(r"\b(exp|log|log1p|fma)f?\b", code)
