"""Drop-ins for jax.numpy's compress and extract."""

import functools
import math
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcompact._compaction.exact_size import at_exact_size
from jaxcompact._compaction.selection import (
    Selection,
    count_selected,
    find_shards,
    scatter_selected,
)
from jaxcompact._core.checks import check_array, check_axis, check_mask, check_shardings, check_size
from jaxcompact._core.fills import check_fill
from jaxcompact._core.jax_compat import min_dim
from jaxcompact._core.known import computing_known, read_count
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.shards import OutSharding, check_out_sharding, shard_results
from jaxcompact._core.types import is_symbolic, spec_of, with_weak_type_of

# If the condition is at least this many times shorter than the axis, `_length_to_search` cuts the
# values to its length. That costs less than padding the condition, even if the cut makes a copy.
_MUCH_SHORTER = 8


# fmt: off
@overload
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = ..., *,
             size: int | None = ..., fill_value: ArrayLike = ..., out: None = ...,
             return_count: Literal[False] = ...,
             out_sharding: OutSharding = ...) -> Array: ...
@overload
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = ..., *,
             size: int | None = ..., fill_value: ArrayLike = ..., out: None = ...,
             return_count: Literal[True],
             out_sharding: OutSharding = ...) -> tuple[Array, Array]: ...
@overload
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = ..., *,
             size: int | None = ..., fill_value: ArrayLike = ..., out: None = ...,
             return_count: bool,
             out_sharding: OutSharding = ...) -> Any: ...
# fmt: on
def compress(
    condition: ArrayLike,
    a: ArrayLike,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    out: None = None,
    return_count: bool = False,
    out_sharding: OutSharding = None,
) -> Any:
    """The slices of `a` along `axis` where `condition` is true, like `jnp.compress`.

    Args:
        condition: a 1-D array. If it is shorter than the axis, the rest counts as false. If it is
            longer, the excess is ignored, and without `size` it must be false.
        a: the array to select from.
        axis: the axis to select along. By default `a` is flattened.
        size: the static length of the result along `axis`, needed if `condition` is traced, as
            under jit and vmap. It may exceed the input's length.
        fill_value: what pads a result with fewer hits than `size`, cast to `a`'s dtype.
        out: not supported, as in JAX.
        return_count: whether to return the number of selected slices too, not clipped to `size`.
        out_sharding: as in `nonzero`.

    Example:
        >>> a = jnp.array([[1, 2, 3], [4, 5, 6]])
        >>> print(jaxcompact.compress(jnp.array([True, False, True]), a, axis=1, size=3))
        [[1 3 0]
         [4 6 0]]
    """
    if out is not None:
        raise NotImplementedError("compress: out is not supported, since JAX arrays are immutable")
    flags = check_mask("compress", "condition", condition)
    if flags.ndim != 1:
        raise ValueError(
            f"compress: condition must be a 1D array, got shape {flags.shape}. For a mask with "
            "more axes, use extract or compact."
        )
    return _compress_along(
        "compress", flags, "a", a, axis, size, fill_value, return_count, out_sharding
    )


# fmt: off
@overload
def extract(condition: ArrayLike, arr: ArrayLike, *,
            size: int | None = ..., fill_value: ArrayLike = ...,
            return_count: Literal[False] = ...,
            out_sharding: OutSharding = ...) -> Array: ...
@overload
def extract(condition: ArrayLike, arr: ArrayLike, *,
            size: int | None = ..., fill_value: ArrayLike = ...,
            return_count: Literal[True],
            out_sharding: OutSharding = ...) -> tuple[Array, Array]: ...
@overload
def extract(condition: ArrayLike, arr: ArrayLike, *,
            size: int | None = ..., fill_value: ArrayLike = ...,
            return_count: bool,
            out_sharding: OutSharding = ...) -> Any: ...
# fmt: on
def extract(
    condition: ArrayLike,
    arr: ArrayLike,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    return_count: bool = False,
    out_sharding: OutSharding = None,
) -> Any:
    """The elements of `arr` where `condition` is true, like `jnp.extract`.

    This is `compress` on the flattened arguments.

    Example:
        >>> x = jnp.array([[1, 2], [3, 4]])
        >>> print(jaxcompact.extract(x % 2 == 0, x, size=3, fill_value=-1))
        [ 2  4 -1]
    """
    flags = check_mask("extract", "condition", condition)
    return _compress_along(
        "extract", flags, "arr", arr, None, size, fill_value, return_count, out_sharding
    )


