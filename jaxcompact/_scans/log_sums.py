"""What is particular to cumlogsumexp: the branch of its logarithm, and its derivative.

The derivative is the mean of the tangents so far, weighted by exp(x). Computed from the results, as
for other scans, it would be wrong where rounding absorbs the number of terms, as in -1e9 + log(4).
So the weights are summed separately, relative to the running maximum.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import choose, sharded_like
from jaxcompact._core.directions import Direction
from jaxcompact._core.resets import where_flagged
from jaxcompact._core.types import full_position
from jaxcompact._dispatch.options import current_options
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.program import at_least_float32
from jaxcompact._scans.run_scan import run_scan


def on_principal_branch(logarithms: Array) -> Array:
    """Wraps angles into [-pi, pi]. logaddexp does too, but a scan's first element bypasses it."""
    if logarithms.dtype.kind != "c":
        return logarithms
    angle = logarithms.imag
    wrapped = jnp.remainder(angle + np.pi, 2 * np.pi) - np.pi
    return lax.complex(logarithms.real, jnp.where(abs(angle) > np.pi, wrapped, angle))


def with_weighted_mean(
    scanned: Array, x: Array, resets: Array | None, direction: Direction
) -> Array:
    """`scanned`, the cumlogsumexp of `x`, with the weighted mean as its derivative."""
    x = sharded_like(x, scanned)  # The resets may have sharded the result.
    options = current_options.value.for_derivatives()  # JAX may trace the rule much later.
    identity = jax.custom_jvp(lambda scanned, x, resets: scanned)

    @identity.defjvp
    def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Array, Array]:
        (_, x, resets), (_, dx, _) = primals, tangents
        wide = at_least_float32(x.dtype)
        with current_options(options):
            mean = _weighted_mean(x.astype(wide), dx.astype(wide), direction, resets)
        return identity(*primals), mean.astype(x.dtype)

    return identity(scanned, x, resets)


def _weighted_mean(x: Array, dx: Array, direction: Direction, resets: Array | None) -> Array:
    axis, real = direction.axis, lax.stop_gradient(x.real)
    least = [full_position(real, -np.inf, axis)]
    (before,) = run_scan(
        NamedScan.CUMMAX, [real], least, direction._replace(exclusive=True), resets
    )
    peak = lax.max(before, real)
    # At a reset the maximum before is -inf, so the decay is 0.
    decay, weight = (_relative_weight(u, peak).astype(x.dtype) for u in (before, x))

    def decayed_sum(terms: Array) -> Array:
        inits = [full_position(x, start, axis) for start in (1, 0)] if direction.exclusive else []
        return run_scan(NamedScan.CUT_RECURRENCE, [decay, terms], inits, direction)[1]

    total = decayed_sum(weight)
    mean = decayed_sum(weight * dx) / choose(total == 0, np.ones((), x.dtype), total)
    if resets is None or not direction.exclusive:
        return mean
    return where_flagged(resets, [jnp.zeros_like(mean)], [mean])[0]


def _relative_weight(x: Array, peak: Array) -> Array:
    """exp(x - peak), which is 0 for -inf and 1 for inf, whatever the peak."""
    if_infinite = jnp.where(x.real > 0, 0, lax.stop_gradient(x))
    return jnp.exp(choose(jnp.isinf(x.real), if_infinite, x - peak.astype(x.dtype)))
