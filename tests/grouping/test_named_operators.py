"""A function that the package knows by name has the same rules wherever it is passed."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcompact
from jaxcompact._core import jax_compat
from tests.support.reference import assert_same
from tests.support.tiers import SLOW, on_backends

INF = np.inf
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6, equal_nan=False)


def reduce(fn, x, offsets, init):
    return jaxcompact.segment_reduce(fn, x, np.int32(offsets), init=init)


@on_backends(gpu=SLOW)
def test_a_scan_by_logaddexp_from_an_init_of_minus_infinity(build):
    scan = functools.partial(jaxcompact.associative_scan, jnp.logaddexp, init=-INF)
    x, last = np.float32([-INF, 1, 2]), np.float32([0, 0, 1])
    gradient = lambda x: jax.vjp(scan, x)[1](last)[0]
    assert_close(build(gradient, x)(x), jax.nn.softmax(x))


@pytest.mark.slow
@pytest.mark.parametrize("exclusive", [False, True])
def test_the_init_of_a_scan_by_logaddexp_is_one_more_term(exclusive):
    x, resets = np.float32([0, -INF, 2, 1, -1]), np.array([0, 0, 0, 1, 0], bool)
    ours = lambda x, init: jaxcompact.associative_scan(
        jnp.logaddexp, x, init=init, exclusive=exclusive, resets=resets
    )
    terms = lambda x, init, k: jnp.append(x[3 * (k >= 3) : k + 1 - exclusive], init)
    plain = lambda *args: jnp.stack([jax.nn.logsumexp(terms(*args, k)) for k in range(5)])
    with_jacobians = lambda fn: jax.jit(lambda *args: (fn(*args), jax.jacrev(fn, (0, 1))(*args)))
    jax.tree.map(assert_close, *(with_jacobians(fn)(x, np.float32(0.5)) for fn in (ours, plain)))


@pytest.mark.slow
@on_backends()
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_segment_of_minus_infinities_has_a_jacobian_of_zeros(build, jacobian):
    x = np.float32([-INF, -INF, -1e9, -1e9, -INF, 3])
    log_sums = lambda x: reduce(jnp.logaddexp, x, [0, 2, 4, 4, 6], -INF)
    values, found = build(lambda x: (log_sums(x), jacobian(log_sums)(x)), x)(x)
    assert_same(values, np.float32([-INF, -1e9, -INF, 3]))
    assert_close(found, [[0] * 6, [0, 0, 0.5, 0.5, 0, 0], [0] * 6, [0, 0, 0, 0, 0, 1]])


@on_backends(gpu=SLOW)
@pytest.mark.parametrize(
    "fn, init, in_jax",
    [
        (jnp.maximum, -INF, jax.ops.segment_max),
        pytest.param(lax.min, INF, jax.ops.segment_min, marks=SLOW),
    ],
)
def test_tied_rows_share_the_gradient_equally(build, fn, init, in_jax):
    rng, offsets = np.random.default_rng(0), [0, 4, 4, 7, 90]
    x, weights = np.float32(rng.integers(0, 3, (90, 2))), np.float32(rng.random((4, 2)))
    x[:4], ids = 1, np.repeat(np.arange(4), np.diff(offsets))
    gradient = lambda x: jax.vjp(lambda x: reduce(fn, x, offsets, init), x)[1](weights)[0]
    assert_close(build(gradient, x)(x), jax.vjp(lambda x: in_jax(x, ids, 4), x)[1](weights)[0])


def test_an_init_that_ties_has_its_share():
    total = lambda x, init: reduce(jnp.maximum, x, [0, 3, 3, 4], init).sum()
    to_rows, to_init = jax.jit(jax.grad(total, (0, 1)))(np.float32([1, 0, 1, 2]), 1.0)
    assert_close([*to_rows, to_init], [1 / 3, 0, 1 / 3, 1, 1 / 3 + 1])


def test_booleans_are_counted_from_a_number(live_backend):
    flags, offsets = np.array([1, 1, 0, 1, 1, 1], bool), [0, 3, 3, 6]
    assert_same(reduce(jnp.add, flags, offsets, 0), np.int32([2, 0, 3]))
    assert_same(reduce(jnp.add, flags, offsets, False), np.array([True, False, True]))
    assert_same(reduce(jnp.logical_or, flags, offsets, 0), np.array([True, False, True]))
    assert_same(jaxcompact.associative_scan(jnp.add, flags, init=0), np.int32(flags.cumsum()))


@pytest.mark.slow
@on_backends()
def test_only_the_booleans_that_are_added_are_counted(build):
    flags = np.array([1, 1, 0, 0, 0], bool)
    count_and_any = lambda a, b: (a[0] + b[0], a[1] | b[1])
    both = lambda x: reduce(count_and_any, (x, x), [0, 3, 5], 0)
    assert_same(build(both, flags)(flags), (np.int32([2, 0]), np.array([True, False])))


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=pytest.mark.cpu)])
@pytest.mark.parametrize("columns", [1, pytest.param(3, marks=SLOW), pytest.param(8, marks=SLOW)])
def test_long_float64_sums_are_corrected(backend, columns):
    x, offsets = np.full((1_000_000, columns), 0.1), [0, 7, 900_000, 1_000_000]
    resets, expected = np.isin(np.arange(len(x)), offsets), 0.1 * np.diff(offsets)
    on_the_cpu = jax.default_device(jax.devices("cpu")[0])
    with jax.enable_x64(True), jaxcompact.options(backend=backend), on_the_cpu:
        scanned = np.asarray(jaxcompact.cumsum(x, 0, resets=resets))[np.subtract(offsets[1:], 1)]
        reduced = np.asarray(reduce(jnp.add, x, offsets, 0))
    # Without native loops the sum is a tree, whose error grows with the logarithm of the length.
    most_ulp = 16 if jax_compat.NATIVE_STORES_COPY else 4
    for found in scanned, reduced:
        np.testing.assert_array_max_ulp(found[:, -1], expected, most_ulp)


@on_backends(gpu=SLOW)
@pytest.mark.parametrize("columns", [(), pytest.param((5,), marks=SLOW)], ids=str)
def test_each_segment_may_have_its_own_init(build, columns):
    rng = np.random.default_rng(0)
    offsets = np.sort(np.int32([*rng.integers(5, 300, 70), 9000]))
    x, inits = (rng.integers(-99, 99, (n, *columns), np.int32) for n in (9003, 70))
    sums = lambda x, offsets, inits: jaxcompact.segment_reduce(jnp.add, x, offsets, init=inits)
    expected = inits + np.int32([x[a:b].sum(0) for a, b in itertools.pairwise(offsets)])
    assert_same(build(sums, x, offsets, inits)(x, offsets, inits), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "fn",
    [jnp.add, jnp.multiply, jnp.maximum, jnp.logaddexp, lambda a, b: jnp.stack([a, b]).prod(0)],
    ids=["add", "multiply", "maximum", "logaddexp", "on arrays"],
)
def test_the_inits_of_segments_under_vmap_and_grad(fn, dtype):
    rng, offsets = np.random.default_rng(0), [1, 3, 3, 6]
    x, inits = (rng.uniform(1, 2, shape).astype(dtype) for shape in (7, (2, 3)))

    def plain(x, inits):
        segments = zip(itertools.pairwise(offsets), inits, strict=True)
        return jnp.stack([functools.reduce(fn, x[a:b], init) for (a, b), init in segments])

    def results(reduction):
        with_jacobians = lambda *args: (reduction(*args), jax.jacrev(reduction, (0, 1))(*args))
        return jax.tree.map(np.float32, jax.jit(jax.vmap(with_jacobians, (None, 0)))(x, inits))

    check = functools.partial(assert_close, rtol=8 * float(jnp.finfo(dtype).eps))
    jax.tree.map(check, results(lambda x, inits: reduce(fn, x, offsets, inits)), results(plain))
