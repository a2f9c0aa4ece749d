"""A mask that is known while tracing needs no size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcompact
from tests.support.choices import primitives_of
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same, random_mask

MASK = random_mask(9000, 0.3)
X = np.random.default_rng(1).random(9000, np.float32)
INDICES = np.int32(np.flatnonzero(MASK))
CALLS = {
    "compact": (lambda mask, x: jaxcompact.compact(mask, x).values, X[MASK]),
    "compress": (jaxcompact.compress, X[MASK]),
    "extract": (jaxcompact.extract, X[MASK]),
    "shorter condition": (lambda mask, x: jaxcompact.compress(mask, jnp.tile(x, 2)), X[MASK]),
    "far shorter condition": (lambda mask, x: jaxcompact.compress(mask, jnp.tile(x, 9)), X[MASK]),
    "nonzero": (lambda mask, _: jaxcompact.nonzero(mask)[0], INDICES),
    "flatnonzero": (lambda mask, _: jaxcompact.flatnonzero(mask), INDICES),
    "argwhere": (lambda mask, _: jaxcompact.argwhere(mask)[:, 0], INDICES),
    "findall": (lambda mask, _: jaxcompact.findall(mask), INDICES),
    "predicate": (lambda mask, _: jaxcompact.findall(lambda v: v.astype(int) > 0, mask), INDICES),
    "table": (
        lambda mask, _: jaxcompact.findall(lambda v: jnp.arange(2)[v.astype(int)], mask),
        INDICES,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
@pytest.mark.parametrize("name", CALLS)
def test_under_jit(name, kind):
    (call, expected), mask = CALLS[name], kind(MASK)
    assert_same(jax.jit(lambda x: call(mask, x))(X), expected)


def keep(x):
    return jaxcompact.compact(MASK, x).values


def test_under_other_transformations():
    rows = np.stack([X, -X])
    assert_same(jax.jit(jax.vmap(keep))(rows), rows[:, MASK])
    assert_same(lax.map(keep, rows), rows[:, MASK])
    assert_same(jax.jit(jax.grad(lambda x: jax.checkpoint(keep)(x).sum()))(X), np.float32(MASK))
    assert jax.eval_shape(keep, X).shape == INDICES.shape
    exported = jax.export.export(jax.jit(keep))(X)
    assert_same(exported.call(X), X[MASK])


@pytest.mark.slow
def test_on_a_mesh():
    mesh = make_mesh(2)
    assert_same(jax.jit(keep)(shard(mesh, X, "i")), X[MASK])
    twice = shard(mesh, np.tile(X, 2), "i")
    each = jax.shard_map(keep, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    assert_same(jax.jit(each)(twice), np.tile(X[MASK], 2))
    with jax.set_mesh(mesh):
        assert_same(jax.jit(keep)(shard(mesh, X, "i")), X[MASK])
        for run in each, jax.jit(each):
            assert_same(run(twice), np.tile(X[MASK], 2))


def test_a_python_scalar():
    assert_same(jax.jit(lambda x: jaxcompact.compact(True, x).values)(X), X[None])


def test_a_longer_condition_is_checked():
    with pytest.raises(ValueError, match="out of bounds"):
        jax.jit(lambda x: jaxcompact.compress(MASK, x))(X[:99])
    padded = np.pad(MASK, (0, 5))
    assert_same(jax.jit(lambda x: jaxcompact.compress(padded, x))(X), X[MASK])


def test_a_traced_threshold_still_needs_a_size():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="static size="):
        jax.jit(lambda limit: jaxcompact.findall(lambda v: v > limit, X))(0.5)


def test_the_program_holds_no_padding():
    few = np.arange(9000) < 11
    traced = jax.jit(lambda x: jaxcompact.compact(few, x).values).trace(X)
    assert "size=11" in str(traced.jaxpr) and "tile_count" not in str(traced.jaxpr)


def test_under_a_transfer_guard():
    x = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        found = jax.jit(lambda x: (keep(x), jaxcompact.compact(True, x, size=1).values))(x)
    assert_same(found, (X[MASK], X[None]))


def test_values_of_a_symbolic_length():
    longer = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n + 9000"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: jaxcompact.compress(MASK, x)))(longer)
    assert_same(exported.call(np.tile(X, 2)), X[MASK])


def test_explain_counts_it_too():
    assert "scatter" in primitives_of(lambda x: keep(x) + X[MASK], X)
