"""Tracks axes through a traced function, to check that it combines only corresponding elements.

The leaves are aligned from their first axis on, so that (T,) and (T, 1) both match (T, D). Each
axis of a closed-over array is matched to a leaf axis by the operations that combine the two.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")


class Misaligned(Exception):
    pass


@dataclasses.dataclass(eq=False)
class Axis:
    """An axis along which a value varies."""

    place: int | None = None  # the index of the matching leaf axis, once that is known
    same_as: "Axis | None" = None

    @property
    def root(self) -> "Axis":
        return self.same_as.root if self.same_as else self


Axes = Sequence[Axis | None]  # None for an axis along which the value is constant


def axes_of_leaf(shape: Sequence[int]) -> Axes:
    return [None if length == 1 else Axis(place) for place, length in enumerate(shape)]


def axes_of_constant(shape: Sequence[int]) -> Axes:
    return [None if length == 1 else Axis() for length in shape]


def meet(operands: Sequence[Axes]) -> Axes:
    """The axes of an elementwise result. Operands have one rank, or are scalars."""
    return [_identify(axes) for axes in zip(*filter(len, operands), strict=True)]


def _identify(axes: Axes) -> Axis | None:
    roots = list(dict.fromkeys(axis.root for axis in axes if axis))
    places = {root.place for root in roots} - {None}
    if len(places) > 1:
        raise Misaligned
    for other in roots[1:]:
        other.same_as = roots[0]
    if places:
        roots[0].place = places.pop()
    return roots[0] if roots else None


def after_reshape(eqn: Any, axes: Axes) -> Axes:
    """The axes of the result of one of `RESHAPES`. It may only broadcast or change unit axes."""
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if eqn.primitive.name == "broadcast_in_dim":
        moved = dict(zip(eqn.params["broadcast_dimensions"], axes, strict=True))
        return [moved.get(k) for k in range(len(after))]
    lengths = lambda shape: [length for length in shape if length != 1]
    transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if transposes or lengths(before) != lengths(after):
        raise Misaligned
    in_order = (axis for axis, length in zip(axes, before, strict=True) if length != 1)
    return [None if length == 1 else next(in_order) for length in after]


def aligned_shape(shape: Sequence[int], axes: Axes, ndim: int) -> tuple[int, ...]:
    """A constant's shape at rank `ndim`, with each axis at the index of the matching leaf axis."""
    lengths = {axis.root.place: n for axis, n in zip(axes, shape, strict=True) if axis}
    places = [place for place in lengths if place is not None]
    if len(places) != sum(axis is not None for axis in axes) or places != sorted(places):
        raise Misaligned
    return tuple(lengths.get(place, 1) for place in range(ndim))
