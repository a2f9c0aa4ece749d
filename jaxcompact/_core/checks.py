"""Checks arrays, axes, sizes and shardings. `name` is the public function's, for errors.

Without `jax_enable_x64`, JAX truncates 64-bit NumPy arguments to 32 bits. Our replacements for
JAX's functions allow that as JAX does. The other functions check that no value changes.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxcompact._core.alignment import align_argument
from jaxcompact._core.jax_compat import Tracer, core
from jaxcompact._core.types import index_dtype, is_symbolic, mesh_axes, shard_count, spec_of

_X64_HINT = "Enable 64-bit indices with jax.config.update('jax_enable_x64', True)."
# `check_indexable` refuses longer arrays. No memory holds them, and XLA aborts if a size overflows.
_LONGEST_ARRAY = 1 << 56


def check_array(name: str, argument: str, x: Any) -> Any:
    """`x` as something that jit accepts. Lists are refused, as in jax.numpy."""
    if isinstance(x, Array | np.ndarray):
        return align_argument(x)
    if isinstance(x, np.generic | int | float | complex) or hasattr(x, "__jax_array__"):
        return align_argument(jnp.asarray(x))
    raise TypeError(
        f"{name}: {argument} must be an array, got {type(x).__name__}. Convert it with jnp.asarray."
    )


def check_numbers(name: str, argument: str, x: Any) -> Array:
    x = check_array(name, argument, x)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.bool_, jnp.number)):
        raise TypeError(f"{name}: {argument} must hold booleans or numbers, got {x.dtype}")
    return x


def check_integers(name: str, argument: str, x: Any) -> Array:
    """Checks that `x` holds integers or booleans, and that its size fits the index dtype."""
    x = check_array(name, argument, x)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.bool_, jnp.integer)):
        raise TypeError(
            f"{name}: {argument} must hold integers or booleans, got {x.dtype}. Convert it with "
            "astype(int)."
        )
    check_indexable(name, f"{argument} has {x.size} elements", x.size)
    return x


def check_axis(name: str, argument: str, axis: Any, ndim: int) -> int:
    """Checks an axis of `argument`, and returns it as a non-negative index."""
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name}: axis must be a static integer, got {axis!r}") from None
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"{name}: axis {axis} is out of bounds for {argument}, which has {ndim} axes"
        )
    return axis % ndim


def check_mask(name: str, argument: str, mask: Any) -> Array:
    """Checks that `mask` holds booleans or numbers, and that its size and sharding are allowed."""
    if callable(mask):
        raise TypeError(
            f"{name}: {argument} must be an array, got a function. Pass predicate(x), or use "
            "findall(predicate, x) or compact(predicate, x)."
        )
    if isinstance(mask, bool | np.bool_):  # Use NumPy, as a jnp array would be a tracer under jit.
        mask = np.asarray(mask)
    mask = check_numbers(name, argument, mask)
    check_indexable(name, f"{argument} has {mask.size} elements", mask.size)
    check_shardings(name, [(argument, mask, range(mask.ndim))])
    return mask


def check_size(name: str, size: Any, argument: str = "size") -> int | None:
    """A static, non-negative size, or None; it may be a symbolic dimension."""
    if size is None or is_symbolic(size):
        return size
    return check_static_count(name, argument, size, "an integer or None")


def check_static_count(name: str, argument: str, count: Any, wanted: str = "an integer") -> int:
    if isinstance(count, Array):
        hint = (
            f"{name}: {argument} must be static. Pass a Python int, or list it in static_argnames."
        )
        count = jax.device_get(core.concrete_or_error(None, count, hint))
    try:
        count = operator.index(count)
    except TypeError:
        raise TypeError(f"{name}: {argument} must be {wanted}, got {count!r}") from None
    if count < 0:
        raise ValueError(f"{name}: {argument} must be 0 or more, got {count}")
    check_indexable(name, f"{argument} is {count}", count)
    return int(count)


def check_indexable(name: str, subject: str, count: int) -> None:
    limits = np.iinfo(index_dtype())
    if is_symbolic(count):
        return
    if count > _LONGEST_ARRAY:
        raise ValueError(f"{name}: {subject}, and no array is that long. Pass a smaller number.")
    if count > limits.max:
        raise ValueError(
            f"{name}: {subject}, but {limits.dtype} indices reach only {limits.max}. {_X64_HINT}"
        )


def check_shardings(name: str, arrays: Iterable[tuple[str, Array, Sequence[int]]]) -> None:
    """Checks the sharding of each (label, array, axes that are flattened and then scanned)."""
    found: dict[Any, str] = {}
    listed = [(label, jax.typeof(x), axes) for label, x, axes in arrays if len(axes)]
    for label, aval, axes in listed:
        first, *others = (spec_of(aval)[axis] for axis in axes)
        if any(others):
            spec = [None if k in axes else names for k, names in enumerate(spec_of(aval))]
            together = sum(map(mesh_axes, (first, *others)), ())
            if aval.shape[axes[0]] % shard_count(aval.sharding.mesh, together) == 0:
                spec[axes[0]] = together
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


def check_not_sharded(
    name: str, label: str, x: Array, axes: Sequence[int], subject: str = "the axes of the keys"
) -> None:
    """Refuses sharding along `axes`, for functions that may pair any two elements along them."""
    spec = spec_of(jax.typeof(x))
    if any(spec[axis] for axis in axes):
        whole = PartitionSpec(*(None if k in axes else names for k, names in enumerate(spec)))
        raise ValueError(
            f"{name}: {subject} can't be sharded, but {label} is {jax.typeof(x)}. Pass "
            f"jax.reshard({label}, jax.{whole}), or use shard_map or vmap for each shard apart."
        )


def is_too_wide(x: Any) -> bool:
    return isinstance(x, np.ndarray) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype


def exact_mask(mask: Any) -> Any:
    """Tests a 64-bit NumPy mask on the host, since 2**32 and 1e-60 are zero in 32 bits."""
    return mask != 0 if is_too_wide(mask) and mask.ndim else mask


def exact_keys(keys: Any, num_groups: int) -> Any:
    """Clips 64-bit NumPy keys, so that truncation to 32 bits can't wrap one into a group."""
    return keys.clip(-1 if keys.dtype.kind == "i" else 0, num_groups) if is_too_wide(keys) else keys


