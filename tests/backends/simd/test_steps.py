"""Each step that the code generator supports means what it means to XLA."""

import ctypes

import jax
import numpy as np
import pytest
from jax import lax
from llvmlite import ir

from jaxcompact._backends.simd import lang, support
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._operators.reader import read_predicate
from tests.support.tiers import quick_first

pytestmark = [pytest.mark.simd, pytest.mark.optimised]

LANES, LENGTH = 8, 4096
UNARY = {"neg", "abs", "sign", "square", "is_finite", "floor", "ceil", "conj", "real", "imag"}
APPROXIMATE = {"sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh"}
SPELLINGS = {
    "select_n": lambda a, b: lax.select(a != b, a, b + a if a.dtype != bool else b),
    "integer_pow": lambda a, b: a**3 if a.dtype.kind in "iuc" else a**-2,
    "clamp": lambda a, b: lax.clamp(np.zeros((), a.dtype), a, b),
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "not": lambda a, b: ~a,
}


def spelling(name):
    if name in SPELLINGS:
        return SPELLINGS[name]
    is_unary = name in UNARY | APPROXIMATE
    return (lambda a, b: getattr(lax, name)(a)) if is_unary else getattr(lax, name)


def draw(dtype, seed):
    """Every pair of special values, and then random ones of many sizes."""
    rng = np.random.default_rng(seed)
    if dtype.kind == "c":
        return (rng.integers(-3, 4, LENGTH) + 1j * rng.integers(-3, 4, LENGTH)).astype(dtype)
    if dtype.kind == "b":
        return rng.random(LENGTH) < 0.5
    if dtype.kind == "f":
        special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.5, -87, 709, 1e-12, 3e9]
        others = rng.normal(size=LENGTH) * 10.0 ** rng.integers(-6, 3, LENGTH)
    else:
        limits, bits = np.iinfo(dtype), 8 * dtype.itemsize
        special = [0, 1, 2, 7, bits - 1, bits, limits.min, limits.max, -1 if limits.min else 3]
        others = rng.integers(limits.min, limits.max, LENGTH, dtype)
    pairs = np.meshgrid(*[np.array(special, dtype)] * 2)[seed].ravel()
    return np.concatenate([pairs, others.astype(dtype)])[:LENGTH]


def by_the_generator(fn, *arrays):
    program, scalars = read_predicate(jax.make_jaxpr(lambda *xs: fn(*xs))(*arrays))
    outs = [np.empty(LENGTH, program.dtypes_used[k]) for k in program.results]
    inputs = [*arrays, *(np.full(LENGTH, x) for x in scalars)]
    buffer = lambda x: lang.Buffer.at(x.ctypes.data, x.dtype)
    with lang.function(module := ir.Module(), "steps"), lang.for_(0, LENGTH, LANES) as k:
        values = [buffer(x).load_components(k, LANES)[0] for x in inputs]
        results = lang.Emitter(program, {}).emit(dict(enumerate(values)), range(len(outs)))
        for out, result in zip(outs, results, strict=True):
            buffer(out).store_components(k, [result])
    ctypes.CFUNCTYPE(None)(*Compiler().load(module, ["steps"]))()
    return outs


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("dtype", quick_first(support.STEPS, [np.dtype("float32")]), ids=str)
def test_every_supported_step(dtype):
    names = sorted(
        support.STEPS[dtype] - {"convert_element_type"} - ({"abs"} if dtype.kind == "u" else set())
    )
    targets = [t for t in support.STEPS if dtype.kind != "c" or t.kind in "bc"]
    every_step = lambda a, b: [
        *(spelling(n)(a, b) for n in names),
        *(lax.convert_element_type(a, t) for t in targets),
    ]
    a, b = draw(dtype, 0), draw(dtype, 1)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        found, expected = (
            by_the_generator(every_step, a, b),
            jax.device_get(jax.jit(every_step)(a, b)),
        )
    for name, ours, theirs in zip([*names, *map(str, targets)], found, expected, strict=True):
        if name in APPROXIMATE:  # This test's thread doesn't flush subnormal numbers, as XLA's do.
            info = np.finfo(dtype)
            is_exp2 = name == "exp2"  # Its argument is rounded, here as in JAX.
            np.testing.assert_allclose(
                ours, theirs, (999 if is_exp2 else 8) * info.eps, 2 * info.tiny, err_msg=name
            )
        else:
            np.testing.assert_array_equal(ours, theirs, name, strict=True)
            if ours.dtype.kind == "f":
                assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all(), name
