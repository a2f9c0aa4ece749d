"""The base of the primitives that ask a backend for a plan while JAX lowers them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxcompact._backends.calls import Call
from jaxcompact._backends.interface import Plan
from jaxcompact._core.jax_compat import ShapedArray, core, mlir, register_uncached_lowering
from jaxcompact._core.producers import Producer
from jaxcompact._core.types import type_of_shard
from jaxcompact._dispatch.choice import Site, choose_plan
from jaxcompact._dispatch.options import Options
from jaxcompact._primitives.shardwise import ShardwisePrimitive


class PlannedPrimitive(ShardwisePrimitive):
    """A primitive whose call is described to the backends by `make_call(*operands, **params)`.

    If no tuned backend has a plan, the optional `decompose(call, options)` uses other primitives.
    `inspect(producers, **params)` looks at the operands, and returns further fields of the call.
    """

    def __init__(
        self,
        step: str,
        abstract_eval: Callable[..., list[ShapedArray]],
        make_call: Callable[..., Call],
        decompose: Callable[..., list[Array]] | None = None,
        inspect: Callable[..., dict[str, Any]] | None = None,
    ) -> None:
        self._make_call, self._decompose, self._inspect = make_call, decompose, inspect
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
            call = self._make_call(*operands, **params)
            return dataclasses.replace(
                call, algorithm=options.algorithm, tile=options.tile, **dict(inspected)
            )

        decomposition = None
        if self._decompose:
            decomposition = Plan(functools.partial(self._decompose, options=options), "block scans")
        of_types = call_with(list(map(type_of_shard, avals)))
        plan = choose_plan(self.name, of_types, site, options, decomposition)
        return lambda *arrays: plan.run(call_with(arrays))
