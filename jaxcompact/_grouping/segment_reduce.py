"""Reduces each segment of a pytree's rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcompact._core import broadcasts, checks, types
from jaxcompact._core.broadcasts import choose, where_flagged, with_rank
from jaxcompact._core.checkify import keep_alive_for_checkify
from jaxcompact._core.exact import take
from jaxcompact._core.fills import check_leaves
from jaxcompact._core.known import computing_known, is_known, read_count
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.trace_cache import call_jitted
from jaxcompact._grouping.offsets import is_outside
from jaxcompact._grouping.segments import reduce_by_scan, reduce_segments, spread_over_rows
from jaxcompact._operators.directions import Combine, Direction
from jaxcompact._operators.operator import NamedScan, Operator, independent_groups
from jaxcompact._operators.program import CHEAP
from jaxcompact._operators.reader import named_operator, recognised
from jaxcompact._scans.arguments import check_elements
from jaxcompact._scans.block_scan import block_scan, show_nans_to_checkify
from jaxcompact._scans.log_sums import relative_weight
from jaxcompact._scans.read_function import ScalarOperator, read_function
from jaxcompact._scans.run_scan import run_scan

Tree = TypeVar("Tree")
_NAME, _AXIS = "segment_reduce", "the axis of the segments"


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
            other. It is a scalar or a pytree prefix of `values`, each entry broadcasting to a row.
            An entry with as many axes as its leaf has one row for each segment.

    Example:
        >>> sales, offsets = jnp.array([3, 1, 4, 1, 5]), jnp.array([0, 2, 2, 5])
        >>> print(jaxcompact.segment_reduce(jnp.add, sales, offsets, init=0))
        [ 4  0 10]
    """
    # Refuse scalar leaves here, since `check_elements` would report them as a bad `axis` argument.
    check_leaves(_NAME, "values", values, leading=None)
    elements = check_elements(_NAME, "values", fn, values, axis=0, init=init)
    if init is None:
        raise ValueError(
            f"{_NAME}: init must be the result of an empty segment, such as 0 for a sum"
        )
    leaves, length = elements.leaves, elements.leaves[0].shape[0]
    checks.check_nothing_wraps(_NAME, elements.labelled)
    if checks.has_wide_integers(leaves) and not types.under_jit():
        return checks.computed_at_full_width(
            _NAME, lambda: segment_reduce(fn, values, offsets, init=init)
        )
    checks.check_indexable(_NAME, f"values has {length} rows", length)
    for label, x in elements.labelled:
        checks.check_not_sharded(_NAME, label, x, [0], subject=_AXIS)
    offsets = _check_offsets(offsets, length)
    inits = elements.check_init(init, segments=offsets.shape[0] - 1)

    read = read_function(combine := elements.combine, leaves, inits, axis=0)
    operator = read.operator if isinstance(read, ScalarOperator) and read.is_plain else None
    if length == 0 or offsets.shape[0] == 1:
        results = _only_inits(inits, offsets)
    elif elements.is_logaddexp:
        results = [_log_of_sums(leaves[0], inits[0], offsets)]
    elif operator is not None and _shapes_agree(operator, leaves):
        are_ones = all(isinstance(x, int | float) and x == 1 for x in jax.tree.leaves(init))
        results = _by_the_primitive(operator, leaves, inits, offsets, are_ones)
    elif types.is_on_a_mesh(*leaves, offsets) and not types.under_jit():
        # Run under jit, since an eager scan's temporary arrays wouldn't be on the operands' mesh.
        results = call_jitted(functools.partial(_by_a_scan, combine), leaves, inits, offsets)
    else:
        # An eager call moves `fn`'s Python constants to the device, so lift any transfer guard.
        with jax.transfer_guard_host_to_device("allow"):
            results = _by_a_scan(combine, leaves, inits, offsets)
    return elements.tree.unflatten(results)


def _check_offsets(offsets: Any, length: int) -> Array:
    """Raises if concrete offsets are out of range or decrease. Traced ones are made valid."""
    offsets = checks.check_array(_NAME, "offsets", offsets)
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
    checks.check_not_sharded(_NAME, "offsets", offsets, [0], subject=_AXIS)
    if is_known(offsets) and not types.is_symbolic(length):
        with computing_known(offsets):
            # Check NumPy offsets on the host, since JAX would wrap 64-bit integers to 32 bits.
            are_valid = _are_valid if isinstance(offsets, np.ndarray) else _are_valid_on_device
            if not read_count(_NAME, are_valid(offsets, length)):
                raise ValueError(_describe_bad_offset(jax.device_get(offsets), length))
        return offsets
    return _made_valid(_shown_to_checkify(offsets, length), length)


@functools.partial(inlined_jit, static_argnames="length")
def _shown_to_checkify(offsets: Array, length: int) -> Array:
    """Returns `offsets`, after a dummy gather that lets checkify's index checks report bad ones.

    An offset that decreases is reported as the index -1.
    """
    if types.is_symbolic(length) or length >= np.iinfo(types.index_dtype()).max:
        return offsets
    indices = _as_indices(offsets, length + 1)
    decreases = jnp.concatenate([offsets[:1] < 0, offsets[1:] < offsets[:-1]])
    # Gather from a broadcast of `offsets[0]`, which under vmap has the offsets' batch and sharding.
    places = jnp.broadcast_to(offsets[0], length + 1).at[jnp.where(decreases, -1, indices)]
    return keep_alive_for_checkify(offsets, places.get(wrap_negative_indices=False))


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
    return [
        broadcasts.broadcast_via_float32(init, with_rank(offsets[1:], init.ndim)) for init in inits
    ]


