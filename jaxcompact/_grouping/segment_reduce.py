"""Reduces each segment of a pytree's rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcompact._checks.arrays import check_array, check_indexable
from jaxcompact._checks.shardings import check_not_sharded
from jaxcompact._checks.values import check_leaves
from jaxcompact._checks.widths import check_nothing_wraps, computed_at_full_width, has_wide_integers
from jaxcompact._compaction.known import computing_known, is_known, read_count
from jaxcompact._core.bits import is_narrow_float
from jaxcompact._core.broadcasts import broadcast_via_float32, with_rank
from jaxcompact._core.directions import Direction
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.resets import where_flagged
from jaxcompact._core.trace_cache import call_jitted
from jaxcompact._core.types import clamp_to_index, index_dtype, is_on_a_mesh, under_jit
from jaxcompact._grouping.log_sums import log_of_sums
from jaxcompact._operators.operator import Operator, independent_groups
from jaxcompact._operators.program import CHEAP
from jaxcompact._operators.reader import recognised
from jaxcompact._primitives.segment_reduce import reduce_segments
from jaxcompact._primitives.segment_scan import is_outside, reduce_by_scan, valid_offsets
from jaxcompact._primitives.take import take
from jaxcompact._primitives.watched import watched
from jaxcompact._scans.elements import Combinable, check_elements
from jaxcompact._scans.read_function import ScalarOperator, read_function
from jaxcompact._scans.run_scan import run_scan
from jaxcompact._scans.unsharded import show_nans_to_checkify

Tree = TypeVar("Tree")
_NAME = "segment_reduce"


def segment_reduce(
    fn: Callable[[Tree, Tree], Tree], values: Tree, offsets: ArrayLike, *, init: Any
) -> Tree:
    """Combines the rows of each segment by an associative `fn`, in order.

    The same input gives the same bits on every run. As in the scans, a function of scalars
    accumulates half floats in float32.

    Args:
        fn: as in `associative_scan`. It need not commute.
        values: a pytree of arrays with one length along their first axis. Rows outside all
            segments are ignored, even if they hold NaN, and their gradient is zero.
        offsets: integers, one more than there are segments. Segment k is the rows from
            `offsets[k]` up to `offsets[k + 1]`. Offsets that decrease or lie outside `[0, length]`
            are an error if they can be read. If they are traced, they are clamped, and raised to
            their running maximum.
        init: the result of an empty segment, which is also combined once, on the left, with every
            other. It is a scalar or a pytree prefix of `values`, each part broadcasting to a row.
            A part with as many axes as its leaf has one row for each segment.

    Example:
        >>> sales, offsets = jnp.array([3, 1, 4, 1, 5]), jnp.array([0, 2, 2, 5])
        >>> print(jaxcompact.segment_reduce(jnp.add, sales, offsets, init=0))
        [ 4  0 10]
    """
    check_leaves(_NAME, "values", values, leading=None)
    elements = check_elements(_NAME, "values", fn, values, axis=0, init=init)
    if init is None:
        raise ValueError(
            f"{_NAME}: init must be the result of an empty segment, such as 0 for a sum"
        )
    leaves, length = elements.leaves, elements.leaves[0].shape[0]
    check_nothing_wraps(_NAME, elements.labelled)
    if has_wide_integers(leaves) and not under_jit():
        return computed_at_full_width(_NAME, lambda: segment_reduce(fn, values, offsets, init=init))
    check_indexable(_NAME, f"values has {length} rows", length)
    offsets = _check_offsets(offsets, length)
    inits = elements.check_init(init, segments=offsets.shape[0] - 1)
    for label, x in [("offsets", offsets), *elements.labelled]:
        check_not_sharded(_NAME, label, x, [0], subject="the axis of the segments")

    read = read_function(elements.combine, leaves, inits, axis=0)
    if length == 0 or offsets.shape[0] == 1:
        results = _only_inits(inits, offsets)
    elif elements.is_logaddexp:
        results = [log_of_sums(leaves[0], inits[0], _as_indices(offsets, length))]
    elif isinstance(read, ScalarOperator) and _suits_the_primitive(read, leaves):
        are_ones = all(isinstance(x, int | float) and x == 1 for x in jax.tree.leaves(init))
        results = _by_the_primitive(read.operator, leaves, inits, offsets, are_ones)
    elif is_on_a_mesh(*leaves, offsets) and not under_jit():
        # Only under jit can the arrays that this adds, such as the resets, follow the mesh.
        results = call_jitted(functools.partial(_by_a_scan, elements), leaves, inits, offsets)
    else:
        with jax.transfer_guard_host_to_device("allow"):  # for Python constants, when eager
            results = _by_a_scan(elements, leaves, inits, offsets)
    return elements.tree.unflatten(results)


def _check_offsets(offsets: Any, length: int) -> Array:
    offsets = check_array(_NAME, "offsets", offsets)
    if not jnp.issubdtype(offsets.dtype, jnp.integer):
        raise TypeError(
            f"{_NAME}: offsets must hold integers, got {offsets.dtype}. Convert it with "
            "astype(int)."
        )
    if offsets.ndim != 1 or offsets.size == 0:
        raise ValueError(
            f"{_NAME}: offsets must have one axis, and one entry more than there are segments, got "
            f"shape {offsets.shape}. Use jax.vmap for a batch."
        )
    if is_known(offsets) and not is_symbolic(length):
        with computing_known(offsets):
            # NumPy checks its own arrays, since JAX would wrap their 64-bit integers.
            are_valid = _are_valid if isinstance(offsets, np.ndarray) else _are_valid_on_device
            if not read_count(_NAME, are_valid(offsets, length)):
                raise ValueError(_describe_bad_offset(jax.device_get(offsets), length))
    elif not is_known(offsets):
        return _shown_to_checkify(offsets, length)
    return offsets


@functools.partial(inlined_jit, static_argnames="length")
def _shown_to_checkify(offsets: Array, length: int) -> Array:
    """checkify's index checks then report an offset that is out of range, or -1 if it decreases."""
    if is_symbolic(length) or length >= np.iinfo(index_dtype()).max:
        return offsets
    indices = _as_indices(offsets, length + 1)
    decreases = jnp.concatenate([offsets[:1] < 0, offsets[1:] < offsets[:-1]])
    # Made from the offsets, the indexed array shares their batch, and its sharding, under vmap.
    places = jnp.broadcast_to(offsets[0], length + 1).at[jnp.where(decreases, -1, indices)]
    return watched(offsets, places.get(wrap_negative_indices=False))


