"""A scan's direction, and slices and shifts of its leaves along the scanned axis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import length_along, where_flagged
from jaxcompact._core.types import is_key, is_on_an_auto_mesh

Leaves = Sequence[Array]  # one array for each leaf of a scanned pytree
# A scan's operator on arrays: combine(earlier leaves, later leaves) returns the combined leaves.
Combine = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


class Direction(NamedTuple):
    axis: int
    reverse: bool = False
    exclusive: bool = False

    @property
    def opposite(self) -> "Direction":
        return self._replace(reverse=not self.reverse)


def start_from_init(
    combine: Combine, leaves: Leaves, inits: Leaves, direction: Direction
) -> list[Array]:
    """Folds any `inits` into the leaves, so that an inclusive scan without init gives the result.

    A leaf that broadcasts along the axis is returned as it is, so its init must not change it.
    """
    if not inits or length_along(leaves, direction.axis) == 0:
        return list(leaves)
    if direction.exclusive:
        return shifted_in(leaves, inits, direction)
    firsts = combine(inits, at_position(leaves, 0, direction))
    return _with_firsts(leaves, firsts, direction, drops_start=not direction.reverse)


def shifted_in(leaves: Leaves, firsts: Leaves, direction: Direction) -> list[Array]:
    """The leaves shifted by one position in the scan's direction, with `firsts` shifted in."""
    if length_along(leaves, direction.axis) == 0:
        return list(leaves)
    return _with_firsts(leaves, firsts, direction, drops_start=direction.reverse)


def previous(leaves: Leaves, direction: Direction) -> list[Array]:
    """The leaves shifted by one position. The first has no predecessor, and keeps its value."""
    return shifted_in(leaves, at_position(leaves, 0, direction), direction)


def operand_pairs(
    results: Leaves, leaves: Leaves, direction: Direction
) -> tuple[list[Array], list[Array]]:
    """The left and the right arguments that a serial scan passes to its operator."""
    axis, length = direction.axis, length_along(leaves, direction.axis)
    spans = [(0, length - 1), (1, length)][:: -1 if direction.reverse else 1]
    return _between(results, *spans[0], axis), _between(leaves, *spans[1], axis)


def is_first(leaves: Leaves, direction: Direction) -> Array:
    """Flags that are true at the scan's first position. Their last axis is the scanned one."""
    axis, length = direction.axis, length_along(leaves, direction.axis)
    numbers = lax.broadcasted_iota(jnp.int32, (*[1] * axis, length), axis)
    return numbers == (length - 1 if direction.reverse else 0)


def at_position(leaves: Leaves, number: int, direction: Direction) -> list[Array]:
    """The leaves at index `number` in the scan's direction, with length 1 along the axis."""
    position = length_along(leaves, direction.axis) - 1 - number if direction.reverse else number
    return _between(leaves, position, position + 1, direction.axis)


def pad_the_end(x: Array, count: int, direction: Direction, value: int = 0) -> Array:
    """Adds `count` positions where the scan ends. A negative count removes positions there."""
    widths = [(0, 0, 0)] * x.ndim
    widths[direction.axis] = (count, 0, 0) if direction.reverse else (0, count, 0)
    return lax.pad(x, np.full((), value, x.dtype), widths)


def _with_firsts(
    leaves: Leaves, firsts: Leaves, direction: Direction, drops_start: bool
) -> list[Array]:
    """Drops a position at the start or the end of the axis, and begins the scan with `firsts`."""
    axis, length = direction.axis, length_along(leaves, direction.axis)
    rests = _between(leaves, *((1, length) if drops_start else (0, length - 1)), axis)

    def joined(leaf: Array, first: Array, rest: Array) -> Array:
        if not is_on_an_auto_mesh(leaf) or is_key(leaf):
            return jnp.concatenate([rest, first] if direction.reverse else [first, rest], axis)
        # Pad and select: a concatenation would gather a sharded axis, but a pad sends one position.
        padded = pad_the_end(rest, 1, direction.opposite)
        return where_flagged(is_first(leaves, direction), [first], [padded])[0]

    return [
        joined(leaf, first, rest) if leaf.shape[axis] == length else leaf
        for leaf, first, rest in zip(leaves, firsts, rests, strict=True)
    ]


def _between(leaves: Leaves, start: int, stop: int, axis: int) -> list[Array]:
    length = length_along(leaves, axis)
    return [
        lax.slice_in_dim(x, start, stop, axis=axis) if x.shape[axis] == length else x
        for x in leaves
    ]
