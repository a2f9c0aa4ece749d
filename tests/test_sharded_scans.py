"""Scans along an axis that is sharded on an explicit mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from benchmarks.hlo import collectives
from benchmarks.sharding import compile_call
from tests.meshes import make_mesh, shard, spec
from tests.reference import assert_same
from tests.scan_reference import compose, odd_maps

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mode", ["plain", "init", "exclusive"])
@pytest.mark.parametrize(
    "mesh, shape, axis, names",
    [((8,), (8,), 0, ("i",)), ((2, 4), (2, 4004, 3), 1, ("i", "j", None))],
    ids=["one element each", "middle axis"],
)
def test_an_operator_that_does_not_commute(mesh, shape, axis, names, mode, reverse):
    init, maps = None if mode == "plain" else (3, 5), odd_maps(shape)
    settings = {"axis": axis, "reverse": reverse, "init": init, "exclusive": mode == "exclusive"}
    scan = jax.jit(functools.partial(jaxcompact.associative_scan, compose, **settings))
    found = scan(shard(make_mesh(*mesh), maps, *names))
    assert_same(found, scan(maps))
    assert spec(found[0]) == spec(found[1]) == names


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"])
def test_named_scans(name):
    x = np.random.default_rng(0).uniform(0.9, 1.1, 8 * 101).astype(np.float32)
    scan = functools.partial(getattr(jaxcompact, name), reverse=True, exclusive=True)
    found = scan(shard(make_mesh(2, 4), x, ("j", "i")))
    np.testing.assert_allclose(found, scan(x), rtol=1e-5)
    assert spec(found) == (("j", "i"),)


def test_flattening_booleans_halves_and_no_elements():
    mesh, flags = make_mesh(4), np.random.default_rng(0).random((8, 999)) < 0.5
    assert_same(jaxcompact.cumsum(shard(mesh, flags, "i")), flags.cumsum(dtype=np.int32))
    halves = jaxcompact.cumsum(shard(mesh, flags.astype(jnp.bfloat16), "i"))
    assert_same(halves, flags.cumsum().astype(jnp.bfloat16))
    assert jaxcompact.cumsum(shard(mesh, flags[0, :0], "i")).shape == (0,)


def test_a_matrix_product_that_closes_over_a_traced_value():
    matrices = np.random.default_rng(0).integers(0, 9, (12, 2, 2), np.int32)

    @jax.jit
    def products(matrices, modulus):
        return jaxcompact.associative_scan(lambda a, b: a @ b % modulus, matrices)

    modulus = np.int32(11)
    assert_same(products(shard(make_mesh(4), matrices, "i"), modulus), products(matrices, modulus))


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_derivatives_match_the_unsharded_ones(name):
    x = np.float32([2, -1, 1, 1, 3, 0, 2, 1, -2, 1, 1, 2])
    loss = lambda x: (getattr(jaxcompact, name)(x) ** 2).sum()
    derivatives = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,)))
    expected, mesh = derivatives(x), make_mesh(4)
    with jax.set_mesh(mesh):
        assert_same(derivatives(shard(mesh, x, "i")), expected)


@pytest.mark.parametrize("devices", [4, 8])
@pytest.mark.parametrize("length", [800, 80_000])
def test_devices_exchange_one_total_each(devices, length):
    assert collectives(compile_call("cumsum", jaxcompact, devices, length, 0)) == [4 * devices]


@pytest.mark.parametrize("axis", [0, 1])
def test_an_eager_scan_from_an_init(axis):
    x = np.arange(24, dtype=np.int32).reshape(8, 3)
    found = jaxcompact.associative_scan(jnp.add, shard(make_mesh(4), x, "i"), axis=axis, init=5)
    assert_same(found, 5 + x.cumsum(axis, x.dtype))


def test_leaves_that_are_sharded_differently():
    mesh, (a, b) = make_mesh(2, 4), odd_maps((40,))
    scan = functools.partial(jaxcompact.associative_scan, compose)
    assert_same(scan((a, shard(mesh, b, "j"))), scan((a, b)))
    with pytest.raises(ValueError, match="reshard to shard both alike"):
        scan((shard(mesh, a, "i"), shard(mesh, b, "j")))
