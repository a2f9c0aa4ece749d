"""Meshes of CPU devices."""

import math

import jax
from jax.sharding import AxisType, NamedSharding

MESHES = {
    "explicit": (AxisType.Explicit,),
    "auto": (AxisType.Auto,),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(*shape, kinds=None):
    """Its axes are "i" and "j", explicit by default."""
    kinds = kinds or (AxisType.Explicit,) * len(shape)
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("i", "j")[: len(shape)], kinds, devices=devices)


def auto_mesh(*shape):
    return make_mesh(*shape, kinds=(AxisType.Auto,) * len(shape))


def shard(mesh, arrays, *spec):
    return jax.device_put(arrays, NamedSharding(mesh, jax.P(*spec)))


def spec(x):
    """The array's PartitionSpec, as a tuple with an entry for each axis."""
    entries = tuple(jax.typeof(x).sharding.spec)
    return entries + (None,) * (x.ndim - len(entries))


def mesh_named(name):
    """Four devices, with the kinds of axes that `MESHES` has under this name."""
    shape = (4,) if len(MESHES[name]) == 1 else (2, 2)
    return make_mesh(*shape, kinds=MESHES[name])


def shard_batch(mesh, *arrays):
    return shard(mesh, arrays, "i")
