"""The `out_sharding` argument."""

from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcompact._core.jax_compat import Tracer
from jaxcompact._core.types import mesh_axes, shard_count

OutSharding = NamedSharding | PartitionSpec | None

_reshard = jax.jit(jax.reshard, static_argnums=1)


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
