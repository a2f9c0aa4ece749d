"""A drop-in for jax.numpy's unique: a sort, and a compaction of each run's first row."""

import contextlib
import functools
import math
import operator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcompact._compaction.exact_size import at_exact_size
from jaxcompact._compaction.selection import Selection, row_bytes_of
from jaxcompact._core.broadcasts import with_rank
from jaxcompact._core.checks import check_indexable, check_static_count
from jaxcompact._core.exact import move_exactly, take
from jaxcompact._core.fills import check_fill
from jaxcompact._core.jax_compat import core
from jaxcompact._core.known import computing_known
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.types import index_dtype, is_symbolic, with_weak_type_of
from jaxcompact._grouping.runs import find_runs, flag_run_starts
from jaxcompact._scans.cumulative import cumsum
from jaxcompact._sorting.primitive import sort_keys
from jaxcompact._sorting.sorts import align_if_array, has_real_dtype, order_by

_SIZE_HINT = "To make unique() compatible with jit and other transforms, pass a static size=."


class _Wanted(NamedTuple):
    indices: bool
    inverse: bool
    counts: bool


def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
    sorted: bool = True,
) -> Any:
    """The distinct elements of `ar`, sorted, like `jnp.unique`.

    Args:
        ar: an array. It is flattened unless `axis` is given.
        return_index: whether to return the index of each one's first occurrence too.
        return_inverse: whether to return, for each element, its index in the result too.
        return_counts: whether to return how often each one occurs too.
        axis: the axis along which to find distinct slices.
        equal_nan: whether all NaNs count as one.
        size: the static length of the result, needed if `ar` is traced, as under jit and vmap.
        fill_value: what pads a result with fewer than `size`. The default is the least element.
        sorted: ignored, as in JAX.

    Example:
        >>> x = jnp.array([7, 3, 7])
        >>> print(*jaxcompact.unique(x, return_counts=True, size=3, fill_value=-1))
        [ 3  7 -1] [1 2 0]
    """
    wanted = _Wanted(bool(return_index), bool(return_inverse), bool(return_counts))
    if size is not None and not is_symbolic(size):
        size = core.concrete_or_error(operator.index, size, f"size is traced. {_SIZE_HINT}")
        check_static_count("unique", "size", size)
    ar = cast(Array, align_if_array(ar))
    in_jnp = functools.partial(jnp.unique, equal_nan=equal_nan, size=size)
    if not isinstance(ar, Array | np.ndarray):
        return in_jnp(ar, *wanted, axis, fill_value=fill_value)
    axis = None if axis is None else operator.index(axis)
    length = ar.size if axis is None else _length_along(ar, axis)
    check_indexable("unique", f"ar has {length} elements or slices", length)
    if size is not None and isinstance(fill_value, int | np.integer | np.ndarray):
        row = np.shape(fill_value)
        fill = check_fill("unique", "fill_value", "ar", fill_value, ar, row, cast=True)
        fill_value = 0 if fill is None else fill
    if length == 0 and axis is not None:
        return _of_no_slices(ar, wanted, axis, size, fill_value)
    if ar.size == 0 or not has_real_dtype(ar):
        return in_jnp(ar, *wanted, axis, fill_value=fill_value)
    if size is None:
        core.concrete_or_error(None, ar, f"The first argument of unique() is traced. {_SIZE_HINT}")
    with computing_known(ar) if size is None else contextlib.nullcontext():
        rows, order, is_first = _in_order(
            ar, axis, bool(equal_nan), wanted.indices or wanted.inverse
        )
    if size is None:
        run = lambda selection, size: _first_rows(selection, rows, order, None, size, wanted)
        (values, index, counts), _ = at_exact_size("unique", run, is_first, row_bytes_of([rows], 1))
    else:
        values, index, counts = _first_rows(is_first, rows, order, fill_value, size, wanted)
    shape = ar.shape if axis is None else (-1,)
    inverse = _inverse(order, is_first, shape) if wanted.inverse else None
    values = jnp.moveaxis(values, 0, axis) if axis else values
    if size in (None, 0) or fill_value is None:  # Like jnp, keep a weak type if no fill is used.
        values = with_weak_type_of(ar, values)
    others = [x for x in (index, inverse, counts) if x is not None]
    return (values, *others) if others else values


def _length_along(ar: Array, axis: int) -> int:
    if not -ar.ndim <= axis < ar.ndim:  # Raise the same message as jnp.unique.
        raise ValueError(f"axis {axis} is out of bounds for array of dimension {ar.ndim}")
    return ar.shape[axis]


def _of_no_slices(ar: Array, wanted: _Wanted, axis: int, size: int | None, fill_value: Any) -> Any:
    """jnp.unique's results for an axis of length 0, without its slow sort by many empty keys."""
    values = jnp.moveaxis(ar, axis, 0)
    if size is not None and fill_value is not None:
        fill = jnp.asarray(fill_value).astype(values.dtype)
        values = jnp.full_like(values, fill, shape=(size, *values.shape[1:]))
    elif size not in (None, 0):
        # An empty array has no element to pad with, so let `jnp.unique` raise its error for that.
        jnp.unique(jnp.ravel(ar), size=size)
    values, others = jnp.moveaxis(values, 0, axis), [jnp.zeros(0, index_dtype())] * sum(wanted)
    return (values, *others) if others else values


@functools.partial(inlined_jit, static_argnums=(1, 2, 3))
def _in_order(ar: Array, axis: int | None, equal_nan: bool, with_order: bool) -> Any:
    """The sorted rows, their indices if `with_order`, and whether each is the first of its run."""
    rows = jnp.ravel(ar) if axis is None else jnp.moveaxis(ar, axis, 0)
    # Trace jnp.sort only so that a sharded axis raises the same error as in jnp.
    jax.eval_shape(functools.partial(jnp.sort, axis=0), rows)
    if rows.ndim == 1:
        (rows,), order = sort_keys([rows], 0)
    else:
        order = order_by(rows.reshape(rows.shape[0], math.prod(rows.shape[1:])).T, 0)
        rows = take(rows, order, unique_indices=True)

    def differ(before: Array, after: Array) -> Array:
        both_nan = jnp.isnan(before) & jnp.isnan(after) & equal_nan
        return ((before != after) & ~both_nan).any(range(1, rows.ndim))

    return rows, order if with_order else None, flag_run_starts([rows], differ)


@functools.partial(inlined_jit, static_argnames=("size", "wanted"))
def _first_rows(
    is_first: Array | Selection,
    rows: Array,
    order: Any,
    fill_value: Any,
    size: int,
    wanted: _Wanted,
) -> Any:
    """Each run's first row, and if they are wanted, its index and the run's length."""
    columns = [rows, order] if wanted.indices else [rows]
    fills = [move_exactly(lambda x: x[0], x) for x in columns]
    ((values, *index), starts, lengths), _ = find_runs(is_first, columns, fills, size)
    if fill_value is not None:  # As in jnp, the fill broadcasts against the whole result.
        is_real = with_rank(starts < rows.shape[0], values.ndim)
        values = jnp.where(is_real, values, jnp.asarray(fill_value).astype(values.dtype))
    return values, index[0] if index else None, lengths if wanted.counts else None


@functools.partial(inlined_jit, static_argnames="shape")
def _inverse(order: Array, is_first: Array, shape: tuple[int, ...]) -> Array:
    places = jnp.zeros_like(order).at[order]
    runs = cumsum(is_first) - 1
    return places.set(
        runs, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    ).reshape(shape)
