"""Cuts arrays along a sharded axis, and shards results as `out_sharding` says.

A shard is treated like a large tile. The axis is reshaped to (shards, elements of a shard), the
primitives treat the shards as a batch axis, and the devices exchange one total each. On an
explicit mesh that batch holds all the shards. In XLA's callback for an auto mesh, it holds one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, use_abstract_mesh

from jaxcompact._core.jax_compat import Tracer
from jaxcompact._core.types import broadcast_sharded, mesh_axes, shard_count, spec_of

OutSharding = NamedSharding | PartitionSpec | None

DEVICES = "jaxcompact_devices"  # the one mesh axis in XLA's callback

_reshard = jax.jit(jax.reshard, static_argnums=1)


@dataclasses.dataclass(frozen=True)
class Shards:
    mesh: AbstractMesh
    names: Any  # the PartitionSpec's entry for the axis

    @classmethod
    def of(cls, axis: int, *arrays: Array) -> "Shards | None":
        """The shards of the first array that is sharded along `axis`, or None if none is."""
        for aval in (jax.typeof(x) for x in arrays if x.ndim):
            if names := spec_of(aval)[axis]:
                return cls(aval.sharding.mesh, names)
        return None

    @property
    def count(self) -> int:
        return shard_count(self.mesh, self.names)

    def on_mesh(self) -> AbstractContextManager[None]:
        """Sets the mesh. With no mesh set, JAX's zeros and paddings lose their shardings."""
        return use_abstract_mesh(self.mesh)

    def spread(self, x: Array, axis: int) -> Array:
        """`x` with `axis` sharded over the mesh axes in `names`."""
        return _reshard_axis(x, axis, self.mesh, self.names)

    def cut(self, x: Array, axis: int = 0) -> Array:
        """`x` with a new first axis of shards, and one shard's length along what was `axis`."""
        x = self.spread(x, axis)
        shape, spec = list(x.shape), list(spec_of(jax.typeof(x)))
        shape[axis : axis + 1] = self.count, shape[axis] // self.count
        spec.insert(axis + 1, None)
        return jnp.moveaxis(self._reshape(x, shape, spec), axis, 0)

    def join(self, x: Array, axis: int = 0) -> Array:
        """The inverse of `cut`."""
        x = jnp.moveaxis(x, 0, axis)
        shape, spec = list(x.shape), list(spec_of(jax.typeof(x)))
        shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        del spec[axis + 1]
        return self._reshape(x, shape, spec)

    def gather(self, x: Array, axis: int = 0) -> Array:
        """`x`, which is sharded along `axis`, with the whole of that axis on each device."""
        return replicated(x, axis)

    def deal(self, x: Array) -> Array:
        """The inverse of `gather`, along a first axis of shards."""
        return self.spread(x, 0)

    def copies(self, x: Array) -> Array:
        """A copy of `x` for each shard, along a new first axis."""
        spec = self.names, *spec_of(jax.typeof(x))
        return broadcast_sharded(x, (self.count, *x.shape), self.mesh, spec)

    def numbers(self, dtype: Any = jnp.int32) -> Array:
        """Each shard's index, as an array with one element per shard."""
        return self.deal(lax.iota(dtype, self.count))

    def pick(self, shard: int, own: Array, others: Array) -> Array:
        """Along a first axis of shards, selects `own` at index `shard` and `others` elsewhere."""
        chosen = lax.expand_dims(self.numbers() == shard, range(1, own.ndim))
        everywhere = broadcast_sharded(chosen, own.shape, self.mesh, spec_of(jax.typeof(own)))
        return jnp.where(everywhere, own, others)

    def _reshape(self, x: Array, shape: Sequence[int], spec: Sequence[Any]) -> Array:
        with self.on_mesh():
            return lax.reshape(x, shape, out_sharding=PartitionSpec(*spec))


@dataclasses.dataclass(frozen=True)
class OwnShard(Shards):
    """One device's view. Its arrays are shards already, so its axis of shards has length 1."""

    groups: tuple[tuple[int, ...], ...]  # the devices that share one whole axis, in its order

    @property
    def count(self) -> int:
        return len(self.groups[0])

    def spread(self, x: Array, axis: int) -> Array:
        return x

    def cut(self, x: Array, axis: int = 0) -> Array:
        return x[None]

    def join(self, x: Array, axis: int = 0) -> Array:
        return x[0]

    def gather(self, x: Array, axis: int = 0) -> Array:
        return lax.all_gather(x, DEVICES, axis=axis, axis_index_groups=self.groups, tiled=True)

    def deal(self, x: Array) -> Array:
        places = np.argsort(np.ravel(self.groups)) % self.count
        return lax.dynamic_index_in_dim(x, jnp.asarray(places, np.int32)[lax.axis_index(DEVICES)])

    def copies(self, x: Array) -> Array:
        return x[None]

    def add_up(self, x: Array) -> Array:
        """The sum of the devices' arrays."""
        return lax.psum(x, DEVICES, axis_index_groups=self.groups)


# Runs a call on one device's shards, and communicates along the axis that it works on.
Exchange = Callable[[OwnShard, Any], list[Array]]


def replicated(x: Array, axis: int) -> Array:
    """`x` with the whole of `axis` on each device."""
    aval = jax.typeof(x)
    return _reshard_axis(x, axis, aval.sharding.mesh, None) if spec_of(aval)[axis] else x


def _reshard_axis(x: Array, axis: int, mesh: AbstractMesh, names: Any) -> Array:
    spec = list(spec_of(jax.typeof(x)))
    spec[axis] = names
    with use_abstract_mesh(mesh):
        return jax.reshard(x, PartitionSpec(*spec))


def check_out_sharding(name: str, out_sharding: Any, *inputs: Any) -> NamedSharding | None:
    """Resolves `out_sharding`. A PartitionSpec refers to the current mesh, or else the inputs'."""
    if out_sharding is None:
        return None
    if isinstance(out_sharding, NamedSharding):
        meshes, spec = [out_sharding.mesh], out_sharding.spec
    elif isinstance(out_sharding, PartitionSpec):
        of_inputs = (jax.typeof(x).sharding.mesh for x in inputs)
        meshes, spec = [jax.sharding.get_abstract_mesh(), *of_inputs], out_sharding
    else:
        raise TypeError(
            f"{name}: out_sharding must be a PartitionSpec or a NamedSharding, got {out_sharding!r}"
        )
    mesh = next((mesh for mesh in meshes if mesh.axis_names), None)
    if mesh is None or not set(sum(map(mesh_axes, spec), ())) <= set(mesh.explicit_axes):
        raise ValueError(
            f"{name}: out_sharding must name explicit axes of a mesh, got {spec} on {mesh}. Set "
            "one with jax.set_mesh, or use lax.with_sharding_constraint on an auto mesh."
        )
    return NamedSharding(mesh, spec)


def shard_results(name: str, results: Any, sharding: NamedSharding | None) -> Any:
    """Reshards each result, with the spec truncated to that result's rank."""
    if sharding is None:
        return results

    def place(x: Array) -> Array:
        spec = tuple(sharding.spec)[: x.ndim]
        for length, names in zip(x.shape, spec, strict=False):
            if length % (count := shard_count(sharding.mesh, names)):
                raise ValueError(
                    f"{name}: out_sharding cuts an axis of length {length} into {count} shards. "
                    f"Leave that axis out of it, or make the length (size=) a multiple of {count}."
                )
        eager = isinstance(sharding.mesh, Mesh) and not isinstance(x, Tracer)
        move: Any = jax.device_put if eager else _reshard
        return move(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))

    return jax.tree.map(place, results)
