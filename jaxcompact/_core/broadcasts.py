"""Helpers for arrays of equal rank, whose axes of length 1 broadcast."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core import types

Returned = TypeVar("Returned")


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `target` by NumPy's rules, so it may lack leading axes."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(length in (1, wanted) for length, wanted in pairs)


def broadcast_alike(*arrays: Any) -> list[Array]:
    """Broadcasts arrays and scalars to one shape and one sharding, as a primitive requires."""
    avals = [jax.typeof(x) for x in arrays]
    layouts = [(aval.shape, types.spec_of(aval)) for aval in avals]
    if all(layout == layouts[0] for layout in layouts):
        return types.vary_alike(*arrays)
    shape = lax.broadcast_shapes(*(aval.shape for aval in avals))
    specs = zip(*(types.spec_of(aval) for aval in avals if aval.ndim), strict=True)
    mesh, spec = types.mesh_of(avals), tuple(next(filter(None, entries), None) for entries in specs)
    spread = lambda x: types.broadcast_sharded(x, shape, mesh, spec)
    pairs = zip(arrays, layouts, strict=True)
    return types.vary_alike(*(x if own == (shape, spec) else spread(x) for x, own in pairs))


def via_float32(copy: Callable[[Array], Array], x: Array) -> Array:
    """`copy(x)`, but for a half float `x` the gradient sums the copies' cotangents in float32."""
    return copy(x.astype(jnp.float32)).astype(x.dtype) if types.is_narrow_float(x) else copy(x)


def broadcast_via_float32(x: Array, like: Array) -> Array:
    return via_float32(lambda x: broadcast_alike(x, like)[0], x)


def choose(condition: Array, if_true: Any, if_false: Any) -> Array:
    """jnp.where that also accepts PRNG keys, and operands whose shardings differ."""
    return lax.select(*broadcast_alike(condition, if_true, if_false))


def batched_like(indices: Array, x: Array) -> Array:
    """`x`, with every batch axis that vmap gives `indices`, if they are on an explicit mesh.

    JAX can't work out the sharding of a gather from one array by a sharded batch of indices.
    XLA removes this select, whose two sides are the same.
    """
    if not types.mesh_of([jax.typeof(indices)]).explicit_axes:
        return x
    return choose(indices.any(), x, x)


def with_rank(x: Array, ndim: int) -> Array:
    """Adds or drops trailing axes of length 1, until `x` has `ndim` axes."""
    if x.ndim > ndim:
        return lax.squeeze(x, range(ndim, x.ndim))
    return lax.expand_dims(x, range(x.ndim, ndim)) if x.ndim < ndim else x


def sharded_like(x: Array, like: Array) -> Array:
    """`x` with the sharding of `like`, which has the same rank. Axes of length 1 stay unsharded."""
    pairs = zip(x.shape, types.spec_of(jax.typeof(like)), strict=True)
    return _with_spec(x, [None if length == 1 else names for length, names in pairs], like)


def also_sharded_like(x: Array, other: Array) -> Array:
    """`x`, also sharded over the mesh axes that only `other` uses. Leading axes correspond."""
    spec = list(types.spec_of(jax.typeof(x)))
    used = {name for names in spec for name in types.mesh_axes(names)}
    for axis, names in enumerate(types.spec_of(jax.typeof(other))[: x.ndim]):
        if not spec[axis] and used.isdisjoint(types.mesh_axes(names)) and x.shape[axis] != 1:
            spec[axis] = names
    return types.vary_alike(_with_spec(x, spec, other), other)[0]


def _with_spec(x: Array, spec: Sequence[Any], other: Array) -> Array:
    if tuple(spec) == types.spec_of(jax.typeof(x)):
        return x
    mesh = types.mesh_of([jax.typeof(other), jax.typeof(x)])
    return types.broadcast_sharded(x, x.shape, mesh, spec)


def length_along(arrays: Sequence[Array], axis: int) -> int:
    return next((x.shape[axis] for x in arrays if x.shape[axis] != 1), 1)


def at_full_length(arrays: Sequence[Array], axis: int) -> list[Array]:
    """Broadcasts the arrays that have length 1 along `axis`, and leaves their other axes alone."""
    length = length_along(arrays, axis)

    def repeated(x: Array) -> Array:
        return jnp.broadcast_to(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))

    return [x if x.shape[axis] == length else repeated(x) for x in arrays]


def own_index(
    index: Array,
    shape: Sequence[int],
    own_shape: Sequence[int],
    divide: Callable[[Array, int], tuple[Array, Array]],
) -> Array:
    """Converts a flat index into `shape` to one into `own_shape`, which broadcasts to `shape`."""
    if tuple(shape) == tuple(own_shape):
        return index
    found, stride = jnp.zeros_like(index), 1
    for length, own_length in zip(reversed(shape), reversed(own_shape), strict=True):
        index, coordinate = divide(index, length)
        if own_length > 1:
            found, stride = found + coordinate * stride, stride * own_length
    return found


def where_flagged(flags: Array, own: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    """Selects `own` where `flags` is set, else `others`. `flags` has the leaves' leading axes."""
    return [choose(with_rank(flags, y.ndim), x, y) for x, y in zip(own, others, strict=True)]


def stop_gradient_where(flags: Array, leaves: Sequence[Array]) -> list[Array]:
    """The leaves, with `stop_gradient` applied where `flags` is set.

    Results computed there are discarded, but their zero cotangent times a NaN would still be NaN.
    """
    return where_flagged(flags, lax.stop_gradient(list(leaves)), leaves)


def zeroed(flags: Array, leaves: Sequence[Array]) -> list[Array]:
    return where_flagged(flags, [lax.full_like(x, 0) for x in leaves], leaves)


def over_batch(fn: Callable[..., Returned], batch_axes: int) -> Callable[..., Returned]:
    """Vmaps `fn` once per batch axis. XLA couldn't partition axes that a reshape had merged."""
    for _ in range(batch_axes):
        fn = jax.vmap(fn)
    return fn
