"""Rules for jax.experimental.jet. Each returns its results, and each result's series of terms."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import jet

from jaxcompact._core.jax_compat import core
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._primitives.admit import admit_p
from jaxcompact._primitives.array_scan import array_scan_p, by_tree
from jaxcompact._primitives.block_scan import block_scan_p
from jaxcompact._primitives.column_operands import OperandLayout, Operands
from jaxcompact._primitives.column_rules import bind_columns
from jaxcompact._primitives.exact import exact_p
from jaxcompact._primitives.group import group_p
from jaxcompact._primitives.merge import merge_p
from jaxcompact._primitives.partition import partition_p
from jaxcompact._primitives.planned import PlannedPrimitive
from jaxcompact._primitives.repeat import repeat_p
from jaxcompact._primitives.scan_derivatives import differentiable_scan
from jaxcompact._primitives.scatter import expand_p, scatter_p
from jaxcompact._primitives.segment_reduce import (
    differentiable_reduction,
    repeat_slices_p,
    segment_reduce_p,
    sum_slices_p,
)
from jaxcompact._primitives.segment_scan import segment_starts_p
from jaxcompact._primitives.tile_count import tile_count_p
from jaxcompact._primitives.watched import watched_p

Series = Sequence[Sequence[Array]]  # for each operand or result, its terms in order


def _constant(
    primitive: core.Primitive, primals: Sequence[Array], series: Series, **params: Any
) -> tuple[Any, Series]:
    outs = primitive.bind(*primals, **params)
    return outs, [_zero_terms(out, series) for out in outs]


def _block_scan(primals: Sequence[Array], series: Series, **params: Any) -> tuple[Any, Series]:
    if not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in primals):
        return _constant(block_scan_p, primals, series, **params)
    if params["operator"].is_sum:
        return jet.linear_prop(block_scan_p, primals, series, **params)
    if params["operator"].named is NamedScan.CUMLOGSUMEXP:
        raise NotImplementedError(
            "jet supports neither jaxcompact.cumlogsumexp nor lax.cumlogsumexp. If exp(a) can't "
            "overflow, write jnp.log(jaxcompact.cumsum(jnp.exp(a)))."
        )
    return jet.jet2(functools.partial(differentiable_scan, **params), primals, series)


def _array_scan(primals: Sequence[Array], series: Series, **params: Any) -> tuple[Any, Series]:
    return jet.jet2(functools.partial(by_tree, **params), primals, series)


def _move(
    primitive: PlannedPrimitive,
    primals: Sequence[Array],
    series: Series,
    *,
    layout: OperandLayout,
    **params: Any,
) -> tuple[Any, Series]:
    """Each term moves as the values do. Row numbers and the total are constants."""
    outs = primitive.bind(*primals, layout=layout, **params)
    counted = Operands.from_list(layout, primals).counted_separately(params["options"]).counted
    orders = (Operands.from_list(layout, terms) for terms in zip(*series, strict=True))
    moved = [
        bind_columns(primitive, counted, terms.columns, terms.with_total, **params)
        for terms in orders
    ]
    return outs, [
        terms if jnp.issubdtype(out.dtype, jnp.inexact) else _zero_terms(out, series)
        for out, *terms in zip(outs, *moved, strict=True)
    ]


def _linear(
    primitive: core.Primitive, primals: Sequence[Array], series: Series, **params: Any
) -> tuple[Any, Series]:
    """For a primitive with one result, which is linear in all but its last operand."""
    orders = zip(*series[:-1], strict=True)
    terms = [primitive.bind(*order, primals[-1], **params)[0] for order in orders]
    return primitive.bind(*primals, **params), [terms]


def _segment_reduce(primals: Sequence[Array], series: Series, **params: Any) -> tuple[Any, Series]:
    if not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in primals):
        return _constant(segment_reduce_p, primals, series, **params)
    if params["operator"].is_sum:
        return _linear(segment_reduce_p, primals, series, **params)
    reduce = lambda *arrays: differentiable_reduction(*arrays, primals[-1], **params)
    return jet.jet2(reduce, primals[:-1], series[:-1])


def _as_first_operand(
    primitive: core.Primitive, primals: Sequence[Array], series: Series, **params: Any
) -> tuple[Array, Any]:
    return primitive.bind(*primals, **params), series[0]


def _zero_terms(x: Array, like: Series) -> list[Array]:
    return [jnp.zeros_like(x)] * len(like[0])


_RULES: dict[core.Primitive, Any] = {
    tile_count_p: functools.partial(_constant, tile_count_p),
    group_p: functools.partial(_constant, group_p),
    partition_p: functools.partial(_constant, partition_p),
    repeat_p: functools.partial(_constant, repeat_p),
    segment_starts_p: functools.partial(_constant, segment_starts_p),
    repeat_slices_p: functools.partial(_linear, repeat_slices_p),
    segment_reduce_p: _segment_reduce,
    exact_p: functools.partial(_as_first_operand, exact_p),
    watched_p: functools.partial(_as_first_operand, watched_p),
    sum_slices_p: functools.partial(_linear, sum_slices_p),
    block_scan_p: _block_scan,
    array_scan_p: _array_scan,
    scatter_p: functools.partial(_move, scatter_p),
    expand_p: functools.partial(_move, expand_p),
}
jet.jet_rules.update(_RULES)
jet.deflinear(merge_p)
jet.deflinear(admit_p)
