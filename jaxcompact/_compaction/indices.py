"""Functions that return the indices of selected elements."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcompact._compaction.columns import Column, MaskAxis
from jaxcompact._compaction.exact_size import at_exact_size
from jaxcompact._compaction.predicates import apply_predicate
from jaxcompact._compaction.selection import Selection, count_selected, tested_array
from jaxcompact._compaction.tile_count import Flags
from jaxcompact._core.alignment import align_argument
from jaxcompact._core.checks import check_array, check_mask, check_size, exact_mask
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.shards import OutSharding, check_out_sharding, shard_results
from jaxcompact._core.types import index_dtype, is_symbolic

Fill = ArrayLike | tuple[ArrayLike, ...] | None
Predicate = Callable[[Array], ArrayLike]
Layout = Literal["axes", "flat", "rows"]


# fmt: off
@overload
def nonzero(a: ArrayLike, *, size: int | None = ..., fill_value: Fill = ...,
            return_count: Literal[False] = ...,
            out_sharding: OutSharding = ...) -> tuple[Array, ...]: ...
@overload
def nonzero(a: ArrayLike, *, size: int | None = ..., fill_value: Fill = ...,
            return_count: Literal[True],
            out_sharding: OutSharding = ...) -> tuple[tuple[Array, ...], Array]: ...
@overload
def nonzero(a: ArrayLike, *, size: int | None = ..., fill_value: Fill = ...,
            return_count: bool, out_sharding: OutSharding = ...) -> Any: ...
# fmt: on
def nonzero(
    a: ArrayLike,
    *,
    size: int | None = None,
    fill_value: Fill = None,
    return_count: bool = False,
    out_sharding: OutSharding = None,
) -> Any:
    """The indices of the nonzero elements of `a`, one array per axis, like `jnp.nonzero`.

    Args:
        a: an array of any numeric or boolean dtype, with at least one axis.
        size: the static length of the result, needed if `a` is traced, as under jit and vmap. The
            first `size` hits, in row-major order, are kept. Without it the length is exact.
        fill_value: the integer that pads a result with fewer hits than `size`, or a tuple with
            one for each axis. It may be traced. The default is 0.
        return_count: whether to return `(indices, count)`. The count is not clipped to `size`.
        out_sharding: a `PartitionSpec` or `NamedSharding` for the result, on an explicit mesh. By
            default the hits of a sharded `a` are replicated.

    Example:
        >>> rows, columns = jaxcompact.nonzero(jnp.array([[0, 7], [3, 0]]), size=3, fill_value=-1)
        >>> print(rows, columns)
        [ 0  1 -1] [ 1  0 -1]
    """
    return _find_by_axis("nonzero", "a", a, size, fill_value, return_count, out_sharding)


def _find_by_axis(
    name: str,
    argument: str,
    a: Any,
    size: Any,
    fill_value: Fill,
    return_count: bool = False,
    out_sharding: OutSharding = None,
) -> Any:
    mask = check_mask(name, argument, a)
    if mask.ndim == 0:
        raise ValueError(
            f"{name}: {argument} must have at least one axis. Use jnp.atleast_1d({argument})."
        )
    return _find(name, mask, size, fill_value, return_count, out_sharding, "axes")


# fmt: off
@overload
def flatnonzero(a: ArrayLike, *, size: int | None = ..., fill_value: Fill = ...,
                return_count: Literal[False] = ..., out_sharding: OutSharding = ...) -> Array: ...
@overload
def flatnonzero(a: ArrayLike, *, size: int | None = ..., fill_value: Fill = ...,
                return_count: Literal[True],
                out_sharding: OutSharding = ...) -> tuple[Array, Array]: ...
@overload
def flatnonzero(a: ArrayLike, *, size: int | None = ..., fill_value: Fill = ...,
                return_count: bool, out_sharding: OutSharding = ...) -> Any: ...
# fmt: on
def flatnonzero(
    a: ArrayLike,
    *,
    size: int | None = None,
    fill_value: Fill = None,
    return_count: bool = False,
    out_sharding: OutSharding = None,
) -> Any:
    """The indices of the nonzero elements of the flattened `a`, like `jnp.flatnonzero`.

    The arguments are those of `nonzero`.

    Example:
        >>> print(*jaxcompact.flatnonzero(jnp.array([[0, 7], [3, 5]]), size=2, return_count=True))
        [1 2] 3
    """
    mask = check_mask("flatnonzero", "a", a)
    return _find("flatnonzero", mask, size, fill_value, return_count, out_sharding, "flat")


# fmt: off
@overload
def argwhere(a: ArrayLike, *, size: int | None = ..., fill_value: Fill = ...,
             return_count: Literal[False] = ..., out_sharding: OutSharding = ...) -> Array: ...
@overload
def argwhere(a: ArrayLike, *, size: int | None = ..., fill_value: Fill = ...,
             return_count: Literal[True],
             out_sharding: OutSharding = ...) -> tuple[Array, Array]: ...
@overload
def argwhere(a: ArrayLike, *, size: int | None = ..., fill_value: Fill = ...,
             return_count: bool, out_sharding: OutSharding = ...) -> Any: ...
# fmt: on
def argwhere(
    a: ArrayLike,
    *,
    size: int | None = None,
    fill_value: Fill = None,
    return_count: bool = False,
    out_sharding: OutSharding = None,
) -> Any:
    """The coordinates of the nonzero elements of `a`, one row each, like `jnp.argwhere`.

    The arguments are those of `nonzero`.

    Example:
        >>> print(jaxcompact.argwhere(jnp.array([[0, 7], [3, 0]])))
        [[0 1]
         [1 0]]
    """
    mask = check_mask("argwhere", "a", a)
    return _find("argwhere", mask, size, fill_value, return_count, out_sharding, "rows")


# fmt: off
@overload
def findall(mask: ArrayLike | Predicate, x: ArrayLike | None = ..., *, size: int | None = ...,
            fill_value: Fill = ..., return_count: Literal[False] = ...,
            out_sharding: OutSharding = ...) -> Array: ...
@overload
def findall(mask: ArrayLike | Predicate, x: ArrayLike | None = ..., *, size: int | None = ...,
            fill_value: Fill = ..., return_count: Literal[True],
            out_sharding: OutSharding = ...) -> tuple[Array, Array]: ...
@overload
def findall(mask: ArrayLike | Predicate, x: ArrayLike | None = ..., *, size: int | None = ...,
            fill_value: Fill = ..., return_count: bool, out_sharding: OutSharding = ...) -> Any: ...
@overload
def findall(*, predicate: Predicate, x: ArrayLike, size: int | None = ...,
            fill_value: Fill = ..., return_count: bool = ...,
            out_sharding: OutSharding = ...) -> Any: ...
# fmt: on
def findall(
    mask: ArrayLike | Predicate | None = None,
    x: ArrayLike | None = None,
    *,
    predicate: Predicate | None = None,
    size: int | None = None,
    fill_value: Fill = None,
    return_count: bool = False,
    out_sharding: OutSharding = None,
) -> Any:
    """The flat indices where a mask, or a predicate of `x`, is true.

    Call it as `findall(mask)` or `findall(predicate, x)`. The predicate is called on the
    whole of `x`, and may close over other values. The other arguments are those of `nonzero`.

    Example:
        >>> print(jaxcompact.findall(lambda v: v > 2, jnp.array([5, 1, 3]), size=3, fill_value=-1))
        [ 0  2 -1]
    """
    if predicate is None and callable(mask):
        predicate, mask = mask, None
    if predicate is None and x is None:
        flags: Array | Flags = check_mask("findall", "mask", exact_mask(mask))
    elif callable(predicate) and x is not None and mask is None:
        x = check_array("findall", "x", x)
        flags = apply_predicate("findall", predicate, x, counted_now=size is None)
        if (shape := tested_array(flags).shape) != x.shape:
            raise ValueError(
                f"findall: predicate must return one array of x's shape {x.shape}, got shape "
                f"{shape}. For another shape, call findall(predicate(x))."
            )
    else:
        raise TypeError(
            "findall takes either a mask, or a callable predicate and then x. Call "
            "findall(mask, size=...) or findall(predicate, x, size=...)."
        )
    return _find("findall", flags, size, fill_value, return_count, out_sharding, "flat")


# fmt: off
@overload
def where(condition: ArrayLike, x: None = ..., y: None = ..., /, *, size: int | None = ...,
          fill_value: Fill = ...) -> tuple[Array, ...]: ...
@overload
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /, *, size: None = ...,
          fill_value: None = ...) -> Array: ...
# fmt: on
def where(
    condition: ArrayLike,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    /,
    *,
    size: int | None = None,
    fill_value: Fill = None,
) -> Any:
    """Like `jnp.where`. Of a condition alone it is `nonzero`, with its `size` and `fill_value`.

    With `x` and `y` it chooses between them elementwise, which is left to JAX.

    Example:
        >>> print(*jaxcompact.where(jnp.array([False, True, True]), size=3, fill_value=-1))
        [ 1  2 -1]
    """
    if x is None and y is None:
        return _find_by_axis("where", "condition", condition, size, fill_value)
    if x is None or y is None:
        raise ValueError("where: pass both x and y, or neither of them")
    if size is not None or fill_value is not None:
        raise ValueError("where: size and fill_value pad indices, so leave them out with x and y")
    return jnp.where(condition, x, y)


def _find(
    name: str,
    mask: Array | Flags,
    size: Any,
    fill_value: Fill,
    return_count: bool,
    out_sharding: OutSharding,
    layout: Layout,
) -> Any:
    size, x = check_size(name, size), tested_array(mask)
    shape = (x.size,) if layout == "flat" else x.shape
    fills = _check_index_fills(name, fill_value, max(len(shape), 1))
    sharding = check_out_sharding(name, out_sharding, x)
    if size is None:
        run = lambda selection, size: find_indices(selection, None, size, shape, layout, False)[0]
        found, count = at_exact_size(name, run, mask, len(shape) * index_dtype().itemsize)
    else:
        found, count = find_indices(mask, fills, size, shape, layout, bool(return_count))
    return shard_results(name, (found, count) if return_count else found, sharding)


@functools.partial(inlined_jit, static_argnames=("size", "shape", "layout", "with_count"))
def find_indices(
    mask: Array | Flags | Selection,
    fills: Sequence[Array] | None,  # the padding index for each axis, or None for zeros
    size: int,
    shape: tuple[int, ...],
    layout: Layout,
    with_count: bool,
) -> tuple[Any, Array | None]:
    selection, dtype = count_selected(mask), index_dtype()
    fills = fills or [jnp.zeros((), dtype)] * max(len(shape), 1)
    columns = [Column(None, jnp.asarray(fill, dtype)) for fill in fills]
    mask_axes = _mask_axes(shape) if len(shape) > 1 else ()
    axes = selection.scatter(columns, size, with_count, mask_axes=mask_axes)
    count = axes.pop() if with_count else None
    if layout == "rows":  # The slice drops the one dummy column that a 0-D mask has.
        return jnp.stack(axes, axis=1)[:, : len(shape)], count
    return (tuple(axes) if layout == "axes" else axes[0]), count


def _mask_axes(shape: tuple[int, ...]) -> tuple[MaskAxis, ...]:
    # Replace a length of 0 by 1 to avoid dividing by zero. An empty mask has no hits to get wrong.
    lengths = [1 if length == 0 else length for length in shape]
    return tuple(
        MaskAxis(math.prod(lengths[k + 1 :]), lengths[k] if k else None) for k in range(len(shape))
    )


def _check_index_fills(name: str, fill_value: Any, ndim: int) -> tuple[Array, ...] | None:
    """One integer scalar for each of `ndim` axes, or None for zeros."""
    if fill_value is None:
        return None
    if not isinstance(fill_value, tuple):
        return (_check_index_fill(name, fill_value),) * ndim
    if len(fill_value) != ndim:
        raise ValueError(
            f"{name}: a tuple fill_value must have one entry for each of the result's {ndim} "
            f"axes, got {len(fill_value)}"
        )
    return tuple(_check_index_fill(name, fill) for fill in fill_value)


def _check_index_fill(name: str, fill: Any) -> Array:
    if is_symbolic(fill):
        return jnp.asarray(fill, index_dtype())
    if not isinstance(fill, int):
        dtype = getattr(fill, "dtype", None)
        if dtype is None or not (jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.bool_):
            got = repr(fill) if dtype is None else dtype
            raise TypeError(f"{name}: fill_value pads indices, so it must be an integer, got {got}")
        if fill.ndim:
            raise ValueError(
                f"{name}: fill_value must be a scalar or a tuple of scalars, got shape {fill.shape}"
            )
        if isinstance(fill, Array):
            return align_argument(fill)
    limits = np.iinfo(index_dtype())
    if not limits.min <= int(fill) <= limits.max:
        raise ValueError(f"{name}: fill_value must fit the {limits.dtype} indices, got {fill}")
    # device_put is an explicit transfer, which jax.transfer_guard allows.
    return jax.device_put(np.asarray(fill, limits.dtype))
