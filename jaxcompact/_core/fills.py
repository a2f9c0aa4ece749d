"""Checks a pytree's leaves, and the fills or inits that go with them."""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.broadcasts import broadcasts_to
from jaxcompact._core.checks import check_array, has_wide_integers
from jaxcompact._core.types import index_dtype, is_key


def check_leaves(
    name: str,
    argument: str,
    values: Any,
    leading: tuple[int, ...] | None = (),
    owner: str = "mask's",
) -> tuple[list[tuple[str, Array]], Any]:
    """The (label, leaf) pairs and the treedef. Shapes start with `leading`; None is any axis."""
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


def per_leaf(name: str, argument: str, given: Any, values: Any) -> list[Any]:
    """Broadcasts `given`, a pytree prefix of `values`, to one entry for each leaf of `values`."""
    prefix: Any
    fills, prefix = jax.tree.flatten(given, is_leaf=lambda x: x is None)
    try:
        subtrees = prefix.flatten_up_to(values)
    except ValueError as error:
        raise ValueError(
            f"{name}: {argument} must be a scalar or a pytree prefix of the data, but {prefix} "
            f"is no prefix of {jax.tree.structure(values)}"
        ) from error
    return [fill for fill, tree in zip(fills, subtrees, strict=True) for _ in jax.tree.leaves(tree)]


def check_fill(
    name: str,
    argument: str,
    label: str,
    fill: Any,
    leaf: Array | np.ndarray,
    row: tuple[int, ...],
    cast: bool = False,
) -> Array | None:
    """The fill for rows of shape `row`, or None for zeros.

    The leaf's dtype must be able to hold the fill. With `cast`, only an integer's bits must fit.
    """
    if fill is None or (type(fill) in (int, bool) and fill == 0):
        return None
    subject = f"the {argument} for {label}"
    on_host = isinstance(fill, np.ndarray | np.generic | int | float | complex)
    fill = np.asarray(fill) if on_host else check_array(name, subject, fill)
    if not broadcasts_to(fill.shape, row):
        raise ValueError(
            f"{name}: {subject} must be a scalar or broadcast to one row, of shape {row}, got "
            f"shape {fill.shape}"
        )
    dtype = jax.typeof(leaf).dtype
    if is_key(leaf) or is_key(fill):
        fits = fill.dtype == dtype
    elif fill.dtype == object:  # NumPy stores a Python integer beyond 64 bits as an object.
        fits = False
    elif on_host:
        converted = _convert(fill, dtype)
        if (cast and _is_castable(fill, dtype)) or _holds(fill, converted):
            return jax.device_put(converted)  # jax.transfer_guard allows an explicit transfer.
        fits = False
    else:
        fits = cast or _kind(fill.dtype) <= _kind(dtype)
    if not fits:
        got = fill.tolist() if on_host else f"an array of {fill.dtype}"
        advice = "Pass one that fits, or widen the data with astype."
        if "[" in label or "." in label:  # A label like `x[0]` or `x.a` names a leaf of a pytree.
            advice = f"Give each leaf its own {argument} with a pytree."
        if has_wide_integers([leaf]):
            advice = "Keep 64 bits with jax.config.update('jax_enable_x64', True)."
        raise ValueError(f"{name}: {subject} must fit its dtype {dtype}, got {got}. {advice}")
    return fill


class _Kind(enum.IntEnum):
    """Kinds of number, ordered so that each can represent the kinds before it."""

    INTEGER = 0  # Booleans count as integers.
    REAL = 1
    COMPLEX = 2


def _kind(dtype: np.dtype) -> _Kind:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return _Kind.COMPLEX
    return _Kind.REAL if jnp.issubdtype(dtype, jnp.inexact) else _Kind.INTEGER


def _convert(fill: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if _kind(fill.dtype) is _Kind.COMPLEX and _kind(dtype) is not _Kind.COMPLEX:
        fill = fill.real
    if _kind(fill.dtype) is _Kind.REAL and jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)  # Clamp a float to the integer's range, as XLA's cast does.
        clip = lambda x: 0 if x != x else int(max(limits.min, min(float(x), limits.max)))
        fill = np.array([clip(x) for x in fill.flat], object).reshape(fill.shape)
    with np.errstate(all="ignore"):
        return fill.astype(dtype)


def _is_castable(fill: np.ndarray, dtype: np.dtype) -> bool:
    """An integer may change its sign, as -1 does in an unsigned dtype, but may not lose bits."""
    if fill.dtype == np.int64 and not _holds(fill, fill.astype(index_dtype())):
        return False  # jnp refuses an integer that overflows even the default integer dtype.
    if not all(jnp.issubdtype(each, jnp.integer) for each in (fill.dtype, dtype)):
        return True
    values = 1 << jnp.iinfo(dtype).bits
    return all(-values // 2 <= int(x) < values for x in fill.flat)


def _holds(fill: np.ndarray, converted: np.ndarray) -> bool:
    """Whether the conversion did no more than round a float."""
    if _kind(converted.dtype) is _Kind.INTEGER:
        return fill.tolist() == converted.tolist()
    with np.errstate(all="ignore"):  # Casting a signalling NaN would otherwise warn.
        before, after = fill.astype(complex), converted.astype(complex)
    same = lambda test: np.array_equal(test(before), test(after))
    keeps_imaginary_part = _kind(converted.dtype) is _Kind.COMPLEX or same(np.iscomplex)
    return same(np.isnan) and same(np.isinf) and keeps_imaginary_part
