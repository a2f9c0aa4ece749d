"""Step one: pack the flags, and count them tile by tile."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxcompact._backends import layout
from jaxcompact._primitives._rules import bind, define_primitive, result_type


def tile_count(flags: Array) -> tuple[Array, Array]:
    """The packed words of `flags`, and the number set in each tile."""
    words, counts = bind(tile_count_p, flags, dtype=layout.index_dtype())
    return words, counts


def _abstract_eval(flags: ShapedArray, *, dtype: jnp.dtype, **_: Any) -> list[ShapedArray]:
    length = flags.shape[-1]
    return [
        result_type(flags, layout.word_count(length), jnp.uint32),
        result_type(flags, layout.tile_total(length), dtype),
    ]


tile_count_p = define_primitive("tile_count", _abstract_eval)
