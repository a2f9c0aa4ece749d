"""A CPU's backward pass in one serial pass gives the gradients of a float64 `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcompact
from jaxcompact._backends.cpu import backward_loop
from jaxcompact._core.jax_compat import without_dead_code
from jaxcompact._explain import choices_of
from tests.support.backends import forcing
from tests.support.scan_reference import compose, first_argmax, three_leaves, weighted_mean
from tests.support.tiers import SLOW, quick_first

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture(params=["loop", pytest.param("kernel", marks=pytest.mark.simd)])
def form(request, monkeypatch):
    monkeypatch.setattr(backward_loop, "_LEAST_SLICES", 256)  # An older JAX needs more.
    with forcing("xla" if request.param == "loop" else "simd"):
        yield request.param


def backward_forms(fn, *args):
    return {c.form for c in choices_of(fn, *args) if c.primitive.endswith("scan_derivative")}


def online_softmax(a, b):
    peak = jnp.maximum(a[0], b[0])
    return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak)


def rotations(a, b):
    """The product of complex numbers, whose two leaves read each other."""
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def near(*means):
    return lambda rng, shape: [np.float32(rng.normal(mean, 0.02, shape)) for mean in means]


OPERATORS = {
    "softmax": (online_softmax, near(0, 1)),
    "mean": (weighted_mean, near(1, 0)),
    "argmax": (first_argmax, near(0, 0)),
    "recurrence": (compose, near(0.9, 0)),
    "rotations": (rotations, near(1, 0)),
    "polynomials": (three_leaves, near(1, 0, 0)),
}


def by_a_loop(fn, leaves, axis=0, reverse=False):
    rows = [
        jnp.moveaxis(x, axis, 0)[:: -1 if reverse else 1] for x in jnp.broadcast_arrays(*leaves)
    ]
    step = lambda carry, row: (list(fn(carry, row)),) * 2
    _, later = lax.scan(step, [x[0] for x in rows], [x[1:] for x in rows])
    joined = (jnp.concatenate([x[:1], y]) for x, y in zip(rows, later, strict=True))
    return [jnp.moveaxis(y[:: -1 if reverse else 1], 0, axis) for y in joined]


def gradient_of(scan, varied=None, used=slice(None)):
    """The gradient in the `varied` arrays. Each used result has a cotangent of its own."""

    def gradient(*arrays):
        weights = lambda y, k: np.random.default_rng(k).normal(size=y.shape).astype(y.dtype)
        loss = lambda *xs: sum((y * weights(y, k)).sum() for k, y in enumerate(scan(*xs)[used]))
        return jax.grad(loss, varied or range(len(arrays)))(*arrays)

    return gradient


def assert_matches(ours, reference, form, *arrays):
    assert backward_forms(ours, *arrays) == {form}
    found = jax.jit(ours)(*arrays)
    with jax.enable_x64(True):
        expected = jax.jit(reference)(*(x.astype(np.float64) for x in arrays))
        for x, y in zip(*jax.device_get((found, expected)), strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4 * abs(y).max())


def check_operator(name, form, shape, axis, reverse=False, **keywords):
    fn, draw = OPERATORS[name]
    ours = lambda *leaves: jaxcompact.associative_scan(fn, leaves, reverse, axis)
    reference = lambda *leaves: by_a_loop(fn, leaves, axis, reverse)
    gradients = (gradient_of(scan, **keywords) for scan in (ours, reference))
    assert_matches(*gradients, form, *draw(np.random.default_rng(0), shape))


@pytest.mark.parametrize("name", quick_first(OPERATORS, ["softmax"]))
@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=SLOW)])
def test_operators(form, name, reverse):
    used = slice(1, None) if name == "recurrence" else slice(None)
    check_operator(name, form, (3, 37, 101), 1, reverse, used=used)


@pytest.mark.slow
@pytest.mark.parametrize(
    "varied, used", [((1,), slice(1, 2)), ((0,), slice(1, 2)), (None, slice(1))]
)
def test_some_leaves_are_varied_and_some_results_used(form, varied, used):
    check_operator("softmax", form, (9, 300), 0, varied=varied, used=used)


@pytest.mark.simd
@pytest.mark.parametrize(
    "shape, axis",
    [((37, 301), 1), *(pytest.param(*x, marks=SLOW) for x in [((33, 9, 3), 1), ((1100, 17), 0)])],
)
def test_the_kernel_takes_any_axis(shape, axis):
    with forcing("simd"):
        check_operator("mean", "kernel", shape, axis, reverse=True)


@pytest.mark.simd
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (300,)], ids=["a scalar", "a row"])
def test_what_the_operator_closes_over(shape):
    def gradient(scan):
        soft = lambda scale: (
            lambda a, b: [a[0] + b[0] + a[0] * b[0] / jnp.broadcast_to(scale, b[0].shape)]
        )
        return gradient_of(lambda x, scale: scan(soft(scale), [x]))

    (x,), (scale,) = (near(m)(np.random.default_rng(0), s) for m, s in [(0, (9, 300)), (2, shape)])
    with forcing("simd"):
        assert_matches(
            gradient(jaxcompact.associative_scan), gradient(by_a_loop), "kernel", x, scale
        )


def test_the_gradient_of_a_shared_decay_is_not_stored(form):
    a, b = np.ones(300, np.float32), np.ones((9, 300), np.float32)
    assert not backward_forms(gradient_of(lambda a, b: [jaxcompact.linear_recurrence(a, b)]), a, b)


@pytest.mark.slow
def test_no_nan_crosses_a_choice_of_the_operators_own(form):
    restarting = lambda a, b: (a[0] | b[0], jnp.where(b[0], b[1], a[1] * b[1]))
    starts = np.indices((8, 300))[0] == 4
    gradient = jax.grad(lambda x: jaxcompact.associative_scan(restarting, (starts, x))[1][:4].sum())
    x = np.where(starts, np.nan, 1).astype(np.float32)
    assert backward_forms(gradient, x) == {form}
    np.testing.assert_array_equal(jax.jit(gradient)(x)[:4, 7], [4, 3, 2, 1])


@pytest.mark.simd
@pytest.mark.slow
def test_a_real_leaf_that_a_complex_one_reads():
    def pair_sums(f, g):
        """The second leaf also adds the product of every two elements of the first."""
        total = jnp.maximum(f[0], -1e9) + g[0]  # The maximum makes it an operator that chooses.
        return total, f[1] + g[1] + f[0].astype(g[1].dtype) * g[0].astype(g[1].dtype)

    def gradient(scan):
        def parts(x, y):
            totals, sums = scan(pair_sums, (x, lax.complex(y, x)))
            return [totals, sums.real, sums.imag]

        return gradient_of(parts)

    arrays = near(0, 1)(np.random.default_rng(0), (9, 300))
    with forcing("simd"):
        assert_matches(
            gradient(jaxcompact.associative_scan), gradient(by_a_loop), "kernel", *arrays
        )


@pytest.mark.slow
def test_a_pull_back_of_float64_outlives_enable_x64():
    with jax.enable_x64(True):
        maxima, pull_back = jax.vjp(jaxcompact.cummax, jnp.arange(9.0))
    (gradient,) = pull_back(maxima)
    assert gradient.dtype == np.float64 and gradient.tolist() == list(range(9))


@pytest.mark.parametrize("reverse", [pytest.param(False, marks=SLOW), True])
def test_a_recurrence_with_an_init(form, reverse):
    def reference(a, b, init):
        return [lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, init, (a, b), reverse=reverse)[1]]

    ours = lambda a, b, init: [jaxcompact.linear_recurrence(a, b, init=init, reverse=reverse)]
    a, b, inits = near(0.9, 0, 1)(np.random.default_rng(0), (9, 300))
    assert_matches(gradient_of(ours), gradient_of(reference), form, a, b, inits[0])


@pytest.mark.slow
def test_only_the_gradient_in_the_init_is_used(form):
    a, b, inits = near(0.9, 0, 1)(np.random.default_rng(0), (9, 300))
    gradient = gradient_of(lambda a, b, init: [jaxcompact.linear_recurrence(a, b, init=init)])
    alone = jax.jit(lambda *xs: gradient(*xs)[2])(a, b, inits[0])
    np.testing.assert_allclose(alone, jax.jit(gradient)(a, b, inits[0])[2], atol=1e-5)


@pytest.mark.slow
def test_no_nan_crosses_a_reset(form):
    resets = np.arange(9) == 4
    ours = gradient_of(lambda *xs: jaxcompact.associative_scan(weighted_mean, xs, resets=resets))
    clean = near(1, 0)(np.random.default_rng(0), (9, 300))
    assert backward_forms(ours, *clean) == {form}
    for spoilt, other in (slice(4), slice(4, None)), (slice(4, None), slice(4)):
        arrays = [jnp.asarray(x).at[spoilt].set(np.nan) for x in clean]
        for x, y in zip(jax.jit(ours)(*arrays), jax.jit(ours)(*clean), strict=True):
            np.testing.assert_array_equal(x[other], y[other])


@pytest.mark.slow
@pytest.mark.parametrize("in_axes", [(0, 0), (None, 1), (2, 2)])
def test_gradients_of_each_example(form, in_axes):
    ours = lambda *leaves: jaxcompact.associative_scan(weighted_mean, leaves)
    reference = lambda *leaves: by_a_loop(weighted_mean, leaves)
    pairs = zip(near(1, 0)(np.random.default_rng(0), (3, 9, 100)), in_axes, strict=True)
    arrays = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in pairs]
    gradients = (jax.vmap(gradient_of(f, used=slice(1, 2)), in_axes) for f in (ours, reference))
    assert_matches(*gradients, form, *arrays)


@pytest.mark.simd
@pytest.mark.slow
def test_a_long_sum_of_cotangents_does_not_stall():
    """All go to the first element. In float32, each 1 would be rounded away after the large one."""
    x, cotangent = -np.indices((2000, 16), np.float32)[0], np.ones((2000, 16), np.float32)
    cotangent[-1] = 2**25
    pull_back = lambda x: jax.vjp(jaxcompact.cummax, x)[1](cotangent)[0]
    with forcing("simd"):
        assert backward_forms(pull_back, x) == {"kernel"}
        np.testing.assert_array_equal(jax.jit(pull_back)(x)[0], np.float32(2**25 + 1999))


def test_an_unused_result_is_not_computed_for_the_backward_pass():
    two = lambda a, b: (*weighted_mean(a[:2], b[:2]), a[2] + b[2] + a[2] * b[2])
    gradient = gradient_of(lambda *xs: jaxcompact.associative_scan(two, xs), used=slice(2))
    arrays = near(1, 0, 1)(np.random.default_rng(0), (9, 300))
    traced = jax.make_jaxpr(functools.partial(without_dead_code, gradient))(*arrays)
    counts = {eqn.primitive.name: len(eqn.outvars) for eqn in traced.eqns}
    assert counts["jaxcompact_block_scan"] == counts["jaxcompact_scan_derivative"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("shape, axis", [((64, 2, 5), 0), ((7, 9, 300), 1)])
def test_a_derivative_runs_in_the_order_of_memory(shape, axis):
    """The product moves vmap's axis to the front, and the scans move it back."""
    of_one = lambda x, scale: jaxcompact.cummax(x * scale, axis)
    mapped = jax.vmap(of_one, (len(shape) - 1, None), len(shape) - 1)
    gradient = jax.jit(jax.grad(lambda x, scale: (mapped(x, scale) ** 2).sum()))
    compiled = gradient.lower(np.ones(shape, np.float32), np.ones(shape[:-1], np.float32)).compile()
    assert " transpose(" not in compiled.as_text()
