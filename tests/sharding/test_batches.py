"""Sharded batches, and auto meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxcompact
from devtools.hlo import collectives
from tests.support.choices import backends_of
from tests.support.meshes import MESHES, make_mesh, mesh_named, shard_batch
from tests.support.reference import assert_same, counts, flat_indices, random_mask
from tests.support.scan_reference import compose

MASKS, FILLS, SIZE = random_mask((4, 9001), 0.5), np.int32([-1, -2, -3, -4]), 4500
EXPECTED = flat_indices(MASKS, SIZE, FILLS), counts(MASKS)


def find(mask, fill):
    return jaxcompact.findall(mask, size=SIZE, fill_value=fill, return_count=True)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["explicit", "auto"])
def test_shard_map_runs_the_tuned_path(name, check_vma):
    mesh = mesh_named(name)
    specs = {"in_specs": P("i"), "out_specs": P("i")}
    fn = jax.shard_map(jax.vmap(find), mesh=mesh, check_vma=check_vma, **specs)
    args = shard_batch(mesh, MASKS, FILLS)
    assert_same(jax.jit(fn)(*args), EXPECTED)
    assert backends_of(fn, *args) <= {"cpu", "simd"}


@pytest.mark.slow
def test_eager_shard_map(live_backend):
    mesh = mesh_named("auto")
    fn = jax.shard_map(jax.vmap(find), mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    assert_same(fn(*shard_batch(mesh, MASKS, FILLS)), EXPECTED)


@pytest.mark.slow
@pytest.mark.parametrize("varying", ["mask", "fill"])
def test_shard_map_with_one_varying_operand(live_backend, varying):
    def local(masks, fills):
        return find(masks[0], fills[0])[0][None]

    in_specs = (P("i"), P()) if varying == "mask" else (P(), P("i"))
    fn = jax.shard_map(local, mesh=mesh_named("auto"), in_specs=in_specs, out_specs=P("i"))
    masks, fills = (MASKS, FILLS[0]) if varying == "mask" else (MASKS[[0] * 4], FILLS)
    assert_same(jax.jit(fn)(MASKS, FILLS), flat_indices(masks, SIZE, fills))


@pytest.mark.slow
@pytest.mark.parametrize("set_mesh", [True, False])
@pytest.mark.parametrize("name", MESHES)
def test_a_sharded_batch_needs_no_communication(name, set_mesh):
    mesh = mesh_named(name)
    args = shard_batch(mesh, MASKS, FILLS)
    with jax.set_mesh(mesh if set_mesh else None):
        compiled = jax.jit(jax.vmap(find)).lower(*args).compile()
        assert_same(compiled(*args), EXPECTED)
        assert backends_of(jax.vmap(find), *args) <= {"cpu", "simd"}
    assert not collectives(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("set_mesh", [True, False])
def test_a_sharded_batch_with_a_shared_fill(set_mesh):
    mesh = mesh_named("explicit")
    (masks,) = shard_batch(mesh, MASKS)
    with jax.set_mesh(mesh if set_mesh else None):
        found = jax.jit(jax.vmap(lambda mask: find(mask, -1)[0]))(masks)
    assert_same(found, flat_indices(MASKS, SIZE, -1))


@pytest.mark.slow
def test_a_searched_axis_on_an_auto_mesh(live_backend):
    (masks,) = shard_batch(mesh_named("auto"), MASKS)
    assert_same(jaxcompact.findall(masks), np.flatnonzero(MASKS).astype(np.int32))


def every_function(x):
    mask, grid = x > 0.5, x.reshape(-1, 9)
    kept = jaxcompact.compact(mask, (x, jnp.stack([x, -x], 1)), size=400, fill_value=-1)
    scans = jaxcompact.cumsum, jaxcompact.cummax, jaxcompact.cummin, jaxcompact.cumlogsumexp
    return (
        kept,
        jaxcompact.expand(mask, kept.values),
        jaxcompact.nonzero(grid > 0.5, size=400, fill_value=(-1, -2)),
        jaxcompact.flatnonzero(grid, size=400, return_count=True),
        jaxcompact.argwhere(grid > 0.5, size=400),
        jaxcompact.findall(lambda v: v > x[0], x, size=400),
        jaxcompact.compress(mask[:9], grid, axis=1, size=4),
        jax.grad(lambda x: (jaxcompact.extract(mask, x, size=400) ** 2).sum())(x),
        jax.grad(lambda x: jaxcompact.cumprod(x[:9]).sum())(x),
        [scan(x, reverse=True, exclusive=True) for scan in scans],
        jaxcompact.associative_scan(compose, (x, x), init=(1, 2)),
    )


@functools.cache
def rows_and_results():
    rows = np.random.default_rng(0).random((8, 999), np.float32)
    return rows, jax.jit(jax.vmap(every_function))(rows)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["explicit", "auto", "shard_map"])
def test_no_function_communicates_over_a_sharded_batch(how):
    (rows, expected), fn = rows_and_results(), jax.vmap(every_function)
    mesh = make_mesh(8, kinds=MESHES["auto" if how == "auto" else "explicit"])
    if how == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(fn).lower(*shard_batch(mesh, rows)).compile()
        found = compiled(*shard_batch(mesh, rows))
    assert not collectives(compiled)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), found, expected)


@pytest.mark.slow
def test_a_scanned_axis_on_an_auto_mesh():
    (masks,) = shard_batch(mesh_named("auto"), MASKS)
    assert_same(jaxcompact.cumsum(masks), MASKS.cumsum(dtype=np.int32))


@pytest.mark.slow
@pytest.mark.parametrize("set_mesh", [True, False])
def test_sharded_thresholds_on_one_array(set_mesh):
    mesh, x = mesh_named("explicit"), np.arange(8, dtype=np.float32)
    above = lambda x, limit: jaxcompact.findall(lambda v: jnp.where(v < 7, v, 0) > limit, x, size=4)
    with jax.set_mesh(mesh if set_mesh else None):
        found = jax.jit(jax.vmap(above, (None, 0)))(x, *shard_batch(mesh, x[:4]))
    assert_same(found, flat_indices(x * (x < 7) > x[:4, None], 4))


@pytest.mark.slow
def test_a_predicate_on_no_elements_in_shard_map():
    local = lambda x: jaxcompact.findall(lambda v: v > 1, x[:0], size=2, fill_value=-1)
    fn = jax.shard_map(local, mesh=mesh_named("auto"), in_specs=P("i"), out_specs=P("i"))
    assert_same(jax.jit(fn)(FILLS), np.full(8, -1, np.int32))
