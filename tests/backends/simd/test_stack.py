"""No kernel takes more than 32 KiB of its thread's stack, as its machine code shows."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from llvmlite import ir

import jaxcompact
from devtools.processes import python
from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.runtime.compiler import Compiler
from tests.support.backends import forcing
from tests.support.choices import misses_of, primitives_of
from tests.support.simd.catalogue import KERNELS
from tests.support.simd.targets import (
    ARM,
    MOST_STACK_BYTES,
    X86,
    collecting_kernels,
    frame_bytes,
    stack_bytes,
)
from tests.support.tiers import SLOW, SWEEP, quick_first

pytestmark = pytest.mark.simd

Array = jax.ShapeDtypeStruct
# Few and narrow registers spill the most, and wide ones take the most room for each spill.
PROCESSORS = [
    pytest.param("x86-64-v2", marks=SLOW),
    *(pytest.param(cpu, marks=SWEEP) for cpu in ("znver4", "neoverse-n1")),
]


def in_a_ring(a, b):
    """Each leaf reads its neighbour, so all stay in one kernel."""
    return [a[k] * b[k - 1] + b[k] for k in range(len(a))]


def scan_of(leaves):
    return functools.partial(jaxcompact.associative_scan, in_a_ring), [
        Array((9999,), "float64")
    ] * leaves


def reduction_of(leaves):
    reduce = functools.partial(jaxcompact.segment_reduce, in_a_ring, init=[0] * leaves)
    return reduce, [Array((9999,), "float64")] * leaves, Array((999,), "int32")


def predicate_of(values):
    def test(x):
        terms = [x ^ (k + 2) for k in range(values)]
        largest = functools.reduce(jnp.maximum, terms)
        return functools.reduce(operator.xor, (term < largest for term in terms))

    return functools.partial(jaxcompact.findall, test, size=999), Array((9999,), "int64")


def products_of(side):
    return functools.partial(jaxcompact.associative_scan, jnp.matmul), Array(
        (99, 16, side, side), "complex128"
    )


# For each kind of call, the largest that the kernels take.
LARGEST = {scan_of: 40, reduction_of: 13, predicate_of: 26, products_of: 6}
LARGEST_RING = 15  # the most leaves of `in_a_ring` whose backward pass is one kernel


def most_stack_bytes(cpu, fn, *args):
    with jax.enable_x64(True), forcing("simd"), collecting_kernels(builds=False) as kernels:
        jax.jit(lambda *args: fn(*args)).lower(*args)
    return max(stack_bytes(kernel, cpu) for kernel in kernels)


@pytest.mark.parametrize("cpu, triple", [("haswell", X86), ("neoverse-n1", ARM)])
def test_a_large_frame_is_seen(cpu, triple):
    with lang.function(module := ir.Module(), "large"):
        lang.call("free", lang.on_stack(100_000, np.uint8))
    assert 100_000 <= frame_bytes(Compiler(cpu, triple).assembly(module)) < 100_400


@pytest.mark.parametrize("dtype", quick_first(["float32", "float64"], ["float32"]))
@pytest.mark.usefixtures("on_the_cpu")
def test_sorts(dtype):
    both = lambda *rows: [jaxcompact.sort_by(x, x) for x in rows]
    rows = Array((300,), dtype), Array((99_999,), dtype)
    assert most_stack_bytes("znver4", both, *rows) <= MOST_STACK_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_top_k(dtype):
    select = lambda x: jaxcompact.top_k(x, 99)
    assert most_stack_bytes("znver4", select, Array((99_999,), dtype)) <= MOST_STACK_BYTES


@pytest.mark.parametrize("cpu", PROCESSORS)
def test_compactions(cpu):
    assert max(stack_bytes(kernel, cpu) for kernel in KERNELS) <= MOST_STACK_BYTES


@pytest.mark.parametrize("cpu", PROCESSORS)
@pytest.mark.parametrize("make", LARGEST)
def test_the_largest_operators_fit_and_larger_ones_are_left_to_xla(make, cpu):
    with jax.enable_x64(True), forcing("simd"):
        misses = [misses_of(*make(LARGEST[make] + more)) for more in (0, 1)]
    assert ["stack" in text for text in misses] == [False, True]
    assert most_stack_bytes(cpu, *make(LARGEST[make])) <= MOST_STACK_BYTES


@pytest.mark.parametrize("cpu", PROCESSORS)
def test_the_largest_backward_pass_fits(cpu):
    def gradient_of(leaves):
        scan = functools.partial(jaxcompact.associative_scan, in_a_ring)
        return lambda xs: jax.vjp(scan, xs)[1](xs), [Array((99, 99), "float64")] * leaves

    with jax.enable_x64(True), forcing("simd"):
        primitives = [primitives_of(*gradient_of(LARGEST_RING + more)) for more in (0, 1)]
    assert ["scan_derivative" in each for each in primitives] == [True, False]
    assert most_stack_bytes(cpu, *gradient_of(LARGEST_RING)) <= MOST_STACK_BYTES


ON_A_SMALL_STACK = """
import sys, threading, jax, jaxcompact
from jaxcompact._selfcheck.operations import checks
from tests.support.backends import forcing
jax.config.update("jax_cpu_enable_async_dispatch", False)  # The calling thread runs the kernels.
with forcing("simd"):
    chosen = [check for check in checks() if sys.argv[1] in ("all", check.name)]
    calls = [(jax.jit(c.run).lower(*c.arguments).compile(), c.arguments) for c in chosen]
run_all = lambda: [jax.block_until_ready(compiled(*args)) for compiled, args in calls]
threading.stack_size(128 << 10)  # musl's default
threading.Thread(target=lambda: print(len(run_all()))).start()
"""


@pytest.mark.parametrize("name", ["sort", pytest.param("all", marks=SLOW)])
def test_the_kernels_run_on_a_thread_with_a_small_stack(name):
    assert int(python("-c", ON_A_SMALL_STACK, name, JAX_PLATFORMS="cpu")) >= 1


FIRST_CALL_IN_A_THREAD = """
import threading, numpy as np, jaxcompact
x = np.random.default_rng(0).random(300, np.float32)
threading.stack_size(256 << 10)
threading.Thread(target=lambda: print(np.array_equal(jaxcompact.sort(x), np.sort(x)))).start()
"""


@pytest.mark.slow
def test_a_first_sort_in_a_thread_with_a_small_stack():
    assert python("-c", FIRST_CALL_IN_A_THREAD, JAX_PLATFORMS="cpu") == "True\n"


def test_a_row_whose_indices_would_not_fit_is_left_to_xla():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        misses = [misses_of(jaxcompact.argsort, Array((2**32 + k,), np.float32)) for k in (0, 1)]
    assert ["index in 32 bits" in text for text in misses] == [False, True]
