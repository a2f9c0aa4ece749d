"""Wider floats never reach a decision in a user's operator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._backends.gpu import support
from jaxcompact._core.plans import Hazard
from jaxcompact._operators.precision import why_not_widened
from jaxcompact._operators.reader import read_operator
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same
from tests.support.scan_reference import compose, first_argmax, latest, segmented_sum

# On a GPU, XLA skips a cast to bfloat16 and back, here as in any jitted call of the operator.
pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("on_the_cpu")]


def as_bfloat16(x):
    return x.astype(jnp.bfloat16).astype(x.dtype)


# Each passes its test in its own dtype, and fails it in a wider one.
CASES = {
    "comparison": (latest(lambda b: b * 0.7 >= 7), np.float32(10)),
    "absorbed term": (latest(lambda b: b + 1e-9 == 10), np.float32(10)),
    "cast to an integer": (latest(lambda b: (b * 0.7).astype(jnp.int32) == 7), np.float32(10)),
    "overflow": (latest(lambda b: ~jnp.isfinite(b * 5e37)), np.float32(10)),
    "complex": (latest(lambda b: (b * 0.7).real >= 7), np.complex64(10)),
    "narrowing": (latest(lambda b: as_bfloat16(b) == 10), np.float32(10.01)),
    "constant": (latest(lambda b: b == jnp.where(b > 5, 10.01, -abs(b))), jnp.bfloat16(10)),
    "float16": (latest(lambda b: b + 0.001 == 10), np.float16(10)),
    "bfloat16": (latest(lambda b: b + 0.01 == 10), jnp.bfloat16(10)),
}


def data(special, shape):
    """Small numbers with a few `special` ones, and what `latest` makes of them along axis 0."""
    x = np.random.default_rng(0).integers(1, 4, shape).astype(special.dtype)
    x[1::7] = special
    expected = np.full_like(x, special)
    expected[0] = x[0]
    return x, expected


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_no_result_depends_on_the_shape_or_the_backend(live_backend, name):
    fn, special = CASES[name]
    for shape in (3,), (3, 2000), (70,), (20, 300):
        x, expected = data(np.asarray(special), shape)
        assert_same(jaxcompact.associative_scan(fn, x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["comparison", "absorbed term", "overflow"])
def test_the_kernels_decide_in_float32(emulate, name):
    fn, special = CASES[name]
    x, expected = data(np.asarray(special), (70,))
    assert_same(emulate(functools.partial(jaxcompact.associative_scan, fn), x)(x), expected)


def operator_of(fn, dtypes):
    elems = jax.tree.map(lambda dtype: jnp.zeros(2, dtype), dtypes)
    return read_operator(jax.make_jaxpr(fn)(elems, elems)).operator


@pytest.mark.parametrize("name", ["narrowing", "float16", "bfloat16"])
def test_the_kernels_leave_decisions_on_half_floats_to_xla(name):
    fn, special = CASES[name]
    refusal = support.check_scan(operator_of(fn, special.dtype), (99,), 0)
    assert isinstance(refusal, Hazard) and "float32" in refusal.reason


@pytest.mark.parametrize("name", ["comparison", "narrowing", "float16"])
def test_along_a_sharded_axis(name):
    fn, special = CASES[name]
    x, expected = data(np.asarray(special), (80,))
    assert_same(jaxcompact.associative_scan(fn, shard(make_mesh(4), x, "i")), expected)


@pytest.mark.parametrize("name", ["comparison", "narrowing", "float16"])
def test_a_gradient_takes_the_same_decisions(name):
    fn, special = CASES[name]
    x = np.array([3, special, 2], special.dtype)
    gradient = jax.grad(lambda x: jaxcompact.associative_scan(fn, x).sum())(x)
    assert_same(gradient, np.array([1, 2, 0], special.dtype))


def test_an_explicit_narrowing_is_kept(live_backend):
    fn = lambda a, b: jnp.maximum(as_bfloat16(a), as_bfloat16(b))
    x = np.random.default_rng(0).random(5003, np.float32)
    expected = np.maximum.accumulate(as_bfloat16(x))
    assert_same(jaxcompact.associative_scan(fn, x)[1:], expected[1:])


@pytest.mark.parametrize("dtype, number", [(jnp.bfloat16, 257), (jnp.float32, 2**24 + 1)])
def test_a_cast_of_an_integer_still_rounds_it(live_backend, dtype, number):
    def fn(a, b):
        rounded = b[1].astype(dtype).astype(jnp.float32)
        return (rounded + (1 - number)) * b[0], b[1]

    elems = np.ones(3, np.float32), np.full(3, number, np.int32)
    assert_same(jaxcompact.associative_scan(fn, elems)[0], np.float32([1, 0, 0]))


def test_a_decision_on_one_leaf_sees_another_as_it_was_rounded():
    # In float32 the sum of 1 and 1e-9 is 1, however the terms are grouped.
    def fn(a, b):
        return a[0] + b[0], a[1] | b[1] | (a[0] > 1)

    x = np.float32([1, 1e-9, 1e-9, 0])
    assert not jaxcompact.associative_scan(fn, (x, np.zeros(4, bool)))[1].any()


@pytest.mark.parametrize(
    "fn, dtypes",
    [
        (compose, ("float32",) * 2),
        (compose, ("bfloat16",) * 2),
        (segmented_sum, {"start": "bool", "x": "float32"}),
        (first_argmax, ("float16", "int32")),
        (lambda a, b: (a[0] | b[0], jnp.where(b[0], 0.0, a[1]) + b[1]), ("bool", "bfloat16")),
        (lambda a, b: 1 - (1 - a) * (1 - b), "float32"),
        (lambda a, b: (a[0] + b[0], jnp.maximum(a[1], a[0] + b[1])), ("float32",) * 2),
    ],
)
def test_an_operator_that_only_accumulates_may_be_widened(fn, dtypes):
    assert why_not_widened(operator_of(fn, dtypes)) is None
