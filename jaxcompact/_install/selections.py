"""Takes over `lax.top_k`, and `lax.approx_max_k` where a CPU computes that by `top_k`."""

from typing import Any

import numpy as np
from jax import Array

from jaxcompact._core.choice import Site
from jaxcompact._core.jax_compat import TOP_K_ORDERS_BFLOAT16_NANS
from jaxcompact._core.plans import Call
from jaxcompact._install.takeover import JaxCall, with_xlas_nans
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
            keys = with_xlas_nans(keys)
        wanted = VALUES, INDICES
        values, indices = top_k_p.apply(keys, k=self._k, axis=axis, wanted=wanted, is_stable=True)
        return [with_xlas_nans(values), indices]


class JaxApproxTopK(JaxTopK):
    """A CPU runs it as an unstable sort. XLA turns that into a top-k only in some cases."""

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
        keys, axis = site.types[0], reduction_dimension % site.types[0].ndim
        is_top_k = is_max_k and aggregate_to_topk and keys.dtype == np.float32
        is_top_k = is_top_k and axis == keys.ndim - 1 and k not in (1, keys.shape[axis])
        super().__init__(site, count, k=k, axis=axis, is_stable=is_top_k)
        self.name = self.name if is_max_k else "lax.approx_min_k"
