"""Scans within a warp. They use only shuffles, so they need no barrier."""

from collections.abc import Sequence
from typing import Literal

from jax import Array
from jax.typing import ArrayLike

from jaxcompact._backends.gpu.thread.intrinsics import as_scalar, ballot, select, shuffle
from jaxcompact._backends.gpu.thread.operators import Combine, Element
from jaxcompact._backends.gpu.tuning import WARP


def add(left: Element, right: Element) -> Element:
    """The `Combine` that sums counts."""
    return [left[0] + right[0]]


def any_in_warp(flag: Array) -> Array:
    """Whether any lane's flag is set. All lanes agree, so a branch on it may hold shuffles."""
    return as_scalar(ballot(flag)) != 0


def shuffle_element(mode: Literal["up", "idx"], element: Element, lane: ArrayLike) -> Element:
    return [shuffle(mode, leaf, lane) for leaf in element]


def select_element(condition: Array, if_true: Element, if_false: Element) -> Element:
    return [select(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def prepend(combine: Combine, prefix: Element, element: Element, where: Array) -> Element:
    """`combine(prefix, element)` if `where`, else `element`, which needs no identity element."""
    return select_element(where, combine(prefix, element), element)


def warp_scan(combine: Combine, element: Element, position: Array, length: int = WARP) -> Element:
    """Scans runs of up to `length` lanes. `position` is the lane's index in its run."""
    for level in range((length - 1).bit_length()):
        distance = 1 << level
        earlier = shuffle_element("up", element, distance)
        element = prepend(combine, earlier, element, position >= distance)
    return element


def striped_scan(
    combine: Combine, stripes: Sequence[Element], lane: Array
) -> tuple[list[Element], Element]:
    """The inclusive scan of a warp's stripes of 32 elements, and their total in every lane."""
    scanned: list[Element] = []
    total: Element = ()
    for stripe in stripes:
        stripe = warp_scan(combine, stripe, lane)
        last = shuffle_element("idx", stripe, WARP - 1)
        scanned.append(combine(total, stripe) if total else stripe)
        total = combine(total, last) if total else last
    return scanned, total
