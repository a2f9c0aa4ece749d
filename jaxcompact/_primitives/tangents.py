"""Forward derivatives that skip zero tangents instead of materialising them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxcompact._core.jax_compat import ad

Tangents = Mapping[int, Array]  # by operand index; a missing tangent is zero


def results_and_tangents(
    fn: Callable[[list[Array]], Any], primals: Sequence[Array], tangents: Tangents
) -> Any:
    """jax.jvp in just the primals that have `tangents`, since a zero tangent times inf is NaN."""

    def of_some(chosen: dict[int, Array]) -> Any:
        return fn([chosen.get(k, x) for k, x in enumerate(primals)])

    return jax.jvp(of_some, ({k: primals[k] for k in tangents},), (dict(tangents),))


def tangents_of(
    fn: Callable[[list[Array]], Any], primals: Sequence[Array], tangents: Tangents
) -> Any:
    return results_and_tangents(fn, primals, tangents)[1]


def has_tangent(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero | SymbolicZero) and tangent.dtype != jax.dtypes.float0


def no_tangent(x: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def without_zeros(tangents: Sequence[Any]) -> Tangents:
    return {k: tangent for k, tangent in enumerate(tangents) if has_tangent(tangent)}
