"""Step two: turn the tiles' counts into output offsets."""

from typing import Any

from jax import Array
from jax.core import ShapedArray

from jaxcompact._primitives._rules import bind, define_primitive, result_type


def block_scan(counts: Array) -> Array:
    """The inclusive prefix sum of integer `counts`."""
    return bind(block_scan_p, counts)[0]


def _abstract_eval(counts: ShapedArray, **_: Any) -> list[ShapedArray]:
    return [result_type(counts, counts.shape[-1], counts.dtype)]


block_scan_p = define_primitive("block_scan", _abstract_eval)
