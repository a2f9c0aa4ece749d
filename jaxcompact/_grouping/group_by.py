"""A stable counting sort of a pytree."""

import dataclasses
import functools
from typing import Any, Generic, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcompact._checks.arrays import check_integers, check_static_count
from jaxcompact._checks.shardings import check_not_sharded
from jaxcompact._checks.values import check_leaves
from jaxcompact._checks.widths import check_nothing_wraps, exact_keys
from jaxcompact._compaction.compacted import Result, Values, result_pytree
from jaxcompact._core.producers import inlined_jit
from jaxcompact._primitives.group import group
from jaxcompact._primitives.partition import can_partition, partition
from jaxcompact._primitives.take import take


@result_pytree
@dataclasses.dataclass(frozen=True)
class Grouped(Result, Generic[Values]):
    """The rows of a pytree in the order of their keys, the way back, and where each group lies.

    It is a pytree, so it passes through jit and vmap.

    Attributes:
        values: the input's structure, with a row for each key in each leaf.
        indices: each row's flat position among the keys.
        positions: each key's row, so `rows[positions]` undoes the sort.
        counts: the number of keys in each group.
        offsets: each group's first row, and then the number of keys that are in any group.

    Example:
        >>> grouped = jaxcompact.group_by(jnp.array([1, 0, 1, 0, 0]), num_groups=2)
        >>> print(grouped.indices, grouped.positions, grouped.offsets)
        [1 3 4 0 2] [3 0 4 1 2] [0 3 5]
    """

    values: Values
    indices: Array
    positions: Array
    counts: Array
    offsets: Array


@overload
def group_by(keys: ArrayLike, values: None = ..., *, num_groups: int) -> Grouped[None]: ...
@overload
def group_by(keys: ArrayLike, values: Values, *, num_groups: int) -> Grouped[Values]: ...
def group_by(keys: ArrayLike, values: Any = None, *, num_groups: int) -> Grouped[Any]:
    """Sorts the rows of `values` by small integer keys. Rows with equal keys keep their order.

    Values are copied bit for bit, and gradients reach them.

    Args:
        keys: an array of integers or booleans, of any shape, in row-major order. False is group 0.
            Keys outside `[0, num_groups)` go last, in order, and count in no group.
        values: a pytree of arrays whose shapes start with `keys.shape`.
        num_groups: the static number of groups.

    Example:
        >>> experts, tokens = jnp.array([2, 0, -1, 2, 0]), jnp.array([10, 11, 12, 13, 14])
        >>> grouped = jaxcompact.group_by(experts, tokens, num_groups=3)
        >>> print(grouped.values, grouped.counts, grouped.values[grouped.positions])
        [11 14 10 13 12] [2 0 2] [10 11 12 13 14]
    """
    if isinstance(keys, tuple | list) and any(np.ndim(column) for column in keys):
        raise TypeError(
            f"group_by: keys must be one array, got a {type(keys).__name__} of arrays. Combine "
            "columns into one key, as in row * columns + column."
        )
    groups = check_static_count("group_by", "num_groups", num_groups)
    keys = exact_keys(check_integers("group_by", "keys", keys), groups)
    labelled, tree = check_leaves("group_by", "values", values, keys.shape, owner="keys'")
    check_nothing_wraps("group_by", labelled)
    for label, x in [("keys", keys), *labelled]:
        check_not_sharded("group_by", label, x, range(keys.ndim))
    grouped = _group_by(keys, [leaf for _, leaf in labelled], groups)
    return dataclasses.replace(grouped, values=jax.tree.unflatten(tree, grouped.values))


@functools.partial(inlined_jit, static_argnames="num_groups")
def _group_by(keys: Array, leaves: list[Array], num_groups: int) -> Grouped[Any]:
    flat = jnp.ravel(keys)
    sort = partition if can_partition(flat, num_groups) else group
    indices, positions, counts, offsets = sort(flat, num_groups)
    rows = [x.reshape(flat.size, *x.shape[keys.ndim :]) for x in leaves]
    values = [take(x, indices, unique_indices=True) for x in rows]
    return Grouped(values, indices, positions, counts, offsets)
