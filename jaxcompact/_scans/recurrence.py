"""The first-order linear recurrence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcompact._core import broadcasts, checks
from jaxcompact._core.fills import check_fill
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.types import at_least_float32, full_position, under_jit
from jaxcompact._operators.directions import Direction, is_first
from jaxcompact._operators.operator import NamedScan
from jaxcompact._scans.arguments import check_resets
from jaxcompact._scans.run_scan import flags_for, one_position, run_scan

_NAME = "linear_recurrence"


def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    axis: int = 0,
    *,
    init: ArrayLike | None = None,
    reverse: bool = False,
    resets: ArrayLike | None = None,
) -> Array:
    """The states `h[i] = a[i] * h[i - 1] + b[i]` along an axis.

    It is differentiable in `a`, `b` and `init`, to any order, and linear in the last two. The three
    are promoted to one dtype, which may be complex.

    Args:
        a: the decay. It broadcasts to `b`, and is read as it is, without a copy for each element.
            A Python number is not rounded to a half float.
        b: the drive. The result has its shape.
        axis: the axis of `b` to run along.
        init: the state before the first position, which broadcasts to `b`'s shape without `axis`.
            The default is 0.
        reverse: whether to run from the end, so that `h[i] = a[i] * h[i + 1] + b[i]`.
        resets: as in `cumsum`. Each segment starts from `init`, and nothing passes into it, not
            even NaN.

    Example:
        >>> rewards = jnp.array([1.0, 0.0, 4.0])
        >>> print(jaxcompact.linear_recurrence(0.5, rewards, reverse=True))  # discounted returns
        [2. 2. 4.]
    """
    decay, drive = checks.check_numbers(_NAME, "a", a), checks.check_numbers(_NAME, "b", b)
    axis = checks.check_axis(_NAME, "b", axis, drive.ndim)
    _check_is_no_matrix(decay.shape, drive.shape, axis)
    _check_broadcasts("a", decay.shape, drive.shape, "the shape of b")
    arrays = [decay, drive]
    if init is not None:
        arrays.append(checks.check_numbers(_NAME, "init", init))
        position = drive.shape[:axis] + drive.shape[axis + 1 :]
        _check_broadcasts("init", arrays[-1].shape, position, "one position of b")
    dtype = jnp.result_type(*arrays)
    if dtype == jnp.bool_:
        raise TypeError(f"{_NAME}: a and b must hold numbers, got booleans. Use b.astype(float).")
    if jnp.issubdtype(dtype, jnp.integer):
        checks.check_nothing_wraps(_NAME, list(zip(("a", "b", "init"), arrays, strict=False)))
        if isinstance(init, int):  # A Python int takes the dtype of a and b, and must fit.
            check_fill(_NAME, "init", "b", init, np.zeros((), dtype), ())
        if checks.has_wide_integers(arrays) and not under_jit():
            again = lambda: linear_recurrence(a, b, axis, init=init, reverse=reverse, resets=resets)
            return checks.computed_at_full_width(_NAME, again)
    if (axis_in_a := axis - drive.ndim + decay.ndim) >= 0:
        checks.check_shardings(_NAME, [("b", drive, [axis]), ("a", decay, [axis_in_a])])
    flags = check_resets(_NAME, resets, [("b", drive)], axis)
    return _solve(flags, *arrays, direction=Direction(axis, bool(reverse)), dtype=dtype)


def _check_is_no_matrix(a: tuple[int, ...], b: tuple[int, ...], axis: int) -> None:
    if axis < len(b) - 1 and a[-2:] == (b[-1], b[-1]) and not broadcasts.broadcasts_to(a, b):
        raise ValueError(
            f"{_NAME}: a multiplies elementwise, so it must broadcast to the shape of b, {b}, got "
            f"shape {a}. For h = a @ h + b with a matrix, use associative_scan on the pairs (a, b)."
        )


def _check_broadcasts(
    argument: str, shape: tuple[int, ...], target: tuple[int, ...], described: str
) -> None:
    if not broadcasts.broadcasts_to(shape, target):
        raise ValueError(
            f"{_NAME}: {argument} must broadcast to {described}, {target}, got shape {shape}. Axes "
            f"are matched from the last, so add missing ones, as in {argument}[:, None]."
        )


@functools.partial(inlined_jit, static_argnames=("direction", "dtype"))
def _solve(
    resets: Array | None,
    a: Array,
    b: Array,
    init: Array | None = None,
    *,
    direction: Direction,
    dtype: np.dtype,
) -> Array:
    # Widen half floats to float32 in two cases. If `a` is a Python number, 0.999 could round to 1.
    # If `_from_init` adds the init to `b`, that sum would be rounded before the scan.
    folds_init = init is not None and resets is not None
    wide = at_least_float32(dtype) if jax.typeof(a).weak_type or folds_init else dtype
    a = lax.expand_dims(a.astype(wide), range(b.ndim - a.ndim))
    b = broadcasts.also_sharded_like(b.astype(wide), a)
    if resets is not None:
        b = broadcasts.also_sharded_like(b, resets)
    a, inits = broadcasts.sharded_like(a, b), []
    if init is not None:
        inits = [full_position(a, 1, direction.axis), one_position(b, init, direction.axis)]
    if inits and resets is not None:
        b, inits = _from_init(a, b, inits[1], resets, direction), []
    _, states = run_scan(NamedScan.RECURRENCE, [a, b], inits, direction, resets)
    return states.astype(dtype)


def _from_init(a: Array, b: Array, init: Array, resets: Array, direction: Direction) -> Array:
    """The drive, with the decayed init added wherever a segment starts."""
    first = broadcasts.with_rank(is_first([b], direction), b.ndim)
    starts = flags_for(resets, [b], direction.axis) | first
    # Zero the decay except at the starts, so that a NaN elsewhere can't reach the init's gradient.
    decay = broadcasts.choose(starts, a, np.zeros((), a.dtype))
    return broadcasts.choose(starts, decay * init + b, b)
