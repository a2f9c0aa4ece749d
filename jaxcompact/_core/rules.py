"""Helpers for the batching, derivative and dead-code rules of several primitives."""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxcompact._core.jax_compat import ad, core, register_batching, register_dce_rule, register_jet
from jaxcompact._core.types import broadcast_sharded, spec_of

Tangents = Mapping[int, Array]  # tangents by operand index; a missing tangent is zero
Series = Sequence[Sequence[Array]]  # for each operand or result, the terms of its Taylor series


class Narrowed(NamedTuple):
    """What is left of a call once its unused results are dropped."""

    operands: Sequence[int]  # the indices of the operands that are still needed
    params: dict[str, Any]  # the parameters that change


def drop_unused_results(
    primitive: core.Primitive, narrow: Callable[[Sequence[bool], range, dict[str, Any]], Narrowed]
) -> None:
    """Registers a dead-code rule that calls `narrow(used results, operand indices, parameters)`."""

    def rule(used: Sequence[bool], eqn: Any) -> tuple[list[bool], Any]:
        indices = range(len(eqn.invars))
        if not any(used):
            return [False for _ in indices], None
        if all(used):
            return [True for _ in indices], eqn
        needed, params = narrow(used, indices, eqn.params)
        smaller = eqn.replace(
            invars=[eqn.invars[k] for k in needed],
            outvars=list(itertools.compress(eqn.outvars, used)),
            params={**eqn.params, **params},
        )
        return list(map(set(needed).__contains__, indices)), smaller

    register_dce_rule(primitive, rule)


def narrow_wanted(
    used: Sequence[bool], indices: range, params: Any, listed_in: str = "wanted"
) -> Narrowed:
    """The `narrow` of `drop_unused_results`, if the parameter `listed_in` lists the results."""
    return Narrowed(indices, {listed_in: tuple(itertools.compress(params[listed_in], used))})


def batch_at(
    batch_axis: int,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    broadcasting: Container[int] = (),
) -> list[Array]:
    """Moves the batch to `batch_axis`. Unbatched operands in `broadcasting` get length 1."""
    pairs = list(zip(operands, dims, strict=True))
    mapped, mapped_dim = next((jax.typeof(x), dim) for x, dim in pairs if dim is not None)
    mesh = mapped.sharding.mesh

    def placed(k: int, x: Array, dim: int | None) -> Array:
        if dim is not None:
            return jnp.moveaxis(x, dim, batch_axis)
        if k in broadcasting:  # Use length 1, since writing a copy per member would cost a launch.
            length, names = 1, None
        else:
            length, names = mapped.shape[mapped_dim], spec_of(mapped)[mapped_dim]
        copies = broadcast_sharded(x, (length, *x.shape), mesh, (names, *spec_of(jax.typeof(x))))
        return jnp.moveaxis(copies, 0, batch_axis)

    return [placed(k, *pair) for k, pair in enumerate(pairs)]


def batch_on_leading_axes(primitive: core.Primitive) -> None:
    """Registers the vmap rule of a primitive whose operands and results share leading axes."""

    def rule(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
        results = primitive.bind(*batch_at(0, operands, dims), **params)
        return results, [0] * len(results)

    register_batching(primitive, rule)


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


def zero_terms(x: Array, like: Series) -> list[Array]:
    return [jnp.zeros_like(x)] * len(like[0])


def constant_jvp(primitive: core.Primitive, primals: Sequence[Array], _: Any, **params: Any) -> Any:
    """The JVP rule of a multiple-result primitive whose results have zero tangents."""
    results = primitive.bind(*primals, **params)
    return results, list(map(no_tangent, results))


def constant_jet(
    primitive: core.Primitive, primals: Sequence[Array], series: Series, **params: Any
) -> Any:
    results = primitive.bind(*primals, **params)
    return results, [zero_terms(y, series) for y in results]


def first_operand_primitive(name: str, run: Callable[..., Array]) -> core.Primitive:
    """A primitive whose result equals its first operand, and so has that operand's derivatives.

    `run` is the eager implementation. The caller registers the lowering and the vmap rule.
    """
    primitive = core.Primitive(f"jaxcompact_{name}")
    primitive.def_impl(run)
    primitive.def_abstract_eval(lambda first, *_, **__: first)
    rule = lambda primals, tangents, **params: (primitive.bind(*primals, **params), tangents[0])
    ad.primitive_jvps[primitive] = rule
    ad.primitive_transposes[primitive] = lambda ct, _, *others, **__: [ct, *[None] * len(others)]
    register_jet(primitive, rule)
    return primitive


def linear_jet(
    primitive: core.Primitive, linear: int, primals: Sequence[Array], series: Series, **params: Any
) -> tuple[list[Array], Series]:
    """The jet rule of a primitive whose one result is linear in the first `linear` operands."""
    orders = zip(*series[:linear], strict=True)
    terms = [primitive.bind(*order, *primals[linear:], **params)[0] for order in orders]
    return primitive.bind(*primals, **params), [terms]
