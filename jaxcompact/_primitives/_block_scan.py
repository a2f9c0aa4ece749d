"""Step two, which turns the tiles' counts into offsets, and every other scan."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxcompact._backends import cpu, portable
from jaxcompact._backends.gpu import support as gpu_support
from jaxcompact._backends.programs import Operator, sum_of
from jaxcompact._backends.tpu import support as tpu_support
from jaxcompact._primitives._choice import Choice, refuse
from jaxcompact._primitives._report import remark
from jaxcompact._primitives._rules import bind, define_primitive, has_tangent, no_tangent


def block_scan(
    operator: Operator,
    leaves: Sequence[Array],
    inits: Sequence[Array] = (),
    *,
    axis: int = -1,
    reverse: bool = False,
    exclusive: bool = False,
) -> list[Array]:
    """Scans leaves of one shape. Any inits have that shape too, but for length 1 along `axis`.

    Only a sum can be differentiated here. Other operators need a rule around this call.
    """
    # Counted from the end, the axis survives batching.
    params = {"axis": axis % leaves[0].ndim - leaves[0].ndim, "reverse": reverse}
    return bind(block_scan_p, *leaves, *inits, operator=operator, exclusive=exclusive, **params)


def scan_counts(counts: Array) -> Array:
    """The inclusive prefix sum of integers along the last axis."""
    return block_scan(sum_of(counts.dtype, _sum_last_axis), [counts])[0]


def _sum_last_axis(x: Array, axis: int, reverse: bool) -> Array:
    return portable.prefix_sum(x)


def _abstract_eval(*avals: ShapedArray, operator: Operator, **_: Any) -> list[ShapedArray]:
    return [aval.update(weak_type=False) for aval in avals[: len(operator.dtypes)]]


def _implement(choice: Choice, *operands: Array, **params: Any) -> list[Array]:
    if choice.path == "tpu":
        remark("XLA does this step for it")
    if choice.path != "pallas" or choice.algorithm != "lookback":
        return choice.backend.block_scan(*operands, **params)
    shape = operands[0].shape
    if obstacle := choice.backend.lookback_obstacle(params["operator"], shape, params["axis"]):
        refuse("algorithm", "lookback", obstacle)
    remark("any tiles look back")
    return choice.backend.block_scan(*operands, **params, lookback=True)


def _obstacle(
    path: str, avals: Sequence[Any], *, operator: Operator, axis: int, **_: Any
) -> str | None:
    if path == "tpu":
        of_counts = operator.xla_scan is _sum_last_axis
        return (
            tpu_support.index_obstacle(avals[0].dtype) if of_counts else tpu_support.SCAN_OBSTACLE
        )
    return (cpu if path == "cpu" else gpu_support).scan_obstacle(operator, avals[0].shape, axis)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    outs = block_scan_p.bind(*primals, **params)
    if not any(map(has_tangent, tangents)):
        return outs, list(map(no_tangent, outs))
    _require_sum(params["operator"])
    return outs, bind(block_scan_p, *map(ad.instantiate_zeros, tangents), **params)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, reverse: bool, **params: Any
) -> list[Any]:
    _require_sum(params["operator"])
    cotangent = ad.instantiate_zeros(cotangents[0])
    total = cotangent.sum(params["axis"], cotangent.dtype, keepdims=True)
    zeros = [jnp.zeros_like(total)] if params["exclusive"] else []
    results = [*bind(block_scan_p, cotangent, *zeros, reverse=not reverse, **params), total]
    return [
        r if ad.is_undefined_primal(x) else None for x, r in zip(operands, results, strict=False)
    ]


def _require_sum(operator: Operator) -> None:
    if not operator.is_sum:
        raise NotImplementedError(
            f"A scan with {operator} is not known to be linear. Use jax.vjp, not linear_transpose."
        )


block_scan_p = define_primitive("block_scan", _abstract_eval, _implement, _obstacle)
ad.primitive_jvps[block_scan_p] = _jvp
ad.primitive_transposes[block_scan_p] = _transpose
