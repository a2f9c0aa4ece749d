"""The base of the primitives that ask a backend for a plan while JAX lowers them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxcompact._backends.calls import Call
from jaxcompact._backends.interface import Plan
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.types import type_of_shard
from jaxcompact._dispatch.choice import Site, choose_plan
from jaxcompact._dispatch.options import Options
from jaxcompact._primitives.shardwise import ShardwisePrimitive


class PlannedPrimitive(ShardwisePrimitive):
    """A primitive whose call is described to the backends by `make_call(*operands, **params)`.

    If no tuned backend has a plan, the optional `decompose(call, options)` uses other primitives.
    """

    def __init__(
        self,
        step: str,
        abstract_eval: Callable[..., list[ShapedArray]],
        make_call: Callable[..., Call],
        decompose: Callable[..., list[Array]] | None = None,
    ) -> None:
        super().__init__(step, abstract_eval)
        self._make_call, self._decompose = make_call, decompose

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
