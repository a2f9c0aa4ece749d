"""Tile count, step one of a compaction: tests elements, packs the flags, counts them per tile."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.calls import TileCount
from jaxcompact._backends.masks import Counted, Flags, word_count
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import ShapedArray, register_batching
from jaxcompact._core.lengths import ceil_div
from jaxcompact._core.producers import Producer
from jaxcompact._core.types import index_dtype, result_type
from jaxcompact._dispatch.options import Options, current_options
from jaxcompact._operators.operator import sum_of_counts
from jaxcompact._operators.program import Program
from jaxcompact._primitives.block_scan import block_scan
from jaxcompact._primitives.planned import PlannedPrimitive
from jaxcompact._primitives.rules import batch_at


def count_flags(flags: Flags) -> Counted:
    """Binds tile count and block scan. A scatter or expand kernel may then do both steps itself."""
    if flags.x.shape[-1] == 0:  # One false flag spares every backend the empty case.
        none = jnp.zeros_like(flags.x, bool)
        flags = Flags(jnp.pad(none, [(0, 0)] * (none.ndim - 1) + [(0, 1)]))
    dtype = index_dtype()
    words, counts = tile_count_p.apply(flags.x, *flags.scalars, test=flags.test, dtype=dtype)
    (ends,) = block_scan(sum_of_counts(dtype), [counts], [], Direction(axis=counts.ndim - 1))
    return Counted(words, ends, flags)


def count_separately(flags: Flags, options: Options | None = None) -> Counted:
    """`count_flags`, never folded into a later kernel, for a count that is read more than once."""
    with current_options((options or current_options.value)._replace(algorithm="scan_scatter")):
        return count_flags(flags)._replace(flags=None)


def _make_call(x: Array, *scalars: Array, test: Program | None, dtype: np.dtype) -> TileCount:
    return TileCount(Flags(x, scalars, test), dtype)


def _abstract_eval(
    x: ShapedArray, *_scalars: Any, test: Program | None, dtype: np.dtype, options: Options
) -> list[ShapedArray]:
    length = x.shape[-1]
    return [
        result_type(x, word_count(length), jnp.uint32),
        result_type(x, ceil_div(length, options.tile), dtype),
    ]


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, test: Program | None, **params: Any
) -> Any:
    if dims[0] is None:  # Only scalars are batched, and a batch of masks is smaller than one of x.
        x, *scalars = batch_at(0, operands, dims)
        operands, test = [Flags(x, tuple(scalars), test).as_bytes()], None
    else:
        operands = batch_at(0, operands, dims, broadcasting=range(1, len(operands)))
    return tile_count_p.bind(*operands, test=test, **params), [0, 0]


def _inspect(producers: Sequence[Producer], **_: Any) -> dict[str, Any]:
    return {"is_stored": producers[0].is_stored}


tile_count_p = PlannedPrimitive("tile_count", _abstract_eval, _make_call, inspect=_inspect)
register_batching(tile_count_p, _batch)
