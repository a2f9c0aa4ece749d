"""Scans in a serial loop, which processes one position of the axis per iteration.

An iteration covers a tile of neighbouring slices, so their work overlaps in the CPU. Outer loops go
from tile to tile. Nothing is transposed, and only the results that are used are stored.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.cpu.loops import count_up, counter_for
from jaxcompact._backends.cpu.scan_call import CpuScan
from jaxcompact._core import jax_compat
from jaxcompact._core.broadcasts import choose, zeroed
from jaxcompact._core.types import ceil_div
from jaxcompact._operators import precision

Leaves = dict[int, Array]  # keyed by the leaf's index


class Loop(NamedTuple):
    width: int  # the most slices that one iteration processes, which form a tile
    stacks_carries: bool = False  # whether carries of one shape and dtype share an array
    description: str = "loop"

    def tile(self, scan: CpuScan) -> dict[int, int]:
        """The tile's length on each batch axis. Later axes, being contiguous, are filled first."""
        lengths, room = {}, self.width
        for axis in reversed(scan.batch_axes):
            lengths[axis] = min(scan.shape[axis], max(room, 1))
            room //= lengths[axis]
        return lengths

    def elements_per_iteration(self, scan: CpuScan) -> int:
        lengths = {**self.tile(scan), scan.direction.axis: 1}
        return math.prod(lengths.get(axis, whole) for axis, whole in enumerate(scan.shape))

    def run(self, scan: CpuScan) -> list[Array]:
        with jax.enable_x64(True):
            return _scan(self, scan)


class _Carry(NamedTuple):
    """How a loop's carry represents the previous position's results."""

    start: Callable[[Leaves], Any]  # builds the carry from the first position's results
    extend: Callable[[Any, list[Array]], Any]  # combines the carry with one position's elements
    results: Callable[[Any], Leaves]


def _scan(loop: Loop, scan: CpuScan) -> list[Array]:
    axis, reverse, exclusive = scan.direction
    length, tile = scan.length, loop.tile(scan)
    wide = scan
    # Accumulate in float64. Widen an operator on arrays only if its sums could stall, since matrix
    # products are up to 2x slower in float64.
    if scan.is_scalar or scan.could_stall:
        operator = precision.in_double_precision(scan.operator, scan.could_stall)
        wide = dataclasses.replace(scan, operator=operator)
    is_compensated = scan.kept == (0,) and precision.needs_compensation(scan.operator, length)
    carry = _COMPENSATED_SUM if is_compensated else _carry_for(wide, loop.stacks_carries)
    counter = counter_for(*scan.shape)
    position = lambda number: length - 1 - number if reverse else number

    def start_indices(x: Array, starts: dict[int, Any]) -> list[Any]:
        return [counter(0) if n == 1 else starts.get(k, counter(0)) for k, n in enumerate(x.shape)]

    def read(x: Array, starts: dict[int, Any]) -> Array:
        """One position of a tile. dynamic_slice clamps, so the last two tiles may overlap."""
        sizes = [1 if k == axis else min(n, tile.get(k, n)) for k, n in enumerate(x.shape)]
        return lax.dynamic_slice(x, start_indices(x, starts), sizes)

    def widened(arrays: Sequence[Array]) -> list[Array]:
        return [x.astype(dtype) for x, dtype in zip(arrays, wide.operator.dtypes, strict=True)]

    def advance(starts: dict[int, Any], number: Array, state: tuple[Any, list[Array]]) -> Any:
        carried, outs = state
        source = {**starts, axis: position(number - 1 if exclusive else number)}
        carried = carry.extend(carried, widened([read(x, source) for x in scan.leaves]))
        if jax_compat.NATIVE_STORES_COPY:
            # On JAX 0.11.1, each store in a natively compiled loop copies the whole array, whereas
            # an interpreted loop stores in place. If `outs` is large, this barrier pushes the body
            # over XLA's size limit for native loops, so that XLA interprets it.
            outs = lax.optimization_barrier(outs)
        results, target = carry.results(carried), {**starts, axis: position(number)}
        return carried, [
            lax.dynamic_update_slice(out, results[k].astype(out.dtype), start_indices(out, target))
            for k, out in zip(scan.kept, outs, strict=True)
        ]

    def scan_tiles(axes: list[int], starts: dict[int, Any], outs: list[Array]) -> list[Array]:
        if not axes:
            carried = carry.start({k: read(firsts[k], starts) for k in scan.carried})
            along_the_axis = functools.partial(advance, starts)
            return count_up(length, counter, along_the_axis, (carried, outs), start=1)[1]
        outer, *inner = axes
        one_tile = lambda k, outs: scan_tiles(inner, {**starts, outer: k * tile[outer]}, outs)
        return count_up(ceil_div(scan.shape[outer], tile[outer]), counter, one_tile, outs)

    # XLA initialises a loop's outputs in any case, so fill them with the first position's results.
    # The loop can then start at the second position, and needs no test for the first.
    at_first = lambda x: lax.index_in_dim(x, min(position(0), x.shape[axis] - 1), axis)
    firsts = widened(scan.inits if exclusive else list(map(at_first, scan.leaves)))
    if scan.inits and not exclusive:
        firsts = wide.combine(widened(scan.inits), firsts)
    firsts = scan.flushed(firsts)
    filled = lambda x, first: jnp.broadcast_to(first.astype(x.dtype), x.shape)
    outs = [filled(scan.leaves[k], firsts[k]) for k in scan.kept]
    return scan_tiles([k for k in sorted(tile) if tile[k] < scan.shape[k]], {}, outs)


def _carry_for(scan: CpuScan, stacked: bool) -> _Carry:
    def extend(carried: Leaves, element: list[Array]) -> Leaves:
        # `carried` omits the leaves whose earlier results are not needed. `combine` still takes a
        # left operand for each, so pass the current element's leaf as a placeholder.
        results = scan.combine([carried.get(k, x) for k, x in enumerate(element)], element)
        return {k: results[k] for k in carried}

    if not stacked:
        return _Carry(dict, extend, dict)

    # Stack the carries of one shape and dtype into one array, so that one fusion updates them all.
    # XLA interprets, rather than compiles, a long body with independent operations on large arrays.
    alike: dict[Any, list[int]] = {}
    for k in scan.carried:
        alike.setdefault((scan.leaves[k].shape, scan.operator.dtypes[k]), []).append(k)

    def stack(carried: Leaves) -> list[Array]:
        stacks = [jnp.stack([carried[k] for k in ks]) for ks in alike.values()]
        return lax.optimization_barrier(stacks)

    def unstack(stacks: list[Array]) -> Leaves:
        pairs = zip(alike.values(), stacks, strict=True)
        return {k: rows[row] for ks, rows in pairs for row, k in enumerate(ks)}

    return _Carry(stack, lambda stacks, element: stack(extend(unstack(stacks), element)), unstack)


def _add_with_error(carried: tuple[Array, Array], element: list[Array]) -> tuple[Array, Array]:
    x, *resets = element
    total, error = precision.add_with_error(*carried, x)
    if resets:
        total, error = choose(resets[0], x, total), zeroed(resets[0], [error])[0]
    return total, error


_COMPENSATED_SUM = _Carry(
    lambda firsts: (firsts[0], jnp.zeros_like(firsts[0])),
    _add_with_error,
    lambda carried: {0: precision.corrected(*carried)},
)
