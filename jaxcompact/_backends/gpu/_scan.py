"""Chooses a scan kernel by shape, and runs its passes."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax import Array, lax

from jaxcompact._backends.gpu import _tuning
from jaxcompact._backends.gpu._block import Block
from jaxcompact._backends.gpu._intrinsics import WARP
from jaxcompact._backends.gpu._launch import launch
from jaxcompact._backends.gpu._mlir import WARPGROUP
from jaxcompact._backends.gpu._operator import in_registers
from jaxcompact._backends.gpu._pointer import Pointer
from jaxcompact._backends.gpu._scan_kernels import (
    block_per_tile,
    rows_in_a_stripe,
    thread_per_slice,
    warp_per_row,
)
from jaxcompact._backends.gpu._slices import Buffers, Piece, Scan
from jaxcompact._backends.layout import ceil_div
from jaxcompact._backends.programs import Operator, at_least_float32


def block_scan(
    *operands: Array,
    operator: Operator,
    axis: int,
    reverse: bool,
    exclusive: bool,
    lookback: bool = False,
) -> list[Array]:
    count, shape = len(operator.dtypes), operands[0].shape
    if shape[axis] == 1 and len(operands) == count:
        return list(operands)
    scan = _describe(operator, shape, axis, reverse, exclusive)
    scanned = iter(
        _scan(scan, _real_parts(operands[:count]), _real_parts(operands[count:]), lookback)
    )
    return [
        lax.complex(next(scanned), next(scanned)) if dtype.kind == "c" else next(scanned)
        for dtype in operator.dtypes
    ]


def lookback_obstacle(operator: Operator, shape: tuple[int, ...], axis: int) -> str | None:
    """Why this scan's tiles can't look back, or None. A scan without tiles has no need to."""
    plan = _plan(_describe(operator, shape, axis), _words(operator.dtypes))
    if plan.tile >= shape[axis]:
        return None
    if operator.rounds:
        return "it groups tiles as timing has it, so a scan that rounds floats would not repeat"
    if plan.kernel is not block_per_tile:
        return (
            f"it serves under {_tuning.SCAN_LEAST_COLUMNS} slices side by side; scan a later axis"
        )
    return None


def _describe(
    operator: Operator,
    shape: tuple[int, ...],
    axis: int,
    reverse: bool = False,
    exclusive: bool = False,
) -> Scan:
    axis %= len(shape)
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return Scan(in_registers(operator), outer, shape[axis], inner, reverse, exclusive, shape[axis])


def _words(dtypes: Iterable[np.dtype]) -> int:
    """The number of 32-bit registers that an element takes."""
    return sum(max(1, dtype.itemsize // 4) for dtype in dtypes)


def _real_parts(arrays: Sequence[Array]) -> list[Array]:
    """Mosaic GPU has no complex buffers."""
    return [part for x in arrays for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]


@dataclasses.dataclass(frozen=True)
class _Plan:
    kernel: Callable[..., None]
    tile: int  # positions
    items: int  # that a thread holds at once
    pieces_per_block: int
    threads: int = WARPGROUP


def _plan(scan: Scan, words: int) -> _Plan:
    length, items = scan.length, max(1, _tuning.SCAN_WORDS_PER_THREAD // words)
    if scan.inner >= _tuning.SCAN_LEAST_COLUMNS or (scan.inner > 1 and length <= WARP):
        items, slices = min(items, length), scan.outer * scan.inner
        shortest, longest = _tuning.SCAN_SERIAL_TILES
        tile = min(max(length * slices // _tuning.SCAN_THREADS_WANTED, shortest), longest)
        tile = ceil_div(min(tile, length), items) * items
        return _Plan(thread_per_slice, tile, items, WARPGROUP)
    warps = WARPGROUP // WARP
    if length <= WARP:
        return _Plan(rows_in_a_stripe, length, items, warps * items * (WARP // length))
    if length <= WARP * items:
        return _Plan(warp_per_row, length, ceil_div(length, WARP), warps)
    if length <= _tuning.SCAN_MOST_THREADS * items:
        threads = ceil_div(length, WARPGROUP * items) * WARPGROUP
        return _Plan(block_per_tile, length, ceil_div(length, threads), 1, threads)
    threads = _tuning.SCAN_TILE_THREADS
    return _Plan(block_per_tile, threads * items, items, 1, threads)


def _scan(
    scan: Scan, leaves: Sequence[Array], inits: Sequence[Array], lookback: bool = False
) -> list[Array]:
    plan = _plan(scan, _words(x.dtype for x in leaves))
    scan = dataclasses.replace(scan, tile=plan.tile)
    carries: list[Array] = []
    if scan.tiles > 1 and not lookback:
        totals = _run_pass(scan, plan, leaves, inits, [], only_totals=True)
        of_totals = dataclasses.replace(scan, length=scan.tiles, reverse=False, exclusive=False)
        carries = _scan(of_totals, totals, [])
    return _run_pass(scan, plan, leaves, inits, carries, only_totals=False)


def _run_pass(
    scan: Scan,
    plan: _Plan,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    carries: Sequence[Array],
    only_totals: bool,
) -> list[Array]:
    def body(block: Block, *pointers: Pointer, **shared: Pointer) -> None:
        rest = iter(pointers)
        inputs = [[next(rest) for _ in group] for group in (leaves, inits, carries)]
        outs, totals = ([], list(rest)) if only_totals else (list(rest), [])
        buffers = Buffers(inputs[0], inputs[1], inputs[2], outs, totals)
        first = block.index * plan.pieces_per_block
        plan.kernel(
            block, lambda k: Piece(scan, buffers, first + k), scan, plan.items, *shared.values()
        )

    bits = lambda x: np.dtype(f"int{8 * max(4, x.dtype.itemsize)}")
    warp_totals = {f"totals_{k}": (plan.threads // WARP + 1, bits(x)) for k, x in enumerate(leaves)}
    looks_back = scan.tiles > 1 and not (only_totals or carries)
    totals_shape = (scan.outer, scan.tiles, scan.inner)
    return launch(
        body,
        [*leaves, *inits, *carries],
        [
            (totals_shape, at_least_float32(x.dtype)) if only_totals else (x.shape, x.dtype)
            for x in leaves
        ],
        name="block_scan_totals" if only_totals else "block_scan",
        blocks=ceil_div(scan.pieces, plan.pieces_per_block),
        threads=plan.threads,
        shared=warp_totals if plan.kernel is block_per_tile else {},
        lookback_words=_words(x.dtype for x in leaves) * looks_back,
    )
