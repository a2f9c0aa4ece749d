"""The primitive that sorts along an axis by one key or several, in the order of `lax.sort`.

Its operands are the keys, the most significant first. Its results are numbered like them, with the
indices last, and it computes only those that are `wanted`. The axis is counted from the end, so
that it stays the same when a batch axis is put before it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.auto_mesh.splits import WORKING, Labels, along
from jaxcompact._core.broadcasts import batched_like
from jaxcompact._core.exact import move_exactly
from jaxcompact._core.jax_compat import ShapedArray, ad, register_jet
from jaxcompact._core.plans import Call, Plan
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.rules import (
    Series,
    batch_on_leading_axes,
    drop_unused_results,
    narrow_wanted,
    no_tangent,
    without_zeros,
    zero_terms,
)
from jaxcompact._core.types import index_dtype, is_true, view


@dataclasses.dataclass(frozen=True)
class Sort(Call):
    """Returns those that are `wanted` of the sorted keys and their indices. Keys have one shape."""

    keys: Sequence[Array]
    axis: int
    wanted: tuple[int, ...]
    dtype: np.dtype  # of the indices
    is_stable: bool = True  # If not, a plan may leave equal keys in any order.

    @property
    def length(self) -> int:
        return self.keys[0].shape[self.axis]

    @property
    def wants_indices(self) -> bool:
        return len(self.keys) in self.wanted

    def portable_plan(self) -> Plan["Sort"]:
        return Plan(_by_xla, "XLA's sort")


def sort_keys(
    keys: Sequence[Array], axis: int, dtype: Any = None, is_stable: bool = True
) -> tuple[list[Array], Array]:
    """The sorted keys and their indices. Call it under jit, which drops the unused ones."""
    *sorted_keys, indices = sort_p.apply(
        *keys,
        axis=axis - keys[0].ndim,
        wanted=tuple(range(len(keys) + 1)),
        dtype=np.dtype(dtype or index_dtype()),
        is_stable=is_stable,
    )
    return sorted_keys, indices


def ordered_bits(keys: Array) -> Array:
    """Unsigned integers of 32 or 64 bits that sort as the keys do in `lax.sort`.

    All NaNs come last there, and are equal. So is whatever XLA compares as 0.
    """
    bits = max(32, 8 * keys.dtype.itemsize)
    unsigned = np.dtype(f"uint{bits}").type
    sign = unsigned(1 << (bits - 1))
    if keys.dtype == jnp.bool_:
        return is_true(keys).astype(unsigned)
    if jnp.issubdtype(keys.dtype, jnp.unsignedinteger):
        return keys.astype(unsigned)
    if jnp.issubdtype(keys.dtype, jnp.signedinteger):
        return view(keys.astype(f"int{bits}"), unsigned) ^ sign
    floats = keys.astype(f"float{bits}")
    raw = view(floats, unsigned)
    flipped = jnp.where(raw < sign, raw | sign, ~raw)
    # The one NaN of some 8-bit floats has its sign bit set, so XLA puts it first.
    nan = unsigned(0) if keys.dtype.name.endswith("fnuz") else ~unsigned(0)
    return jnp.where(floats != floats, nan, jnp.where(floats == 0, sign, flipped))


def take_along(x: Array, indices: Array, axis: int) -> Array:
    """Permutes each slice of `x` along `axis`, bit for bit."""

    def gather(x: Array, indices: Array) -> Array:
        others = tuple(k for k in range(x.ndim) if k != axis % x.ndim)
        along = (axis % x.ndim,)
        numbers = lax.GatherDimensionNumbers((), along, along, others, others)
        promises: Any = {"unique_indices": True, "mode": "promise_in_bounds"}
        x = batched_like(indices, x)
        return lax.gather(x, indices[..., None], numbers, (1,) * x.ndim, **promises)

    return x if 0 in x.shape else move_exactly(gather, x, indices)


def _by_xla(call: Sort) -> list[Array]:
    """Just what jnp emits, since on a GPU, XLA hands only certain sorts to CUB."""
    operands, axis = list(call.keys), call.axis % call.keys[0].ndim
    if call.wants_indices:
        operands.append(lax.broadcasted_iota(call.dtype, operands[0].shape, axis))
    results = lax.sort(operands, axis, call.is_stable, num_keys=len(call.keys))
    return [results[k] for k in call.wanted]


def _abstract_eval(
    *keys: ShapedArray, wanted: tuple[int, ...], dtype: np.dtype, **_: Any
) -> list[ShapedArray]:
    results = [*keys, keys[0].update(dtype=dtype, weak_type=False)]
    return [results[k] for k in wanted]


def _label_axes(*arrays: Sequence[ShapedArray], axis: int, **_: Any) -> list[Labels]:
    return [along(axis, x.ndim, WORKING) for x in itertools.chain(*arrays)]


def _permuting(
    keys: Sequence[Array], *, wanted: tuple[int, ...], **params: Any
) -> tuple[list[Array], Callable[[Array], Array]]:
    """The wanted results, and the function that moves another array as the keys were moved."""
    results = sort_p.bind(*keys, wanted=tuple(range(len(keys) + 1)), **params)
    return [results[k] for k in wanted], lambda x: take_along(x, results[-1], params["axis"])


def _jvp(keys: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    varied, wanted = without_zeros(tangents), params["wanted"]
    if varied.keys().isdisjoint(wanted):
        return sort_p.constant_jvp(keys, tangents, **params)
    results, permute = _permuting(keys, **params)
    pairs = zip(wanted, results, strict=True)
    return results, [permute(varied[k]) if k in varied else no_tangent(y) for k, y in pairs]


def _jet(keys: Sequence[Array], series: Series, **params: Any) -> tuple[Any, Series]:
    results, permute = _permuting(keys, **params)
    return results, [
        list(map(permute, series[k])) if k < len(keys) else zero_terms(y, series)
        for k, y in zip(params["wanted"], results, strict=True)
    ]


def _describe(*keys: Array, **params: Any) -> Sort:
    return Sort(keys, **params)


sort_p = PlannedPrimitive("sort", _abstract_eval, _describe, _label_axes)
batch_on_leading_axes(sort_p)
drop_unused_results(sort_p, narrow_wanted)
ad.primitive_jvps[sort_p] = _jvp
register_jet(sort_p, _jet)
