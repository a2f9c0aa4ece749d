"""Plans a scan of contiguous rows inside vectors, which reads memory once and transposes nothing.

That groups the operator's arguments in a tree, so it is only for operators that never round.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.simd.catalogue import RowScan, is_float_extreme
from jaxcompact._backends.simd.launch import Launch, nbytes, task_units
from jaxcompact._backends.simd.records import RowBuffers, RowGrid
from jaxcompact._backends.simd.support import STEPS, check_stack
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.plans import Plan
from jaxcompact._core.types import ceil_div, round_up
from jaxcompact._operators.program import CHEAP
from jaxcompact._scans.description import BlockScan

_MOST_LANES = 64  # AVX-512's, for bytes


def plan_row_scan(call: BlockScan, tuning: SimdTuning) -> Plan[BlockScan] | None:
    """None if the kernel that gives each lane a slice should serve the call."""
    operator, length = call.operator, call.shape[call.direction.axis]
    is_exact = not any(step.rounds for step in operator.steps) and operator.names <= CHEAP
    # The other kernel widens narrow floats first.
    is_real = all(dtype in STEPS and dtype.kind != "c" for dtype in operator.dtypes_used)
    is_contiguous = math.prod(call.shape[call.direction.axis :]) == length
    if not (call.is_scalar and is_exact and is_real and is_contiguous):
        return None
    if any(x.shape != call.shape for x in call.leaves):
        return None
    # A maximum of floats takes many instructions, unless the kernel can compare them as integers.
    is_slow = not is_float_extreme(operator) and any(
        step.name in ("max", "min", "clamp") and step.dtype.kind == "f" for step in operator.steps
    )
    if is_slow or len(operator.steps) > tuning.most_steps_in_vectors:
        return None
    lanes = _MOST_LANES // max(dtype.itemsize for dtype in operator.dtypes)
    if length < tuning.least_vector_row or check_stack(operator, lanes, len(call.leaves)):
        return None
    return Plan(functools.partial(_scan_rows, tuning), "kernel, inside vectors")


def _scan_rows(tuning: SimdTuning, call: BlockScan) -> list[Array]:
    axis, reverse, exclusive = call.direction
    kernel = RowScan(call.operator, call.kept, bool(reverse), bool(exclusive))
    launch = Launch(tuning)
    length, rows = call.shape[axis], math.prod(call.shape[:axis])
    results = {k: launch.result(call.shape, call.leaves[k].dtype) for k in call.kept}
    leaves = list(map(launch.operand, call.leaves))
    cost = launch.traffic + rows * tuning.row_cost_bytes
    # Without inits, the kernel loads a leaf's first elements in their place, and ignores them.
    one_each = (*call.shape[:axis], 1, *call.shape[axis + 1 :])
    inits = [launch.operand(jnp.broadcast_to(x, one_each)) for x in call.inits] or leaves

    piece, slots = length, 0
    if cost >= tuning.least_shared_bytes and rows < tuning.many_rows:
        position_bytes = sum(map(nbytes, call.leaves)) // (rows * length)
        piece = round_up(ceil_div(tuning.scanned_piece_bytes, position_bytes), _MOST_LANES)
    if (pieces := ceil_div(length, piece)) > 1:
        slots = launch.result_in_place_of(jnp.zeros(rows * pieces * kernel.slot_bytes, np.uint8))
    buffers = [
        RowBuffers(*pair, results.get(k, 0))
        for k, pair in enumerate(zip(leaves, inits, strict=True))
    ]
    launch.add_part(kernel, RowGrid(length, piece, pieces, int(bool(call.inits)), slots), buffers)
    units_per_task = 1 if pieces > 1 else task_units(rows, 1, launch.traffic, tuning)
    return launch.run(rows * pieces, units_per_task)[: len(results)]
