"""One serial scan, for every operator, axis and caller.

A step covers a few positions of a few neighbouring slices. It scans floats apart from the carry and
then applies that, so successive steps overlap in the CPU. For a sum this also means that each
result is `carry + local` with the last result as the next carry: it never decreases on
non-negative input, and stays flat across zeros.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends import portable
from jaxcompact._backends.cpu._loops import count_up
from jaxcompact._backends.cpu._short_scan import scan_each_result
from jaxcompact._backends.layout import ceil_div
from jaxcompact._backends.portable import Combine, start_from_init
from jaxcompact._backends.programs import CHEAP, Operator, at_least_float32

State = tuple[list[Array], list[Array]]  # each leaf's carry, and its results

# If the slices side by side would take this many passes, one step takes them all. It is then
# interpreted, but that costs less than reading a few lanes of every row again and again.
_MOST_GROUPS = 16
_SHORT_AXIS = 16  # Up to here, a fusion that repeats work beats a loop.
_FEW_ELEMENTS = 4096  # Up to here, wide steps save less than they cost to compile.
_ROUNDING = {"add", "mul", "square"}
_DOUBLE = {
    np.dtype(np.float32): np.dtype(np.float64),
    np.dtype(np.complex64): np.dtype(np.complex128),
}


def scan_obstacle(operator: Operator, shape: tuple[int, ...], axis: int) -> str | None:
    """Why a native loop doesn't suit this scan, or None."""
    # Of the named scans only cumlogsumexp is costly, and XLA's own repeats that work many times.
    spared = operator.xla_scan is not None
    if (costly := operator.names - CHEAP) and not spared:
        return f"a serial loop would wait on the operator's '{min(costly)}'"
    inexact = any(jnp.issubdtype(dtype, jnp.inexact) for dtype in operator.dtypes)
    if operator.names & {"sub", "neg"} and inexact and not spared:
        return "the operator subtracts, so it may rely on rounding that float64 would change"
    if any(jax.dtypes.itemsize_bits(d) < 8 for d in operator.dtypes if d != np.bool_):
        return "XLA packs dtypes of under 8 bits"
    return None if _elements_per_step(operator) else "the operator is too large for a native loop"


def _elements_per_step(operator: Operator) -> int:
    """As many as keep a step under XLA's limit (see _loops.py), or 0."""
    widen = _widening(operator)
    leaves = sum(widen(dtype).itemsize for dtype in operator.dtypes)
    steps = sum(widen(step.dtype).itemsize for step in operator.steps if step.primitive)
    cost = 3 * leaves + steps
    return next(
        (count for count, most in ((8, 32), (4, 72), (2, 112), (1, 160)) if cost <= most), 0
    )


def _widening(operator: Operator) -> Callable[[np.dtype], np.dtype]:
    """A serial sum in single precision would stall; a double-precision one costs no more."""
    wider = _DOUBLE if operator.names & _ROUNDING else {}
    return lambda dtype: wider.get(at_least_float32(dtype), at_least_float32(dtype))


def block_scan(
    *operands: Array, operator: Operator, axis: int, reverse: bool, exclusive: bool
) -> list[Array]:
    shape = operands[0].shape
    axis %= len(shape)
    short, few = shape[axis] <= _SHORT_AXIS, operands[0].size <= _FEW_ELEMENTS
    if short and few and operator.xla_scan:  # Nothing is quicker to run or to compile.
        settings: dict[str, Any] = {"axis": axis, "reverse": reverse, "exclusive": exclusive}
        return portable.block_scan(*operands, operator=operator, **settings)
    # Inside a loop, XLA would convert the whole of a half-float array at every step.
    stored = [x.astype(at_least_float32(x.dtype)) for x in operands]
    combine = operator.on_arrays(at_least_float32)
    leaves = start_from_init(combine, stored, len(operator.dtypes), axis, reverse, exclusive)
    if short and not few and operator.names <= CHEAP:
        if operator.is_sum:  # Adding flushes a subnormal to 0, so a first one would be a peak.
            leaves = [jnp.where(x == 0, 0, x) for x in leaves]
        scanned = scan_each_result(combine, leaves, axis, reverse)
    else:
        leaves = [x.reshape(math.prod(shape[:axis]), shape[axis], -1) for x in leaves]
        widen = _widening(operator)
        elements = 1 if few else _elements_per_step(operator)
        with jax.enable_x64(True):
            scanned = _serial_scan(operator.on_arrays(widen), leaves, widen, reverse, elements)
    return [x.reshape(shape).astype(d) for x, d in zip(scanned, operator.dtypes, strict=True)]


def _serial_scan(
    combine: Combine,
    leaves: Sequence[Array],
    widen: Callable[[np.dtype], np.dtype],
    reverse: bool,
    elements: int,
) -> list[Array]:
    """Scans arrays of shape (outer, length, inner) along the middle axis."""
    outer, length, inner = leaves[0].shape
    lanes = (
        inner
        if inner >= _MOST_GROUPS * elements and leaves[0].size > _FEW_ELEMENTS
        else min(elements, inner)
    )
    depth = min(max(elements // lanes, 1), length)
    # Steps overlap where the shape doesn't divide: the first along the axis advances by only
    # `lead`, and XLA clamps the last across it. Both store the same results twice.
    steps, groups = ceil_div(length, depth), ceil_div(inner, lanes)
    lead = length - (steps - 1) * depth
    counter = np.uint32 if max(leaves[0].shape) < 2**31 else np.uint64
    zero, order = counter(0), -1 if reverse else 1
    loop = lambda count, body, state: count_up(count, counter, body, state)

    # Integer operations take a cycle or two, so there is no wait for overlapping steps to hide.
    chained = not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in leaves)

    def step(row: Array, group: Array, number: Array, state: State) -> State:
        carry, outs = state
        first, position = number == 0, number * depth
        if lead < depth:
            position = jnp.where(first, zero, position - (depth - lead))
        # With the bound in sight, LLVM drops the clamp from each store.
        position = jnp.minimum((length - depth) - position if reverse else position, length - depth)
        blocks = [
            lax.dynamic_slice(x, (row, position, group * lanes), (1, depth, lanes)) for x in leaves
        ]
        items = [[b[0, k].astype(widen(b.dtype)) for b in blocks] for k in range(depth)[::order]]

        def either(at_first: list[Array], later: list[Array]) -> list[Array]:
            return [jnp.where(first, a, b) for a, b in zip(at_first, later, strict=True)]

        carried = lambda element: either(element, combine(carry, element))
        if chained:
            results = list(itertools.accumulate(items[1:], combine, initial=carried(items[0])))
        else:
            results = list(map(carried, itertools.accumulate(items, combine)))
        for k, result in enumerate(results[::order]):  # One by one: concatenating is slower.
            place = row, position + k, group * lanes
            outs = [
                lax.dynamic_update_slice(out, x.astype(out.dtype)[None, None], place)
                for out, x in zip(outs, result, strict=True)
            ]
        return either(results[lead - 1], results[-1]) if lead < depth else results[-1], outs

    # The carry stays in registers. XLA would copy an array of carries at every step.
    def scan_group(row: Array, group: Array, outs: list[Array]) -> list[Array]:
        carry = [jnp.zeros(lanes, widen(x.dtype)) for x in leaves]
        return loop(steps, functools.partial(step, row, group), (carry, outs))[1]

    scan_row = lambda row, outs: loop(groups, functools.partial(scan_group, row), outs)
    return loop(outer, scan_row, [jnp.zeros_like(x) for x in leaves])
