"""`compact` and its inverse `expand`, which move whole pytrees by a mask."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Generic, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcompact._compaction.exact_size import at_exact_size
from jaxcompact._compaction.indices import flatnonzero
from jaxcompact._compaction.predicates import apply_predicate
from jaxcompact._compaction.selection import (
    Fills,
    Scattered,
    Selection,
    count_selected,
    expand_selected,
    row_bytes_of,
    scatter_selected,
    tested_array,
)
from jaxcompact._compaction.tile_count import Flags
from jaxcompact._core import checks
from jaxcompact._core.broadcasts import where_flagged
from jaxcompact._core.exact import in_place_of, move_exactly
from jaxcompact._core.fills import check_fills, check_leaves
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.results import Result, Values, overflows, real_rows, result_pytree
from jaxcompact._core.shards import OutSharding, check_out_sharding, shard_results
from jaxcompact._core.types import index_dtype, is_on_a_mesh, is_symbolic

# `expand(into=)` scatters the new rows into the old array if the mask has at least this many
# elements per new row. With more new rows, it selects between new and old over the whole array.
_SPARSE_UPDATE = 8


@result_pytree
@dataclasses.dataclass(frozen=True)
class Compacted(Result, Generic[Values]):
    """The selected rows of a pytree, where they came from, and how many there were.

    It is a pytree, so it passes through jit and vmap. Its properties allow for leading batch axes.

    Attributes:
        values: the input's structure, with `size` rows in each leaf.
        indices: each row's flat position in the mask. Padding is `mask.size`, since 0 and -1 are
            real indices in JAX.
        count: the number of selected elements, not clipped to `size`.

    Example:
        >>> result = jaxcompact.compact(jnp.array([False, True, False]), size=2)
        >>> print(result.indices, result.valid, result.overflowed)
        [1 3] [ True False] False
    """

    values: Values
    indices: Array
    count: Array

    @property
    def valid(self) -> Array:
        """Which rows are real, not padding."""
        return real_rows(self.indices, self.count)

    @property
    def overflowed(self) -> Array:
        """Whether rows were dropped because `size` was too small."""
        return overflows(self.indices, self.count)


# fmt: off
@overload
def compact(mask: ArrayLike, values: None = ..., *, size: int | None = ..., fill_value: Any = ...,
            out_sharding: OutSharding = ...) -> Compacted[None]: ...
@overload
def compact(mask: ArrayLike | Callable[[Values], ArrayLike], values: Values, *,
            size: int | None = ..., fill_value: Any = ...,
            out_sharding: OutSharding = ...) -> Compacted[Values]: ...
# fmt: on
def compact(
    mask: ArrayLike | Callable[[Any], ArrayLike],
    values: Any = None,
    *,
    size: int | None = None,
    fill_value: Any = 0,
    out_sharding: OutSharding = None,
) -> Compacted[Any]:
    """Keeps the rows of `values` where `mask` is true, with their indices and their count.

    Values are copied bit for bit. Gradients reach the kept rows and the fill, and nothing else.

    Args:
        mask: an array of any shape. Its nonzero elements are selected, in row-major order. Or a
            predicate, which is called on the whole of `values`, and returns that array.
        values: a pytree of arrays whose shapes start with `mask.shape`.
        size: the static number of rows in the result, needed if `mask` is traced, as under jit and
            vmap. The first `size` hits are kept. Without it the number is exact.
        fill_value: what pads a result with fewer hits than `size`: a scalar, or a pytree prefix
            of `values`. A fill may be traced, and may be an array that broadcasts to one row.
        out_sharding: as in `nonzero`. Each array takes as much of it as it has axes.

    Example:
        >>> alive = jnp.array([True, False, True])
        >>> particles = {"id": jnp.array([7, 8, 9]), "mass": jnp.array([0.5, 1.5, 2.5])}
        >>> kept = jaxcompact.compact(alive, particles, size=3, fill_value={"id": -1, "mass": 0})
        >>> print(kept.values["id"], kept.values["mass"], kept.indices, kept.count)
        [ 7  9 -1] [0.5 2.5 0. ] [0 2 3] 2
    """
    size = checks.check_size("compact", size)
    flags = _flags_of(mask, values, counted_now=size is None)
    tested = tested_array(flags)
    leaves, fills, tree = _check_values("compact", values, fill_value, tested, tested.shape)
    sharding = check_out_sharding("compact", out_sharding, tested, *leaves)
    if size is None:
        run = lambda selection, size: _compact(selection, leaves, None, size, tested.ndim)[:2]
        row_bytes = row_bytes_of(leaves, tested.ndim) + index_dtype().itemsize
        moved, count = at_exact_size(
            "compact", run, flags, row_bytes, leaves if tested.ndim else ()
        )
    else:
        *moved, count = _compact(flags, leaves, fills, size, tested.ndim)
    kept, indices = shard_results("compact", moved, sharding)
    return Compacted(jax.tree.unflatten(tree, kept), indices, count)


def _flags_of(mask: Any, values: Any, counted_now: bool) -> Array | Flags:
    if not callable(mask):
        return checks.check_mask("compact", "mask", checks.exact_mask(mask))
    if values is None:
        raise TypeError("compact: a predicate needs values. Call compact(predicate, values).")
    labelled, tree = check_leaves("compact", "values", values)
    arrays = tree.unflatten([leaf for _, leaf in labelled])
    flags = apply_predicate("compact", mask, arrays, counted_now=counted_now)
    return dataclasses.replace(flags, is_moved=True) if isinstance(flags, Flags) else flags


@functools.partial(inlined_jit, static_argnames=("size", "mask_axes"))
def _compact(
    mask: Array | Flags | Selection, leaves: list[Array], fills: Fills, size: int, mask_axes: int
) -> Scattered:
    selection = count_selected(mask, leaves if mask_axes else ())
    rows = [x.reshape(selection.length, *x.shape[mask_axes:]) for x in leaves]
    # Skip the total if `mask` is a `Selection`: `at_exact_size`, which made it, has the total.
    with_total = not isinstance(mask, Selection)
    return scatter_selected(selection, rows, fills, size, selection.length, with_total)


def expand(
    mask: ArrayLike,
    values: Any,
    *,
    fill_value: Any = 0,
    into: Any = None,
    out_sharding: OutSharding = None,
) -> Any:
    """Puts row k of each leaf at the k-th true position of `mask`: the inverse of `compact`.

    Args:
        mask: an array of any shape. Its nonzero elements are selected, in row-major order.
        values: a pytree of arrays with any number of rows. Spare rows are ignored.
        fill_value: what goes at the other positions, and at those for which the rows have run
            out. As in `compact`.
        into: in place of `fill_value`, a pytree like the result, whose own rows stay at those
            positions. So the call updates the selected rows of `into`. Values are cast to its
            dtype if JAX's promotion would do that.
        out_sharding: as in `compact`, but by default the results are sharded like the mask.

    Returns:
        The structure of `values`, each leaf of shape `mask.shape + leaf.shape[1:]`.

    Example:
        >>> mask = jnp.array([False, True, True])
        >>> print(jaxcompact.expand(mask, jnp.array([5, 6]), fill_value=-1))
        [-1  5  6]
        >>> print(jaxcompact.expand(mask, jnp.array([5]), into=jnp.array([1, 2, 3])))
        [1 5 3]
    """
    flags = checks.check_mask("expand", "mask", checks.exact_mask(mask))
    if into is not None and not (type(fill_value) is int and fill_value == 0):
        raise ValueError(
            "expand: into gives the other positions their values, so leave out fill_value"
        )
    leaves, fills, tree = _check_values("expand", values, fill_value, flags, None)
    sharding = check_out_sharding("expand", out_sharding, flags, *leaves)
    if into is None:
        results = _expand(flags, leaves, fills)
    else:
        results = _expand_into(flags, leaves, _check_into(into, tree.unflatten(leaves), flags))
    return jax.tree.unflatten(tree, shard_results("expand", results, sharding))


@inlined_jit
def _expand(flags: Array, leaves: list[Array], fills: list[Array | None]) -> list[Array]:
    moved = expand_selected(count_selected(flags), leaves, fills)
    return [x.reshape(flags.shape + x.shape[1:]) for x in moved]


@inlined_jit
def _expand_into(flags: Array, leaves: list[Array], olds: list[Array]) -> list[Array]:
    """Updates the selected rows of `olds`. An extra column of True shows which positions change."""
    pairs = zip(leaves, olds, strict=True)
    leaves = [x if x.dtype == old.dtype else x.astype(old.dtype) for x, old in pairs]
    lengths = list(dict.fromkeys(x.shape[0] for x in leaves))
    columns = [*leaves, *(jnp.ones(length, bool) for length in lengths)]
    moved = _expand(flags, columns, [None] * len(columns))
    is_new = dict(zip(lengths, moved[len(leaves) :], strict=True))

    def updated(rows: Array, new: Array, old: Array) -> Array:
        whole = move_exactly(_choose, is_new[rows.shape[0]], new, old)
        if not _updates_few(flags, rows, old):
            return whole
        places = flatnonzero(flags, size=len(rows), fill_value=flags.size)
        return in_place_of(whole, _store_rows, places, rows, old)

    return [updated(*arrays) for arrays in zip(leaves, moved, olds, strict=False)]


def _updates_few(flags: Array, rows: Array, old: Array) -> bool:
    if is_on_a_mesh(flags, rows, old) or any(map(is_symbolic, (flags.size, rows.shape[0]))):
        return False
    return 0 < rows.shape[0] * _SPARSE_UPDATE <= flags.size


def _store_rows(places: Array, rows: Array, old: Array) -> Array:
    """Stores the rows in `old`. XLA does so in place if `old` has no other use, as in a loop."""
    flat = old.reshape(math.prod(old.shape[: old.ndim - rows.ndim + 1]), *rows.shape[1:])
    return flat.at[places].set(rows, mode="drop").reshape(old.shape)


def _choose(is_new: Array, new: Array, old: Array) -> Array:
    return where_flagged(is_new, [new], [old])[0]


def _check_values(
    name: str, values: Any, fill_value: Any, mask: Array, leading: tuple[int, ...] | None
) -> tuple[list[Array], list[Array | None], Any]:
    """Checks `values` and `fill_value`, and returns the leaves, a fill for each, and the treedef.

    Each leaf's shape must start with `leading`. With None, it needs only a first axis.
    """
    labelled, tree = check_leaves(name, "values", values, leading)
    checks.check_nothing_wraps(name, labelled, None if leading is None else mask)
    axes = 1 if leading is None else len(leading)
    fills = check_fills(name, fill_value, values, labelled, axes)
    searched = [(label, leaf, range(axes)) for label, leaf in labelled]
    checks.check_shardings(name, [("mask", mask, range(mask.ndim)), *searched])
    return [leaf for _, leaf in labelled], fills, tree


def _check_into(into: Any, values: Any, mask: Array) -> list[Array]:
    """Checks that `expand`'s `into` has the type of the result, and returns its leaves."""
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
    checks.check_nothing_wraps("expand", labelled)
    searched = [(label, leaf, range(mask.ndim)) for label, leaf in labelled]
    checks.check_shardings("expand", [("mask", mask, range(mask.ndim)), *searched])
    return [leaf for _, leaf in labelled]


def _is_promoted_to(dtype: Any, rows: Array) -> bool:
    if rows.dtype == dtype:
        return True
    try:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(rows, dtype) == dtype
    except (TypeError, ValueError):  # PRNG keys and 8-bit floats have no promotion.
        return False