def _compress_along(
    name: str,
    flags: Array,
    argument: str,
    a: Any,
    axis: Any,
    size: Any,
    fill_value: Any,
    return_count: bool,
    out_sharding: OutSharding,
) -> Any:
    a, size = check_array(name, argument, a), check_size(name, size)
    axis = None if axis is None else check_axis(name, argument, axis, a.ndim)
    searched = range(a.ndim) if axis is None else [axis]
    check_shardings(name, [("condition", flags, range(flags.ndim)), (argument, a, searched)])
    sharding = check_out_sharding(name, out_sharding, flags, a)
    row = () if axis is None else a.shape[:axis] + a.shape[axis + 1 :]
    length = a.size if axis is None else a.shape[axis]
    _check_condition_can_be_resized(name, flags, argument, length)
    searched_length = _length_to_search(flags, a, axis or 0, length)
    select = functools.partial(_select_slices, axis=axis, length=searched_length)
    if size is None:  # As in jnp, fill_value is ignored, since the result has no padding.
        run = lambda selection, size: select(selection, a, None, size, False)[0]
        row_bytes = math.prod(row) * a.dtype.itemsize
        result, count = at_exact_size(name, run, flags, row_bytes, [a], axis or 0, searched_length)
        _check_excess_is_false(name, flags, argument, length)
        result = with_weak_type_of(a, result)
    else:
        fill = _check_fill(name, argument, fill_value, a, row)
        result, count = select(flags, a, fill, size, bool(return_count))
    return shard_results(name, (result, count) if return_count else result, sharding)


def _length_to_search(flags: Array, a: Array, axis: int, length: int) -> int:
    """The length to which the condition is padded or cut, for an `a` of `length` slices."""
    if find_shards(flags, [a], axis) or is_symbolic(flags.size):
        return length
    # Keep the mask's static length if it surely fits, so that it can be counted eagerly.
    if is_symbolic(length):
        return flags.size if min_dim(flags.size, length) == flags.size else length
    return flags.size if _MUCH_SHORTER * flags.size <= length else length


@functools.partial(inlined_jit, static_argnames=("size", "with_count", "axis", "length"))
def _select_slices(
    flags: Array | Selection,
    a: Array,
    fill: Array | None,
    size: int,
    with_count: bool,
    axis: int | None,
    length: int,
) -> tuple[Array, Array | None]:
    selection = count_selected(flags, [a], axis or 0, length)
    rows = jnp.ravel(a) if axis is None else jnp.moveaxis(a, axis, 0)
    rows = rows if rows.shape[0] == length else rows[:length]
    (moved,), _, count = scatter_selected(
        selection, [rows], [fill], size, with_total=with_count, is_transposed=bool(axis)
    )
    return jnp.moveaxis(moved, 0, axis or 0), count


def _check_fill(
    name: str, argument: str, fill_value: Any, a: Array, row: tuple[int, ...]
) -> Array | None:
    if getattr(fill_value, "shape", ())[:1] == (1,) and fill_value.ndim == len(row) + 1:
        fill_value = fill_value.reshape(fill_value.shape[1:])  # jnp allows a leading axis of 1.
    return check_fill(name, "fill_value", argument, fill_value, a, row, cast=True)


def _check_excess_is_false(name: str, flags: Array, argument: str, length: int) -> None:
    if flags.size <= length:
        return
    with computing_known(flags):
        excess = _any_beyond(flags, length)
    if read_count(name, excess):
        raise ValueError(
            f"{name}: condition contains entries that are out of bounds: it is true beyond the "
            f"{length} entries of {argument}"
        )


@functools.partial(jax.jit, static_argnames="length")
def _any_beyond(flags: Array, length: int) -> Array:
    return jnp.any(jnp.ravel(flags)[length:])


def _check_condition_can_be_resized(
    name: str, condition: Array, argument: str, length: int
) -> None:
    if any(spec_of(jax.typeof(condition))) and condition.size != length:
        raise ValueError(
            f"{name}: a sharded condition must have {length} entries, like {argument}, got "
            f"{condition.size}. Replicate it with jax.reshard(condition, jax.P())."
        )
