"""Each instruction set gets its own vector instructions. These tests compile, and run nothing."""

import re

import numpy as np
import pytest

from jaxcompact._backends.simd.compaction.columns import ElementSize
from jaxcompact._backends.simd.compaction.expand import ExpandKernel
from jaxcompact._backends.simd.compaction.scatter import IndicesKernel, ScatterKernel
from jaxcompact._backends.simd.kernel import Processor
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.runtime.handler import define_handler
from jaxcompact._backends.simd.scans.block_scan import BlockScanKernel, ElementType
from jaxcompact._operators.operator import NamedScan
from jaxcompact._operators.precision import in_double_precision
from jaxcompact._operators.reader import named_operator
from tests.support.simd.catalogue import COUNT, KERNELS
from tests.support.simd.targets import ARM, X86, module_of

pytestmark = [pytest.mark.simd, pytest.mark.slow]

PERMUTES = {
    ("haswell", X86): r"\t(vpshufb|vpermd|vpermps)\t",
    ("x86-64-v2", X86): r"\tpshufb\t",
    ("neoverse-n1", ARM): r"\ttbl\t",
}


def assembly(kernel, cpu, triple):
    compiler = Compiler(cpu, triple)
    return compiler.assembly(module_of(kernel, compiler.processor))


@pytest.mark.parametrize("cpu, triple", PERMUTES)
def test_every_kernel_compiles_and_moves_its_lanes_by_permutes(cpu, triple):
    for kernel in KERNELS:
        permutes = re.findall(PERMUTES[cpu, triple], assembly(kernel, cpu, triple))
        if isinstance(kernel, ScatterKernel | ExpandKernel) and kernel.size.width:
            assert len(permutes) >= 4, kernel  # A word takes at least four vectors.


@pytest.mark.parametrize("cpu", ["icelake-server", "znver4"])
@pytest.mark.parametrize(
    "kind, width, instruction",
    [
        (IndicesKernel, 4, "b"),
        (ScatterKernel, 1, "b"),
        (ScatterKernel, 4, "(d|ps)"),
        (ScatterKernel, 8, "(q|pd)"),
    ],
)
def test_with_vbmi2_a_scatter_compresses_into_a_register(cpu, kind, width, instruction):
    code = assembly(kind(ElementSize(width), COUNT), cpu, X86)
    assert re.search(rf"\tvp?compress{instruction}\t%zmm\d+, %zmm\d+ ", code)
    assert not re.search(r"\tvp?compress\w+\t.*\(", code)  # To memory, it is slow on a Zen 4.


def test_a_processor_without_a_permute_would_fail_that():
    assert "pshufb" not in assembly(ScatterKernel(ElementSize(4), COUNT), "x86-64", X86)


def test_the_handler_compiles_for_aarch64():
    assert re.search(
        r"\tldaddal\t", Compiler("neoverse-n1", ARM).assembly(define_handler(rebuild=1))
    )


def test_the_ir_names_no_instruction_set():
    text = "".join(str(module_of(kernel, Processor(32))) for kernel in KERNELS)
    assert set(re.findall(r'@"llvm\.(\w+)', text)) == {"ctpop", "cttz", "memcpy", "prefetch"}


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
    scan = BlockScanKernel(
        operator, (ElementType(np.dtype("float32")),), (0,), (0,), 16, False, False, True
    )
    code = assembly(scan, cpu, triple)
    assert re.search(vector_add, code) and not re.search(r"\b(exp|log|log1p|fma)f?\b", code)
