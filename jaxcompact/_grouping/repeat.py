"""A drop-in for jax.numpy's repeat."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcompact._core import checks
from jaxcompact._core.exact import copy_exactly
from jaxcompact._core.jax_compat import core
from jaxcompact._core.known import assuming_sizes, computing_known, is_known, read_count
from jaxcompact._core.shards import OutSharding, check_out_sharding, replicated, shard_results
from jaxcompact._core.types import index_dtype, is_symbolic
from jaxcompact._grouping.offsets import limited_counts
from jaxcompact._grouping.segments import repeat_slices


def repeat(
    a: ArrayLike,
    repeats: ArrayLike,
    axis: int | None = None,
    *,
    total_repeat_length: int | None = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Repeats each slice of `a` along `axis`, like `jnp.repeat`.

    Args:
        a: the array whose slices are repeated.
        repeats: a count for each slice, or one for all. A negative count is an error if it can be
            read, and counts as 0 if it is traced.
        axis: the axis to repeat along. By default `a` is flattened.
        total_repeat_length: the static length of the result along `axis`, needed if `repeats` is
            traced. A longer result is cut, and a shorter one is padded with the last slice of `a`.
        out_sharding: as in `nonzero`.

    Example:
        >>> counts = jnp.array([2, 0, 1])
        >>> print(jaxcompact.repeat(jnp.array([7, 8, 9]), counts, total_repeat_length=4))
        [7 7 9 9]
    """
    a = checks.check_array("repeat", "a", a)
    total = checks.check_size("repeat", total_repeat_length, "total_repeat_length")
    axis = None if axis is None or a.ndim == 0 else checks.check_axis("repeat", "a", axis, a.ndim)
    if is_symbolic(repeats):
        return jnp.repeat(a, repeats, axis, total_repeat_length=total, out_sharding=out_sharding)
    length = a.size if axis is None else a.shape[axis]
    counts = _check_counts(repeats, length, total)
    sharding = check_out_sharding("repeat", out_sharding, a, counts)
    if total is None and counts.ndim == 0 and is_known(counts):
        result = _repeat_evenly(a, _check_one_count(counts, a), axis)
    else:
        checks.check_indexable("repeat", f"a has {length} slices", length)
        result = _repeat(a, counts, axis, _total_of(counts, length) if total is None else total)
    return shard_results("repeat", result, sharding)


def _check_counts(repeats: Any, length: int, total: int | None) -> Array:
    if isinstance(repeats, int) and repeats > 0:
        checks.check_indexable("repeat", f"repeats is {repeats}", repeats)
    if isinstance(repeats, int | np.generic):  # Under jit, jnp.asarray would make a tracer.
        repeats = np.asarray(repeats)
    counts = checks.check_integers("repeat", "repeats", repeats)
    if counts.size not in (1, length):
        raise ValueError(
            f"repeat: repeats must have one count, or one for each of the {length} slices of a, "
            f"got shape {counts.shape}"
        )
    if is_known(counts):
        with computing_known(counts):
            smallest = _least(counts) if isinstance(counts, Array) else counts.min(initial=0)
        if (least := read_count("repeat", smallest)) < 0:
            raise ValueError(f"repeat: repeats must be 0 or more, got {least}")
    if total is not None and isinstance(counts, np.ndarray) and counts.itemsize == 8:
        # Clip the counts, since without x64 JAX would wrap them around to 32 bits.
        return counts.clip(max=np.iinfo(index_dtype()).max)
    return counts


def _check_one_count(counts: Array, a: Array) -> int:
    """Reads a scalar `repeats`. A broadcast needs no indices, so only its bytes must fit int64."""
    count = read_count("repeat", counts)
    if not is_symbolic(a.size) and count * a.size * a.dtype.itemsize > np.iinfo(np.int64).max:
        raise ValueError(f"repeat: repeats is {count}, and no array is that large. Repeat less.")
    return count


@jax.jit
def _least(counts: Array) -> Array:
    return counts.min(initial=0)


def _total_of(counts: Array, length: int) -> int:
    if assuming_sizes.value and not is_known(counts):
        return length
    hint = (
        "repeat: the length of the result depends on repeats, which jit and vmap don't allow. "
        "Pass a static total_repeat_length=."
    )
    known = jax.device_get(core.concrete_or_error(None, counts, hint))
    may_wrap = int(known.max(initial=0)) * known.size > np.iinfo(np.int64).max
    total = int(known.sum(dtype=object if may_wrap else np.int64))
    total *= length if counts.size == 1 else 1
    checks.check_indexable("repeat", f"repeats add up to {total}", total)
    return total


def _replicated_from(first_axis: int, a: Array) -> Array:
    return functools.reduce(replicated, range(first_axis, a.ndim), a)


def _whole_axis(a: Array, axis: int | None) -> tuple[Array, int]:
    """Replicates `axis`, or flattens `a` if it is None, since any device may need any slice."""
    if axis is not None:
        return replicated(a, axis), axis
    return jnp.ravel(_replicated_from(0, a)), 0


@functools.partial(jax.jit, static_argnames=("count", "axis"))
def _repeat_evenly(a: Array, count: int, axis: int | None) -> Array:
    """Repeats each slice `count` times by a broadcast, so a sharded axis stays sharded."""
    if axis is None:  # A flattened array can stay sharded only along its first axis.
        a, axis = jnp.ravel(_replicated_from(1, a)), 0
    if count == 0:  # Slice instead, since JAX can't infer the sharding of an empty reshape.
        return lax.slice_in_dim(_replicated_from(0, a), 0, 0, axis=axis)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]

    def broadcast(x: Array) -> Array:
        kept_axes = [k + (k > axis) for k in range(x.ndim)]
        copies = lax.broadcast_in_dim(x, (*before, length, count, *after), kept_axes)
        return copies.reshape(*before, length * count, *after)

    return copy_exactly(broadcast, a)


@functools.partial(jax.jit, static_argnames=("axis", "total"))
def _repeat(a: Array, counts: Array, axis: int | None, total: int) -> Array:
    a, along = _whole_axis(a, axis)
    if a.shape[along] == 0:  # As in jnp, ignore `total` if `a` has no slice to pad with.
        return a
    counts = jnp.broadcast_to(_whole_axis(counts, None)[0], (a.shape[along],))
    return repeat_slices(a, limited_counts(counts, total), total, along)