def _are_valid(offsets: Array, length: int) -> Array:
    highest = offsets.dtype.type(min(length, jnp.iinfo(offsets.dtype).max))
    return (offsets[0] >= 0) & (offsets[-1] <= highest) & (offsets[:-1] <= offsets[1:]).all()


_are_valid_on_device = jax.jit(_are_valid, static_argnames="length")


def _describe_bad_offset(offsets: np.ndarray, length: int) -> str:
    listed = offsets.tolist()
    k = next(k for k, x in enumerate(listed) if not (listed[k - 1] if k else 0) <= x <= length)
    found = f"offsets[{k}] is {listed[k]}"
    if not 0 <= listed[k] <= length:
        return f"{_NAME}: offsets must lie in [0, {length}], the rows of values, but {found}"
    return (
        f"{_NAME}: offsets must not decrease, but {found}, after {listed[k - 1]}. To get offsets "
        "from lengths, use cumulative_sum(lengths, include_initial=True), and from ids, group_by."
    )


@jax.jit
def _only_inits(inits: Sequence[Array], offsets: Array) -> list[Array]:
    return [broadcast_via_float32(init, with_rank(offsets[1:], init.ndim)) for init in inits]


def _as_indices(offsets: Array, length: int) -> Array:
    """Another dtype is clamped first, so that no offset wraps around."""
    return offsets if offsets.dtype == index_dtype() else clamp_to_index(offsets, length)


def _independent_groups(operator: Operator) -> list[list[int]]:
    """The leaves, in groups that don't read each other."""
    return independent_groups(range(len(operator.dtypes)), operator.leaves_read)


def _suits_the_primitive(read: ScalarOperator, leaves: Sequence[Array]) -> bool:
    """A costly step, such as a division, is left to a scan, which shows it to checkify."""
    if not read.is_plain or not read.operator.names <= CHEAP:
        return False
    groups = _independent_groups(read.operator)
    return all(len({leaves[k].shape for k in group}) == 1 for group in groups)


@functools.partial(jax.jit, static_argnames=("operator", "inits_are_ones"))
def _by_the_primitive(
    operator: Operator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    offsets: Array,
    inits_are_ones: bool,
) -> list[Array]:
    offsets = _as_indices(offsets, leaves[0].shape[0])
    results: dict[int, Array] = {}
    for group in _independent_groups(operator):
        own = recognised(operator.restricted_to(group))
        own_leaves, own_inits = ([xs[k] for k in group] for xs in (leaves, inits))
        if any(x.shape[0] != 1 for x in own_inits):
            own_inits = _only_inits(own_inits, offsets)
        reduced = reduce_segments(
            own, own_leaves, own_inits, offsets, inits_are_ones=inits_are_ones
        )
        show_nans_to_checkify(own, lax.stop_gradient(reduced))
        results.update(zip(group, reduced, strict=True))
    return [results[k] for k in range(len(leaves))]


def _by_a_scan(
    elements: Combinable, leaves: Sequence[Array], inits: Sequence[Array], offsets: Array
) -> list[Array]:
    def scan(leaves: Sequence[Array], resets: Array) -> list[Array]:
        return run_scan(elements.combine, leaves, [], Direction(0), resets)

    leaves, offsets = _without_outside_rows(leaves, offsets)
    # A total that is rounded to a half float could overflow, or lose what the init would cancel.
    starts_from_inits = any(map(is_narrow_float, leaves))
    return reduce_by_scan(scan, elements.combine, leaves, inits, offsets, starts_from_inits)


@jax.jit
def _without_outside_rows(leaves: Sequence[Array], offsets: Array) -> tuple[list[Array], Array]:
    """Returns the leaves with a stand-in for each row outside all segments, and valid offsets.

    A NaN in such a row would reach checkify, and the gradient of what the function closes over.
    The stand-in is the first row that lies in a segment, or else a row of ones.
    """
    length = leaves[0].shape[0]
    offsets = valid_offsets(_as_indices(offsets, length), length)
    outside = is_outside(offsets, length)
    with_ones = where_flagged(outside, [lax.full_like(x, 1) for x in leaves], leaves)
    first = jnp.where(offsets[:1] < offsets[-1:], offsets[:1], jnp.zeros_like(offsets[:1]))
    stand_ins = lax.stop_gradient([take(x, first) for x in with_ones])
    return where_flagged(outside, stand_ins, leaves), offsets
