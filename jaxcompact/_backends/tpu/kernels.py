"""The two kernels that close the gaps between kept elements. They shift whole arrays to do so.

A TPU scatters slowly. So each element has an int32 tag, which is 0 if it is not kept. The tag's
lowest bits are the distance that it has to move.

Rows of up to half a tile lie side by side, and shift together. A long row is compacted tile after
tile into a staging buffer in VMEM, the stage. Each input block's offset selects its output block,
so Pallas's own pipeline makes every copy.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxcompact._backends.tpu.tuning import LANES, SUBLANES, TILE, block_length
from jaxcompact._core.types import ceil_div, log2, round_up

KEPT = 1 << 30  # the bit of a tag that marks a kept element: the highest below the sign

# `_pack_tile`'s tags hold, from the top bit down: KEPT, a position in the tile, and a distance.
_POSITION_SHIFT = log2(LANES)
_POSITION_MASK = TILE - 1
_DISTANCE_MASK = LANES - 1
# A row's input blocks share one staging buffer, so that grid axis must run in order.
_ROWS_THEN_BLOCKS: Any = ("parallel", "arbitrary")
_BLOCKS_IN_STAGE = 2  # The staging buffer holds the output block being filled, and the next.


def close_gaps(tags: Array, columns: Sequence[Array], axis: int) -> tuple[Array, list[Array]]:
    """Moves each element towards position 0, by one bit of its distance at a time.

    Distances never decrease along the axis, so with the lowest bit first no two elements collide.
    """
    length = tags.shape[axis]
    for distance in powers_below(length):
        leaving = jnp.where((tags & distance) != 0, tags, 0)
        arriving = pltpu.roll(leaving, length - distance, axis)
        tags = (tags ^ leaving) | arriving
        moved = (pltpu.roll(x, length - distance, axis) for x in columns)
        columns = [jnp.where(arriving != 0, *pair) for pair in zip(moved, columns, strict=True)]
    return tags, list(columns)


def powers_below(length: int) -> list[int]:
    return [1 << bit for bit in range((length - 1).bit_length())]


def load(ref: Any, rows: Any = slice(None)) -> Array:
    """Loads as int32, since shifts and comparisons work on 32 bits."""
    return ref[rows, :].astype(jnp.int32)


def result_type(*shape: int) -> jax.ShapeDtypeStruct:
    """An int32 result. Under shard_map, our primitive declares the varying axes, not Pallas."""
    return jax.ShapeDtypeStruct(shape, jnp.int32, manual_axis_type=jax.sharding.ManualAxisType())


def pad_to(x: Array, *shape: int) -> Array:
    return jnp.pad(x, [(0, wanted - got) for wanted, got in zip(shape, x.shape, strict=True)])


def pack_short_rows(
    mask: Array, columns: Sequence[Array], positions: bool, size: int
) -> list[Array]:
    """Compacts (rows, length) arrays into rows of at least `size`: the kept elements, then junk.

    With `positions`, the last result holds the kept elements' original indices.
    """
    rows, length = mask.shape
    # Lay rows of up to 64 elements along the sublanes, as they would leave half the lanes idle.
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
    # Widen to int32 unless a block has a multiple of 32 sublanes, as 8-bit arrays require.
    if oriented(together, width)[0] % (4 * SUBLANES):
        arrays = [x.astype(jnp.int32) for x in arrays]
    packed = pl.pallas_call(
        functools.partial(_short_rows_kernel, columns=len(columns), axis=axis),
        out_shape=[out] * results,
        grid=(blocks,),
        in_specs=[spec(width)] * (1 + len(columns)),
        out_specs=[spec(kept)] * results,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        name="jaxcompact_scatter_short_rows",
    )(*(turn(pad_to(x, blocks * together, width)) for x in arrays))
    return [turn(x)[:rows] for x in packed]


def _short_rows_kernel(mask: Any, *refs: Any, columns: int, axis: int) -> None:
    keep = load(mask) != 0
    position = lax.broadcasted_iota(jnp.int32, keep.shape, axis)
    gaps = jnp.where(keep, 0, 1)
    for distance in powers_below(keep.shape[axis]):
        gaps += jnp.where(position >= distance, pltpu.roll(gaps, distance, axis), 0)
    tags = jnp.where(keep, gaps | KEPT, 0)
    tags, moved = close_gaps(tags, list(map(load, refs[:columns])), axis)
    sources = position + (tags & (KEPT - 1))  # A tag's low bits hold the distance moved.
    for out, x in zip(refs[columns:], [*moved, sources], strict=False):
        out[...] = x[: out.shape[0], : out.shape[1]]


def pack_long_rows(
    ends: Array,
    counted_tile: int,
    mask: Array,
    columns: Sequence[Array],
    positions: bool,
    size: int,
) -> list[Array]:
    """Like `pack_short_rows`. `ends` is the running count of hits, every `counted_tile` flags."""
    (rows, length), block = mask.shape, block_length(mask.shape[1])
    blocks, lines, out_blocks = ceil_div(length, block), block // LANES, ceil_div(size, block)
    out_lines = min(lines, round_up(ceil_div(size, LANES), SUBLANES))
    per_block = block // counted_tile
    block_ends = [ends[:, per_block - 1 :: per_block][:, : blocks - 1], ends[:, -1:]]
    offsets = jnp.concatenate([jnp.zeros_like(ends[:, :1]), *block_ends], axis=1).reshape(-1)

    def in_block(row: Array, number: Array, _: Any) -> tuple[Any, ...]:
        return row, jnp.minimum(number, blocks - 1), 0

    def out_block(row: Array, number: Array, offsets: Any) -> tuple[Any, ...]:
        target = offsets[row * (blocks + 1) + number] >> log2(block)
        return row, jnp.minimum(target, out_blocks - 1), 0

    results = len(columns) + int(positions)
    arrays = [pad_to(x, rows, blocks * block).reshape(rows, -1, LANES) for x in (mask, *columns)]
    packed = pl.pallas_call(
        functools.partial(
            _long_rows_kernel, columns=len(columns), results=results, blocks=blocks, size=size
        ),
        out_shape=[result_type(rows, out_blocks * out_lines, LANES)] * results,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(rows, blocks + 1),  # The extra iteration flushes the staging buffer.
            in_specs=[pl.BlockSpec((None, lines, LANES), in_block)] * (1 + len(columns)),
            out_specs=[pl.BlockSpec((None, out_lines, LANES), out_block)] * results,
            scratch_shapes=[pltpu.VMEM((_BLOCKS_IN_STAGE * lines, LANES), jnp.int32)] * results,
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=_ROWS_THEN_BLOCKS),
        name="jaxcompact_scatter_long_rows",
    )(offsets, *arrays)
    return [x.reshape(rows, -1) for x in packed]


def _long_rows_kernel(
    offsets: Any, mask: Any, *refs: Any, columns: int, results: int, blocks: int, size: int
) -> None:
    values, written = refs[:columns], refs[columns:]
    outs, stages = written[:results], written[results:]
    lines, number = mask.shape[0], pl.program_id(1)
    block, entry = lines * LANES, pl.program_id(0) * (blocks + 1) + number
    start, stop = offsets[entry], offsets[entry + jnp.where(number < blocks, 1, 0)]
    origin = start & ~(block - 1)  # the result's slot at which the staging buffer begins

    def append(tile: Array, staged: Array) -> Array:
        here = pl.ds(pl.multiple_of(tile * LANES, LANES), LANES)
        keep = load(mask, here) != 0
        count = jnp.where(keep, 1.0, 0.0).sum().astype(jnp.int32)

        @pl.when(count > 0)
        def _() -> None:
            sources, moved = _pack_tile(keep, [load(x, here) for x in values], _lane_of(staged))
            positions = number * block + tile * TILE + sources
            for stage, packed in zip(stages, [*moved, positions], strict=False):
                _put_on_stage(stage, packed, staged)

        return staged + count

    @pl.when((stop > start) & (start < size))
    def _() -> None:
        lax.fori_loop(0, block // TILE, append, start - origin)

    @pl.when(((stop - origin >= block) | (number == blocks)) & (origin < size))
    def _() -> None:
        for out, stage in zip(outs, stages, strict=True):
            out[...] = stage[: out.shape[0], :]
            stage[:lines, :] = stage[lines:, :]


def _put_on_stage(stage: Any, packed: Array, first: Array) -> None:
    """Appends a packed tile to the staging buffer, from slot `first` on.

    Lanes before that slot's lane wrap to the next line. Later tiles overwrite the tile's padding.
    """
    wrapped = lax.broadcasted_iota(jnp.int32, packed.shape, 1) < _lane_of(first)
    upper, lower = (pl.ds(_line_of(first) + k, LANES) for k in (0, 1))
    stage[upper, :] = jnp.where(wrapped, stage[upper, :], packed)
    stage[lower, :] = jnp.where(wrapped, packed, stage[lower, :])


def _pack_tile(
    keep: Array, columns: Sequence[Array], first_lane: Array
) -> tuple[Array, list[Array]]:
    """Puts the k-th kept element in line k // 128, at lane (first_lane + k) % 128.

    Returns the elements' positions in the tile, and the columns.
    """
    line, lane = (lax.broadcasted_iota(jnp.int32, keep.shape, axis) for axis in (0, 1))
    before_in_line = _small_product(keep, line < lane)
    in_earlier_lines = _small_product(lane < line, _small_product(keep, line >= 0))
    tags = KEPT | ((line * LANES + lane) << _POSITION_SHIFT) | (lane - before_in_line)
    tags, columns = close_gaps(jnp.where(keep, tags, 0), columns, axis=1)

    # Rotate each line to put its elements in their final lanes. They then move only between lines.
    source = _lane_of(lane - in_earlier_lines - first_lane)
    turn = lambda x: jnp.take_along_axis(x, source, axis=1, mode="promise_in_bounds")
    tags, rise = turn(tags), line - _line_of(in_earlier_lines + source)
    tags = jnp.where(tags != 0, (tags & ~_DISTANCE_MASK) | rise, 0)
    tags, moved = close_gaps(tags, list(map(turn, columns)), axis=0)
    return (tags >> _POSITION_SHIFT) & _POSITION_MASK, moved


def _line_of(slot: Array) -> Array:
    return slot >> log2(LANES)


def _lane_of(slot: Array) -> Array:
    return slot & (LANES - 1)


def _small_product(a: Array, b: Array) -> Array:
    """An integer matmul in bfloat16, which is exact up to 128. The matrix unit has no int32."""
    a, b = (x.astype(jnp.float32).astype(jnp.bfloat16) for x in (a, b))
    exact = jnp.dot(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
    return exact.astype(jnp.int32)
