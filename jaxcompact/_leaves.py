"""Checks a pytree of values and its fills. `name` is the caller's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._arguments import check_array, is_key
from jaxcompact._backends.layout import index_dtype
from jaxcompact._sharded.inputs import check_shardings


class Leaf(NamedTuple):
    values: Array
    fill: Array | None  # None for zeros; it broadcasts to one row, but may have another dtype


def check_leaves(
    name: str, values: Any, fill_value: Any, mask: Array, leading: tuple[int, ...] | None
) -> tuple[list[Leaf], Any]:
    """The leaves, whose shapes start with `leading` (any one axis if None), and their tree."""
    with_paths, tree = jax.tree.flatten_with_path(values)
    axes = 1 if leading is None else len(leading)
    leaves, labelled = [], []
    for (path, leaf), fill in zip(
        with_paths, per_leaf(name, "fill_value", fill_value, values), strict=True
    ):
        label = f"values{jax.tree_util.keystr(path)}"
        leaf = check_array(name, label, leaf)
        if leaf.ndim < axes or leading not in (None, leaf.shape[:axes]):
            wanted = "an axis of rows" if leading is None else f"the mask's shape {leading}"
            raise ValueError(
                f"{name}: the shape of {label} must start with {wanted}, got {leaf.shape}"
            )
        labelled.append((label, leaf, range(axes)))
        leaves.append(
            Leaf(leaf, check_fill(name, "fill_value", label, fill, leaf, leaf.shape[axes:]))
        )
    check_shardings(name, [("mask", mask, range(mask.ndim)), *labelled])
    return leaves, tree


def per_leaf(name: str, argument: str, parts: Any, values: Any) -> list[Any]:
    """Spreads `parts`, a pytree prefix of `values`, over its leaves."""
    prefix: Any
    fills, prefix = jax.tree.flatten(parts, is_leaf=lambda x: x is None)
    try:
        subtrees = prefix.flatten_up_to(values)
    except ValueError as error:
        raise ValueError(
            f"{name}: {argument} must be a scalar or a pytree prefix of the data, but {prefix} "
            f"is no prefix of {jax.tree.structure(values)}"
        ) from error
    return [fill for fill, part in zip(fills, subtrees, strict=True) for _ in jax.tree.leaves(part)]


def check_fill(
    name: str,
    argument: str,
    label: str,
    fill: Any,
    leaf: Array,
    row: tuple[int, ...],
    cast: bool = False,
) -> Array | None:
    """The fill for rows of shape `row`. Unless `cast`, the leaf's dtype must be able to hold it."""
    if fill is None or (type(fill) in (int, bool) and fill == 0):
        return None
    subject = f"the {argument} for {label}"
    on_host = isinstance(fill, np.ndarray | np.generic | int | float | complex)
    fill = np.asarray(fill) if on_host else check_array(name, subject, fill)
    pairs = zip(reversed(fill.shape), reversed(row), strict=False)
    if fill.ndim > len(row) or any(length not in (1, wanted) for length, wanted in pairs):
        raise ValueError(
            f"{name}: {subject} must be a scalar or broadcast to one row, of shape {row}, got "
            f"shape {fill.shape}"
        )
    dtype = jax.typeof(leaf).dtype
    if is_key(leaf) or is_key(fill):
        fits = fill.dtype == dtype
    elif fill.dtype == object:  # A Python integer beyond 64 bits.
        fits = False
    elif on_host:
        converted = _convert(fill, dtype)
        # Like jnp, refuse to cast an integer that overflows even the default integer dtype.
        castable = cast and (fill.dtype != np.int64 or _holds(fill, fill.astype(index_dtype())))
        if castable or _holds(fill, converted):
            return jax.device_put(converted)  # An explicit transfer, for jax.transfer_guard.
        fits = False
    else:
        fits = cast or _kind(fill.dtype) <= _kind(dtype)
    if not fits:
        got = fill.tolist() if on_host else f"an array of {fill.dtype}"
        raise ValueError(
            f"{name}: {subject} must fit its dtype {dtype}, got {got}. Give each leaf its own "
            f"{argument} with a pytree."
        )
    return fill


def _kind(dtype: np.dtype) -> int:
    """0 for booleans and integers, 1 for real floats and 2 for complex ones."""
    return sum(jnp.issubdtype(dtype, kind) for kind in (jnp.inexact, jnp.complexfloating))


def _convert(fill: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if _kind(fill.dtype) == 2 and _kind(dtype) < 2:
        fill = fill.real
    if _kind(fill.dtype) and jnp.issubdtype(dtype, jnp.integer):  # Saturate, as XLA does.
        limits = jnp.iinfo(dtype)
        clip = lambda x: 0 if x != x else int(max(limits.min, min(float(x), limits.max)))
        fill = np.array([clip(x) for x in fill.flat], object).reshape(fill.shape)
    with np.errstate(all="ignore"):
        return fill.astype(dtype)


def _holds(fill: np.ndarray, converted: np.ndarray) -> bool:
    """Whether the conversion did no more than round a float."""
    if not _kind(converted.dtype):
        return fill.tolist() == converted.tolist()
    with np.errstate(all="ignore"):  # Signalling NaNs warn.
        before, after = fill.astype(complex), converted.astype(complex)
    same = lambda test: np.array_equal(test(before), test(after))
    return same(np.isnan) and same(np.isinf) and (_kind(converted.dtype) == 2 or same(np.iscomplex))
