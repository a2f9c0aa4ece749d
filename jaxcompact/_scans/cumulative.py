"""Drop-ins for JAX's cumulative reductions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcompact._core.broadcasts import broadcast_alike, with_rank
from jaxcompact._core.checks import check_axis, check_numbers, check_shardings
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.shards import replicated
from jaxcompact._core.types import full_position
from jaxcompact._operators.directions import Direction
from jaxcompact._operators.operator import NamedScan
from jaxcompact._scans.arguments import check_resets
from jaxcompact._scans.log_sums import running_log_sum
from jaxcompact._scans.run_scan import run_scan


def cumsum(
    a: ArrayLike,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    resets: ArrayLike | None = None,
) -> Array:
    """The running sum of `a`, like `jnp.cumsum`.

    Args:
        a: an array of numbers or booleans.
        axis: the axis to sum along. By default `a` is flattened.
        dtype: the dtype that `a` is cast to first. By default booleans become integers and other
            dtypes stay. Floats of under 32 bits accumulate in at least float32.
        out: not supported, as in JAX.
        reverse: whether to sum from the end.
        exclusive: whether each result leaves its own element out. The first is then 0.
        resets: booleans that are true where a segment starts, in the scan's direction. Each segment
            is scanned as if by a call of its own. They are 1-D along `axis`, or have the leading
            axes of `a`, where length 1 broadcasts.

    Example:
        >>> print(jaxcompact.cumsum(jnp.array([3, 1, 4]), exclusive=True))
        [0 3 4]
        >>> print(jaxcompact.cumsum(jnp.array([3, 1, 4]), resets=jnp.array([False, True, False])))
        [3 1 5]
    """
    return _like_jnp("cumsum", a, axis, dtype, out, reverse, exclusive, resets)


def cumprod(
    a: ArrayLike,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    resets: ArrayLike | None = None,
) -> Array:
    """The running product of `a`, like `jnp.cumprod`. The arguments are those of `cumsum`.

    Example:
        >>> print(jaxcompact.cumprod(jnp.array([3, 2, 4]), reverse=True, exclusive=True))
        [8 4 1]
    """
    return _like_jnp("cumprod", a, axis, dtype, out, reverse, exclusive, resets)


def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    """The running sum of `x`, like `jnp.cumulative_sum`.

    Args:
        x: an array of numbers or booleans, with at least one axis.
        axis: the axis to sum along. It may be left out if there is only one.
        dtype: as in `cumsum`, except that narrow integers are widened by default, as in JAX.
        include_initial: whether the result starts with a 0, and so is one longer.

    Example:
        >>> print(jaxcompact.cumulative_sum(jnp.array([3, 1, 4]), include_initial=True))
        [0 3 4 8]
    """
    return _like_array_api("cumulative_sum", NamedScan.CUMSUM, x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    """The running product of `x`, like `jnp.cumulative_prod`.

    The arguments are those of `cumulative_sum`. The initial value is 1, and as in JAX, narrow
    integers are not widened.

    Example:
        >>> print(jaxcompact.cumulative_prod(jnp.array([3, 2, 4]), include_initial=True))
        [ 1  3  6 24]
    """
    return _like_array_api("cumulative_prod", NamedScan.CUMPROD, x, axis, dtype, include_initial)


def cummax(
    a: ArrayLike,
    axis: int = 0,
    reverse: bool = False,
    *,
    exclusive: bool = False,
    resets: ArrayLike | None = None,
) -> Array:
    """The running maximum of `a`, like `lax.cummax`. NaN propagates.

    An exclusive scan starts from -inf, or from the least integer. `resets` is as in `cumsum`.

    Example:
        >>> print(jaxcompact.cummax(jnp.array([3.0, 1.0, 4.0]), exclusive=True))
        [-inf   3.   3.]
    """
    return _like_lax("cummax", a, axis, reverse, exclusive, resets)


def cummin(
    a: ArrayLike,
    axis: int = 0,
    reverse: bool = False,
    *,
    exclusive: bool = False,
    resets: ArrayLike | None = None,
) -> Array:
    """The running minimum of `a`, like `lax.cummin`. NaN propagates.

    An exclusive scan starts from inf, or from the greatest integer. `resets` is as in `cumsum`.

    Example:
        >>> print(jaxcompact.cummin(jnp.array([3, 1, 4]), reverse=True))
        [1 1 4]
    """
    return _like_lax("cummin", a, axis, reverse, exclusive, resets)


def cumlogsumexp(
    a: ArrayLike,
    axis: int = 0,
    reverse: bool = False,
    *,
    exclusive: bool = False,
    resets: ArrayLike | None = None,
) -> Array:
    """The running `log(sum(exp(a)))`, without overflow, like `lax.cumlogsumexp`.

    An exclusive scan starts from -inf. `resets` is as in `cumsum`.

    Example:
        >>> print(jaxcompact.cumlogsumexp(jnp.array([1000.0, 1000.0])).round(1))
        [1000.  1000.7]
    """
    return _like_lax("cumlogsumexp", a, axis, reverse, exclusive, resets)


# `_accumulate` scans booleans as bytes, where a sum ("any") is a max and a product ("all") a min.
_ON_BOOLEANS = {NamedScan.CUMSUM: NamedScan.CUMMAX, NamedScan.CUMPROD: NamedScan.CUMMIN}


def _like_jnp(
    name: str, a: Any, axis: Any, dtype: Any, out: None, reverse: bool, exclusive: bool, resets: Any
) -> Array:
    if out is not None:
        raise NotImplementedError(f"{name}: out is not supported, since JAX arrays are immutable")
    a = check_numbers(name, "a", a)
    flatten = axis is None
    axis = 0 if axis is None else check_axis(name, "a", axis, a.ndim)
    check_shardings(name, [("a", a, range(a.ndim) if flatten else [axis])])
    resets = check_resets(name, resets, [("a", a)], None if flatten else axis)
    if dtype is None:
        dtype = int if a.dtype == jnp.bool_ else a.dtype
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    direction = Direction(axis, bool(reverse), bool(exclusive))
    return _accumulate(a, resets, NamedScan(name), direction, dtype, flatten)


def _like_lax(name: str, a: Any, axis: Any, reverse: bool, exclusive: bool, resets: Any) -> Array:
    a = check_numbers(name, "a", a)
    axis, dtype = check_axis(name, "a", axis, a.ndim), jax.typeof(a).dtype
    if name == "cumlogsumexp" and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"{name}: a must hold floats, got {dtype}. Use a.astype(float).")
    direction = Direction(axis, bool(reverse), bool(exclusive))
    resets = check_resets(name, resets, [("a", a)], axis)
    return _accumulate(a, resets, NamedScan(name), direction, dtype, False)


def _like_array_api(
    name: str, named: NamedScan, x: Any, axis: Any, dtype: Any, include_initial: bool
) -> Array:
    x = check_numbers(name, "x", x)
    if x.ndim == 0:
        raise ValueError(f"{name}: x must have at least one axis. Use jnp.atleast_1d(x).")
    if axis is None and x.ndim > 1:
        raise ValueError(f"{name}: axis is needed, since x has {x.ndim} axes")
    axis = check_axis(name, "x", 0 if axis is None else axis, x.ndim)
    dtype = _dtype_in_jnp(name, jax.typeof(x).dtype, dtype, jax.enable_x64.value)
    scanned = _accumulate(x, None, named, Direction(axis), dtype, flatten=False)
    return _with_identity(scanned, named, axis) if include_initial else scanned


@functools.cache
def _dtype_in_jnp(name: str, given: np.dtype, wanted: Any, x64: bool) -> np.dtype:
    """The result dtype of jnp's function `name`. Sum and product differ, so JAX is asked."""
    one = jax.ShapeDtypeStruct((1,), given)
    return jax.eval_shape(functools.partial(getattr(jnp, name), dtype=wanted), one).dtype


