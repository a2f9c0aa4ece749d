"""Launches a kernel that moves columns, with each block's words loaded and ranked."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcompact._backends import layout
from jaxcompact._backends.gathering import take_rows, view
from jaxcompact._backends.gpu import _tuning
from jaxcompact._backends.gpu._block import Block
from jaxcompact._backends.gpu._flags import FlagReader, per_row
from jaxcompact._backends.gpu._launch import launch
from jaxcompact._backends.gpu._moves import Buffers, Move
from jaxcompact._backends.gpu._pointer import Pointer
from jaxcompact._backends.gpu._tiles import RowRanks, Share, Tiling, add, rank_words
from jaxcompact._backends.layout import Column, Counted


@dataclasses.dataclass(frozen=True)
class MoveKernel:
    name: str
    body: Callable[..., None]  # of a Move and `shared`; it publishes the ranks of grouped rows
    tiling: Tiling
    size: int
    shared: Mapping[str, tuple[int, DTypeLike]]


def tiling_for(counted: Counted, most_rows: int, least_blocks: int = 1) -> Tiling:
    tile, flags = layout.TILE, counted.flags
    if flags is not None:
        most_rows = min(most_rows, FlagReader(flags).most_rows)
        tile = _tuning.LOOKBACK_TILE if flags.x.shape[-1] > tile else tile
    return Tiling.of(counted.words.shape, tile, most_rows, least_blocks)


def move_columns(
    kernel: MoveKernel, counted: Counted, columns: Sequence[Column], total: bool = False
) -> list[Array]:
    """The kernel moves the columns of scalars, and XLA gathers the others. Then any total."""
    batch_axes = counted.words.ndim - 1
    direct = {k: c for k, c in enumerate(columns) if _fits_a_register(c, batch_axes)}
    gathered = {k: c for k, c in enumerate(columns) if k not in direct}
    if gathered:
        direct[-1] = Column(None, jnp.full((1,) * batch_axes, -1, counted.ends.dtype))
    results: dict[int, Array] = {}
    keys = list(direct)
    for start in range(0, len(keys), _tuning.COLUMNS_PER_LAUNCH):
        group, with_total = keys[start : start + _tuning.COLUMNS_PER_LAUNCH], total and start == 0
        outs = _launch(kernel, counted, [direct[k] for k in group], with_total)
        results.update(zip(group + [len(columns)] * with_total, outs, strict=True))
    for k, column in gathered.items():
        real = (results[-1] >= 0) & (results[-1] < column.rows(batch_axes))
        results[k] = take_rows(column, results[-1], real)
    return [results[k] for k in range(len(columns) + total)]


def _fits_a_register(column: Column, batch_axes: int) -> bool:
    """Mosaic GPU has no complex buffers, and XLA packs dtypes of under 8 bits."""
    dtype = column.fill.dtype
    whole_bytes = dtype == jnp.bool_ or jax.dtypes.itemsize_bits(dtype) >= 8
    return column.fill.ndim == batch_axes and dtype.kind != "c" and whole_bytes


def _launch(
    kernel: MoveKernel, counted: Counted, columns: Sequence[Column], total: bool
) -> list[Array]:
    tiling, batch, dtype = kernel.tiling, counted.words.shape[:-1], counted.ends.dtype
    reader = counted.flags and FlagReader(counted.flags)
    masks = reader.buffers if reader else [counted.words, counted.ends][: 1 + (tiling.tiles > 1)]
    fills = [per_row(_to_buffer(column.fill), batch) for column in columns]
    values = [_to_buffer(column.values) for column in columns if column.values is not None]

    def body(
        block: Block,
        *pointers: Pointer,
        totals: Pointer,
        ranks: Pointer,
        offset: Pointer,
        **scratch: Pointer,
    ) -> None:
        rest, share = iter(pointers), tiling.share(block)
        inputs, fill_pointers, sources = ([next(rest) for _ in x] for x in (masks, fills, values))
        if reader:
            words = reader.load_words(block, tiling, share, inputs, scratch.pop("bits"))
        else:
            words = _load_counted(block, tiling, share, inputs, offset)
        word_ends, count = rank_words(block, words, totals)
        if block.chain:
            block.look_back(add, [count.astype(dtype)], share.tile, [offset])

        buffers = []
        for column, fill in zip(columns, fill_pointers, strict=True):
            length = 0 if column.values is None else column.rows(len(batch))
            source = None if column.values is None else sources.pop(0) + share.row * length
            out = next(rest) + share.row * kernel.size
            buffers.append(Buffers(source, length, fill.at_row(share.row), out))
        row_ranks = RowRanks(ranks, tiling.row_words)
        move = Move(
            block, tiling, share, words, word_ends, count, row_ranks, kernel.size, offset, buffers
        )
        kernel.body(move, **scratch)
        if total:
            _store_total(move, next(rest))

    outs = launch(
        body,
        [*masks, *fills, *values],
        [((*batch, kernel.size), fill.dtype) for fill in fills] + [((tiling.rows,), dtype)] * total,
        name=f"count_and_{kernel.name}" if reader else kernel.name,
        blocks=tiling.blocks,
        shared={
            **kernel.shared,
            **tiling.shared,
            **(reader.shared(tiling) if reader else {}),
            "offset": (1, dtype),
        },
        lookback_words=dtype.itemsize // 4 if reader and tiling.tiles > 1 else 0,
    )
    moved = [view(out, column.fill.dtype) for out, column in zip(outs, columns, strict=False)]
    return [*moved, outs[-1].reshape(batch)] if total else moved


def _to_buffer(x: Array) -> Array:
    """Mosaic GPU knows only some of the 8-bit floats."""
    return view(x, jnp.uint8) if x.dtype.itemsize == 1 and x.dtype.kind not in "biu" else x


def _load_counted(
    block: Block, tiling: Tiling, share: Share, buffers: Sequence[Pointer], offset: Pointer
) -> list[Array]:
    """The block's words. One thread puts its offset in shared memory."""
    mine = buffers[0] + share.first_word
    words = [mine.load(position, position < share.words) for position in tiling.positions(block)]
    if tiling.tiles > 1:
        index, first = jnp.minimum(share.tile, tiling.tiles) - 1, block.thread == 0
        ends = buffers[1] + share.row * tiling.tiles
        offset.store(0, ends.load(index, first & (index >= 0)), first)
    return words


def _store_total(move: Move, totals: Pointer) -> None:
    block, tiling, share = move.block, move.tiling, move.share
    if tiling.groups_rows:
        move.ranks.store_counts(tiling.positions(block), share, totals)
    else:
        total = move.offset().astype(totals.dtype) + move.count.astype(totals.dtype)
        (totals + share.row).store(0, total, (block.thread == 0) & (share.tile == tiling.tiles - 1))
