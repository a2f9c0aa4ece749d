"""The derivatives of the primitives in `segment_reduce.py`.

A sum of segments and a repeat are linear, and each is the other's transpose.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import broadcast_alike, choose
from jaxcompact._core.jax_compat import ad
from jaxcompact._dispatch.options import Options
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.program import at_least_float32
from jaxcompact._operators.reader import named_operator
from jaxcompact._primitives.segment_reduce import (
    differentiable_reduction,
    reduce_segments,
    repeat_slices_p,
    segment_reduce_p,
    spread_over_rows,
    sum_slices_p,
)
from jaxcompact._primitives.shardwise import ShardwisePrimitive
from jaxcompact._primitives.tangents import (
    has_tangent,
    no_tangent,
    tangents_of,
    without_zeros,
)
from jaxcompact._primitives.watched import jvp_that_shows_nans


def _jvp_of_linear(
    primitive: ShardwisePrimitive, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Any]]:
    results = primitive.bind(*primals, **params)
    if not any(map(has_tangent, tangents)):
        return results, list(map(no_tangent, results))
    moved = primitive.apply(*map(ad.instantiate_zeros, tangents[:-1]), primals[-1], **params)
    return results, moved


def _jvp_of_reduction(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    if params["operator"].is_sum or not any(map(has_tangent, tangents)):
        return _jvp_of_linear(segment_reduce_p, primals, tangents, **params)
    results = segment_reduce_p.bind(*primals, **params)
    if params["operator"].named in (NamedScan.CUMMAX, NamedScan.CUMMIN):
        return results, [_mean_over_ties(results[0], primals, tangents, **params)]
    reduce = lambda operands: differentiable_reduction(*operands, **params)
    return results, tangents_of(reduce, primals, without_zeros(tangents))


def _mean_over_ties(
    extreme: Array,
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    axis: int,
    options: Options,
    **_: Any,
) -> Array:
    """The tangent of a maximum or a minimum. The rows and the init that equal it share equally."""
    leaf, init, offsets = primals
    wide = at_least_float32(extreme.dtype)
    ties = lambda x, wanted: (x == wanted) | (x != x)
    spread = spread_over_rows(extreme, offsets, leaf.shape[axis], axis, options)
    tied = ties(leaf, spread), ties(*broadcast_alike(init, extreme))

    def add_up(terms: Sequence[Any]) -> Array:
        rows, inits = (choose(*pair, np.zeros((), wide)) for pair in zip(tied, terms, strict=True))
        add = named_operator(NamedScan.CUMSUM, wide)
        return reduce_segments(add, [rows], [inits], offsets, axis, options=options)[0]

    sums = add_up([ad.instantiate_zeros(tangent).astype(wide) for tangent in tangents[:-1]])
    one = np.ones((), wide)
    return (sums / lax.max(add_up([one, one]), one)).astype(extreme.dtype)


def _transpose_sum(
    cotangents: Sequence[Any],
    *operands: Any,
    operator: Operator,
    axis: int,
    options: Options,
    **_: Any,
) -> list[Array | None]:
    if not operator.is_sum:
        raise NotImplementedError(
            f"A reduction with {operator} is not known to be linear. Use jax.vjp, not "
            "linear_transpose."
        )
    (leaf, init, offsets), (cotangent,) = operands, map(ad.instantiate_zeros, cotangents)
    to_leaf = to_init = None
    if ad.is_undefined_primal(leaf):
        to_leaf = spread_over_rows(cotangent, offsets, leaf.aval.shape[axis], axis, options)
    if ad.is_undefined_primal(init):
        shared = [axis] if init.aval.shape[axis] == 1 else []
        to_init = cotangent.sum(shared, at_least_float32(cotangent.dtype), keepdims=True)
        to_init = to_init.astype(cotangent.dtype)
    return [to_leaf, to_init, None]


def _transpose_slices(
    inverse: ShardwisePrimitive, cotangents: Sequence[Any], x: Any, counts: Array, **params: Any
) -> list[Array | None]:
    """A repeat and the sum of its copies are each other's transpose."""
    if params["total"] == 0:  # A reduction needs at least one row.
        return [None, None]
    (cotangent,), total = map(ad.instantiate_zeros, cotangents), x.aval.shape[params["axis"]]
    return [*inverse.apply(cotangent, counts, **params | {"total": total}), None]


ad.primitive_jvps[segment_reduce_p] = functools.partial(jvp_that_shows_nans, _jvp_of_reduction)
ad.primitive_transposes[segment_reduce_p] = _transpose_sum
for _own, _inverse in (repeat_slices_p, sum_slices_p), (sum_slices_p, repeat_slices_p):
    ad.primitive_jvps[_own] = functools.partial(_jvp_of_linear, _own)
    ad.primitive_transposes[_own] = functools.partial(_transpose_slices, _inverse)