@functools.partial(jax.jit, static_argnames=("named", "axis"))
def _with_identity(scanned: Array, named: NamedScan, axis: int) -> Array:
    """Prepends the identity. The longer axis can't be sharded evenly, so it is replicated."""
    start = full_position(scanned, named.identity(scanned.dtype), axis)
    return jnp.concatenate([start, replicated(scanned, axis)], axis)


@functools.partial(inlined_jit, static_argnames=("named", "direction", "dtype", "flatten"))
def _accumulate(
    a: Array,
    resets: Array | None,
    named: NamedScan,
    direction: Direction,
    dtype: np.dtype,
    flatten: bool,
) -> Array:
    if flatten and resets is not None and resets.ndim != 1:
        resets = jnp.ravel(broadcast_alike(with_rank(resets, a.ndim), a)[0])
    a = (jnp.ravel(a) if flatten else a).astype(dtype)
    if dtype == jnp.bool_:
        on_bytes = _ON_BOOLEANS.get(named, named)
        return _accumulate(a, resets, on_bytes, direction, np.dtype(np.uint8), flatten=False) != 0

    if named is NamedScan.CUMLOGSUMEXP:
        return running_log_sum(a, resets, direction)
    inits = []
    if direction.exclusive:
        inits = [full_position(a, named.identity(dtype), direction.axis)]
    return run_scan(named, [a], inits, direction, resets)[0]
