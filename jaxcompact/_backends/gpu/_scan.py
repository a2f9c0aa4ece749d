"""The kernel that scans the tiles' counts. There are few, so one block serves a row."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.gpu import _tuning
from jaxcompact._backends.gpu._block import Block
from jaxcompact._backends.gpu._intrinsics import WARP, WARPGROUP, Pointer, barrier, spread
from jaxcompact._backends.gpu._launch import launch
from jaxcompact._backends.gpu._tiles import wide
from jaxcompact._backends.layout import ceil_div


def block_scan(counts: Array) -> list[Array]:
    *batch, length = counts.shape
    if length == 1:
        return [counts]
    threads = min(_tuning.SCAN_MAX_THREADS, ceil_div(length, WARPGROUP) * WARPGROUP)
    items = min(_tuning.SCAN_ITEMS_PER_THREAD, ceil_div(length, threads))
    chunk = items * threads

    def body(block: Block, counts: Pointer, ends: Pointer, totals: Pointer) -> None:
        row = wide(block.index) * length

        def step(k: Array, before: Array) -> Array:
            positions = [k * chunk + position for position in block.positions(items)]
            values = [(counts + row).load(p, p < length) for p in positions]
            scanned, total = block.scan(values, totals)
            for position, value in zip(positions, scanned, strict=True):
                (ends + row).store(position, before + value, position < length)
            if length > chunk:
                barrier()  # The next step overwrites the totals.
            return before + total

        steps = jnp.int32(ceil_div(length, chunk))
        lax.fori_loop(jnp.int32(0), steps, step, spread(jnp.zeros((), counts.dtype)))

    return launch(
        body,
        [counts],
        [(counts.shape, counts.dtype)],
        name="block_scan",
        blocks=math.prod(batch),
        threads=threads,
        shared={"totals": (threads // WARP, counts.dtype)},
    )
