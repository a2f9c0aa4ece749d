"""Tells whether a scan in stretches has gone wrong where a serial one would not have.

A stretch's total may overflow or vanish though no running result does, as in a product of twos
after a zero. The next carries are then wrong, and the kernels scan the slices again, serially.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._operators.operator import Operator


def can_leave_range(written: Operator, widened: Operator) -> bool:
    """Sums of float32 can't, once they are held in float64."""
    rounding = [step for step in written.steps if step.rounds]
    only_adds = all(step.name in ("add", "sub") for step in rounding)
    has_headroom = all(step.dtype not in widened.dtypes_used for step in rounding)
    return not (only_adds and has_headroom)


def any_carry_is_wrong(
    operator: Operator, carries: Sequence[Array], ends: Sequence[Array], axis: int
) -> Array:
    """Each stretch was scanned serially from its carry, so it must end on the next one's.

    Rounding alone leaves half of the digits alike, unless terms cancel. A false alarm costs time.
    """
    epsilon = max(float(jnp.finfo(step.dtype).eps) for step in operator.steps if step.rounds)
    differ = []
    for carry, end in zip(carries, ends, strict=True):
        given = lax.slice_in_dim(carry, 1, None, axis=axis)
        reached = lax.slice_in_dim(end, 0, -1, axis=axis)
        agree = given == reached
        if jnp.issubdtype(end.dtype, jnp.inexact):
            is_close = abs(given - reached) < math.sqrt(epsilon) * abs(reached)
            agree |= is_close | (jnp.isnan(given) & jnp.isnan(reached))
        differ.append(~agree)
    return functools.reduce(jnp.logical_or, differ).any()
