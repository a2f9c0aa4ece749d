"""Selects the k largest keys by XLA's operations, on integers that are ordered as the keys are.

The k largest keys lie in the k blocks with the largest maxima. So for a small k one reduction
leaves only about 2 * sqrt(k * length) keys to select from, whatever their order. XLA's own top-k
keeps a heap, which rising keys make slow, and on any dtype but float32 it sorts the whole row.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.cpu import sort
from jaxcompact._core.jax_compat import FAST_INTEGER_SORTS
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._core.types import ceil_div, log2, view
from jaxcompact._sorting.top_k import INDEX, TopK, by_rows

# select(ordered keys, k) returns the k largest of each row of a matrix, and their indices.
_Select = Callable[[Array, int], tuple[Array, Array]]

# Leave a call to XLA if it has up to `_FEW_KEYS` keys or its rows are shorter than `_LEAST_ROW`,
# since mapping the keys would cost more than it gains.
_FEW_KEYS, _LEAST_ROW = 256, 8
# Select by blocks if the length over k is at least this. Otherwise sort the whole row.
_LEAST_LENGTH_OVER_K = 16
# From this length over k on, blocks also beat XLA's sort of short rows of 8-bit or 16-bit keys, and
# XLA's heap beats a sort within the blocks if k is at most `_MOST_IN_HEAP`.
_LARGE_LENGTH_OVER_K, _MOST_IN_HEAP = 64, 16
_XLA_IS_AS_FAST = NextIsBest("XLA's own top-k is as fast")


def plan_top_k(call: TopK) -> Plan[TopK] | Refusal:
    width, is_k_small = call.keys.dtype.itemsize, call.length >= call.k * _LARGE_LENGTH_OVER_K
    is_tiny = call.keys.size <= _FEW_KEYS or call.length < _LEAST_ROW
    xla_sorts_well = width < 4 and not (is_k_small or sort.suits_a_radix_sort(call.length))
    if not call.has_plain_keys or is_tiny or xla_sorts_well:
        return _XLA_IS_AS_FAST
    if call.keys.dtype == np.float32 and call.k == 1:  # XLA's heap of one key costs nothing.
        return _XLA_IS_AS_FAST
    if call.length < call.k * _LEAST_LENGTH_OVER_K:
        return _on_ordered_integers(_by_sorting, "sort")
    if call.keys.dtype == np.float32 and not FAST_INTEGER_SORTS:
        return _XLA_IS_AS_FAST
    select = _by_heap if is_k_small and call.k <= _MOST_IN_HEAP and width <= 4 else _by_sorting
    return _on_ordered_integers(functools.partial(_by_blocks, select), "maxima of blocks")


def _on_ordered_integers(select: _Select, form: str) -> Plan[TopK]:
    def select_rows(keys: Array, k: int, *_wanted: bool) -> tuple[Array, Array]:
        bits = view(keys, f"int{8 * keys.dtype.itemsize}")
        ordered = _in_order(bits, keys.dtype).astype(np.promote_types(bits.dtype, np.int32))
        best, indices = select(ordered, k)
        return view(_in_order(best.astype(bits.dtype), keys.dtype), keys.dtype), indices

    return Plan(functools.partial(by_rows, select_rows), form)


def _in_order(bits: Array, dtype: Any) -> Array:
    """Turns the bits of a `dtype` into signed integers in the same order, and back."""
    limits = np.iinfo(bits.dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.where(bits < 0, bits ^ limits.max, bits)
    return bits ^ limits.min if jnp.issubdtype(dtype, jnp.unsignedinteger) else bits


def _by_blocks(select: _Select, ordered: Array, k: int) -> tuple[Array, Array]:
    rows, length = ordered.shape
    block = 1 << log2(math.isqrt(length // k))
    padding = (0, 0), (0, ceil_div(length, block) * block - length)
    blocks = jnp.pad(ordered, padding, constant_values=np.iinfo(ordered.dtype).min)
    blocks = blocks.reshape(rows, -1, block)
    # Put the chosen blocks back in order, so that among equal keys the first still wins.
    chosen = lax.sort(select(blocks.max(2), k)[1])
    best, places = select(_take(blocks, chosen[:, :, None]).reshape(rows, -1), k)
    return best, _take(chosen, places // block) * block + places % block


def _by_heap(ordered: Array, k: int) -> tuple[Array, Array]:
    """XLA's top-k orders float32 by their bits, so every int32 has a float in its place."""
    floats = view(_in_order(ordered, np.float32), np.float32)
    # Without a barrier, a slice of a result could merge with the top-k and make it a sort. Each
    # result needs its own, since XLA's partitioner aborts on a barrier that takes the pair.
    best, indices = map(lax.optimization_barrier, lax.top_k(floats, k))
    return _in_order(view(best, np.int32), np.float32), indices


def _by_sorting(ordered: Array, k: int) -> tuple[Array, Array]:
    indices = sort.stable_order(~ordered)[:, :k].astype(INDEX)
    return _take(ordered, indices), indices


def _take(x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices, 1, mode="promise_in_bounds")
