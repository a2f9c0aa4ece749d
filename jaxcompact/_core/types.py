"""Reads and builds arrays' types, and does arithmetic on their lengths, which may be symbolic."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec, use_abstract_mesh
from jax.typing import DTypeLike

from jaxcompact._core.jax_compat import ShapedArray, Tracer

NO_MESH = AbstractMesh((), ())


def mesh_of(avals: Sequence[Any]) -> AbstractMesh:
    """The operands' common mesh. An unsharded operand may have an empty mesh, which is ignored."""
    return max((aval.sharding.mesh for aval in avals), key=lambda mesh: len(mesh.axis_names))


def spec_of(aval: Any) -> tuple[Any, ...]:
    spec = tuple(aval.sharding.spec)
    return spec + (None,) * (aval.ndim - len(spec))


def is_reduced_or_unreduced(aval: Any) -> bool:
    """Whether the array's type says that it, or its cotangent, awaits a sum over mesh axes."""
    return any(x.reduced or x.unreduced for x in (aval.sharding.spec, aval.manual_axis_type))


def mesh_axes(names: Any) -> tuple[Any, ...]:
    """One entry of a PartitionSpec, as a tuple."""
    if isinstance(names, tuple):
        return names
    return (names,) if names else ()


def shard_count(mesh: Any, names: Any) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes(names))


def type_of_shard(aval: Any) -> ShapedArray:
    """The shape and dtype of one device's shard of an array."""
    shape = [
        length // shard_count(aval.sharding.mesh, names) if names else length
        for length, names in zip(aval.shape, spec_of(aval), strict=True)
    ]
    return ShapedArray(shape, aval.dtype)


def sharded_alike(avals: Sequence[Any]) -> bool:
    """Whether, along each axis, the arrays that don't broadcast there have the same sharding."""
    found: dict[int, Any] = {}
    return all(
        found.setdefault(axis, names) == names
        for aval in avals
        for axis, names in enumerate(spec_of(aval))
        if aval.shape[axis] != 1
    )


def is_on_a_mesh(*arrays: Any) -> bool:
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
    return any(mesh.axis_names for mesh in meshes)


def is_on_an_auto_mesh(x: Array) -> bool:
    """Whether XLA may shard `x` in a way that its type doesn't show."""
    mesh = jax.typeof(x).sharding.mesh
    return shard_count(mesh, mesh.auto_axes) > 1


def varying_axes(*arrays: Array) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def vary_alike(*arrays: Array) -> list[Array]:
    """Inside shard_map, a primitive's operands must all vary over the same mesh axes."""
    everywhere = varying_axes(*arrays)
    missing = [tuple(everywhere - varying_axes(x)) for x in arrays]
    return [
        lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(arrays, missing, strict=True)
    ]


def result_type(operand: ShapedArray, length: int, dtype: DTypeLike, axis: int = -1) -> ShapedArray:
    """`operand` with another dtype, and another length along `axis`.

    A fresh ShapedArray would drop the sharding, and shard_map would then return one shard as if
    it were replicated.
    """
    shape = list(operand.shape)
    shape[axis] = length
    return operand.update(shape=tuple(shape), dtype=jnp.dtype(dtype), weak_type=False)


def without_axis(aval: ShapedArray, axis: int) -> ShapedArray:
    shape, spec = list(aval.shape), list(spec_of(aval))
    del shape[axis], spec[axis]
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=PartitionSpec(*spec)))


def with_positions(aval: Any, positions: int, axis: int) -> Any:
    """`aval` with another length along `axis`, and not sharded there."""
    shape, spec = list(aval.shape), list(spec_of(aval))
    shape[axis], spec[axis] = positions, None
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=PartitionSpec(*spec)))


def full_position(leaf: Array, value: Any, axis: int) -> Array:
    """`value` broadcast to the type and sharding of `leaf`, but with length 1 along `axis`."""
    like = with_positions(jax.typeof(leaf), 1, axis)
    value = jnp.asarray(value, leaf.dtype)
    # Before JAX 0.12, an eager backward pass may have no mesh set, so take the leaf's own devices.
    if like.sharding.mesh.explicit_axes and not under_jit() and not isinstance(leaf, Tracer):
        sharding = leaf.sharding.update(spec=like.sharding.spec)  # type: ignore[attr-defined]
        return jax.device_put(jnp.broadcast_to(value, like.shape), sharding)
    return broadcast_sharded(value, like.shape, like.sharding.mesh, spec_of(like))


def broadcast_sharded(
    x: Array, shape: tuple[int, ...], mesh: AbstractMesh, spec: Sequence[Any]
) -> Array:
    """Broadcasts to a given sharding, also if `x` has no mesh or none is set."""
    if not mesh.explicit_axes:
        return jnp.broadcast_to(x, shape)
    with use_abstract_mesh(mesh):
        return jax.reshard(jnp.broadcast_to(x, shape), PartitionSpec(*spec))


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def view(x: Array, dtype: DTypeLike) -> Array:
    """The same bits, in another dtype of the same width."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def with_weak_type_of(a: Array, result: Array) -> Array:
    """Gives `result` the weak type of `a`, as jnp would, unless that would lose a sharding."""
    if jax.typeof(a).weak_type and not any(jax.typeof(a).sharding.spec):
        return jnp.zeros_like(a, shape=result.shape).at[:].set(result)
    return result


def under_jit() -> bool:
    """Whether a jaxpr is being traced. Only then is an array without inputs a tracer."""
    return isinstance(lax.iota(jnp.int32, 0), Tracer)


def index_dtype() -> np.dtype:
    """int64 under jax_enable_x64, else int32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.int64))


def clamp_to_index(x: Array, most: int) -> Array:
    """`x`, of any integer dtype, clamped to `[0, most]` and cast to the index dtype."""
    # Clamp with `where`, since jet (Taylor mode) fails on the min and max of integers.
    x = jnp.where(x > jnp.zeros_like(x), x, jnp.zeros_like(x))
    unsigned = jnp.dtype(f"uint{8 * index_dtype().itemsize}")
    x, limit = x.astype(unsigned), jnp.asarray(most, unsigned)
    return jnp.where(x > limit, limit, x).astype(index_dtype())


def x64_if_needed(*dtypes: Any) -> contextlib.AbstractContextManager[Any]:
    """Enables x64 if a dtype needs it, since a rule may run after the user's x64 context ends."""
    is_needed = any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes)
    return jax.enable_x64(True) if is_needed else contextlib.nullcontext()


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(length: int, multiple: int) -> int:
    return ceil_div(length, multiple) * multiple


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def is_symbolic(length: Any) -> bool:
    return jax.export.is_symbolic_dim(length)


def is_narrow_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and jax.dtypes.itemsize_bits(x.dtype) in (8, 16)


def as_bits(x: Array) -> Array:
    """Views 8- and 16-bit floats as integers, since XLA may move them as float32 and alter NaNs."""
    return view(x, f"uint{8 * x.dtype.itemsize}") if is_narrow_float(x) else x


def is_true(flags: Array) -> Array:
    """Any byte but 0 is true. XLA would test only the lowest bit of a bool's byte."""
    return flags.astype(jnp.uint8) != 0


def at_least_float32(dtype: np.dtype) -> np.dtype:
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype
