"""Shows checkify a computation that XLA never runs.

checkify checks only JAX's own primitives, and JAX drops unused ones as it differentiates. This
primitive returns its first operand, and so keeps the second, a witness, alive until it is lowered.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.jax_compat import mlir, register_batching
from jaxcompact._core.rules import first_operand_primitive


def keep_alive_for_checkify(x: Array, witness: Array) -> Array:
    return _keep_alive_p.bind(x, witness)


def jvp_that_shows_nans(
    jvp: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Any]]:
    """Runs `jvp`, and adds each float result to itself, as checkify finds NaNs in additions."""
    results, found = jvp(primals, tangents, **params)
    if params["operator"].named or any(step.rounds for step in params["operator"].steps):
        pairs = zip(results, lax.stop_gradient(results), strict=True)
        results = [
            keep_alive_for_checkify(x, y + y) if jnp.issubdtype(x.dtype, jnp.inexact) else x
            for x, y in pairs
        ]
    return results, found


_keep_alive_p = first_operand_primitive("keep_alive_for_checkify", lambda x, _: x)
mlir.register_lowering(_keep_alive_p, lambda _ctx, x, _: [x])
register_batching(_keep_alive_p, lambda operands, dims: (_keep_alive_p.bind(*operands), dims[0]))
