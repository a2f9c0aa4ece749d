"""What is particular to cumlogsumexp: the branch of its logarithm, and its derivative.

The derivative is the mean of the tangents so far, weighted by exp(x). Computed from the results, as
for other scans, it would be wrong where rounding absorbs the number of terms, as in -1e9 + log(4).
So the weights are summed separately, relative to the running maximum.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import broadcast_alike, choose, sharded_like, zeroed
from jaxcompact._core.options import current_options
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.types import at_least_float32, full_position
from jaxcompact._operators.directions import Direction
from jaxcompact._operators.operator import NamedScan
from jaxcompact._scans.run_scan import run_scan


@functools.partial(inlined_jit, static_argnames="direction")
def running_log_sum(
    x: Array, resets: Array | None, direction: Direction, init: Array | None = None
) -> Array:
    """cumlogsumexp. `init` has length 1 along the axis, and is a term of every result."""
    named, dtype = NamedScan.CUMLOGSUMEXP, x.dtype
    # With an init, widen half floats, so that the result is rounded only after the init is added.
    x = x if init is None else x.astype(at_least_float32(dtype))
    least = (
        [full_position(x, named.identity(x.dtype), direction.axis)] if direction.exclusive else []
    )
    (scanned,) = run_scan(named, [x], least, direction, resets)
    if init is not None:
        init = init.astype(x.dtype)
        (scanned,) = named.values(*([y] for y in broadcast_alike(init, scanned)))
    scanned = _on_principal_branch(scanned)
    return _with_weighted_mean(scanned, x, init, resets, direction).astype(dtype)


def _on_principal_branch(logarithms: Array) -> Array:
    """Wraps angles into [-pi, pi]. logaddexp does too, but a scan's first element bypasses it."""
    if logarithms.dtype.kind != "c":
        return logarithms
    angle = logarithms.imag
    wrapped = jnp.remainder(angle + np.pi, 2 * np.pi) - np.pi
    return lax.complex(logarithms.real, jnp.where(abs(angle) > np.pi, wrapped, angle))


def _with_weighted_mean(
    scanned: Array, x: Array, init: Array | None, resets: Array | None, direction: Direction
) -> Array:
    """`scanned`, the cumlogsumexp of `x`, with the weighted mean as its derivative."""
    x = sharded_like(x, scanned)  # The resets may have sharded the result.
    options = current_options.value.for_derivatives()  # Read now, as JAX may trace the JVP later.
    identity = jax.custom_jvp(lambda scanned, x, init, resets: scanned)

    @identity.defjvp
    def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Array, Array]:
        (_, x, init, resets), (_, dx, d_init, _) = primals, tangents
        wide = at_least_float32(x.dtype)
        with current_options(options):
            mean = _weighted_mean(x.astype(wide), dx.astype(wide), init, d_init, direction, resets)
        return identity(*primals), mean.astype(x.dtype)

    return identity(scanned, x, init, resets)


def _weighted_mean(
    x: Array,
    dx: Array,
    init: Array | None,
    d_init: Array,
    direction: Direction,
    resets: Array | None,
) -> Array:
    axis, real = direction.axis, lax.stop_gradient(x.real)
    least = [full_position(real, -np.inf, axis)]
    exclusive = direction._replace(exclusive=True)
    (before,) = run_scan(NamedScan.CUMMAX, [real], least, exclusive, resets)
    peak = lax.max(before, real)
    # `before` is the maximum of the earlier elements. It is -inf at a reset, making the decay 0.
    decay, weight = (relative_weight(u, peak).astype(x.dtype) for u in (before, x))

    def decayed_sum(terms: Array) -> Array:
        inits = [full_position(x, start, axis) for start in (1, 0)] if direction.exclusive else []
        return run_scan(NamedScan.CUT_RECURRENCE, [decay, terms], inits, direction)[1]

    total, weighted = decayed_sum(weight), decayed_sum(weight * dx)
    if resets is not None and direction.exclusive:
        total, weighted = zeroed(resets, [total, weighted])
    if init is not None:
        peak = before if direction.exclusive else peak
        new_peak = jnp.maximum(peak, lax.stop_gradient(init.real))
        rescale, own = (relative_weight(u, new_peak).astype(x.dtype) for u in (peak, init))
        total, weighted = total * rescale + own, weighted * rescale + own * d_init
    return weighted / choose(total == 0, np.ones((), x.dtype), total)


def relative_weight(x: Array, peak: Array) -> Array:
    """exp(x - peak), which is 0 for -inf and 1 for inf, whatever the peak."""
    is_infinite, if_infinite = jnp.isinf(x.real), jnp.where(x.real > 0, 0, lax.stop_gradient(x))
    # Zero the peak where `x` is infinite: checkify reports the NaN of inf - inf even if unused.
    peak = choose(is_infinite, np.zeros((), x.dtype), peak.astype(x.dtype))
    return jnp.exp(choose(is_infinite, if_infinite, x - peak))
