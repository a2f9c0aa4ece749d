"""Shows checkify a computation that XLA never runs.

checkify checks only JAX's own primitives, and JAX drops unused ones as it differentiates. This
primitive returns its first operand, and so keeps the second, a witness, alive until it is lowered.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.jax_compat import ad, core, mlir, register_batching, register_jet
from jaxcompact._core.rules import as_first_operand


def keep_alive_for_checkify(x: Array, witness: Array) -> Array:
    return keep_alive_for_checkify_p.bind(x, witness)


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


def _jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Any]:
    return keep_alive_for_checkify_p.bind(*primals), tangents[0]


keep_alive_for_checkify_p = core.Primitive("jaxcompact_keep_alive_for_checkify")
keep_alive_for_checkify_p.def_impl(lambda x, _: x)
keep_alive_for_checkify_p.def_abstract_eval(lambda x, _: x)
mlir.register_lowering(keep_alive_for_checkify_p, lambda _ctx, x, _: [x])
ad.primitive_jvps[keep_alive_for_checkify_p] = _jvp
ad.primitive_transposes[keep_alive_for_checkify_p] = lambda cotangent, *_: [cotangent, None]
register_batching(
    keep_alive_for_checkify_p,
    lambda operands, dims: (keep_alive_for_checkify_p.bind(*operands), dims[0]),
)
register_jet(keep_alive_for_checkify_p, as_first_operand(keep_alive_for_checkify_p))
