"""What the scatter and expand kernels share: ranking a block's words, and moving columns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcompact._backends.gathering import take_rows, view
from jaxcompact._backends.gpu import _tuning
from jaxcompact._backends.gpu._block import Block
from jaxcompact._backends.gpu._intrinsics import WARP, WARPGROUP, Pointer, as_scalar, select
from jaxcompact._backends.gpu._launch import launch
from jaxcompact._backends.gpu._tiles import (
    WORDS_PER_THREAD,
    RowRanks,
    Share,
    Tiling,
    narrow,
    rank_words,
    wide,
)
from jaxcompact._backends.layout import TILE_WORDS, Column


class Source(NamedTuple):
    """Where an output slot's value comes from."""

    position: Array  # in its row, from the origin on
    real: Array | bool  # or else the slot takes the fill
    row: Array | None = None  # among the block's, if it has several


class _Buffers(NamedTuple):
    """One column, from the block's first row on."""

    values: Pointer | None
    length: int  # of a row of values
    fill: Pointer
    out: Pointer


@dataclasses.dataclass(frozen=True)
class Move:
    """A block whose words are loaded and ranked."""

    block: Block
    share: Share
    words: Sequence[Array]
    word_ends: Sequence[Array]
    count: Array  # of the block's hits
    ranks: RowRanks  # not yet published
    size: int  # of an output row
    offsets: Pointer
    columns: Sequence[_Buffers]

    def offset(self) -> Array:
        """The number of hits in the row's earlier tiles."""
        return wide(as_scalar(self.offsets.load(0)))

    def total(self) -> Array:
        """The number of hits in the row."""
        return wide(as_scalar(self.offsets.load(1)))

    def write(
        self,
        first: Array,
        count: Array,
        locate: Callable[[Array, Array], Source],
        origin: ArrayLike = 0,
        may_run_out: bool = False,
    ) -> None:
        """Writes slot `first + k` of each column from `locate(k, where)`, for k below `count`.

        With `may_run_out`, a position past the end of a column's values takes the fill.
        """
        movers = [_mover(column, wide(origin), count, may_run_out) for column in self.columns]

        def step(slots: list[Array]) -> None:
            wanted = [(slot >= 0) & (slot < count) for slot in slots]
            sources = list(map(locate, slots, wanted))
            for column, fetch in zip(self.columns, movers, strict=True):
                values = list(map(fetch, sources, wanted))
                for slot, value, where in zip(slots, values, wanted, strict=True):
                    (column.out + first).store(slot, value, where)

        # Each warp's store starts at a multiple of 32 elements, so it covers whole sectors.
        skew = (self.share.row * self.size + first & WARP - 1).astype(jnp.int32)
        loads = any(column.values is not None for column in self.columns)
        slots = _tuning.VALUE_SLOTS_PER_STEP if loads else _tuning.INDEX_SLOTS_PER_STEP
        self.block.sweep(-skew, count, slots if len(self.columns) <= 2 else slots // 2, step)


def _mover(
    column: _Buffers, origin: Array, count: Array, may_run_out: bool
) -> Callable[[Source, Array], Array]:
    """A function that gives a source's value in this column."""
    # Loaded once, outside the loop.
    row_fill = column.fill.load(0, count > 0, pure=True)
    remaining = narrow(column.length - origin, jnp.iinfo(jnp.int32).max)

    def fetch(source: Source, where: Array) -> Array:
        position, real, row = source
        if real is False:
            return row_fill
        if column.values is None:
            value = origin.astype(row_fill.dtype) + position.astype(row_fill.dtype)
        else:
            real = real & (position < remaining) if may_run_out else real
            index = position if row is None else row * column.length + position
            value = (column.values + origin).load(index, where & real)
        if real is True:
            return value
        return select(
            real, value, row_fill if row is None else column.fill.load(row, where & ~real)
        )

    return fetch


def move_columns(
    name: str,
    body: Callable[..., None],
    tiling: Tiling,
    words: Array,
    ends: Array,
    columns: Sequence[Column],
    size: int,
    shared: Mapping[str, tuple[int, DTypeLike]],
) -> list[Array]:
    """Launches `body(move, **shared)` on the columns of scalars, and gathers the others."""
    batch_axes = words.ndim - 1
    direct = {k: c for k, c in enumerate(columns) if _fits_a_register(c, batch_axes)}
    gathered = {k: c for k, c in enumerate(columns) if k not in direct}
    if gathered:
        direct[-1] = Column(None, jnp.full(words.shape[:-1], -1, ends.dtype))
    results: dict[int, Array] = {}
    keys = list(direct)
    for start in range(0, len(keys), _tuning.COLUMNS_PER_LAUNCH):
        group = keys[start : start + _tuning.COLUMNS_PER_LAUNCH]
        outs = _launch(name, body, tiling, words, ends, [direct[k] for k in group], size, shared)
        results.update(zip(group, outs, strict=True))
    for k, column in gathered.items():
        real = (results[-1] >= 0) & (results[-1] < column.rows(batch_axes))
        results[k] = take_rows(column, results[-1], real)
    return [results[k] for k in range(len(columns))]


def _fits_a_register(column: Column, batch_axes: int) -> bool:
    """Mosaic GPU has no complex buffers, and XLA packs dtypes of under 8 bits."""
    dtype = column.fill.dtype
    whole_bytes = dtype == jnp.bool_ or jax.dtypes.itemsize_bits(dtype) >= 8
    return column.fill.ndim == batch_axes and dtype.kind != "c" and whole_bytes


def _launch(
    name: str,
    body: Callable[..., None],
    tiling: Tiling,
    words: Array,
    ends: Array,
    columns: Sequence[Column],
    size: int,
    shared: Mapping[str, tuple[int, DTypeLike]],
) -> list[Array]:
    batch, tiles = words.shape[:-1], ends.shape[-1]
    fills = [_to_buffer(column.fill).reshape(-1) for column in columns]
    values = [_to_buffer(column.values) for column in columns if column.values is not None]

    def kernel(
        block: Block,
        words: Pointer,
        ends: Pointer,
        *pointers: Pointer,
        totals: Pointer,
        ranks: Pointer,
        offsets: Pointer,
        **scratch: Pointer,
    ) -> None:
        share = tiling.share(block)
        positions = block.positions(WORDS_PER_THREAD)
        mine = [(words + share.first_word).load(p, p < share.words) for p in positions]
        if not tiling.groups_rows:
            _fetch_offsets(block, share, ends, tiles, offsets)
        word_ends, count = rank_words(block, mine, totals)

        sources, buffers = iter(pointers[len(columns) :]), []
        for column, fill, out in zip(columns, pointers, pointers[-len(columns) :], strict=False):
            length = 0 if column.values is None else column.rows(len(batch))
            source = None if column.values is None else next(sources) + share.row * length
            buffers.append(_Buffers(source, length, fill + share.row, out + share.row * size))
        row_ranks = RowRanks(ranks, tiling.row_words)
        move = Move(block, share, mine, word_ends, count, row_ranks, size, offsets, buffers)
        body(move, **scratch)

    outs = launch(
        kernel,
        [words, ends, *fills, *values],
        [((*batch, size), fill.dtype) for fill in fills],
        name=name,
        blocks=tiling.blocks,
        shared={
            **shared,
            "totals": (WARPGROUP // WARP, jnp.int32),
            "ranks": (TILE_WORDS, jnp.int32),
            "offsets": (2, ends.dtype),
        },
    )
    return [view(out, column.fill.dtype) for out, column in zip(outs, columns, strict=True)]


def _to_buffer(x: Array) -> Array:
    """Mosaic GPU knows only some of the 8-bit floats."""
    return view(x, jnp.uint8) if x.dtype.itemsize == 1 and x.dtype.kind not in "biu" else x


def _fetch_offsets(block: Block, share: Share, ends: Pointer, tiles: int, offsets: Pointer) -> None:
    """Two threads put the tile's offset and its row's total in shared memory."""
    index = jnp.minimum(select(block.thread == 0, share.tile, tiles), tiles) - 1
    value = (ends + share.row * tiles).load(index, (block.thread < 2) & (index >= 0))
    offsets.store(block.thread, value, block.thread < 2)
