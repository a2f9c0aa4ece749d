"""The kernel for rows of up to half a tile, which lie side by side and shift together."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxcompact._backends.tpu.shifts import (
    KEPT,
    close_gaps,
    load,
    pad_to,
    powers_below,
    result_type,
)
from jaxcompact._backends.tpu.tuning import LANES, SUBLANES, TILE
from jaxcompact._core.lengths import ceil_div, round_up


def pack(mask: Array, columns: Sequence[Array], positions: bool, size: int) -> list[Array]:
    """Compacts (rows, length) arrays into rows of at least `size`: the kept elements, then junk.

    With `positions`, the last result holds the kept elements' original indices.
    """
    rows, length = mask.shape
    # A row that would leave most lanes idle lies along the sublanes instead.
    axis = 0 if length <= LANES // 2 else 1
    along, across = (LANES, SUBLANES) if axis else (SUBLANES, LANES)
    width, kept = round_up(length, along), round_up(size, along)
    together = min(ceil_div(rows, across), max(TILE // (width * across), 1)) * across
    blocks = ceil_div(rows, together)
    oriented = lambda of_rows, of_positions: (
        (of_rows, of_positions) if axis else (of_positions, of_rows)
    )
    turn = lambda x: x if axis else x.T
    spec = lambda n: pl.BlockSpec(oriented(together, n), lambda block: oriented(block, 0))
    out = result_type(*oriented(blocks * together, kept))
    results, arrays = len(columns) + int(positions), [mask, *columns]
    if oriented(together, width)[0] % (4 * SUBLANES):  # Narrow dtypes pack up to 32 lines as one.
        arrays = [x.astype(jnp.int32) for x in arrays]
    packed = pl.pallas_call(
        functools.partial(_kernel, columns=len(columns), axis=axis),
        out_shape=[out] * results,
        grid=(blocks,),
        in_specs=[spec(width)] * (1 + len(columns)),
        out_specs=[spec(kept)] * results,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        name="jaxcompact_scatter_short_rows",
    )(*(turn(pad_to(x, blocks * together, width)) for x in arrays))
    return [turn(x)[:rows] for x in packed]


def _kernel(mask: Any, *refs: Any, columns: int, axis: int) -> None:
    keep = load(mask) != 0
    position = lax.broadcasted_iota(jnp.int32, keep.shape, axis)
    gaps = jnp.where(keep, 0, 1)
    for distance in powers_below(keep.shape[axis]):
        gaps += jnp.where(position >= distance, pltpu.roll(gaps, distance, axis), 0)
    tags = jnp.where(keep, gaps | KEPT, 0)
    tags, moved = close_gaps(tags, list(map(load, refs[:columns])), axis)
    sources = position + (tags & (KEPT - 1))  # A tag still holds the distance it has moved.
    for out, x in zip(refs[columns:], [*moved, sources], strict=False):
        out[...] = x[: out.shape[0], : out.shape[1]]
