"""The base classes of the package's primitives, and the parts of rules that several share."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.sharding import ManualAxisType, PartitionSpec

from jaxcompact._core.choice import Site, choose_plan
from jaxcompact._core.jax_compat import (
    ShapedArray,
    ad,
    core,
    mlir,
    register_batching,
    register_dce_rule,
    register_jet,
    register_uncached_lowering,
    xla,
)
from jaxcompact._core.options import Options, current_options
from jaxcompact._core.plans import Call
from jaxcompact._core.producers import Producer
from jaxcompact._core.types import (
    broadcast_sharded,
    mesh_of,
    spec_of,
    type_of_shard,
    vary_alike,
    x64_if_needed,
)

Tangents = Mapping[int, Array]  # by operand index; a missing tangent is zero


Series = Sequence[Sequence[Array]]  # for each operand or result, the terms of its Taylor series


class ShardwisePrimitive(core.Primitive):
    """It runs on each device's shards, and never communicates.

    Its results have no derivative, unless a rule is registered for it.
    """

    multiple_results = True

    def __init__(self, step: str, abstract_eval: Callable[..., list[ShapedArray]]) -> None:
        super().__init__(f"jaxcompact_{step}")
        # jit(bind) would recurse under disable_jit.
        self.def_impl(functools.partial(xla.apply_primitive, self))
        self.def_abstract_eval(lambda *avals, **kw: abstract_eval(*_on_one_mesh(avals), **kw))
        ad.primitive_jvps[self] = self.constant_jvp
        register_jet(self, self.constant_jet)
        self._register_lowering()

    def _register_lowering(self) -> None:
        # One rule for all platforms. With one each, an export for CPU and CUDA has two identical
        # branches, which jaxlib 0.11.2 aborts on.
        mlir.register_lowering(self, self._lower)

    def apply(self, *operands: Array, **params: Any) -> list[Array]:
        """`bind`, under the current options unless `params` has others."""
        return self.bind(*vary_alike(*operands), **{"options": current_options.value, **params})

    def implementation(
        self, avals: Sequence[Any], site: Site, *, options: Options, **params: Any
    ) -> Callable[..., list[Array]]:
        """The function that runs on one device's shards, under the call's options."""
        raise NotImplementedError

    def _lower(self, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        run = self.implementation(ctx.avals_in, Site.of(ctx), **params)
        # Varying axes have been checked by now; without them, loop carries need no casts.
        avals = [aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in]
        mesh = mesh_of(avals)
        if mesh.explicit_axes:
            run = jax.shard_map(
                run,
                mesh=mesh,
                in_specs=tuple(PartitionSpec(*spec_of(aval)) for aval in avals),
                out_specs=[PartitionSpec(*spec_of(aval)) for aval in ctx.avals_out],
                axis_names=set(mesh.explicit_axes),
                check_vma=False,
            )
        x64 = x64_if_needed(*(aval.dtype for aval in (*avals, *ctx.avals_out)))
        # The leak checker would collect garbage after each of a kernel's many small traces.
        with x64, jax.check_tracer_leaks(False), current_options(params["options"]):
            return mlir.lower_fun(run)(ctx.replace(avals_in=avals), *operands)

    def constant_jvp(self, primals: Sequence[Array], _: Any, **params: Any) -> Any:
        outs = self.bind(*primals, **params)
        return outs, list(map(no_tangent, outs))

    def constant_jet(self, primals: Sequence[Array], series: Series, **params: Any) -> Any:
        outs = self.bind(*primals, **params)
        return outs, [zero_terms(out, series) for out in outs]


class ComposedPrimitive(ShardwisePrimitive):
    """Hides `compose(*operands, **params)` from JAX's transformations, to give it its own rules."""

    def __init__(
        self,
        step: str,
        abstract_eval: Callable[..., list[ShapedArray]],
        compose: Callable[..., list[Array]],
    ) -> None:
        super().__init__(step, abstract_eval)
        self._compose = compose

    def implementation(
        self, avals: Sequence[Any], site: Site, *, options: Options, **params: Any
    ) -> Callable[..., list[Array]]:
        return functools.partial(self._compose, **params)


def _on_one_mesh(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
    mesh = mesh_of(avals)
    return [aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in avals]


class PlannedPrimitive(ShardwisePrimitive):
    """A primitive that asks the backends for a plan while JAX lowers it.

    `make_call(*operands, **params)` describes a call to them, and is often just a `Call`'s class.
    `inspect(producers, **params)` looks at the operands, and returns further parameters for it.
    """

    def __init__(
        self,
        step: str,
        abstract_eval: Callable[..., list[ShapedArray]],
        make_call: Callable[..., Call],
        inspect: Callable[..., dict[str, Any]] | None = None,
    ) -> None:
        self._make_call, self._inspect = make_call, inspect
        super().__init__(step, abstract_eval)

    def _register_lowering(self) -> None:
        """JAX hides the operands' producers from a rule whose result it caches.

        So one rule inspects them, and then binds a twin of the primitive, whose rule is cached.
        """
        if (inspect := self._inspect) is None:
            return super()._register_lowering()
        twin = core.Primitive(self.name)
        twin.multiple_results = True
        twin.def_abstract_eval(lambda *_, types, **__: types)
        mlir.register_lowering(twin, lambda *args, types, **params: self._lower(*args, **params))

        def lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
            found = inspect([Producer.of(ctx, x) for x in operands], **params)
            params |= {"types": tuple(ctx.avals_out), "inspected": tuple(found.items())}
            return mlir.lower_fun(functools.partial(twin.bind, **params))(ctx, *operands)

        register_uncached_lowering(self, lower)

    def implementation(
        self,
        avals: Sequence[Any],
        site: Site,
        *,
        options: Options,
        inspected: Sequence[tuple[str, Any]] = (),
        **params: Any,
    ) -> Callable[..., list[Array]]:
        """Chooses a plan, and returns the function that runs it on one device's shards."""

        def call_with(operands: Sequence[Any]) -> Call:
            call = self._make_call(*operands, **params, **dict(inspected))
            return dataclasses.replace(call, algorithm=options.algorithm, tile=options.tile)

        of_types = call_with(list(map(type_of_shard, avals)))
        plan = choose_plan(self.name, of_types, site, options)
        return lambda *arrays: plan.run(call_with(arrays))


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


def narrow_wanted(used: Sequence[bool], indices: range, params: dict[str, Any]) -> Narrowed:
    """For a primitive whose parameter `wanted` lists its results."""
    return Narrowed(indices, {"wanted": tuple(itertools.compress(params["wanted"], used))})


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
        if k in broadcasting:  # Copying a constant for a kernel would cost an extra launch.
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


def as_first_operand(primitive: core.Primitive) -> Callable[..., Any]:
    """The jet rule of a primitive whose one result equals its first operand."""
    return lambda primals, series, **params: (primitive.bind(*primals, **params), series[0])


def linear_jet(
    primitive: core.Primitive, linear: int, primals: Sequence[Array], series: Series, **params: Any
) -> tuple[list[Array], Series]:
    """For a primitive with a list of one result, which is linear in its first `linear` operands."""
    orders = zip(*series[:linear], strict=True)
    terms = [primitive.bind(*order, *primals[linear:], **params)[0] for order in orders]
    return primitive.bind(*primals, **params), [terms]
