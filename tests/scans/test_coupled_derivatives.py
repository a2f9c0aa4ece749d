"""Where a leaf's slope is no scalar, its derivative is still a scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

import jaxcompact
from jaxcompact._explain import choices_of
from tests.support.cpu_executables import compile_on_cpu
from tests.support.meshes import make_mesh, shard
from tests.support.scan_reference import affine_maps
from tests.support.tiers import quick_first

RNG = np.random.default_rng(0)


def product_of_complex_numbers(f, g):
    return f[0] * g[0] - f[1] * g[1], f[0] * g[1] + f[1] * g[0]


def with_a_conjugate(a, b):
    return jnp.conj(jnp.conj(a) * jnp.conj(b))


def log_matmul(a, b):
    return jax.nn.logsumexp(a[..., None] + b[..., None, :, :], -2)


def near(center, *shape):
    return center + RNG.normal(0, 0.2, shape)


# An operator, and its elements for a length.
CASES = {
    "a cycle": (product_of_complex_numbers, lambda n: (near(1, n, 3), near(0, n, 3))),
    "a conjugate": (with_a_conjugate, lambda n: near(1, n) + 1j * near(0, n)),
    "matrices": (jnp.matmul, lambda n: near(np.eye(3), n, 3, 3)),
    "affine maps": (affine_maps, lambda n: (near(np.eye(2), n, 2, 2), near(0, n, 2))),
    "logarithms of matrices": (log_matmul, lambda n: near(0, n, 2, 2)),
}


def assert_close(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-8), found, expected)


def gradient_of(scan):
    return lambda elems: (lambda results, back: back(results)[0])(*jax.vjp(scan, elems))


@pytest.fixture(autouse=True)
def in_double_precision():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("case", quick_first(CASES, ["affine maps"]))
@pytest.mark.parametrize("length", quick_first([3, 6, 9], [6]))
def test_gradients_are_those_of_lax(case, length):
    fn, draw = CASES[case]
    elems = draw(length)
    scan = lambda module: functools.partial(module.associative_scan, fn, reverse=length == 6)
    with jax.default_device(jax.devices("cpu")[0]):  # On a GPU, lax's can abort JAX 0.11.2.
        expected = jax.jit(gradient_of(scan(lax)))(elems)
    assert_close(jax.jit(gradient_of(scan(jaxcompact)))(elems), expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["a cycle", "affine maps"])
def test_second_derivatives_with_resets_under_vmap(case):
    fn, draw = CASES[case]
    resets = np.arange(7) == 4
    scan = functools.partial(jaxcompact.associative_scan, fn, resets=resets)
    batch = jax.tree.map(lambda *xs: jnp.stack(xs, 1), draw(7), draw(7))
    check_grads(jax.jit(jax.vmap(scan, 1, 1)), (batch,), 2)


@pytest.mark.slow
def test_on_a_mesh_it_is_a_scan_of_arrays_too():
    fn, draw = CASES["a cycle"]
    elems = jax.tree.map(lambda x: x[:, :2], draw(9))
    ours, theirs = (
        gradient_of(functools.partial(m.associative_scan, fn)) for m in (jaxcompact, lax)
    )
    sharded = shard(make_mesh(2), elems, None, "i")
    assert_close(jax.jit(ours)(sharded), theirs(elems))
    assert "jaxcompact_array_scan" in {choice.primitive for choice in choices_of(ours, sharded)}


@pytest.mark.cpu
@pytest.mark.usefixtures("native_loops")
def test_a_gradient_stores_no_products_of_matrices():
    a, b = (jax.ShapeDtypeStruct((50_000, *row), np.float32) for row in ((8, 8), (8,)))
    states = lambda elems: jaxcompact.associative_scan(affine_maps, elems)[1]
    compiled = compile_on_cpu(gradient_of(states), (a, b))
    assert compiled.as_text().count(" while(") == 2
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * a.size