def _as_indices(offsets: Array, length: int) -> Array:
    """Casts offsets to the index dtype. A cast clamps them to `[0, length]`, so that none wraps."""
    return (
        offsets if offsets.dtype == types.index_dtype() else types.clamp_to_index(offsets, length)
    )


@functools.partial(inlined_jit, static_argnames="length")
def _made_valid(offsets: Array, length: int) -> Array:
    """Clamps the offsets to `[0, length]`, and raises them to their running maximum."""
    cummax = named_operator(NamedScan.CUMMAX, types.index_dtype())
    return block_scan(cummax, [types.clamp_to_index(offsets, length)], [], Direction(0))[0]


def _independent_groups(operator: Operator) -> list[list[int]]:
    """Partitions the leaves' indices into groups that the operator combines independently."""
    return independent_groups(range(len(operator.dtypes)), operator.leaves_read)


def _shapes_agree(operator: Operator, leaves: Sequence[Array]) -> bool:
    """Whether the leaves that the operator mixes have one shape, as `reduce_segments` requires."""
    groups = _independent_groups(operator)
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
        if own.names <= CHEAP:
            show_nans_to_checkify(own, lax.stop_gradient(reduced))
        # An operator with costly steps may also divide by zero, which checkify can't see inside the
        # primitive. So trace the same reduction as a scan, which is dead code without checkify.
        else:
            _by_a_scan(own.by_steps, *lax.stop_gradient((own_leaves, own_inits)), offsets)
        results.update(zip(group, reduced, strict=True))
    return [results[k] for k in range(len(leaves))]


def _by_a_scan(
    combine: Combine, leaves: Sequence[Array], inits: Sequence[Array], offsets: Array
) -> list[Array]:
    def scan(leaves: Sequence[Array], resets: Array) -> list[Array]:
        return run_scan(combine, leaves, [], Direction(0), resets)

    leaves, offsets = _without_outside_rows(leaves, offsets)
    # For half floats, combine the init with a segment's first row. The rows' total alone would be
    # rounded to a half float first, and might overflow or lose digits that the init would cancel.
    starts_from_inits = any(map(types.is_narrow_float, leaves))
    return reduce_by_scan(scan, combine, leaves, inits, offsets, starts_from_inits)


@jax.jit
def _without_outside_rows(leaves: Sequence[Array], offsets: Array) -> tuple[list[Array], Array]:
    """Returns the leaves with a stand-in for each row outside all segments, and the offsets.

    A NaN in such a row would trip checkify, and poison the gradients of the operator's closure.
    The stand-in is the first row that lies in a segment, or else a row of ones.
    """
    length = leaves[0].shape[0]
    offsets = _as_indices(offsets, length)
    outside = is_outside(offsets, length)
    with_ones = where_flagged(outside, [lax.full_like(x, 1) for x in leaves], leaves)
    first = jnp.where(offsets[:1] < offsets[-1:], offsets[:1], jnp.zeros_like(offsets[:1]))
    stand_ins = lax.stop_gradient([take(x, first) for x in with_ones])
    return where_flagged(outside, stand_ins, leaves), offsets


@jax.jit
def _log_of_sums(values: Array, init: Array, offsets: Array) -> Array:
    """Reduces by logaddexp, relative to each segment's maximum, as `cumlogsumexp` does."""
    length, wide = values.shape[0], types.at_least_float32(values.dtype)
    offsets = _as_indices(offsets, length)
    nothing = lax.full_like(values, -np.inf, wide)
    (x,) = where_flagged(is_outside(offsets, length), [nothing], [values.astype(wide)])

    def reduce(named: NamedScan, rows: Array, inits: Array) -> Array:
        return reduce_segments(named_operator(named, rows.dtype), [rows], [inits], offsets)[0]

    peak = reduce(NamedScan.CUMMAX, *lax.stop_gradient((x.real, init.astype(wide).real)))
    start = broadcasts.broadcast_alike(init.astype(wide), peak)[0]
    terms, peaks = (x, start), (spread_over_rows(peak, offsets, length), peak)
    # Count the terms that equal the maximum separately, so log1p keeps the small terms' precision.
    ties = [(y == p.astype(wide)).astype(wide) for y, p in zip(terms, peaks, strict=True)]
    others = map(jnp.subtract, map(relative_weight, terms, peaks), ties)
    excess = reduce(NamedScan.CUMSUM, *others) + (reduce(NamedScan.CUMSUM, *ties) - 1)
    is_void = excess == -1
    logarithm = peak.astype(wide) + jnp.log1p(choose(is_void, np.zeros((), wide), excess))
    results = choose(is_void, np.asarray(-np.inf, wide), logarithm)
    return where_flagged(offsets[1:] == offsets[:-1], [start], [results])[0].astype(values.dtype)
