"""Launches a scan's passes. `kernels.py` has the kernels, built on `block/collectives.py`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.launch import launch
from jaxcompact._backends.gpu.block.lookback import Trees
from jaxcompact._backends.gpu.scan.kernels import KERNELS, shared_arrays
from jaxcompact._backends.gpu.scan.runs import scanner_for
from jaxcompact._backends.gpu.scan.slices import Scan, ScanBuffers
from jaxcompact._backends.gpu.scan_plans import ScanPlan
from jaxcompact._backends.gpu.tuning import registers_for
from jaxcompact._core.types import at_least_float32
from jaxcompact._operators.wide_range import from_real_parts, real_parts
from jaxcompact._scans.description import BlockScan


def block_scan(plan: ScanPlan, call: BlockScan) -> list[Array]:
    """Complex arrays are split into real and imaginary parts: Mosaic GPU has no complex buffers."""
    operator, dtypes = call.operator, call.operator.dtypes
    scan = Scan(plan, scanner_for(operator), call.shape, *call.direction)
    kept = [k in call.kept for k, d in enumerate(dtypes) for _ in range(2 if d.kind == "c" else 1)]
    parts = _scan(scan, real_parts(call.leaves), real_parts(call.inits), kept)
    return from_real_parts(parts, [dtypes[k] for k in call.kept])


def _scan(
    scan: Scan, leaves: Sequence[Array], inits: Sequence[Array], kept: Sequence[bool]
) -> list[Array]:
    carries: list[Array] = []
    if totals_plan := scan.plan.totals_plan:
        totals = _run_pass(scan, leaves, inits, [], kept=None)
        # The totals are in scan order and include any init, so scan them forwards with no init.
        of_totals = Scan(totals_plan, scan.scanner.of_totals, totals_plan.shape, 1)
        carries = _scan(of_totals, totals, [], [True for _ in totals])
    return _run_pass(scan, leaves, inits, carries, kept)


def _run_pass(
    scan: Scan,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    carries: Sequence[Array],
    kept: Sequence[bool] | None,
) -> list[Array]:
    """Launches one kernel. Returns the `kept` leaves' results, or the tiles' totals if None."""
    plan = scan.plan

    def body(block: Block, inputs: Any, outputs: list[Any], **shared: Any) -> None:
        outs, totals = ([], outputs) if kept is None else (outputs, [])
        KERNELS[plan.kernel](block, scan, ScanBuffers._make([*inputs, outs, totals]), **shared)

    dtypes = [*scan.scanner.added_dtypes, *(x.dtype for x in leaves)]
    typed = jax.ShapeDtypeStruct
    types: list[Any] = [typed(plan.totals_shape, at_least_float32(d)) for d in dtypes]
    if kept is not None:
        types = [typed(x.shape, x.dtype) if k else None for x, k in zip(leaves, kept, strict=True)]
    limbs = sum(map(registers_for, dtypes))
    results = launch(
        body,
        (list(leaves), list(inits), list(carries)),
        types,
        name="block_scan_totals" if kept is None else "block_scan",
        blocks=plan.blocks,
        threads=plan.threads,
        shared=shared_arrays(plan, scan.scanner.added_dtypes, [x.dtype for x in leaves]),
        trees=Trees(*plan.totals_shape, limbs, *plan.looks_back) if plan.looks_back else None,
    )
    return jax.tree.leaves(results)
