"""The scans whose operator the package defines, as opposed to those with a user's operator."""

import enum
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import choose


class NamedScan(enum.Enum):
    """A built-in scan. These only accumulate, so they may compute in wider floats."""

    CUMSUM = "cumsum"
    CUMPROD = "cumprod"
    CUMMAX = "cummax"
    CUMMIN = "cummin"
    CUMLOGSUMEXP = "cumlogsumexp"
    TILE_COUNTS = "tile counts"  # The second step of a compaction: forward, along the last axis.
    # These two have the leaves a and b of h[i] = a[i] * h[i - 1] + b[i].
    RECURRENCE = "linear recurrence"
    CUT_RECURRENCE = "linear recurrence in which a zero lets nothing through, not even NaN"

    @property
    def is_recurrence(self) -> bool:
        return self in (NamedScan.RECURRENCE, NamedScan.CUT_RECURRENCE)

    def combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        """The results of `values`, in a form whose derivative is the one the scan promises."""
        results = self.values(left, right)
        if self in (NamedScan.CUMMAX, NamedScan.CUMMIN) and jnp.issubdtype(
            right[0].dtype, jnp.inexact
        ):
            # JAX splits a tie evenly, which would give an exclusive scan's identity a share.
            (extreme,), (earlier,), (later,) = results, left, right
            return [choose((extreme == later) | (later != later), later, earlier)]
        return results

    def values(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        if not self.is_recurrence:
            return [_OPERATIONS[self](left[0], right[0])]
        (a_before, b_before), (a, b) = left, right
        times = _cutting_product if self is NamedScan.CUT_RECURRENCE else lax.mul
        return [times(a, a_before), times(a, b_before) + b]

    def identity(self, dtype: np.dtype) -> np.ndarray:
        """The scan's identity, or the nearest value that `dtype` can represent."""
        identity = _IDENTITIES[self]
        if jnp.issubdtype(dtype, jnp.integer):
            identity = min(max(identity, jnp.iinfo(dtype).min), jnp.iinfo(dtype).max)
        elif np.isinf(identity) and not np.isinf(np.asarray(identity).astype(dtype)):
            identity = np.sign(identity) * float(jnp.finfo(dtype).max)  # Some float8s have no inf.
        return np.asarray(identity, dtype)

    def in_jax(self, dtype: np.dtype) -> Callable[..., Array] | None:
        """JAX's inclusive `scan(array, axis, reverse)`, or None if it has no correct one."""
        if self is NamedScan.CUMLOGSUMEXP and dtype.kind == "c":
            return None
        return getattr(lax, self.value, None)


def _cutting_product(factor: Array, x: Array) -> Array:
    return choose(factor == 0, np.zeros((), x.dtype), factor * x)


def _logaddexp(a: Array, b: Array) -> Array:
    if a.dtype.kind != "c":
        return jnp.logaddexp(a, b)
    # On JAX 0.10.2, a complex -inf would give NaN.
    return choose(a.real == -np.inf, b, choose(b.real == -np.inf, a, jnp.logaddexp(a, b)))


_OPERATIONS: dict[NamedScan, Callable[[Array, Array], Array]] = {
    NamedScan.CUMSUM: lax.add,
    NamedScan.CUMPROD: lax.mul,
    NamedScan.CUMMAX: lax.max,
    NamedScan.CUMMIN: lax.min,
    NamedScan.CUMLOGSUMEXP: _logaddexp,
    NamedScan.TILE_COUNTS: lax.add,
}
_IDENTITIES = {
    NamedScan.CUMSUM: 0,
    NamedScan.CUMPROD: 1,
    NamedScan.CUMMAX: -np.inf,
    NamedScan.CUMMIN: np.inf,
    NamedScan.CUMLOGSUMEXP: -np.inf,
}
