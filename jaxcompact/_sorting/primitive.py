"""The primitive that sorts along an axis by one key or several, in the order of `lax.sort`.

Its operands are the keys, the most significant first, and then any payloads, which move with them.
The parameter `wanted` lists the results: k is sorted key k, and `num_keys` is the argsort indices.
The sorted payloads follow those. `axis` is negative, so that it stays valid when vmap adds a
leading batch axis.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core import jax_compat, rules
from jaxcompact._core.auto_mesh.splits import WORKING, all_along
from jaxcompact._core.broadcasts import batched_like
from jaxcompact._core.exact import copy_exactly
from jaxcompact._core.jax_compat import ShapedArray, ad
from jaxcompact._core.plans import Call, Plan
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.rules import Narrowed, Series
from jaxcompact._core.types import index_dtype, is_true, view
from jaxcompact._sorting.packing import fit_one_integer, pack, unpack


@dataclasses.dataclass(frozen=True)
class Sort(Call):
    """Returns the `wanted` sorted keys and indices, then the payloads. All have one shape."""

    keys: Sequence[Array]
    axis: int
    wanted: tuple[int, ...]
    dtype: np.dtype  # the indices' dtype
    is_stable: bool = True  # An unstable sort may leave equal keys in any order.
    payloads: Sequence[Array] = ()
    flushes_subnormals: bool = True  # whether subnormal keys equal 0, as in XLA's sort on a CPU

    @property
    def length(self) -> int:
        return self.keys[0].shape[self.axis]

    @property
    def wants_indices(self) -> bool:
        return len(self.keys) in self.wanted

    def gathering_payloads(self, sort: Callable[["Sort"], list[Array]]) -> list[Array]:
        """Runs `sort`, which takes no payloads, and then gathers the payloads by its indices."""
        if not self.payloads:
            return sort(self)
        wanted = self.wanted if self.wants_indices else (*self.wanted, len(self.keys))
        results = sort(dataclasses.replace(self, wanted=wanted, payloads=()))
        moved = [take_along(x, results[-1], self.axis) for x in self.payloads]
        return [*results[: len(self.wanted)], *moved]

    def portable_plan(self) -> Plan["Sort"]:
        return Plan(_by_xla, "XLA's sort")


def sort_keys(
    keys: Sequence[Array],
    axis: int,
    dtype: Any = None,
    is_stable: bool = True,
    payloads: Sequence[Array] = (),
    flushes_subnormals: bool = True,
) -> tuple[list[Array], Array]:
    """Returns the sorted keys followed by the sorted payloads, and then the argsort indices.

    Call it under jit, which drops the unused results. Payloads must be sharded like the keys.
    """
    results = sort_p.apply(
        *keys,
        *payloads,
        num_keys=len(keys),
        axis=axis - keys[0].ndim,
        wanted=tuple(range(len(keys) + 1)),
        dtype=np.dtype(dtype or index_dtype()),
        is_stable=is_stable,
        flushes_subnormals=flushes_subnormals,
    )
    return [*results[: len(keys)], *results[len(keys) + 1 :]], results[len(keys)]


def ordered_bits(keys: Array, flushes_subnormals: bool) -> Array:
    """Unsigned integers of 32 or 64 bits that sort as the keys do in `lax.sort`.

    In that order all NaNs are equal and come last, and 0.0 equals -0.0. With `flushes_subnormals`,
    so does any subnormal number that XLA compares as 0.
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
    if keys.dtype == jnp.bfloat16:  # Widen by a shift, since a cast might flush subnormals to 0.
        raw = view(keys, np.uint16).astype(unsigned) << unsigned(16)
    else:
        raw = view(keys.astype(f"float{bits}"), unsigned)
    floats = view(raw, f"float{bits}")
    # Find the keys that must sort as 0.0. Without flushing, match only the bits of -0.0: LLVM would
    # rewrite a match of both zeros' bits as `floats == 0`, which may be true for a subnormal.
    is_zero = floats == 0 if flushes_subnormals else raw == sign
    flipped = jnp.where(raw < sign, raw | sign, ~raw)
    # The "fnuz" 8-bit floats have one NaN, whose sign bit is set, so XLA sorts it first.
    nan = unsigned(0) if keys.dtype.name.endswith("fnuz") else ~unsigned(0)
    return jnp.where(floats != floats, nan, jnp.where(is_zero, sign, flipped))


