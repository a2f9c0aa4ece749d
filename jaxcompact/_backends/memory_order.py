"""Scans a transposed array as it lies in memory.

Under vmap, JAX's elementwise operations move the batch axis to the front. XLA would have to store
that transpose for a loop or a kernel. Transposing it back costs nothing, as the two cancel.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxcompact._backends.calls import BlockScan
from jaxcompact._backends.interface import Plan, Refusal
from jaxcompact._core.jax_compat import ShapedArray


def in_memory_order(
    plan_scan: Callable[[BlockScan], Plan[Any] | Refusal], call: BlockScan
) -> Plan[BlockScan] | Refusal:
    if (order := call.memory_order) is None:
        return plan_scan(call)
    plan = plan_scan(_transposed(call, order))
    if isinstance(plan, Refusal):
        return plan

    def run(call: BlockScan) -> list[Array]:
        return [y.transpose(np.argsort(order)) for y in plan.run(_transposed(call, order))]

    return Plan(run, plan.form, plan.misses)


def _transposed(call: BlockScan, order: tuple[int, ...]) -> BlockScan:
    def transpose(x: Any) -> Any:
        is_type = isinstance(x, ShapedArray)
        return ShapedArray([x.shape[k] for k in order], x.dtype) if is_type else x.transpose(order)

    return dataclasses.replace(
        call,
        leaves=list(map(transpose, call.leaves)),
        inits=list(map(transpose, call.inits)),
        direction=call.direction._replace(axis=order.index(call.direction.axis)),
        memory_order=None,
    )
