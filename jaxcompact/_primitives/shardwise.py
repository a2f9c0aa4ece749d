"""The base of the primitives that run on each device's shards, and never communicate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import ManualAxisType, PartitionSpec

from jaxcompact._core.jax_compat import ShapedArray, ad, core, mlir, xla
from jaxcompact._core.types import mesh_of, spec_of, vary_alike, x64_if_needed
from jaxcompact._dispatch.choice import Site
from jaxcompact._dispatch.options import Options, current_options
from jaxcompact._primitives.tangents import no_tangent


class ShardwisePrimitive(core.Primitive):
    """Its results have no derivative, unless a rule is registered for it."""

    multiple_results = True

    def __init__(self, step: str, abstract_eval: Callable[..., list[ShapedArray]]) -> None:
        super().__init__(f"jaxcompact_{step}")
        # jit(bind) would recurse under disable_jit.
        self.def_impl(functools.partial(xla.apply_primitive, self))
        self.def_abstract_eval(lambda *avals, **kw: abstract_eval(*_on_one_mesh(avals), **kw))
        ad.primitive_jvps[self] = self._constant_jvp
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
        """The function that runs on one device's shards."""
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
        with x64, jax.check_tracer_leaks(False):
            return mlir.lower_fun(run)(ctx.replace(avals_in=avals), *operands)

    def _constant_jvp(self, primals: Sequence[Array], _: Any, **params: Any) -> Any:
        outs = self.bind(*primals, **params)
        return outs, list(map(no_tangent, outs))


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
        def run(*arrays: Array) -> list[Array]:
            with current_options(options):
                return self._compose(*arrays, **params)

        return run


def _on_one_mesh(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
    mesh = mesh_of(avals)
    return [aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in avals]
