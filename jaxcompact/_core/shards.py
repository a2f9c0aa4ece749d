"""Cuts arrays along a sharded axis, and shards results as `out_sharding` says.

A shard is treated like a large tile. The axis is reshaped to (shards, elements of a shard), the
primitives treat the shards as a batch axis, and the devices exchange one total each. On an
explicit mesh that batch holds all the shards. In XLA's callback for an auto mesh, it holds one.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, use_abstract_mesh

from jaxcompact._core import types
from jaxcompact._core.jax_compat import Tracer, ad, core, mlir, register_batching, register_jet, xla

OutSharding = NamedSharding | PartitionSpec | None

DEVICES = "jaxcompact_devices"  # the name of the only mesh axis in XLA's partitioning callback

_reshard = jax.jit(jax.reshard, static_argnums=1)


@dataclasses.dataclass(frozen=True)
class Shards:
    mesh: AbstractMesh
    names: Any  # the mesh axes that the array axis is sharded over, as in a PartitionSpec

    @classmethod
    def of(cls, axis: int, *arrays: Array) -> "Shards | None":
        """The shards of the first array that is sharded along `axis`, or None if none is."""
        for aval in (jax.typeof(x) for x in arrays if x.ndim):
            if names := types.spec_of(aval)[axis]:
                return cls(aval.sharding.mesh, names)
        return None

    @property
    def count(self) -> int:
        return types.shard_count(self.mesh, self.names)

    def on_mesh(self) -> AbstractContextManager[None]:
        """Sets the mesh. With no mesh set, JAX's zeros and paddings lose their shardings."""
        return use_abstract_mesh(self.mesh)

    def spread(self, x: Array, axis: int) -> Array:
        """`x` with `axis` sharded over the mesh axes in `names`."""
        return _reshard_axis(x, axis, self.mesh, self.names)

    def cut(self, x: Array, axis: int = 0) -> Array:
        """`x` with a new first axis of shards, and one shard's length along what was `axis`."""
        x = self.spread(x, axis)
        shape, spec = list(x.shape), list(types.spec_of(jax.typeof(x)))
        shape[axis : axis + 1] = self.count, shape[axis] // self.count
        spec.insert(axis + 1, None)
        return jnp.moveaxis(self._reshape(x, shape, spec), axis, 0)

    def join(self, x: Array, axis: int = 0) -> Array:
        """The inverse of `cut`."""
        x = jnp.moveaxis(x, 0, axis)
        shape, spec = list(x.shape), list(types.spec_of(jax.typeof(x)))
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
        spec = self.names, *types.spec_of(jax.typeof(x))
        return types.broadcast_sharded(x, (self.count, *x.shape), self.mesh, spec)

    def numbers(self, dtype: Any = jnp.int32) -> Array:
        """Each shard's index, as an array with one element per shard."""
        return self.deal(lax.iota(dtype, self.count))

    def pick(self, shard: int, own: Array, others: Array) -> Array:
        """Along a first axis of shards, selects `own` at index `shard` and `others` elsewhere."""
        chosen = lax.expand_dims(self.numbers() == shard, range(1, own.ndim))
        spec = types.spec_of(jax.typeof(own))
        everywhere = types.broadcast_sharded(chosen, own.shape, self.mesh, spec)
        return jnp.where(everywhere, own, others)

    def merge(self, x: Array) -> Array:
        """Sums over a first axis of shards, of which at most one is nonzero at each index.

        A float sum would lose the sign of -0.0, NaN payloads and subnormals, and a sum of bits
        can't be differentiated. The primitive `merge_p` is both exact and linear.
        """
        return merge_p.bind(x)

    def _reshape(self, x: Array, shape: Sequence[int], spec: Sequence[Any]) -> Array:
        with self.on_mesh():
            return lax.reshape(x, shape, out_sharding=PartitionSpec(*spec))


@dataclasses.dataclass(frozen=True)
class OwnShard(Shards):
    """The shards as one device sees them in XLA's callback: the axis of shards has length 1."""

    # Groups of device indices. The devices of a group hold the shards of one whole axis, in order.
    groups: tuple[tuple[int, ...], ...]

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

    def merge(self, x: Array) -> Array:
        return _sum_bits(x[0], lambda bits: lax.psum(bits, DEVICES, axis_index_groups=self.groups))


# One device's code for a call whose scanned or searched axis is sharded across several devices.
Exchange = Callable[[OwnShard, Any], list[Array]]


def replicated(x: Array, axis: int) -> Array:
    """`x` with the whole of `axis` on each device."""
    aval = jax.typeof(x)
    return _reshard_axis(x, axis, aval.sharding.mesh, None) if types.spec_of(aval)[axis] else x


def _reshard_axis(x: Array, axis: int, mesh: AbstractMesh, names: Any) -> Array:
    spec = list(types.spec_of(jax.typeof(x)))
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
    if mesh is None or not set(sum(map(types.mesh_axes, spec), ())) <= set(mesh.explicit_axes):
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
            if length % (count := types.shard_count(sharding.mesh, names)):
                raise ValueError(
                    f"{name}: out_sharding cuts an axis of length {length} into {count} shards. "
                    f"Leave that axis out of it, or make the length (size=) a multiple of {count}."
                )
        eager = isinstance(sharding.mesh, Mesh) and not isinstance(x, Tracer)
        move: Any = jax.device_put if eager else _reshard
        return move(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))

    return jax.tree.map(place, results)


def _sum_bits(x: Array, add_up: Callable[[Array], Array]) -> Array:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(_sum_bits(x.real, add_up), _sum_bits(x.imag, add_up))
    if x.dtype == jnp.bool_:
        return _sum_bits(x.astype(jnp.uint8), add_up) != 0
    bits = types.view(x, f"uint{jax.dtypes.itemsize_bits(x.dtype)}")
    whole_bytes = bits.astype(f"uint{8 * x.dtype.itemsize}")
    return types.view(add_up(whole_bytes).astype(bits.dtype), x.dtype)


def _lower_merge(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    with jax.enable_x64(True):
        over_shards = functools.partial(_sum_bits, add_up=lambda bits: lax.reduce_sum(bits, (0,)))
        return mlir.lower_fun(over_shards, multiple_results=False)(ctx, x)


def _transpose_merge(cotangent: Array, x: Any) -> list[Array]:
    aval = x.aval
    return [types.broadcast_sharded(cotangent, aval.shape, aval.sharding.mesh, types.spec_of(aval))]


def _batch_merge(operands: Sequence[Array], dims: Sequence[int]) -> tuple[Array, int]:
    return merge_p.bind(jnp.moveaxis(operands[0], dims[0], 1)), 0


merge_p = core.Primitive("jaxcompact_merge")
merge_p.def_impl(functools.partial(xla.apply_primitive, merge_p))
merge_p.def_abstract_eval(lambda x: types.without_axis(x, 0))
mlir.register_lowering(merge_p, _lower_merge)
ad.deflinear2(merge_p, _transpose_merge)
register_batching(merge_p, _batch_merge)
register_jet(merge_p, lambda xs, series: (merge_p.bind(*xs), list(map(merge_p.bind, *series))))
