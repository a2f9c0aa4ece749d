"""How an axis is sharded, and the cutting of arrays along it."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec, use_abstract_mesh

from jaxcompact._primitives import broadcast_sharded, spec_of


@dataclasses.dataclass(frozen=True)
class Shards:
    mesh: AbstractMesh
    names: Any  # the PartitionSpec's entry for the axis

    @classmethod
    def of(cls, axis: int, *arrays: Array) -> "Shards | None":
        """From the first array that is sharded along `axis`."""
        avals = (jax.typeof(x) for x in arrays if x.ndim)
        return next((cls(a.sharding.mesh, n) for a in avals if (n := spec_of(a)[axis])), None)

    @property
    def count(self) -> int:
        return shard_count(self.mesh, self.names)

    def on_mesh(self) -> AbstractContextManager[None]:
        """Without this, or jax.set_mesh, JAX's zeros and paddings lose their shardings."""
        return use_abstract_mesh(self.mesh)

    def place(self, x: Array, axis: int, sharded: bool = True) -> Array:
        """`x` with `axis` sharded in this way, or else replicated."""
        spec = list(spec_of(jax.typeof(x)))
        spec[axis] = self.names if sharded else None
        with self.on_mesh():
            return jax.reshard(x, PartitionSpec(*spec))

    def cut(self, x: Array, axis: int = 0) -> Array:
        """`x` with a new first axis of shards, and one shard's length along what was `axis`."""
        x = self.place(x, axis)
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

    def copies(self, x: Array) -> Array:
        """`x` for each shard, along a new first axis."""
        spec = self.names, *spec_of(jax.typeof(x))
        return broadcast_sharded(x, (self.count, *x.shape), self.mesh, spec)

    def numbers(self, dtype: Any = jnp.int32) -> Array:
        """Each shard's own number."""
        return self.place(lax.iota(dtype, self.count), 0)

    def pick(self, shard: int, own: Array, others: Array) -> Array:
        """Along a first axis of shards, `own` for that one and `others` for the rest."""
        chosen = lax.expand_dims(self.numbers() == shard, range(1, own.ndim))
        everywhere = broadcast_sharded(chosen, own.shape, self.mesh, spec_of(jax.typeof(own)))
        return jnp.where(everywhere, own, others)

    def _reshape(self, x: Array, shape: Sequence[int], spec: Sequence[Any]) -> Array:
        with self.on_mesh():
            return lax.reshape(x, shape, out_sharding=PartitionSpec(*spec))


def mesh_axes(names: Any) -> tuple[Any, ...]:
    return names if isinstance(names, tuple) else (names,) if names else ()


def shard_count(mesh: Any, names: Any) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes(names))
