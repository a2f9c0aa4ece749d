"""Values and derivatives at infinities, ties, zeros and great lengths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxcompact
from tests.support.choices import last_path
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same
from tests.support.tiers import SLOW, on_backends, quick_first

INF = np.inf
# A scan, its options, an input, and the gradient of the last result.
GRADIENTS = {
    "-inf at the end": ("cumlogsumexp", {}, [0, 0, -INF, -INF], [0.5, 0.5, 0, 0]),
    "-inf at the start": ("cumlogsumexp", {}, [-INF, -INF, 1, 1], [0, 0, 0.5, 0.5]),
    "only -inf": ("cumlogsumexp", {}, [-INF] * 4, [0] * 4),
    "inf": ("cumlogsumexp", {}, [0, INF, 1, -INF], [0, 1, 0, 0]),
    "-inf after the identity": (
        "cumlogsumexp",
        {"exclusive": True},
        [-INF, 1, -INF, 2],
        [0, 1, 0, 0],
    ),
    "a lost count": ("cumlogsumexp", {}, [-1e9] * 4, [0.25] * 4),
    "a tie with the identity": ("cummax", {"exclusive": True}, [-INF, -INF, -INF, 1], [0, 0, 1, 0]),
    "the same for cummin": ("cummin", {"exclusive": True}, [INF, INF, INF, 1], [0, 0, 1, 0]),
    "ties": ("cummax", {}, [3, 1, 3, 2], [0, 0, 1, 0]),
    "zeros": ("cumprod", {}, [2, 0, 3, 4], [0, 24, 0, 0]),
}


def gradient_of_the_last(case):
    name, mode, x, expected = GRADIENTS[case]
    scan = functools.partial(getattr(jaxcompact, name), **mode)
    gradient = lambda x, last: jax.vjp(scan, x)[1](last)[0]
    return gradient, (np.float32(x), np.float32([0, 0, 0, 1])), np.float32(expected)


@on_backends(gpu=SLOW)
@pytest.mark.parametrize(
    "case", quick_first(GRADIENTS, ["a lost count", "a tie with the identity"])
)
def test_gradients(build, case):
    gradient, args, expected = gradient_of_the_last(case)
    assert_same(build(gradient, *args)(*args), expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", GRADIENTS)
def test_gradients_across_shards(case):
    (gradient, args, expected), mesh = gradient_of_the_last(case), make_mesh(2)
    with jax.set_mesh(mesh):
        assert_same(jax.jit(gradient)(*shard(mesh, args, "i")), expected)


@pytest.mark.parametrize(
    "scan",
    [jaxcompact.cumlogsumexp, lambda x: jaxcompact.linear_recurrence(x, x, init=x.sum())],
    ids=["cumlogsumexp", "linear_recurrence"],
)
def test_the_gradient_of_no_elements(scan):
    assert jax.grad(lambda x: scan(x).sum())(jnp.ones((0, 3))).shape == (0, 3)


def test_a_shift_of_logits_with_masked_entries():
    last = lambda s: jaxcompact.cumlogsumexp(s + np.float32([0, 1, -INF, -INF]))[-1]
    assert jax.jvp(last, (0.0,), (1.0,))[1] == pytest.approx(1) == jax.grad(last)(0.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cumprod", "cummax", "cumlogsumexp"])
def test_second_derivatives_at_zeros(name):
    with jax.enable_x64(True):
        x = jnp.array([2.0, 0, 3, -1, 0.5]) if name == "cummax" else jnp.array([2.0, 0, 3, 0, 2])
        resets = np.array([False, False, False, False, True])
        check_grads(jax.jit(functools.partial(getattr(jaxcompact, name), resets=resets)), (x,), 2)


@pytest.mark.parametrize("exclusive", [False, True])
def test_complex_logarithms_of_zero(live_backend, exclusive):
    found = jaxcompact.cumlogsumexp(np.complex64([-INF, 1 + 1j, -INF]), exclusive=exclusive)
    assert_same(found, np.complex64([-INF, -INF if exclusive else 1 + 1j, 1 + 1j]))


@pytest.mark.parametrize("x", [[5000j, 95], [-INF, 1 - 9j], [4j]], ids=str)
def test_complex_logarithms_are_on_the_principal_branch(live_backend, x):
    x = np.complex64(x)
    with np.errstate(divide="ignore"):
        expected = np.log(np.exp(np.complex128(x)).cumsum())
    np.testing.assert_allclose(jaxcompact.cumlogsumexp(x), expected, 1e-6, 1e-3)


@pytest.mark.cpu
@pytest.mark.usefixtures("on_the_cpu")
class TestOnACpu:
    @pytest.mark.parametrize("x64, large", [(False, 1e20), (True, 1e200)])
    def test_factors_that_a_result_does_not_have_spoil_no_gradient(self, x64, large):
        with jax.enable_x64(x64):
            gradient = jax.grad(lambda x: jaxcompact.cumprod(x)[1])(jnp.array([0, 2, large, large]))
        assert gradient.tolist() == [2, 0, 0, 0]

    @pytest.mark.parametrize("reverse", [False, True])
    @pytest.mark.parametrize(
        "shape", quick_first([(4097,), (13,), (13, 999), (99, 3), (99, 300)], [(4097,)]), ids=str
    )
    def test_a_product_stays_zero_however_large_the_later_factors(self, shape, reverse):
        x = np.full(shape, 1e50 if shape == (4097,) else 1e200)
        x[-1 if reverse else 0] = 0
        with jax.enable_x64(True):
            assert not np.any(jaxcompact.cumprod(x, 0, reverse=reverse))
            assert not np.any(jaxcompact.linear_recurrence(x, 0 * x, reverse=reverse))

    @pytest.mark.parametrize("shape", quick_first([(2**22,), (2**20 + 3, 3)], [(2**22,)]), ids=str)
    def test_a_long_float64_sum_is_accurate_and_never_decreases(self, shape):
        x = np.full(shape, 0.1)
        x[1000:3000], x[5000::7] = 0, 1e-30
        with jax.enable_x64(True):
            sums = np.asarray(jaxcompact.cumsum(x, 0))
        np.testing.assert_allclose(sums, 0.1 * (x == 0.1).cumsum(0), 1e-14)
        rises = np.diff(sums, axis=0)
        assert (rises >= 0).all() and not rises[x[1:] == 0].any()

    @pytest.mark.slow
    def test_a_long_float64_sum_keeps_its_infinities(self):
        x = np.ones(100_003)
        x[[50_000, 70_000]] = INF, -INF
        with jax.enable_x64(True), np.errstate(invalid="ignore"):
            assert_same(jaxcompact.cumsum(x, reverse=True), x[::-1].cumsum()[::-1])

    def test_logits_too_small_to_move_a_float32_total_still_add_up(self):
        x = np.full((4000, 256), -9, np.float32)
        x[0] = 9
        assert last_path(jaxcompact.cumlogsumexp, x) == ("cpu", "loop")
        expected = np.logaddexp.accumulate(x, dtype=np.float64)
        assert expected[-1, 0] - 9 > 5e-5
        np.testing.assert_allclose(jaxcompact.cumlogsumexp(x), expected, 2e-7)
