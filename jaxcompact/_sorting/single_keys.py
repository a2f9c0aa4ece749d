"""Runs any sort as sorts of a matrix's rows by a single key of 32 or 64 bits."""

import functools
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


def by_single_keys(sort_rows: SortRows, call: Sort) -> list[Array]:
    if call.payloads:
        return call.gathering_payloads(functools.partial(by_single_keys, sort_rows))
    moved = [jnp.moveaxis(x, call.axis, -1) for x in call.keys]
    keys = [x.reshape(-1, call.length) for x in moved]
    with jax.enable_x64(True):
        results = _sort(sort_rows, keys, call)
    return [jnp.moveaxis(y.reshape(moved[0].shape), -1, call.axis) for y in results]


def _sort(sort_rows: SortRows, keys: Sequence[Array], call: Sort) -> list[Array]:
    narrowest = np.dtype(np.int32 if call.length < 2**31 else np.int64)
    index_dtype = call.dtype if call.dtype in (np.int32, np.int64) else narrowest
    if len(keys) == 1 and (wide := _widened(keys[0])) is not None:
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


def _widened(keys: Array) -> Array | None:
    """The keys cast to at least 32 bits, or None for narrow floats, whose NaNs a cast may alter."""
    if keys.dtype.itemsize >= 4:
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
