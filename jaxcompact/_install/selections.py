"""Takes over `lax.top_k`, and `lax.approx_max_k` where a CPU computes that by `top_k`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.choice import Site
from jaxcompact._core.jax_compat import TOP_K_ORDERS_BFLOAT16_NANS
from jaxcompact._core.plans import Call
from jaxcompact._core.types import view
from jaxcompact._install.takeover import JaxCall
from jaxcompact._sorting.top_k import INDICES, VALUES, TopK, top_k_p

_UNSTABLE = "XLA orders its equal keys in a way that only XLA can reproduce"


class JaxTopK(JaxCall):
    name = "lax.top_k"

    def __init__(
        self, site: Site, count: int, *, k: int, axis: int, is_stable: bool = True
    ) -> None:
        super().__init__(site, count)
        self.axes, self._k, self._is_stable = [axis], k, is_stable

    def why_left(self) -> str | None:
        return None if self._is_stable else _UNSTABLE

    def main_call(self) -> Call:
        return TopK(self.types[0], self._k, self.axes[0] - self.types[0].ndim)

    def run(self, *operands: Array) -> list[Array]:
        (keys,), axis = operands, self.axes[0] - self.types[0].ndim
        if not TOP_K_ORDERS_BFLOAT16_NANS:
            keys = _with_xlas_nans(keys)
        wanted = VALUES, INDICES
        values, indices = top_k_p.apply(keys, k=self._k, axis=axis, wanted=wanted, is_stable=True)
        return [_with_xlas_nans(values), indices]


class JaxApproxTopK(JaxTopK):
    """A CPU runs it as an unstable sort. XLA turns that into a top-k only for maxima of float32."""

    name = "lax.approx_max_k"

    def __init__(
        self,
        site: Site,
        count: int,
        *,
        k: int,
        reduction_dimension: int,
        is_max_k: bool,
        aggregate_to_topk: bool,
        recall_target: float,
        reduction_input_size_override: Any,
    ) -> None:
        keys = site.types[0]
        is_top_k = is_max_k and aggregate_to_topk and keys.dtype == np.float32
        is_top_k = is_top_k and k != keys.shape[reduction_dimension]
        super().__init__(site, count, k=k, axis=reduction_dimension % keys.ndim, is_stable=is_top_k)
        self.name = self.name if is_max_k else "lax.approx_min_k"


def _with_xlas_nans(x: Array) -> Array:
    """XLA:CPU moves bfloat16 by way of float32, after which a NaN has only its sign left."""
    if x.dtype != jnp.bfloat16:
        return x
    bits, sign = view(x, np.uint16), np.uint16(0x8000)
    infinity, nan = np.array([np.inf, np.nan], x.dtype).view(np.uint16)
    return view(jnp.where((bits & ~sign) > infinity, bits & sign | nan, bits), x.dtype)
