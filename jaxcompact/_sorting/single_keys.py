"""Runs any sort as sorts of a matrix's rows by a single key."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.types import is_true
from jaxcompact._sorting.primitive import Sort, ordered_bits, take_along

# sort_rows(keys, index dtype or None, whether the keys are wanted) is stable. It returns the sorted
# keys and their indices, each of which may be None if it is not wanted.
SortRows = Callable[[Array, np.dtype | None, bool], tuple[Any, Any]]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# The dtypes whose order a few integer operations on their bits give.
PLAIN_DTYPES = frozenset(map(jnp.dtype, [*_INTEGERS, "bfloat16", "float16", "float32", "float64"]))


def is_plain(dtype: Any) -> bool:
    """Booleans, and real numbers of 8 bits or more. Floats have 16 or more."""
    return dtype == jnp.bool_ or dtype in PLAIN_DTYPES


def by_single_keys(sort_rows: SortRows, call: Sort, takes_narrow_keys: bool = False) -> list[Array]:
    """`sort_rows` gets keys of 32 or 64 bits, or with `takes_narrow_keys` any `PLAIN_DTYPES`."""
    if call.payloads:
        return call.gathering_payloads(lambda c: by_single_keys(sort_rows, c, takes_narrow_keys))
    moved = [jnp.moveaxis(x, call.axis, -1) for x in call.keys]
    keys = [x.reshape(-1, call.length) for x in moved]
    with jax.enable_x64(True):
        results = _sort(sort_rows, keys, call, takes_narrow_keys)
    return [jnp.moveaxis(y.reshape(moved[0].shape), -1, call.axis) for y in results]


def _sort(
    sort_rows: SortRows, keys: Sequence[Array], call: Sort, takes_narrow_keys: bool
) -> list[Array]:
    narrowest = np.dtype(np.int32 if call.length < 2**31 else np.int64)
    index_dtype = call.dtype if call.dtype in (np.int32, np.int64) else narrowest
    if len(keys) == 1 and (wide := _widened(keys[0], takes_narrow_keys)) is not None:
        results = sort_rows(wide, index_dtype if call.wants_indices else None, 0 in call.wanted)
        return [results[k].astype((keys[0].dtype, call.dtype)[k]) for k in call.wanted]
    # Stable sorts by each packed key in turn, least significant first, sort by all of them.
    *others, last = _as_packed_keys([ordered_bits(x, call.flushes_subnormals) for x in keys])
    _, order = sort_rows(last, index_dtype, False)
    for key in reversed(others):
        _, permutation = sort_rows(take_along(key, order, -1), index_dtype, False)
        order = take_along(order, permutation, -1)
    indices = order.astype(call.dtype)
    return [take_along(keys[k], order, -1) if k < len(keys) else indices for k in call.wanted]


def _widened(keys: Array, takes_narrow_keys: bool) -> Array | None:
    """The keys in a dtype that `sort_rows` takes, or None if a cast could alter their NaNs."""
    if keys.dtype.itemsize >= 4 or (takes_narrow_keys and keys.dtype in PLAIN_DTYPES):
        return keys
    if jnp.issubdtype(keys.dtype, jnp.floating):
        return None
    return (is_true(keys) if keys.dtype == jnp.bool_ else keys).astype(np.int32)


def _as_packed_keys(ordered: Sequence[Array]) -> list[Array]:
    """Packs each two adjacent 32-bit keys into one 64-bit key, which saves a sort."""
    packed: list[Array] = []
    for bits in ordered:
        if packed and packed[-1].dtype == bits.dtype == np.uint32:
            packed[-1] = packed[-1].astype(np.uint64) << np.uint64(32) | bits.astype(np.uint64)
        else:
            packed.append(bits)
    return packed
