"""Operators on small arrays, on each kind of mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxcompact
from devtools.hlo import collectives
from jaxcompact._explain import choices_of
from tests.support.choices import misses_of
from tests.support.meshes import auto_mesh, make_mesh, mesh_named, shard
from tests.support.tiers import quick_first

PLACES = ["one device", "explicit", "auto", "mixed", "shard_map"]
ANGLES = np.random.default_rng(0).normal(size=(4, 36_000)).astype(np.float32)
TURNS = np.stack([np.cos(ANGLES), -np.sin(ANGLES), np.sin(ANGLES), np.cos(ANGLES)], -1)
TURNS = TURNS.reshape(4, -1, 2, 2)
FLIP = np.float32([[0, 1], [1, 0]])


def products(x, between=None):
    """With `between`, the operator closes over a traced array."""
    product = jnp.matmul if between is None else lambda a, b: a @ between[None, None] @ b
    return jaxcompact.associative_scan(product, x, axis=1)


def coupled(x):
    """A product of complex numbers, as two leaves that read each other."""
    product = lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0])
    return jaxcompact.associative_scan(product, (x[..., 0, 0], x[..., 1, 0]), axis=1)[0]


def gradient(fn):
    return lambda x: jax.vjp(fn, x)[1](fn(x))[0]


FUNCTIONS = {
    "products": products,
    "under vmap": jax.vmap(functools.partial(jaxcompact.associative_scan, jnp.matmul)),
    "closed over": lambda x: products(x, jax.lax.optimization_barrier(jnp.asarray(FLIP))),
    "gradient": gradient(products),
    "gradient of coupled leaves": gradient(coupled),
}


@functools.cache
def on_one_device(name):
    with jax.set_mesh(None):
        return np.asarray(jax.jit(FUNCTIONS[name])(TURNS))


def check(name, fn, x, backend="simd"):
    program, expected = jax.jit(fn).lower(x).compile(), on_one_device(name)
    np.testing.assert_allclose(program(x), expected, atol=1e-3 * abs(expected).max())
    assert backend in {c.backend for c in choices_of(fn, x) if "array_scan" in c.primitive}
    return program


@pytest.mark.parametrize("name", quick_first(FUNCTIONS, ["products"]))
@pytest.mark.parametrize("place", quick_first(PLACES, ["auto", "shard_map"]))
def test_a_sharded_batch(name, place):
    mesh = {"one device": make_mesh(1), "shard_map": auto_mesh(4)}.get(place) or mesh_named(place)
    fn = FUNCTIONS[name]
    if place == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    assert not collectives(check(name, fn, shard(mesh, TURNS, mesh.axis_names)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["products", "gradient"])
@pytest.mark.parametrize("place", ["explicit", "auto"])
def test_a_sharded_axis(name, place):
    with jax.set_mesh(mesh := mesh_named(place)):
        program = check(name, FUNCTIONS[name], shard(mesh, TURNS, None, "i"), backend="cpu")
    assert sum(collectives(program)) < TURNS.nbytes / 20


@pytest.mark.slow
@pytest.mark.parametrize("between", [lambda w: w, jax.nn.relu], ids=["plain", "custom derivative"])
def test_derivatives_by_a_parameter_that_a_shard_map_shares(between):
    def loss(x, w):
        product = lambda a, b: a @ between(w)[None, None] @ b
        return (jaxcompact.associative_scan(product, x, axis=1)[..., 0, 0] ** 2).sum()

    def first_and_second(loss):
        by_both, w = jax.grad(loss, (0, 1)), jnp.asarray(FLIP)
        return jax.jit(lambda x: jax.jvp(by_both, (x, w), (x, w)))(TURNS[:, :6])

    summed = lambda *args: jax.lax.psum(loss(*args), "i")
    mapped = jax.shard_map(summed, mesh=auto_mesh(2), in_specs=(P("i"), P()), out_specs=P())
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3)
    jax.tree.map(close, first_and_second(mapped), first_and_second(loss))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["explicit", "auto"])
def test_sharded_elements(place):
    x = TURNS[:, :100]
    sharded = shard(make_mesh(2) if place == "explicit" else auto_mesh(2), x, None, None, "i")
    twisted = lambda a, b: jnp.where(b[..., :1] > 0, a + b, b)
    scan = jax.jit(functools.partial(jaxcompact.associative_scan, twisted, axis=1))
    np.testing.assert_allclose(scan(sharded), scan(x), atol=1e-4)


@pytest.mark.slow
def test_an_operator_that_does_not_unroll_takes_the_tree():
    largest = lambda a, b: jnp.sort(jnp.concatenate([a, b], -1))[..., 2:]
    scan = functools.partial(jaxcompact.associative_scan, largest, axis=1)
    x, sharding = np.sort(TURNS[:, :50, 0]), jax.NamedSharding(auto_mesh(4), P("i"))
    assert "on a mesh" in misses_of(scan, jax.device_put(x, sharding))
    # Here the types show no mesh, so the primitive learns of it only while it is lowered.
    later = jax.jit(lambda x: jax.lax.with_sharding_constraint(scan(x), sharding))
    np.testing.assert_array_equal(later(x), jax.jit(scan)(x))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["4, 9, 2, 2", "4 * b, 9, 2, 2"])
def test_an_export(shape):
    x = shard(auto_mesh(4), TURNS[:, :9], "i")
    given = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype, sharding=x.sharding)
    found = jax.export.export(jax.jit(products))(given).call(x)
    np.testing.assert_allclose(found, on_one_device("products")[:, :9], atol=1e-5)
