"""How an axis is sharded, and the cutting of arrays along it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, use_abstract_mesh

from jaxcompact._primitives import broadcast_sharded, spec_of

OutSharding = NamedSharding | PartitionSpec | None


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

    def place(self, x: Array, axis: int, sharded: bool = True) -> Array:
        """`x` with `axis` sharded in this way, or else replicated."""
        spec = list(spec_of(jax.typeof(x)))
        spec[axis] = self.names if sharded else None
        with use_abstract_mesh(self.mesh):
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
        with use_abstract_mesh(self.mesh):
            return lax.reshape(x, shape, out_sharding=PartitionSpec(*spec))


def mesh_axes(names: Any) -> tuple[Any, ...]:
    return names if isinstance(names, tuple) else (names,) if names else ()


def shard_count(mesh: Any, names: Any) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes(names))


def check_shardings(name: str, arrays: Iterable[tuple[str, Array, Sequence[int]]]) -> None:
    """Takes each argument's label, its array, and the axes that are searched or scanned as one."""
    found: dict[Any, str] = {}
    listed = [(label, jax.typeof(x), axes) for label, x, axes in arrays if len(axes)]
    for label, aval, axes in listed:
        first, *others = (spec_of(aval)[axis] for axis in axes)
        if any(others):
            spec = [None if k in axes else names for k, names in enumerate(spec_of(aval))]
            spec[axes[0]] = sum(map(mesh_axes, (first, *others)), ())
            raise ValueError(
                f"{name}: of the axes that are searched or scanned, only the first may be sharded, "
                f"so that each device holds one run of elements. But {label} is {aval}. Pass "
                f"jax.reshard({label}, jax.{PartitionSpec(*spec)}), or vmap over a sharded axis."
            )
        if first:
            found.setdefault(mesh_axes(first), label)
    for names, source in found.items():
        for label, aval, axes in listed:
            entries = [mesh_axes(entry) for entry in spec_of(aval)]
            own = entries.pop(axes[0])
            if own not in ((), names) or set(names) & set(sum(entries, ())):
                raise ValueError(
                    f"{name}: {source} is sharded over {names} along the axis that is searched or "
                    f"scanned, but {label} is {aval}. Use jax.reshard to shard both alike."
                )


def check_out_sharding(name: str, out_sharding: Any, *inputs: Any) -> NamedSharding | None:
    """A PartitionSpec refers to the current mesh, or else to the inputs'."""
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
    """Each array takes as much of the spec as it has axes."""
    if sharding is None:
        return results

    def place(x: Array) -> Array:
        spec = tuple(sharding.spec)[: x.ndim]
        for length, names in zip(x.shape, spec, strict=False):
            if length % (count := shard_count(sharding.mesh, names)):
                raise ValueError(
                    f"{name}: out_sharding cuts an axis of length {length} into {count} shards. "
                    f"Pass a size= that is a multiple of {count}."
                )
        eager = isinstance(sharding.mesh, Mesh) and not isinstance(x, jax.core.Tracer)
        move: Any = jax.device_put if eager else _reshard
        return move(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))

    return jax.tree.map(place, results)


_reshard = jax.jit(jax.reshard, static_argnums=1)
