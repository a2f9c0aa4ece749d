"""Steps within a warp. They use shuffles only, so they need no barrier."""

from jax import Array

from jaxcompact._backends.gpu._intrinsics import WARP, select, shuffle


def warp_scan(x: Array, lane: Array, width: int = WARP) -> Array:
    """The inclusive prefix sum of `x` over the first `width` lanes."""
    for level in range((width - 1).bit_length()):
        distance = 1 << level
        x = select(lane >= distance, shuffle("up", x, distance) + x, x)
    return x
