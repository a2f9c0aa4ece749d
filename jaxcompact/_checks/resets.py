"""Checks `resets`, the flags at which a scan restarts."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcompact._checks.arrays import check_array
from jaxcompact._checks.shardings import check_shardings


def check_resets(
    name: str, resets: Any, leaves: Sequence[tuple[str, Array]], axis: int | None
) -> Array | None:
    """The flags, with leading axes that broadcast to each labelled leaf's.

    With `axis=None` the one leaf is to be flattened, and the flags may be flat already.
    """
    if resets is None:
        return None
    resets = check_array(name, "resets", resets)
    if resets.dtype != jnp.bool_:
        raise TypeError(
            f"{name}: resets must hold booleans, got {resets.dtype}. For flags of 0 and 1, pass "
            "resets != 0. For the segments' ids, pass ids != jnp.roll(ids, 1, axis), or roll by -1 "
            "in reverse."
        )
    shape = resets.shape
    if axis is None and shape == (leaves[0][1].size,):
        return resets
    if resets.ndim == 1 and axis:
        resets = jnp.expand_dims(resets, range(axis))
    for label, leaf in leaves:
        pairs = zip(resets.shape, leaf.shape, strict=False)
        is_ambiguous = axis is None and resets.ndim == 1 and leaf.ndim > 1 and shape != (1,)
        if is_ambiguous or resets.ndim > leaf.ndim or any(n not in (1, m) for n, m in pairs):
            length = leaf.size if axis is None else leaf.shape[axis]
            raise ValueError(
                f"{name}: resets must have shape ({length},), or the leading axes of {label}, "
                f"{leaf.shape}, where length 1 broadcasts. Got shape {shape}."
            )
    if axis is not None and axis < resets.ndim:
        check_shardings(name, [(label, x, [axis]) for label, x in (*leaves, ("resets", resets))])
    return resets
