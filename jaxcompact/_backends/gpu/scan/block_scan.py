"""Launches a scan's passes. `kernels.py` has the kernels, and `block/steps.py` their steps."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxcompact._backends.calls import BlockScan
from jaxcompact._backends.gpu.block.launch import launch
from jaxcompact._backends.gpu.block.lookback import Trees
from jaxcompact._backends.gpu.block.steps import Block
from jaxcompact._backends.gpu.hardware import registers_for
from jaxcompact._backends.gpu.scan.kernels import Shared, run_kernel, shared_arrays
from jaxcompact._backends.gpu.scan.slices import Scan, ScanBuffers
from jaxcompact._backends.gpu.scan_plans import ScanPlan
from jaxcompact._backends.gpu.thread.operators import in_registers
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._operators.program import at_least_float32


def block_scan(plan: ScanPlan, call: BlockScan) -> list[Array]:
    scan = Scan(plan, in_registers(call.operator), call.shape, *call.direction)
    dtypes = call.operator.dtypes
    kept = [k in call.kept for k, d in enumerate(dtypes) for _ in range(2 if d.kind == "c" else 1)]
    parts = iter(_scan(scan, _real_parts(call.leaves), _real_parts(call.inits), kept))
    return [
        lax.complex(next(parts), next(parts)) if dtypes[k].kind == "c" else next(parts)
        for k in call.kept
    ]


def _real_parts(arrays: Sequence[Array]) -> list[Array]:
    """Splits complex arrays into real and imaginary parts: Mosaic GPU has no complex buffers."""
    return [part for x in arrays for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]


def _scan(
    scan: Scan, leaves: Sequence[Array], inits: Sequence[Array], kept: Sequence[bool]
) -> list[Array]:
    carries: list[Array] = []
    if totals_plan := scan.plan.totals_plan:
        every_leaf = [True for _ in leaves]
        totals = _run_pass(scan, leaves, inits, [], every_leaf, only_totals=True)
        # The totals are stored in the scan's own order, and already include any init.
        carries = _scan(
            Scan(totals_plan, scan.combine, totals_plan.shape, 1), totals, [], every_leaf
        )
    return _run_pass(scan, leaves, inits, carries, kept, only_totals=False)


def _run_pass(
    scan: Scan,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    carries: Sequence[Array],
    kept: Sequence[bool],
    only_totals: bool,
) -> list[Array]:
    plan = scan.plan

    def body(
        block: Block, inputs: Sequence[list[Pointer]], outputs: list[Any], **shared: Pointer
    ) -> None:
        leaves, inits, carries = inputs
        outs, totals = ([], outputs) if only_totals else (outputs, [])
        buffers = ScanBuffers(leaves, inits, carries, outs, totals)
        scratch = shared.pop("scratch", None)
        run_kernel(
            block, scan, buffers, Shared(list(shared.values()), scratch) if scratch else None
        )

    def result_type(leaf: Array) -> jax.ShapeDtypeStruct:
        if only_totals:
            return jax.ShapeDtypeStruct(plan.totals_shape, at_least_float32(leaf.dtype))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    words = sum(registers_for(x.dtype) for x in leaves)
    results = launch(
        body,
        (list(leaves), list(inits), list(carries)),
        [result_type(x) if is_kept else None for x, is_kept in zip(leaves, kept, strict=True)],
        name="block_scan_totals" if only_totals else "block_scan",
        blocks=plan.blocks,
        threads=plan.threads,
        shared=shared_arrays(plan, leaves),
        trees=Trees(*plan.totals_shape, words, *plan.looks_back) if plan.looks_back else None,
    )
    return list(itertools.compress(results, kept))
