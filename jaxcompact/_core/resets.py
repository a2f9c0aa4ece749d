"""Segmented scans: makes any operator restart at flagged positions."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.broadcasts import choose, sharded_like, with_rank
from jaxcompact._core.types import spec_of

# A scan's operator on arrays: combine(earlier leaves, later leaves) returns the combined leaves.
Combine = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def where_flagged(flags: Array, own: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    """For each leaf, `own` where flagged, else `others`. `flags` has the leaves' leading axes."""
    return [choose(with_rank(flags, y.ndim), x, y) for x, y in zip(own, others, strict=True)]


def stop_gradient_where(flags: Array, leaves: Sequence[Array]) -> list[Array]:
    """The same values, with no derivative where flagged.

    Results computed there are discarded, but their zero cotangent times a NaN would still be NaN.
    """
    return where_flagged(flags, lax.stop_gradient(list(leaves)), leaves)


def zeroed(flags: Array, leaves: Sequence[Array]) -> list[Array]:
    return where_flagged(flags, [lax.full_like(x, 0) for x in leaves], leaves)


def with_resets(
    combine: Combine, isolate: Callable[..., Sequence[Array]] = stop_gradient_where
) -> Combine:
    """Extends `combine` by a last leaf of flags, which are true where a segment starts.

    `isolate(flags, leaves)` keeps derivatives from passing from one segment into the next.
    """

    def segmented(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        (*earlier, reset_earlier), (*later, reset) = left, right
        combined = combine(isolate(reset, earlier), isolate(reset, later))
        return [*where_flagged(reset, later, combined), reset_earlier | reset]

    return segmented


def flags_for(resets: Array, leaves: Sequence[Array], axis: int) -> Array:
    """`resets` at the leaves' length along `axis`, sharded like the leaves if those all agree."""
    leaf = min(leaves, key=lambda x: x.ndim)
    flags = with_rank(resets, leaf.ndim)
    if flags.shape[axis] != leaf.shape[axis]:
        flags = jnp.repeat(flags, leaf.shape[axis], axis)
    agree = len({spec_of(jax.typeof(x))[: leaf.ndim] for x in leaves}) == 1
    return sharded_like(flags, leaf) if agree else flags
