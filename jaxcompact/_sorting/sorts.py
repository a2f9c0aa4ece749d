"""Drop-ins for jax.numpy's sorts, and `sort_by`, which sorts a pytree."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcompact._core import checks
from jaxcompact._core.alignment import align_argument
from jaxcompact._core.broadcasts import broadcast_alike
from jaxcompact._core.exact import move_exactly, take
from jaxcompact._core.fills import check_leaves
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.results import Values
from jaxcompact._core.types import index_dtype, is_key, is_symbolic, varying_axes
from jaxcompact._operators.wide_range import real_parts
from jaxcompact._sorting.primitive import ordered_bits, sort_keys, take_along

Keys = TypeVar("Keys")

# The most key arrays that `order_by` passes to one sort. With more, it sorts repeatedly by this
# many at a time, so that the program for a stack of keys doesn't grow with their number.
_KEYS_AT_ONCE = 16


def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> Array:
    """A sorted copy of `a`, like `jnp.sort`. NaNs go last, and 0.0 equals -0.0.

    Args:
        a: the array to sort.
        axis: the axis to sort along. With None, `a` is flattened.
        kind: not supported, as in JAX.
        order: not supported, as in JAX.
        stable: whether equal elements must keep their order.
        descending: whether to reverse the result.

    Example:
        >>> print(jaxcompact.sort(jnp.array([3.0, jnp.nan, -1.0])))
        [-1.  3. nan]
    """
    return _sort(align_if_array(a), axis, kind, order, stable, descending)


def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """The indices that sort `a`, like `jnp.argsort`.

    The arguments are those of `sort`, and `dtype` is that of the indices, which must hold them all.
    Equal elements keep their order also when `descending`.

    Example:
        >>> print(jaxcompact.argsort(jnp.array([2, 9, 2]), descending=True))
        [1 0 2]
    """
    return _argsort(align_if_array(a), axis, kind, order, stable, descending, dtype)


def lexsort(
    keys: ArrayLike | Sequence[ArrayLike], axis: int = -1, *, batch_size: int = _KEYS_AT_ONCE
) -> Array:
    """The indices that sort by several keys, of which the last comes first, like `jnp.lexsort`.

    Args:
        keys: a sequence of arrays of one shape, or one array that has them along its first axis.
        axis: the axis of a key to sort along.
        batch_size: the most keys that one pass sorts by. It doesn't change the result.

    Example:
        >>> print(jaxcompact.lexsort([jnp.array([5, 4, 3]), jnp.array([1, 0, 1])]))
        [1 2 0]
    """
    if (batch_size := operator.index(batch_size)) < 1:
        raise ValueError(f"lexsort: batch_size must be positive, got {batch_size}")
    keys = jax.tree.map(align_if_array, keys, is_leaf=_stands_for_an_array)
    return _lexsort(keys, axis, batch_size)


# fmt: off
@overload
def sort_by(keys: Keys, values: None = ..., *,
            descending: bool | Sequence[bool] = ...) -> tuple[Keys, None]: ...
@overload
def sort_by(keys: Keys, values: Values, *,
            descending: bool | Sequence[bool] = ...) -> tuple[Keys, Values]: ...
# fmt: on
def sort_by(keys: Any, values: Any = None, *, descending: bool | Sequence[bool] = False) -> Any:
    """Sorts the rows of `values` by `keys`, and returns both. Equal keys keep their order.

    Each key is ordered as in `argsort`, except that a subnormal number never counts as 0. So keys
    are equal just where `run_lengths` finds them so. Values are copied bit for bit, and gradients
    reach them.

    Args:
        keys: a 1-D array, or a tuple or list of them with the most significant first.
        values: a pytree of arrays whose first axis has the keys' length.
        descending: one boolean, or one for each key.

    Example:
        >>> shop, price = jnp.array([7, 2, 7]), jnp.array([1.0, 5.0, 3.0])
        >>> keys, names = jaxcompact.sort_by((shop, price), jnp.arange(3), descending=(False, True))
        >>> print(*keys, names)
        [2 7 7] [5. 3. 1.] [1 2 0]
    """
    by_key, tree = _check_keys(keys)
    labelled, values_tree = check_leaves("sort_by", "values", values, by_key[0][1].shape, "keys'")
    for label, x in labelled:
        if not (has_real_dtype(x) or is_key(x) or x.dtype.kind == "c"):
            raise TypeError(f"sort_by: {label} must have a dtype that JAX has, got {x.dtype}")
    checks.check_nothing_wraps("sort_by", [*by_key, *labelled])
    for label, x in *by_key, *labelled:
        checks.check_not_sharded("sort_by", label, x, [0])
    arrays, directions = [x for _, x in by_key], _check_descending(descending, len(by_key))
    rows, stand_ins = [x for _, x in labelled], list(map(_at_full_width, arrays))
    sorted_keys, rows = _sort_by(arrays, stand_ins, rows, directions)
    return tree.unflatten(sorted_keys), values_tree.unflatten(rows)


def align_if_array(x: Any) -> Any:
    """Applies `align_argument` to an array. Anything else passes, for jax.numpy to refuse."""
    return align_argument(jnp.asarray(x) if _stands_for_an_array(x) else x)


def _stands_for_an_array(x: Any) -> bool:
    """Whether `x` has `__jax_array__`. It may be a pytree too, but must not be flattened as one."""
    return hasattr(x, "__jax_array__") and not isinstance(x, Array)


def has_real_dtype(keys: Any) -> bool:
    """Whether the sort primitive takes the dtype. It takes no complex numbers or PRNG keys."""
    return any(jnp.issubdtype(keys.dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))


@functools.partial(inlined_jit, static_argnums=range(1, 6))
def _sort(
    a: Array, axis: int | None, kind: None, order: None, stable: bool, descending: bool
) -> Array:
    usual = lambda: jnp.sort(a, axis, kind=kind, order=order, stable=stable, descending=descending)
    jax.eval_shape(usual)  # Trace `jnp.sort`, so that bad arguments raise its errors.
    if not has_real_dtype(a):
        return usual()
    a, axis = (jnp.ravel(a), 0) if axis is None else (a, axis % a.ndim)
    (result,), _ = sort_keys([a], axis, is_stable=stable)
    return move_exactly(_reversing(axis), result) if descending else result


@functools.partial(inlined_jit, static_argnums=range(1, 7))
def _argsort(
    a: Array, axis: int | None, kind: None, order: None, stable: bool, descending: bool, dtype: Any
) -> Array:
    in_jnp = lambda a: jnp.argsort(
        a, axis, stable=stable, descending=descending, dtype=dtype, kind=kind, order=order
    )
    usual = jax.eval_shape(in_jnp, a)  # Bad arguments raise `jnp.argsort`'s errors here.
    _check_holds_indices("argsort", usual.dtype, usual.shape[axis or 0])
    if not has_real_dtype(a) or not jnp.issubdtype(usual.dtype, jnp.integer) or a.size == 0:
        return in_jnp(a)
    a, axis = (jnp.ravel(a), 0) if axis is None else (a, axis % a.ndim)
    if not descending:
        return sort_keys([a], axis, usual.dtype, stable)[1]
    # Reverse, sort and reverse again, so that a descending sort keeps equal keys in their order.
    _, from_the_end = sort_keys([_reversing(axis)(a)], axis, usual.dtype, stable)
    return jnp.asarray(a.shape[axis] - 1, usual.dtype) - _reversing(axis)(from_the_end)


def _reversing(axis: int) -> Callable[[Array], Array]:
    return functools.partial(lax.rev, dimensions=[axis])


def _check_holds_indices(name: str, dtype: np.dtype, length: int) -> None:
    if dtype == index_dtype():
        return checks.check_indexable(name, f"the sorted axis has {length} elements", length)
    # A float with n mantissa bits represents every integer up to 2 ** (n + 1) exactly.
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    most = jnp.iinfo(dtype).max if is_integer else 2 ** (jnp.finfo(dtype).nmant + 1)
    if not is_symbolic(length) and length - 1 > most:
        raise ValueError(
            f"{name}: dtype {dtype} holds indices only up to {most}, but the sorted axis has "
            f"{length} elements. Pass a wider dtype, or leave it out."
        )


@functools.partial(inlined_jit, static_argnums=(1, 2))
def _lexsort(keys: Any, axis: int, batch_size: int) -> Array:
    is_stacked = isinstance(keys, Array) and keys.ndim > 0
    # jnp.lexsort is traced below only for its errors and result type. Show it at most two of the
    # stacked keys, since an older JAX would trace thousands of keys one by one.
    shown = lambda shape: (min(shape[0], 2), *shape[1:]) if is_stacked else shape
    # jnp.lexsort refuses even a sharded batch axis, so trace it on unsharded types.
    unsharded = jax.tree.map(lambda x: jax.ShapeDtypeStruct(shown(x.shape), x.dtype), keys)
    usual = jax.eval_shape(functools.partial(jnp.lexsort, axis=axis), unsharded)
    if usual.ndim == 0 or any(map(is_key, jax.tree.leaves(keys))):
        return jnp.lexsort(keys, axis)
    axis %= usual.ndim
    _check_holds_indices("lexsort", usual.dtype, usual.shape[axis])
    if is_stacked:
        checks.check_not_sharded(
            "lexsort", "keys", keys, [0, axis + 1], "the first and the sorted axis"
        )
    else:
        for k, x in enumerate(keys):
            checks.check_not_sharded("lexsort", f"keys[{k}]", x, [axis], "the sorted axis")
    real_keys: Array | Sequence[Array] = keys[::-1]
    if not is_stacked:
        real_keys = broadcast_alike(*real_parts(list(real_keys)))
    elif not has_real_dtype(keys):
        real_keys = jnp.stack(real_parts([keys[::-1]]), 1).reshape(2 * len(keys), *usual.shape)
    return order_by(real_keys, axis, usual.dtype, batch_size)


def order_by(
    keys: Array | Sequence[Array], axis: int, dtype: Any = None, batch_size: int = _KEYS_AT_ONCE
) -> Array:
    """The indices that sort by the keys, which may be stacked. The most significant comes first."""

    def refined(order: Array, batch: Any) -> tuple[Array, None]:
        _, permutation = sort_keys([take_along(x, order, axis) for x in batch], axis, dtype)
        return take_along(order, permutation, axis), None

    batches = (len(keys) - 1) // batch_size
    _, order = sort_keys(list(keys[batches * batch_size :]), axis, dtype)
    if batches and isinstance(keys, Array):
        stacked = keys[: batches * batch_size].reshape(batches, batch_size, *keys.shape[1:])
        return lax.scan(refined, order, stacked, reverse=True)[0]
    for batch in reversed(range(batches)):
        order, _ = refined(order, keys[batch * batch_size :][:batch_size])
    return order


def _check_keys(keys: Any) -> tuple[list[tuple[str, Array]], Any]:
    as_array = lambda x: jnp.asarray(x) if _stands_for_an_array(x) else x
    keys = jax.tree.map(as_array, keys, is_leaf=_stands_for_an_array)
    arrays = keys if isinstance(keys, tuple | list) else [keys]
    if not arrays or not all(hasattr(x, "shape") for x in arrays):
        raise TypeError(
            f"sort_by: keys must be an array, or a tuple or list of arrays, got {keys!r:.80}. "
            "Pass several keys as a tuple, and convert a list of numbers with jnp.asarray."
        )
    labelled, tree = check_leaves("sort_by", "keys", keys)
    first_label, first = labelled[0]
    for label, x in labelled:
        checks.check_numbers("sort_by", label, x)
        if x.ndim != 1:
            raise ValueError(
                f"sort_by: {label} must have one axis, got shape {x.shape}. Pass several keys as a "
                "tuple, and use jax.vmap for a batch."
            )
        if x.shape != first.shape:
            raise ValueError(
                f"sort_by: {label} must have length {first.shape[0]}, as {first_label} has, got "
                f"{x.shape[0]}"
            )
    checks.check_indexable("sort_by", f"keys has {first.shape[0]} rows", first.shape[0])
    return labelled, tree


def _check_descending(descending: Any, count: int) -> tuple[bool, ...]:
    flags = list(descending) if isinstance(descending, tuple | list) else [descending] * count
    if len(flags) != count or not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise ValueError(
            "sort_by: descending must be a Python bool, or a tuple with one for each key, got "
            f"{descending!r} for {count} key{'s' * (count > 1)}"
        )
    return tuple(map(bool, flags))


def _at_full_width(keys: Any) -> Any:
    """uint32 keys that sort like NumPy's 64-bit floats, which JAX without x64 would round.

    Returns None for any other keys.
    """
    if not checks.is_too_wide(keys) or keys.dtype.kind in "iu":
        return None
    with jax.enable_x64(True):
        return [half for part in real_parts([keys]) for half in _in_halves(part)]


@jax.jit
def _in_halves(keys: Array) -> tuple[Array, Array]:
    bits = ordered_bits(keys, flushes_subnormals=False)
    return (bits >> np.uint64(32)).astype(np.uint32), bits.astype(np.uint32)


@functools.partial(inlined_jit, static_argnames="descending")
def _sort_by(
    keys: list[Array], stand_ins: list[Any], rows: list[Array], descending: tuple[bool, ...]
) -> tuple[list[Array], list[Array]]:
    compared: list[Array] = []
    for x, stand_in, is_descending in zip(keys, stand_ins, descending, strict=True):
        real_keys = stand_in or real_parts([x])
        inverted = (~ordered_bits(key, flushes_subnormals=False) for key in real_keys)
        compared += inverted if is_descending else real_keys
    others = [x for x in (*keys, *rows) if not any(x is key for key in compared)]
    payloads = [x for x in others if _can_be_payload(x, compared)]
    in_order, indices = sort_keys(compared, 0, payloads=payloads, flushes_subnormals=False)
    moved = {id(x): y for x, y in zip([*compared, *payloads], in_order, strict=True)}

    def permuted(x: Array) -> Array:
        if id(x) in moved:
            return moved[id(x)]
        return take(x, indices, unique_indices=True) if x.size else x

    return list(map(permuted, keys)), list(map(permuted, rows))


def _can_be_payload(x: Array, keys: Sequence[Array]) -> bool:
    """Whether the sort primitive can move `x` itself, so that no gather is needed.

    In a `shard_map`, `x` must vary over the keys' mesh axes, or binding would change those.
    """
    return x.ndim == 1 and has_real_dtype(x) and varying_axes(x) == varying_axes(*keys)