def has_wide_integers(arrays: Sequence[Any]) -> bool:
    return any(is_too_wide(x) and x.dtype.kind in "iu" for x in arrays)


def computed_at_full_width(name: str, call: Callable[[], Any]) -> Any:
    """Runs an eager `call` in 64 bits, and raises if a result doesn't fit the default width."""

    def narrowed(x: Array) -> Array:
        if not isinstance(x, Tracer):
            check_nothing_wraps(name, [("the result", jax.device_get(x))])
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        with jax.enable_x64(True):
            return x.astype(dtype)

    with jax.enable_x64(True):
        results = call()
    return jax.tree.map(narrowed, results)


def check_nothing_wraps(
    name: str, labelled: Sequence[tuple[str, Array]], selected: Any = None
) -> None:
    """Raises if a 64-bit integer overflows 32 bits. A NumPy mask `selected` limits the rows."""
    for label, x in labelled:
        if has_wide_integers([x]):
            rows = x[selected != 0] if isinstance(selected, np.ndarray) else x
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
            for extreme in int(rows.min(initial=0)), int(rows.max(initial=0)):
                if not limits.min <= extreme <= limits.max:
                    raise ValueError(
                        f"{name}: {label} holds {extreme}, which would wrap around in "
                        f"{limits.dtype}. Keep 64 bits with "
                        "jax.config.update('jax_enable_x64', True)."
                    )
