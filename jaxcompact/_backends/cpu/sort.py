"""Sorts integers in place of the keys, since XLA compares those far faster than floats.

XLA is also far faster on one array than on two, so a 32-bit key and its index share a uint64.
Long rows of such pairs take a radix sort, whose passes are the loops of `group`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.cpu.group import move_by_keys
from jaxcompact._backends.cpu.native import why_loops_are_slow
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._core.types import view
from jaxcompact._sorting.primitive import Sort, ordered_bits, take_along
from jaxcompact._sorting.single_keys import by_single_keys

# A shorter row takes so few comparisons that mapping its keys to integers costs more.
_LEAST_MAPPED_ROW = 4
# From this length on, a radix sort keeps up with jnp even where comparisons are predictable.
_LEAST_RADIX_ROW = 1 << 15
_DIGIT_BITS = 11  # With this radix, three passes cover 32 bits, and the counts fit the L1 cache.
_HALF = np.uint64(32)


def plan_sort(call: Sort) -> Plan[Sort] | Refusal:
    first, *others = call.keys
    if call.length >= 2**32:
        return Refusal("an index must fit 32 bits")
    by_digits = suits_a_radix_sort(call.length)
    has_floats = any(jnp.issubdtype(x.dtype, jnp.floating) for x in call.keys)
    packs_with_index = any(x.dtype.itemsize <= 4 for x in call.keys)
    is_ordered_by_index = bool(others or call.payloads) or call.wants_indices
    if not (has_floats or (is_ordered_by_index and (by_digits or packs_with_index))):
        return NextIsBest("XLA's sort of these integers is as fast")
    if call.length < _LEAST_MAPPED_ROW:
        return NextIsBest("XLA's sort of a few keys is as fast")
    sort_rows = functools.partial(_sort_rows, by_digits, call.flushes_subnormals)
    run = functools.partial(by_single_keys, sort_rows)
    needs_order = is_ordered_by_index or first.dtype.itemsize < 4
    return Plan(run, "radix sort" if by_digits and needs_order else "XLA's sort, on integers")


def suits_a_radix_sort(length: int) -> bool:
    return length >= _LEAST_RADIX_ROW and not why_loops_are_slow()


def stable_order(keys: Array) -> Array:
    """The indices that sort each row of a matrix of integers."""
    return _order(suits_a_radix_sort(keys.shape[1]), ordered_bits(keys, False))


def _sort_rows(
    by_digits: bool,
    flushes_subnormals: bool,
    keys: Array,
    index_dtype: np.dtype | None,
    stores_keys: bool,
) -> tuple[Any, Any]:
    bits = ordered_bits(keys, flushes_subnormals)
    if index_dtype is None:
        # `ordered_bits` merges -0.0 with 0.0, and all NaNs. Keys that it alters must be gathered.
        is_exact = (view(_as_floats(bits, keys.dtype), bits.dtype) == view(keys, bits.dtype)).all()
        directly = lambda: _as_floats(lax.sort(bits), keys.dtype)
        by_order = lambda: take_along(keys, _order(by_digits, bits).astype(np.uint32), 1)
        return lax.cond(is_exact, directly, by_order), None
    order = _order(by_digits, bits).astype(index_dtype)
    return take_along(keys, order, 1), order


def _as_floats(bits: Array, dtype: np.dtype) -> Array:
    """The inverse of `ordered_bits`."""
    sign = bits.dtype.type(1 << (8 * dtype.itemsize - 1))
    floats = view(jnp.where(bits >= sign, bits ^ sign, ~bits), dtype)
    return jnp.where(floats != floats, dtype.type(np.nan), floats)


def _order(by_digits: bool, bits: Array) -> Array:
    order = lax.broadcasted_iota(np.uint32, bits.shape, 1)

    def find(sort_pairs: Callable[[Array], Array]) -> Array:
        def refined(order: Array, half: Array) -> Array:
            pairs = half.astype(np.uint64) << _HALF | order.astype(np.uint64)
            return sort_pairs(pairs).astype(np.uint32)

        by_low = refined(order, bits)
        is_wide = bits.dtype == np.uint64
        return refined(by_low, take_along(bits >> _HALF, by_low, 1)) if is_wide else by_low

    def by_xla() -> Array:
        if bits.dtype == np.uint64:
            return lax.sort((bits, order), num_keys=1)[1]
        return find(functools.partial(lax.sort, is_stable=False))

    if not by_digits:
        return by_xla()
    # On falling keys XLA's comparisons are predictable, and then beat the radix sort.
    case = jnp.where(_ascend(bits), 0, jnp.where(_ascend(~bits), 1, 2))
    return lax.switch(case, [lambda: order, by_xla, lambda: find(_by_digits)])


def _by_digits(pairs: Array) -> Array:
    """A stable radix sort of uint64s by their upper 32 bits, which skips digits already sorted."""
    values = 1 << _DIGIT_BITS
    for shift in range(32, 64, _DIGIT_BITS):
        digits = (pairs >> np.uint64(shift)).astype(np.uint16) & np.uint16(values - 1)
        move = functools.partial(move_by_keys, digits, values)
        pairs = lax.cond(_ascend(digits), lambda pairs: pairs, move, pairs)
    return pairs


def _ascend(x: Array) -> Array:
    return (x[:, :-1] <= x[:, 1:]).all()
