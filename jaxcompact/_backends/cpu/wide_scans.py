"""Scans that repeat work, so that XLA can run them in vectors and on every core."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.cpu.scan_call import CpuScan
from jaxcompact._core.broadcasts import at_full_length, where_flagged
from jaxcompact._core.plans import Refusal
from jaxcompact._core.types import ceil_div
from jaxcompact._operators.directions import shifted_in

# Up to this axis length, OneFusion omits its optimisation barriers, as it repeats little work.
_FUSED_LENGTH = 3

# The most positions in one of `Chunks`' chunks. Longer ones were no faster, since each iteration
# then touches more cache lines.
LONGEST_CHUNK = 64


class OneFusion:
    """Scans a short axis."""

    description = "one fusion"

    def run(self, scan: CpuScan) -> list[Array]:
        """Every result folds its own prefix, in order. That repeats work, in vector registers."""
        scan = scan.without_inits()
        shape, (axis, reverse, _) = scan.shape, scan.direction
        # Without the barriers, XLA would also repeat whatever computes the leaves, once for each
        # position, and would repeat the whole scan in each fusion that reads it.
        barrier = lax.optimization_barrier if scan.length > _FUSED_LENGTH else list
        stored = scan.flushed(barrier(scan.leaves))
        leaves = [jnp.broadcast_to(x, shape) for x in stored]
        position = lax.broadcasted_iota(jnp.int32, shape, axis)
        element = lambda k: [jnp.broadcast_to(lax.index_in_dim(x, k, axis), shape) for x in leaves]
        first, *rest = range(shape[axis])[:: -1 if reverse else 1]
        results = element(first)
        for k in rest:
            reached = position <= k if reverse else position >= k
            pairs = zip(scan.combine(results, element(k)), results, strict=True)
            results = [lax.select(reached, longer, shorter) for longer, shorter in pairs]
        return barrier([results[k] for k in scan.kept])


class Chunks(NamedTuple):
    """Cuts a long axis into chunks, scans them side by side, and applies their scanned totals.

    That applies the operator twice to each element. In return the iterations are wide, so they are
    vectorised and fast even when interpreted, and no float accumulates for more than a chunk.
    """

    scan_shorter: Callable[[CpuScan], list[Array]]  # scans the chunks, and then their totals
    miss: Refusal | None = None  # If a plain loop would be faster, this says why it can't be used.
    description: str = "chunks"

    def run(self, scan: CpuScan) -> list[Array]:
        scan = scan.without_inits()
        (axis, reverse, _), length = scan.direction, scan.length
        chunk = _chunk_length(length)
        count = ceil_div(length, chunk)
        spare = count * chunk - length
        # A constant that the operator closes over is a leaf of length 1, and needs no scan.
        read = scan.operator.leaves_read(scan.kept)
        is_constant = lambda k: (
            k in scan.operator.pass_through_leaves and scan.leaves[k].shape[axis] == 1
        )
        varying = tuple(k for k in read if not is_constant(k))

        def cut(x: Array) -> Array:
            """Splits the axis into (count, chunk), padded with copies of the last position."""
            copies = jnp.repeat(lax.index_in_dim(x, 0 if reverse else -1, axis), spare, axis)
            padded = jnp.concatenate([copies, x] if reverse else [x, copies], axis)
            return padded.reshape(*x.shape[:axis], count, chunk, *x.shape[axis + 1 :])

        def scanned(scan: CpuScan) -> list[Array]:
            results = self.scan_shorter(dataclasses.replace(scan, kept=varying))
            found = dict(zip(varying, results, strict=True))
            return [found.get(k, x) for k, x in enumerate(scan.leaves)]

        side_by_side = dataclasses.replace(
            scan,
            leaves=[
                jnp.expand_dims(scan.leaves[k], axis) if is_constant(k) else cut(x)
                for k, x in enumerate(at_full_length(scan.leaves, axis))
            ],
            direction=scan.direction._replace(axis=axis + 1),
            batch_axes=tuple(sorted([axis, *(k + (k > axis) for k in scan.batch_axes)])),
        )
        partials = scanned(side_by_side)
        totals = [lax.index_in_dim(x, 0 if reverse else -1, axis + 1, False) for x in partials]
        ends = scanned(dataclasses.replace(scan, leaves=totals))

        def spread(per_chunk: list[Array]) -> list[Array]:
            pairs = zip(per_chunk, partials, strict=True)
            return [jnp.broadcast_to(jnp.expand_dims(x, axis + 1), y.shape) for x, y in pairs]

        # The first chunk has no carry, so its own total stands in, and that result is discarded.
        stand_ins = [lax.index_in_dim(x, -1 if reverse else 0, axis) for x in ends]
        carries = lax.optimization_barrier(shifted_in(ends, stand_ins, scan.direction))
        results = side_by_side.combine(spread(carries), partials)
        if scan.is_float_sum:
            results = [_level_with_end(*results, *partials, *spread(totals), *spread(ends))]
        numbers = lax.broadcasted_iota(jnp.int32, (*[1] * axis, count), axis)
        results = where_flagged(numbers == (count - 1 if reverse else 0), partials, results)

        def joined(x: Array) -> Array:
            padded = lax.collapse(x, axis, axis + 2)
            start = spare if reverse else 0
            return lax.slice_in_dim(padded, start, start + length, axis=axis)

        return [joined(results[k]) for k in scan.kept]


def _chunk_length(length: int) -> int:
    """Prefers a nearby divisor of the length, which avoids the copies that padding needs."""
    most = min(LONGEST_CHUNK, math.isqrt(length))
    return next((n for n in range(most, most // 2, -1) if length % n == 0), most)


def _level_with_end(result: Array, partial: Array, total: Array, end: Array) -> Array:
    """Reconciles a float sum with `end`, which is summed in another order and rounds differently.

    No result of the chunk may overshoot `end`, and one followed only by zeros must equal it.
    """
    return lax.select((partial == total) | ((partial < total) & (result > end)), end, result)
