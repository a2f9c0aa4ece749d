"""Checks a pytree of values, and its fills."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._checks.arrays import check_array
from jaxcompact._checks.fills import check_fill, per_leaf
from jaxcompact._checks.shardings import check_shardings

# The name and the shape of the argument that each leaf's shape starts with. None asks for any axis.
Leading = tuple[str, tuple[int, ...]] | None


def check_leaves(
    name: str, argument: str, values: Any, leading: Leading
) -> tuple[list[tuple[str, Array]], Any]:
    """Each leaf with its label, and their tree."""
    with_paths, tree = jax.tree.flatten_with_path(values)
    labelled = []
    for path, leaf in with_paths:
        label = f"{argument}{jax.tree_util.keystr(path)}"
        leaf = check_array(name, label, leaf)
        if leading is None:
            fits, wanted = leaf.ndim > 0, "an axis of rows"
        else:
            owner, shape = leading
            fits, wanted = leaf.shape[: len(shape)] == shape, f"the {owner} shape {shape}"
        if not fits:
            raise ValueError(
                f"{name}: the shape of {label} must start with {wanted}, got {leaf.shape}"
            )
        labelled.append((label, leaf))
    return labelled, tree


def check_values(
    name: str, values: Any, fill_value: Any, mask: Array, leading: tuple[int, ...] | None
) -> tuple[list[Array], list[Array | None], Any]:
    """The leaves, their fills and their tree. Shapes start with `leading`, or any axis if None."""
    given = per_leaf(name, "fill_value", fill_value, values)
    labelled, tree = check_leaves(
        name, "values", values, None if leading is None else ("mask's", leading)
    )
    axes = 1 if leading is None else len(leading)
    fills = [
        check_fill(name, "fill_value", label, fill, leaf, leaf.shape[axes:])
        for (label, leaf), fill in zip(labelled, given, strict=True)
    ]
    searched = [(label, leaf, range(axes)) for label, leaf in labelled]
    check_shardings(name, [("mask", mask, range(mask.ndim)), *searched])
    return [leaf for _, leaf in labelled], fills, tree


def check_into(into: Any, values: Any, mask: Array) -> list[Array]:
    """The leaves of `expand`'s `into`, which must be like those of its result."""
    labelled, tree = check_leaves("expand", "into", into, ("mask's", mask.shape))
    if tree != (wanted := jax.tree.structure(values)):
        raise ValueError(f"expand: into must have the structure of values, {wanted}, got {tree}")
    for (label, leaf), rows in zip(labelled, jax.tree.leaves(values), strict=True):
        shape, dtypes = mask.shape + rows.shape[1:], [jax.typeof(x).dtype for x in (leaf, rows)]
        if leaf.shape != shape:
            raise ValueError(
                f"expand: {label} must have the mask's shape and then that of a row of values, "
                f"which is {shape}, got {leaf.shape}"
            )
        if not _is_promoted_to(dtypes[0], jax.typeof(rows)):
            raise TypeError(
                f"expand: {label} is {dtypes[0]}, but its values are {dtypes[1]}, which JAX "
                "doesn't promote to that. Cast one of them with astype."
            )
    searched = [(label, leaf, range(mask.ndim)) for label, leaf in labelled]
    check_shardings("expand", [("mask", mask, range(mask.ndim)), *searched])
    return [leaf for _, leaf in labelled]


def _is_promoted_to(dtype: Any, rows: Any) -> bool:
    try:
        with jax.numpy_dtype_promotion("standard"):
            return rows.dtype == dtype or jnp.result_type(rows, dtype) == dtype
    except (TypeError, ValueError):  # PRNG keys and 8-bit floats have no promotion.
        return False
