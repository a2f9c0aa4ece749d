"""Checks a pytree of values, and its fills."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._checks.arrays import check_array
from jaxcompact._checks.fills import check_fill, per_leaf
from jaxcompact._checks.shardings import check_shardings
from jaxcompact._checks.widths import check_nothing_wraps


def check_leaves(
    name: str,
    argument: str,
    values: Any,
    leading: tuple[int, ...] | None = (),
    owner: str = "mask's",
) -> tuple[list[tuple[str, Array]], Any]:
    """The (label, leaf) pairs and the tree. Shapes start with `leading`, or any axis if None."""
    with_paths, tree = jax.tree.flatten_with_path(values)
    labelled = []
    for path, leaf in with_paths:
        label = f"{argument}{jax.tree_util.keystr(path)}"
        leaf = check_array(name, label, leaf)
        if leading is None:
            fits, wanted = leaf.ndim > 0, "an axis of rows"
        else:
            fits, wanted = leaf.shape[: len(leading)] == leading, f"the {owner} shape {leading}"
        if not fits:
            raise ValueError(
                f"{name}: the shape of {label} must start with {wanted}, got {leaf.shape}"
            )
        labelled.append((label, leaf))
    return labelled, tree


def check_fills(
    name: str, fill_value: Any, values: Any, labelled: Sequence[tuple[str, Array]], row_axis: int
) -> list[Array | None]:
    """A fill for each labelled leaf of `values`, whose rows start at `row_axis`."""
    pairs = zip(labelled, per_leaf(name, "fill_value", fill_value, values), strict=True)
    return [
        check_fill(name, "fill_value", k, fill, x, x.shape[row_axis:]) for (k, x), fill in pairs
    ]


def check_values(
    name: str, values: Any, fill_value: Any, mask: Array, leading: tuple[int, ...] | None
) -> tuple[list[Array], list[Array | None], Any]:
    """The leaves, their fills and their tree. Shapes start with `leading`, or any axis if None."""
    labelled, tree = check_leaves(name, "values", values, leading)
    check_nothing_wraps(name, labelled, None if leading is None else mask)
    axes = 1 if leading is None else len(leading)
    fills = check_fills(name, fill_value, values, labelled, axes)
    searched = [(label, leaf, range(axes)) for label, leaf in labelled]
    check_shardings(name, [("mask", mask, range(mask.ndim)), *searched])
    return [leaf for _, leaf in labelled], fills, tree


def check_into(into: Any, values: Any, mask: Array) -> list[Array]:
    """The leaves of `expand`'s `into`, which must be like those of its result."""
    labelled, tree = check_leaves("expand", "into", into, mask.shape)
    if tree != (wanted := jax.tree.structure(values)):
        raise ValueError(f"expand: into must have the structure of values, {wanted}, got {tree}")
    for (label, leaf), rows in zip(labelled, jax.tree.leaves(values), strict=True):
        shape, dtypes = mask.shape + rows.shape[1:], [jax.typeof(x).dtype for x in (leaf, rows)]
        if leaf.shape != shape:
            raise ValueError(
                f"expand: {label} must have the mask's shape and then that of a row of values, "
                f"which is {shape}, got {leaf.shape}"
            )
        if not _is_promoted_to(dtypes[0], rows):
            raise TypeError(
                f"expand: {label} is {dtypes[0]}, but its values are {dtypes[1]}, which JAX "
                "doesn't promote to that. Cast one of them with astype."
            )
    check_nothing_wraps("expand", labelled)
    searched = [(label, leaf, range(mask.ndim)) for label, leaf in labelled]
    check_shardings("expand", [("mask", mask, range(mask.ndim)), *searched])
    return [leaf for _, leaf in labelled]


def _is_promoted_to(dtype: Any, rows: Array) -> bool:
    if rows.dtype == dtype:
        return True
    try:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(rows, dtype) == dtype
    except (TypeError, ValueError):  # PRNG keys and 8-bit floats have no promotion.
        return False
