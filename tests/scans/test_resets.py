"""With `resets`, each segment is scanned as a call of its own would be."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same, random_mask
from tests.support.scan_reference import compose, odd_maps, serial_scan
from tests.support.tiers import SLOW, on_backends, quick_first

NAMES = ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"]
MODES = {"plain": {}, "reverse, exclusive": {"reverse": True, "exclusive": True}}


def by_segment(scan, elems, resets, reverse=False):
    """`scan` of each segment along the first axis."""
    cuts = [0, *(np.flatnonzero(resets) + reverse), len(resets)]
    spans = [slice(start, stop) for start, stop in itertools.pairwise(cuts) if start < stop]
    parts = [scan(jax.tree.map(lambda x, span=span: x[span], elems)) for span in spans]
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


@pytest.mark.parametrize("shape", quick_first([(9001,), (333, 40), (21, 3)], [(9001,)]), ids=str)
@pytest.mark.parametrize(
    "mode",
    [
        {"reverse": True, "exclusive": True, "init": (3, 5)},
        *quick_first([{}, {"init": (3, 5)}], []),
    ],
    ids=str,
)
@on_backends(gpu=SLOW)
def test_an_operator_that_does_not_commute(build, shape, mode):
    maps, resets = odd_maps(shape), random_mask(shape[0], 9 / shape[0])
    resets[[0, 1, -1]] = True
    scan = lambda maps, resets: jaxcompact.associative_scan(compose, maps, resets=resets, **mode)
    alone = functools.partial(serial_scan, compose, **mode)
    expected = by_segment(alone, maps, resets, "reverse" in mode)
    assert_same(build(scan, maps, resets)(maps, resets), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mode", MODES)
def test_values_and_gradients_ignore_a_nan_in_another_segment(build, name, mode):
    x = np.random.default_rng(0).uniform(0.5, 2, 24).astype(np.float32)
    x[[9, 14]], reverse = [np.nan, np.inf], "reverse" in mode
    resets = np.isin(np.arange(24), [7, 15] if reverse else [8, 16])
    scan = functools.partial(getattr(jaxcompact, name), **MODES[mode])

    def with_derivatives(x, resets=None):
        found, pull_back = jax.vjp(functools.partial(scan, resets=resets), x)
        return (
            found,
            pull_back(jnp.ones_like(x))[0],
            jax.jvp(lambda x: scan(x, resets=resets), (x,), (x,))[1],
        )

    found = np.asarray(build(with_derivatives, x, resets)(x, resets))
    expected = np.asarray(by_segment(jax.jit(with_derivatives), x, resets, reverse))
    clean = np.r_[:8, 16:24]
    assert not np.isnan(found[:, clean]).any()
    np.testing.assert_allclose(found[:, clean], expected[:, clean], 1e-5)
    np.testing.assert_allclose(found[0], expected[0], 1e-5)


X = np.arange(24, dtype=np.int32).reshape(2, 3, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, axis, aligned",
    [
        ((3,), 1, (1, 3, 1)),
        ((2, 3), 1, (2, 3, 1)),
        ((1, 3, 4), -2, (1, 3, 4)),
        ((2, 1), 2, (2, 1, 1)),
        ((), 0, (1, 1, 1)),
        ((24,), None, (2, 3, 4)),
        ((1, 3), None, (1, 3, 1)),
    ],
    ids=str,
)
def test_shapes(shape, axis, aligned):
    resets = np.asarray(random_mask(shape, 0.7))
    full = np.broadcast_to(resets.reshape(aligned), X.shape)
    x, full, along = (X.ravel(), full.ravel(), 0) if axis is None else (X, full, axis)
    add = lambda a, b: (a[0] | b[0], np.where(b[0], b[1], a[1] + b[1]))
    assert_same(jaxcompact.cumsum(X, axis, resets=resets), serial_scan(add, (full, x), along)[1])


@pytest.mark.parametrize(
    "resets, axis, error, message",
    [
        (np.zeros(3, np.int32), 1, TypeError, "resets must hold booleans.*resets != 0"),
        ([True] * 3, 1, TypeError, "resets must be an array"),
        (np.zeros(2, bool), 1, ValueError, r"resets must have shape \(3,\).*Got shape \(2,\)"),
        (np.zeros((3, 4), bool), 1, ValueError, "the leading axes of a"),
        (np.zeros((2, 3, 4, 1), bool), 1, ValueError, "the leading axes of a"),
        (np.zeros(2, bool), None, ValueError, r"resets must have shape \(24,\)"),
    ],
)
def test_bad_resets(resets, axis, error, message):
    with pytest.raises(error, match=f"cumsum: .*{message}"):
        jaxcompact.cumsum(X, axis, resets=resets)


def test_the_error_names_the_leaf():
    with pytest.raises(ValueError, match=r"resets must have.*elems\[0\]"):
        jaxcompact.associative_scan(compose, (X[..., :1], X), resets=np.zeros(X.shape, bool))


def test_booleans_and_no_elements():
    flags, resets = np.array([True, False, False]), np.array([False, False, True])
    assert_same(jaxcompact.cummax(flags, resets=resets), np.array([True, True, False]))
    assert jaxcompact.cumsum(X[:0], 0, resets=resets[:0]).shape == (0, 3, 4)


MATRICES = np.random.default_rng(0).integers(-2, 3, (40, 2, 2), np.int32)
OTHER_OPERATORS = {
    "matrices": (jnp.matmul, MATRICES, np.int32([[1, 2], [0, 1]])),
    "own derivative": (jnp.logaddexp, np.float32(MATRICES[:, 0]), np.float32(0.5)),
    "two ranks": (
        lambda f, g: (f[0] * g[0], g[0][:, None] * f[1] + g[1]),
        (MATRICES[:, 0, 0], MATRICES[:, 1]),
        (np.int32(3), np.int32(5)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_OPERATORS)
@pytest.mark.parametrize("how", ["eager", "jit", "sharded"])
def test_other_operators(name, how):
    (fn, elems, init), resets = OTHER_OPERATORS[name], random_mask(40, 0.15)
    scan = functools.partial(jaxcompact.associative_scan, fn, init=init, exclusive=True)
    args = shard(make_mesh(4), (elems, resets), "i") if how == "sharded" else (elems, resets)
    found = (jax.jit(scan) if how == "jit" else scan)(args[0], resets=args[1])
    expected = by_segment(
        functools.partial(serial_scan, fn, init=init, exclusive=True), elems, resets
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cumsum", "cummax", "cumlogsumexp"])
def test_along_a_sharded_axis_and_under_vmap(name):
    x, resets = (
        np.random.default_rng(0).normal(size=(2, 16)).astype(np.float32),
        random_mask((2, 16), 0.2),
    )
    scan = jax.vmap(
        lambda x, resets: getattr(jaxcompact, name)(x, 0, exclusive=True, resets=resets)
    )

    @jax.jit
    def with_gradient(x, resets):
        found, pull_back = jax.vjp(lambda x: scan(x, resets), x)
        return found, *pull_back(x)

    expected, mesh = with_gradient(x, resets), make_mesh(4)
    with jax.set_mesh(mesh):
        found = with_gradient(shard(mesh, x, None, "i"), resets)
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)


LINEAR = {
    "cumsum": jaxcompact.cumsum,
    "exclusive": functools.partial(jaxcompact.cumsum, reverse=True, exclusive=True),
    "jnp.add": functools.partial(jaxcompact.associative_scan, jnp.add),
    "from an init": lambda x, resets: jaxcompact.associative_scan(
        jnp.add, x, init=x.sum(), resets=resets
    ),
    "a recurrence": lambda x, resets: jaxcompact.linear_recurrence(
        2.0, x, init=x.sum(), resets=resets
    ),
}


@pytest.mark.parametrize("devices", quick_first([0, 2], [0]))
@pytest.mark.parametrize("name", quick_first(LINEAR, ["cumsum", "exclusive"]))
def test_linear_transpose(name, devices):
    scan = functools.partial(LINEAR[name], resets=np.array([0, 0, 1, 0, 1, 1], bool))
    matrix, cotangent = (
        np.stack([scan(x) for x in np.eye(6, dtype=np.float32)]),
        np.float32(3 ** np.arange(6)),
    )
    mesh = make_mesh(devices) if devices else None
    with jax.set_mesh(mesh):
        cotangent = shard(mesh, cotangent, "i") if devices else cotangent
        (found,) = jax.linear_transpose(scan, cotangent)(cotangent)
    assert_same(found, matrix @ np.asarray(cotangent))


ON_A_WHOLE_INPUT = {
    "exclusive": functools.partial(jaxcompact.cumsum, axis=0, exclusive=True),
    "init": functools.partial(jaxcompact.associative_scan, jnp.add, init=3),
    "a gradient": lambda x, resets: jax.vjp(
        functools.partial(jaxcompact.cumlogsumexp, resets=resets), x
    )[1](jnp.ones_like(resets, x.dtype)),
}


@pytest.mark.parametrize("names", [("i", None), (None, "i")], ids=["axis", "batch"])
@pytest.mark.parametrize("name", quick_first(ON_A_WHOLE_INPUT, ["exclusive"]))
def test_resets_may_be_sharded_where_the_input_is_not(name, names):
    scan, x, resets = ON_A_WHOLE_INPUT[name], jnp.ones((16, 4)), random_mask((16, 4), 0.3)
    found = scan(x, resets=shard(make_mesh(4), resets, *names))
    np.testing.assert_allclose(found, scan(x, resets=jnp.asarray(resets)), 1e-6)
