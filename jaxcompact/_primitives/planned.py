"""The base of the primitives that ask a backend for a plan while JAX lowers them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import ManualAxisType, PartitionSpec

from jaxcompact._backends.calls import Call
from jaxcompact._backends.interface import Plan
from jaxcompact._core.jax_compat import ShapedArray, ad, core, mlir, xla
from jaxcompact._core.types import mesh_of, spec_of, type_of_shard, vary_alike
from jaxcompact._dispatch.choice import Site, choose_plan
from jaxcompact._dispatch.options import Options, current_options
from jaxcompact._primitives.tangents import no_tangent


class PlannedPrimitive(core.Primitive):
    """A primitive whose call is described to the backends by `make_call(*operands, **params)`.

    If no tuned backend has a plan, the optional `decompose(call, options)` uses other primitives.
    """

    multiple_results = True

    def __init__(
        self,
        step: str,
        abstract_eval: Callable[..., list[ShapedArray]],
        make_call: Callable[..., Call],
        decompose: Callable[..., list[Array]] | None = None,
    ) -> None:
        super().__init__(f"jaxcompact_{step}")
        self._make_call, self._decompose = make_call, decompose
        # jit(bind) would recurse under disable_jit.
        self.def_impl(functools.partial(xla.apply_primitive, self))
        self.def_abstract_eval(lambda *avals, **kw: abstract_eval(*_on_one_mesh(avals), **kw))
        ad.primitive_jvps[self] = self._constant_jvp
        # One rule for all platforms. With one each, an export for CPU and CUDA has two identical
        # branches, which jaxlib 0.11.2 aborts on.
        mlir.register_lowering(self, self._lower)

    def apply(self, *operands: Array, **params: Any) -> list[Array]:
        """`bind`, under the current options unless `params` has others."""
        return self.bind(*vary_alike(*operands), **{"options": current_options.value, **params})

    def implementation(
        self, avals: Sequence[Any], site: Site, *, options: Options, **params: Any
    ) -> Callable[..., list[Array]]:
        """Chooses a plan, and returns the function that runs it on one device's shards."""

        def call_with(operands: Sequence[Any]) -> Call:
            call = self._make_call(*operands, **params)
            return dataclasses.replace(call, algorithm=options.algorithm, tile=options.tile)

        decomposition = None
        if self._decompose:
            decomposition = Plan(functools.partial(self._decompose, options=options), "block scans")
        of_types = call_with(list(map(type_of_shard, avals)))
        plan = choose_plan(self.name, of_types, site, options, decomposition)
        return lambda *arrays: plan.run(call_with(arrays))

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
        # Lowering may come after the exit from the x64 context that the call was traced in.
        dtypes = [aval.dtype for aval in (*avals, *ctx.avals_out)]
        needs_x64 = any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes)
        x64 = jax.enable_x64(True) if needs_x64 else contextlib.nullcontext()
        # The leak checker would collect garbage after each of a kernel's many small traces.
        with x64, jax.check_tracer_leaks(False):
            return mlir.lower_fun(run)(ctx.replace(avals_in=avals), *operands)

    def _constant_jvp(self, primals: Sequence[Array], _: Any, **params: Any) -> Any:
        outs = self.bind(*primals, **params)
        return outs, list(map(no_tangent, outs))


def _on_one_mesh(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
    mesh = mesh_of(avals)
    return [aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in avals]