def take_along(x: Array, indices: Array, axis: int) -> Array:
    """Permutes each slice of `x` along `axis`, bit for bit."""

    def gather(x: Array, indices: Array) -> Array:
        others = tuple(k for k in range(x.ndim) if k != axis % x.ndim)
        along = (axis % x.ndim,)
        numbers = lax.GatherDimensionNumbers((), along, along, others, others)
        promises: Any = {"unique_indices": True, "mode": "promise_in_bounds"}
        x = batched_like(indices, x)
        return lax.gather(x, indices[..., None], numbers, (1,) * x.ndim, **promises)

    return x if 0 in x.shape else copy_exactly(gather, x, indices)


def _by_xla(call: Sort) -> list[Array]:
    has_floats = any(jnp.issubdtype(x.dtype, jnp.floating) for x in call.keys)
    needs_bits = has_floats and not call.flushes_subnormals
    if len(call.keys) == 1 and (call.payloads or needs_bits) and (results := _as_pairs(call)):
        return results
    return call.gathering_payloads(_by_bits if needs_bits else _as_jnp_does)


def _by_bits(call: Sort) -> list[Array]:
    """Sorts by the keys' `ordered_bits`, since XLA's float comparison may flush subnormals to 0."""
    count, bits = len(call.keys), [ordered_bits(x, call.flushes_subnormals) for x in call.keys]
    (order,) = _as_jnp_does(dataclasses.replace(call, keys=bits, wanted=(count,)))
    return [take_along(call.keys[k], order, call.axis) if k < count else order for k in call.wanted]


def _as_jnp_does(call: Sort) -> list[Array]:
    """Emits the same `lax.sort` as jnp, since XLA on a GPU hands only certain patterns to CUB."""
    operands, axis = list(call.keys), call.axis % call.keys[0].ndim
    if call.wants_indices:
        operands.append(lax.broadcasted_iota(call.dtype, operands[0].shape, axis))
    results = lax.sort(operands, axis, call.is_stable, num_keys=len(call.keys))
    return [results[k] for k in call.wanted]


def _as_pairs(call: Sort) -> list[Array] | None:
    """Sorts pairs of unsigned integers, which XLA hands to CUB, or returns None if they don't fit.

    The first of a pair is the key's `ordered_bits`. The indices and payloads are packed into the
    second, which has at most 64 bits.
    """
    (keys,), axis = call.keys, call.axis % call.keys[0].ndim
    # Sorted float keys travel as a payload, since `ordered_bits` loses -0.0's sign and NaNs' bits.
    packs_keys = 0 in call.wanted and not jnp.issubdtype(keys.dtype, jnp.integer)
    indices = [lax.broadcasted_iota(call.dtype, keys.shape, axis)] if call.wants_indices else []
    moving = [*[keys] * packs_keys, *indices, *call.payloads]
    if not fit_one_integer(moving):
        return None
    with jax.enable_x64(True):
        pairs = ordered_bits(keys, call.flushes_subnormals), pack(moving)
        order, packed = lax.sort(pairs, axis, call.is_stable)
        results = unpack(packed, [x.dtype for x in moving])
        if 0 in call.wanted and not packs_keys:
            results.insert(0, _integers_from(order, keys.dtype))
    return results


def _integers_from(ordered: Array, dtype: np.dtype) -> Array:
    """The inverse of `ordered_bits`."""
    if jnp.issubdtype(dtype, jnp.unsignedinteger):
        return ordered.astype(dtype)
    bits = 8 * ordered.dtype.itemsize
    return view(ordered ^ ordered.dtype.type(1 << (bits - 1)), f"int{bits}").astype(dtype)


