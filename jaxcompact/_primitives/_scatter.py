"""Step three: write each tile's selected elements at its offset."""

from typing import Any

from jax import Array
from jax.core import ShapedArray

from jaxcompact._primitives._rules import bind, define_primitive, result_type


def scatter(words: Array, ends: Array, fill: Array, size: int) -> Array:
    """The indices of the first `size` set bits of `words`, padded with `fill`."""
    return bind(scatter_p, words, ends, fill, size=size)[0]


def _abstract_eval(
    words: ShapedArray, ends: ShapedArray, fill: ShapedArray, *, size: int, **_: Any
) -> list[ShapedArray]:
    return [result_type(words, size, fill.dtype)]


scatter_p = define_primitive("scatter", _abstract_eval)
