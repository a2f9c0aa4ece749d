"""Step one: test the elements, pack the flags, and count them tile by tile."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import batching

from jaxcompact._backends import layout
from jaxcompact._backends.gpu import support
from jaxcompact._backends.layout import Counted, Flags
from jaxcompact._backends.programs import Program
from jaxcompact._primitives._block_scan import scan_counts
from jaxcompact._primitives._choice import Choice, remark
from jaxcompact._primitives._rules import batch, bind, define_primitive, result_type


def count(flags: Flags) -> Counted:
    """Tile count, and then the block scan of its counts."""
    if flags.x.shape[-1] == 0:  # One false flag spares every backend the empty case.
        flags = Flags(jnp.pad(flags.as_bytes(), [(0, 0)] * (flags.x.ndim - 1) + [(0, 1)]))
    operands = flags.x, *flags.scalars
    words, counts = bind(tile_count_p, *operands, test=flags.test, dtype=layout.index_dtype())
    return Counted(words, scan_counts(counts), flags)


def for_backend(choice: Choice, flags: Flags) -> Flags:
    """`flags`, already tested if a kernel couldn't test them."""
    if choice.path != "pallas" or not (obstacle := support.test_obstacle(flags)):
        return flags
    remark(f"XLA makes a mask first, as {obstacle}")
    return Flags(flags.as_bytes())


def _implement(
    choice: Choice, x: Array, *scalars: Array, test: Program | None, dtype: jnp.dtype
) -> list[Array]:
    return choice.backend.tile_count(for_backend(choice, Flags(x, scalars, test)), dtype=dtype)


def _abstract_eval(x: ShapedArray, *_: Any, dtype: jnp.dtype, **__: Any) -> list[ShapedArray]:
    length = x.shape[-1]
    return [
        result_type(x, layout.word_count(length), jnp.uint32),
        result_type(x, layout.tile_total(length), dtype),
    ]


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, test: Program | None, **params: Any
) -> Any:
    if dims[0] is None:  # Only scalars vary. A mask for each is smaller than a copy of x for each.
        masks = jax.vmap(lambda x, *scalars: Flags(x, scalars, test).as_bytes(), tuple(dims))
        return tile_count_p.bind(masks(*operands), test=None, **params), [0, 0]
    return batch(tile_count_p, operands, dims, range(1, len(operands)), test=test, **params)


tile_count_p = define_primitive("tile_count", _abstract_eval, _implement)
batching.primitive_batchers[tile_count_p] = _batch