def _abstract_eval(
    *operands: ShapedArray, num_keys: int, wanted: tuple[int, ...], dtype: np.dtype, **_: Any
) -> list[ShapedArray]:
    results = [*operands[:num_keys], operands[0].update(dtype=dtype, weak_type=False)]
    return [*(results[k] for k in wanted), *operands[num_keys:]]


def _sources(
    operands: Sequence[Any], num_keys: int, wanted: tuple[int, ...], **_: Any
) -> list[int | None]:
    """For each result, the number of the operand that it permutes, or None for the indices."""
    return [*(k if k < num_keys else None for k in wanted), *range(num_keys, len(operands))]


def _permuting(
    operands: Sequence[Array], *, num_keys: int, wanted: tuple[int, ...], **params: Any
) -> tuple[list[Array], Callable[[Array], Array]]:
    """The results, and the function that moves another array as the keys were moved.

    Only the keys are sorted. The payloads are gathered, for which JAX has rules of its own.
    """
    everything = tuple(range(num_keys + 1))
    results = sort_p.bind(*operands[:num_keys], num_keys=num_keys, wanted=everything, **params)
    permute = lambda x: take_along(x, results[-1], params["axis"])
    return [*(results[k] for k in wanted), *map(permute, operands[num_keys:])], permute


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    varied: Mapping[Any, Array] = rules.without_zeros(tangents)
    sources = _sources(operands, **params)
    if varied.keys().isdisjoint(sources):
        return rules.constant_jvp(sort_p, operands, tangents, **params)
    results, permute = _permuting(operands, **params)
    pairs = zip(sources, results, strict=True)
    return results, [permute(varied[k]) if k in varied else rules.no_tangent(y) for k, y in pairs]


def _jet(operands: Sequence[Array], series: Series, **params: Any) -> tuple[Any, Series]:
    results, permute = _permuting(operands, **params)
    return results, [
        rules.zero_terms(y, series) if k is None else list(map(permute, series[k]))
        for k, y in zip(_sources(operands, **params), results, strict=True)
    ]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    """The vmap rule. Unbatched keys are sorted only once, and unbatched payloads aren't copied."""
    num_keys = params["num_keys"]
    if len(operands) == num_keys or None not in dims:
        results = sort_p.bind(*rules.batch_at(0, operands, dims), **params)
        return results, [0] * len(results)
    of_keys = None if set(dims[:num_keys]) == {None} else 0
    of_payloads = [of_keys if dim is None else 0 for dim in dims[num_keys:]]
    out_dims = [*[of_keys] * len(params["wanted"]), *of_payloads]
    gathering = lambda *operands: _permuting(operands, **params)[0]
    return jax.vmap(gathering, tuple(dims), out_dims)(*operands), out_dims


def _narrow(used: Sequence[bool], indices: range, params: dict[str, Any]) -> Narrowed:
    num_keys, count = params["num_keys"], len(params["wanted"])
    needed = [*indices[:num_keys], *itertools.compress(indices[num_keys:], used[count:])]
    return rules.narrow_wanted(used, indices, params)._replace(operands=needed)


def _split_off_payloads(operands: Sequence[Array], known: Sequence[bool], **params: Any) -> Any:
    """Partial evaluation: with known keys, payloads move by a gather, which JAX can transpose."""
    return _permuting(operands, **params)[0] if all(known[: params["num_keys"]]) else None


def _describe(*operands: Array, num_keys: int, **params: Any) -> Sort:
    return Sort(operands[:num_keys], payloads=operands[num_keys:], **params)


_label_axes = functools.partial(all_along, label=WORKING)
sort_p = PlannedPrimitive("sort", _abstract_eval, _describe, _label_axes)
jax_compat.register_batching(sort_p, _batch)
rules.drop_unused_results(sort_p, _narrow)
ad.primitive_jvps[sort_p] = _jvp
jax_compat.register_jet(sort_p, _jet)
jax_compat.register_partial_eval(sort_p, _split_off_payloads)
