"""`group_by`, and its primitive: a stable sort of each row's indices by small integer keys."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Generic, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcompact._compaction.columns import Column
from jaxcompact._compaction.scatter import scatter
from jaxcompact._compaction.tile_count import Flags, count_flags
from jaxcompact._core import checks
from jaxcompact._core.broadcasts import over_batch
from jaxcompact._core.exact import take
from jaxcompact._core.fills import check_leaves
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.plans import Call, Decomposition, Plan
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.results import Result, Values, result_pytree
from jaxcompact._core.rules import batch_on_leading_axes, drop_unused_results, narrow_wanted
from jaxcompact._core.types import index_dtype, is_symbolic, is_true, result_type
from jaxcompact._operators.directions import Direction
from jaxcompact._operators.operator import NamedScan
from jaxcompact._operators.reader import named_operator
from jaxcompact._scans.block_scan import block_scan, prefix_sum

# The fields of `Grouped` that the primitive computes.
GroupResult = Literal["indices", "positions", "counts", "offsets"]
GROUP_RESULTS: tuple[GroupResult, ...] = ("indices", "positions", "counts", "offsets")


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
            "columns into one key, as in row * columns + column, or use sort_by."
        )
    if jnp.issubdtype(dtype := getattr(keys, "dtype", int), jnp.inexact):
        raise TypeError(
            f"group_by: keys must hold integers or booleans, got {dtype}. Convert small whole "
            "numbers with astype(int). For any other keys, use sort_by and then run_lengths."
        )
    groups = checks.check_static_count("group_by", "num_groups", num_groups)
    keys = checks.exact_keys(checks.check_integers("group_by", "keys", keys), groups)
    labelled, tree = check_leaves("group_by", "values", values, keys.shape, owner="keys'")
    checks.check_nothing_wraps("group_by", labelled)
    for label, x in [("keys", keys), *labelled]:
        checks.check_not_sharded("group_by", label, x, range(keys.ndim))
    grouped = _group_by(keys, [leaf for _, leaf in labelled], groups)
    return dataclasses.replace(grouped, values=jax.tree.unflatten(tree, grouped.values))


@functools.partial(inlined_jit, static_argnames="num_groups")
def _group_by(keys: Array, leaves: list[Array], num_groups: int) -> Grouped[Any]:
    flat = jnp.ravel(keys)
    if flat.dtype == jnp.bool_ and not _can_partition(flat.size, num_groups):
        flat = is_true(flat).astype(np.uint8)
    params = {"num_groups": num_groups, "dtype": index_dtype(), "wanted": GROUP_RESULTS}
    indices, positions, counts, offsets = group_p.apply(flat, **params)
    rows = [x.reshape(flat.size, *x.shape[keys.ndim :]) for x in leaves]
    values = [take(x, indices, unique_indices=True) for x in rows]
    return Grouped(values, indices, positions, counts, offsets)


def _can_partition(length: int, num_groups: int) -> bool:
    fits_twice = is_symbolic(length) or 2 * length <= np.iinfo(index_dtype()).max
    return num_groups > 0 and fits_twice


@dataclasses.dataclass(frozen=True)
class Group(Call):
    """Returns the `wanted` results of a stable sort by the keys along the last axis, in `dtype`."""

    keys: Array
    num_groups: int
    dtype: np.dtype
    wanted: tuple[GroupResult, ...]

    @property
    def is_partition(self) -> bool:
        """Whether the keys are booleans, which implies that `num_groups` is at least 1."""
        return self.keys.dtype == jnp.bool_

    def only_wanted(self, **results: Array) -> list[Array]:
        return [results[name] for name in self.wanted]

    def portable_plan(self) -> Plan["Group"]:
        if self.is_partition:
            return Decomposition(_by_a_compaction, "a compaction and a scan")
        return Plan(_by_a_stable_sort, "stable sort")


def _by_a_stable_sort(call: Group) -> list[Array]:
    buckets = buckets_of(call.keys, call.num_groups, call.dtype)
    numbers = lax.broadcasted_iota(call.dtype, buckets.shape, buckets.ndim - 1)
    return from_order(call, buckets, lax.sort((buckets, numbers), num_keys=1, is_stable=True)[1])


def from_order(call: Group, buckets: Array, indices: Array) -> list[Array]:
    """The wanted results, given the argsort `indices`. `buckets` is only counted, in any order."""

    def of_row(buckets: Array, indices: Array) -> list[Array]:
        numbers = lax.iota(call.dtype, indices.shape[0])
        positions = jnp.zeros_like(numbers).at[indices].set(numbers, unique_indices=True)
        counts = jnp.zeros(call.num_groups, call.dtype).at[buckets].add(1, mode="drop")
        offsets = offsets_from(prefix_sum(counts))
        return call.only_wanted(
            indices=indices, positions=positions, counts=counts, offsets=offsets
        )

    return over_batch(of_row, call.keys.ndim - 1)(buckets, indices)


def _by_a_compaction(call: Group) -> list[Array]:
    length, dtype = call.keys.shape[-1], call.dtype

    def find_indices(mask: Array) -> Array:
        """Compacts `~mask` and `mask` end to end. Two compactions and a join measured slower."""
        counted = count_flags(Flags(jnp.concatenate([~mask, mask])))
        (found,) = scatter(counted, [Column(None, jnp.zeros((), counted.ends.dtype))], length)
        return jnp.where(found < length, found, found - length).astype(dtype)

    def find_positions(mask: Array, falses: Array) -> Array:
        cumsum, exclusive = named_operator(NamedScan.CUMSUM, dtype), Direction(0, exclusive=True)
        (trues_before,) = block_scan(cumsum, [mask.astype(dtype)], [jnp.zeros(1, dtype)], exclusive)
        return jnp.where(mask, falses + trues_before, lax.iota(dtype, length) - trues_before)

    def partition_row(keys: Array) -> list[Array]:
        mask = is_true(keys)
        falses = length - mask.sum(dtype=dtype)
        offsets = partition_offsets(falses, length, call.num_groups)
        results = {"counts": jnp.diff(offsets), "offsets": offsets}
        if "indices" in call.wanted:
            results["indices"] = find_indices(mask)
        if "positions" in call.wanted:
            results["positions"] = find_positions(mask, falses)
        return call.only_wanted(**results)

    return over_batch(partition_row, call.keys.ndim - 1)(call.keys)


def last_key(dtype: DTypeLike, num_groups: int) -> int:
    """The largest key of `dtype` that is below `num_groups`, or 0 if there are no groups."""
    return min(max(num_groups - 1, 0), jnp.iinfo(dtype).max)


def buckets_of(keys: Array, num_groups: int, dtype: DTypeLike) -> Array:
    """Each key's bucket: its group, or the extra bucket `num_groups` if the key is out of range."""
    has_group = (keys >= 0) & (keys <= jnp.asarray(last_key(keys.dtype, num_groups), keys.dtype))
    return jnp.where(has_group, keys.astype(dtype), jnp.asarray(num_groups, dtype))


def offsets_from(group_ends: Array) -> Array:
    """The groups' offsets, given the inclusive prefix sums of their counts along the last axis."""
    return jnp.pad(group_ends, [(0, 0)] * (group_ends.ndim - 1) + [(1, 0)])


def partition_offsets(falses: Array, length: int, num_groups: int) -> Array:
    """The groups' offsets for boolean keys, given the number of false ones in each row."""
    group = lax.broadcasted_iota(falses.dtype, (*falses.shape, num_groups + 1), falses.ndim)
    return jnp.where(group == 0, 0, jnp.where(group == 1, falses[..., None], length))


def _abstract_eval(
    keys: ShapedArray, *, num_groups: int, dtype: np.dtype, wanted: Sequence[GroupResult], **_: Any
) -> list[ShapedArray]:
    lengths = {"counts": num_groups, "offsets": num_groups + 1}
    return [result_type(keys, lengths.get(name, keys.shape[-1]), dtype) for name in wanted]


group_p = PlannedPrimitive("group", _abstract_eval, Group)
batch_on_leading_axes(group_p)
drop_unused_results(group_p, narrow_wanted)
