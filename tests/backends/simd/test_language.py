"""Each operator of the kernels' language means what it does in Python and NumPy, or raises."""

import ctypes
import itertools
import operator

import numpy as np
import pytest
from llvmlite import ir

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.lang import Buffer, Int, Variable, Vector, VectorVariable
from jaxcompact._backends.simd.runtime.compiler import Compiler

pytestmark = pytest.mark.simd

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
BINARY = [*ARITHMETIC, "and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


def run(emit):
    with lang.function(module := ir.Module(), "test"):
        emit()
    return ctypes.CFUNCTYPE(ctypes.c_int64)(*Compiler().load(module, ["test"]))()


def buffer_of(x):
    return Buffer.at(x.ctypes.data, x.dtype)


def in_place(name):
    return getattr(operator, f"i{name.rstrip('_')}")


def updated(variable, name, operand):
    """What the variable itself holds afterwards, whatever the statement binds its name to."""
    in_place(name)(variable, operand)
    return variable


def test_ints_compute_as_pythons_do_with_a_number_on_either_side():
    names = [name for name in BINARY + COMPARISONS if name not in ("truediv", "pow")]
    pairs = list(itertools.product([-7, 0, 8, 13], [-3, 1, 4, 13]))
    cases = [(n, a, b) for n in names for a, b in pairs if b > 0 or "shift" not in n]
    inputs, found = np.int64([case[1:] for case in cases]), np.zeros((len(cases), 4), np.int64)

    def emit():
        for k, (name, a, b) in enumerate(cases):
            fn, x, y = getattr(operator, name), *(buffer_of(inputs)[2 * k + j] for j in (0, 1))
            assigned = updated(Variable(x), name, y) if name in BINARY else fn(x, y)
            for j, result in enumerate([fn(x, y), fn(x, b), fn(np.int64(a), y), assigned]):
                buffer_of(found)[4 * k + j] = lang.as_int(result)

    run(emit)
    expected = [[getattr(operator, name)(a, b)] * 4 for name, a, b in cases]
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "float32", "bool"])
def test_vectors_compute_as_numpys_do_or_raise(dtype):
    a, b = (
        np.int8([-7, 0, 3, 100, 1, -1, 2, 5]).astype(dtype),
        np.int8([1, 2, 3, 4] * 2).astype(dtype),
    )
    checks, refused = [], set()

    def emit():
        x, y = buffer_of(a).load(0, 8), buffer_of(b).load(0, 8)
        for name in BINARY + COMPARISONS:
            fn = getattr(operator, name)
            try:
                results = [(fn(x, y), a, b), (fn(x, 1), a, b[0]), (fn(b[0], y), b[0], b)]
            except TypeError:
                refused.add(name)
                continue
            results += [(updated(VectorVariable(x), name, y), a, b)] if name in BINARY else []
            for result, left, right in results:
                checks.append((np.empty(8, result.dtype), fn(left, right), name))
                buffer_of(checks[-1][0]).store(0, result)

    run(emit)
    for found, expected, name in checks:
        np.testing.assert_array_equal(found, expected, name, strict=True)
    logical, shifts = {"and_", "or_", "xor"}, {"lshift", "rshift"}
    lacking = {"float32": logical | shifts, "bool": set(BINARY) - logical}.get(dtype, {"truediv"})
    assert refused == lacking | {"floordiv", "mod", "pow"}


MISUSES = {
    "if on an Int": lambda n, v, x: bool(n),
    "if on a comparison": lambda n, v, x: n < 0 or None,
    "if on a vector's comparison": lambda n, v, x: bool(v < 0),
    "a chained comparison": lambda n, v, x: 0 < n < 9,
    "Python's min": lambda n, v, x: min(n, 3),
    "Python's range": lambda n, v, x: range(n),
    "+= on an Int": lambda n, v, x: operator.iadd(n, 1),
    "-= on a Vector": lambda n, v, x: operator.isub(v, 1),
    "a float beside an Int": lambda n, v, x: n * 0.5,
    "an Int compared with None": lambda n, v, x: operator.eq(n, None),
    "a fraction beside integer lanes": lambda n, v, x: v * 0.5,
    "two dtypes": lambda n, v, x: v + v.astype(np.float32),
    "two lengths": lambda n, v, x: v + v.broadcast(8),
    "comparing conditions": lambda n, v, x: (n < 0) != (n < 1),
    "comparing buffers": lambda n, v, x: x == x[1:],
    "adding to a buffer": lambda n, v, x: x + 1,
    "iterating over a buffer": lambda n, v, x: list(x),
    "a slice with an end": lambda n, v, x: x[0:4],
    "an Int from floats": lambda n, v, x: x.view(np.float32)[0],
    "storing another dtype": lambda n, v, x: x.store(0, v),
    "a Vector for a Condition": lambda n, v, x: lang.if_(v < 0).__enter__(),
    "counting down": lambda n, v, x: lang.for_(n, 0, -1).__enter__(),
    "else_ without if_": lambda n, v, x: lang.else_().__enter__(),
    "break_ outside a loop": lambda n, v, x: lang.break_(),
    "a record's unknown field": lambda n, v, x: lang.Record(rows=n),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_what_would_not_mean_what_it_says_raises(misuse):
    with lang.function(ir.Module(), "test", [Int, Buffer]) as (n, x), pytest.raises(TypeError):
        MISUSES[misuse](n, Vector.iota(np.int32, 4), x)


def test_break_leaves_the_innermost_loop_and_else_follows_its_own_if():
    def emit():
        total = Variable(0)
        with lang.for_(0, 4) as i, lang.for_(0, 100) as j:
            with lang.if_(j > i):
                with lang.if_(i == 3):
                    total += 1000
                lang.break_()
            with lang.else_():
                total += j
        lang.return_(total)

    assert run(emit) == 1000 + sum(j for i in range(4) for j in range(i + 1))


@pytest.mark.parametrize("last, visits", [(4, 2), (8, 3)])
def test_break_leaves_the_whole_of_for_each_vector_and_no_more(last, visits):
    def emit():
        total = Variable(0)

        def visit(index, _mask):
            total.set(total + 1)
            with lang.if_(index >= last):
                lang.break_()

        with lang.for_(0, 5):
            lang.for_each_vector(lang.as_int(10), np.dtype(np.int32), 4, visit)
        lang.return_(total)

    assert run(emit) == 5 * visits


def test_a_binary_search_agrees_with_numpys():
    x, found = np.int16([-9, -2, -2, 0, 5]), np.zeros(20, np.uint8)

    def emit():
        with lang.for_(0, 20) as k:
            buffer_of(found)[k] = lang.binary_search(len(x), lambda i: buffer_of(x)[i] < k - 10)

    run(emit)
    np.testing.assert_array_equal(found, np.searchsorted(x, np.arange(-10, 10)))
