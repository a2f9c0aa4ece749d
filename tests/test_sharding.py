"""Batches sharded over four CPU devices."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcompact
from tests.reference import assert_same, counts, flat_indices, random_mask

MASKS, FILLS, SIZE = random_mask((4, 9001), 0.5), np.int32([-1, -2, -3, -4]), 4500
EXPECTED = flat_indices(MASKS, SIZE, FILLS), counts(MASKS)
COLLECTIVES = re.compile("all-gather|all-reduce|all-to-all|collective-permute")
MESHES = {
    "explicit": (AxisType.Explicit,),
    "auto": (AxisType.Auto,),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(name):
    shape = (4,) if len(MESHES[name]) == 1 else (2, 2)
    return jax.make_mesh(shape, ("i", "j")[: len(shape)], MESHES[name], devices=jax.devices("cpu"))


def shard(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, P("i")))


def find(mask, fill):
    return jaxcompact.findall(mask, size=SIZE, fill_value=fill, return_count=True)


def paths(fn, *args):
    return set(re.findall(r": (\w+), because", jaxcompact.explain(fn, *args)))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["explicit", "auto"])
def test_shard_map_runs_the_tuned_path(name, check_vma):
    mesh = make_mesh(name)
    specs = {"in_specs": P("i"), "out_specs": P("i")}
    fn = jax.shard_map(jax.vmap(find), mesh=mesh, check_vma=check_vma, **specs)
    args = shard(mesh, MASKS, FILLS)
    assert_same(jax.jit(fn)(*args), EXPECTED)
    assert paths(fn, *args) == {"cpu"}


def test_eager_shard_map(live_backend):
    mesh = make_mesh("auto")
    fn = jax.shard_map(jax.vmap(find), mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    assert_same(fn(*shard(mesh, MASKS, FILLS)), EXPECTED)


@pytest.mark.parametrize("varying", ["mask", "fill"])
def test_shard_map_with_one_varying_operand(live_backend, varying):
    def local(masks, fills):
        return find(masks[0], fills[0])[0][None]

    in_specs = (P("i"), P()) if varying == "mask" else (P(), P("i"))
    fn = jax.shard_map(local, mesh=make_mesh("auto"), in_specs=in_specs, out_specs=P("i"))
    masks, fills = (MASKS, FILLS[0]) if varying == "mask" else (MASKS[[0] * 4], FILLS)
    assert_same(jax.jit(fn)(MASKS, FILLS), flat_indices(masks, SIZE, fills))


@pytest.mark.parametrize("set_mesh", [True, False])
@pytest.mark.parametrize("name", MESHES)
def test_a_sharded_batch_needs_no_communication(name, set_mesh):
    mesh = make_mesh(name)
    args = shard(mesh, MASKS, FILLS)
    with jax.set_mesh(mesh if set_mesh else None):
        compiled = jax.jit(jax.vmap(find)).lower(*args).compile()
        assert_same(compiled(*args), EXPECTED)
        assert paths(jax.vmap(find), *args) == {"cpu" if name == "explicit" else "portable"}
    assert not COLLECTIVES.search(compiled.as_text())


@pytest.mark.parametrize("set_mesh", [True, False])
def test_a_sharded_batch_with_a_shared_fill(set_mesh):
    mesh = make_mesh("explicit")
    (masks,) = shard(mesh, MASKS)
    with jax.set_mesh(mesh if set_mesh else None):
        found = jax.jit(jax.vmap(lambda mask: find(mask, -1)[0]))(masks)
    assert_same(found, flat_indices(MASKS, SIZE, -1))


def test_a_searched_axis_on_an_auto_mesh(live_backend):
    (masks,) = shard(make_mesh("auto"), MASKS)
    assert_same(jaxcompact.findall(masks), np.flatnonzero(MASKS).astype(np.int32))


def test_a_searched_axis_on_an_explicit_mesh_says_how_to_reshard():
    mesh = make_mesh("explicit")
    (masks,) = shard(mesh, MASKS)
    with pytest.raises(ValueError, match=r"sharded along an axis that is searched.*jax.reshard"):
        jaxcompact.nonzero(masks, size=3)
    with jax.set_mesh(mesh):
        found = jaxcompact.argwhere(jax.reshard(masks, jax.P()))
    assert_same(found, np.argwhere(MASKS).astype(np.int32))
