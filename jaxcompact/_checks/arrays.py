"""Checks arrays, masks, axes and sizes."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._checks.shardings import check_shardings
from jaxcompact._core.jax_compat import core
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.types import index_dtype
from jaxcompact._primitives.admit import admit

_X64_HINT = "Enable 64-bit indices with jax.config.update('jax_enable_x64', True)."
_LONGEST_ARRAY = 1 << 56  # No address space is larger, and XLA would abort on an overflow.


def check_array(name: str, argument: str, x: Any) -> Any:
    """`x` as something that jit accepts. Lists are refused, as in jax.numpy."""
    if isinstance(x, Array | np.ndarray):
        return admit(x)
    if isinstance(x, np.generic | int | float | complex) or hasattr(x, "__jax_array__"):
        return admit(jnp.asarray(x))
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
    if isinstance(mask, bool | np.bool_):  # Unlike jnp.asarray, NumPy stays concrete under jit.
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
