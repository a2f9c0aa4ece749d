"""Runs a scan's backward pass as one serial pass of the scan kernel, with a slice in each lane."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.simd.launch import Launch
from jaxcompact._backends.simd.scans.block_scan import BlockScanKernel, ElementType, lanes_for
from jaxcompact._backends.simd.scans.layout import Cut, View, batch_lengths, run_pass
from jaxcompact._backends.simd.scans.staging import OUTER_AXES
from jaxcompact._backends.simd.support import TOO_SMALL, check_operator, why_unknown
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._operators import precision
from jaxcompact._operators.program import CHEAP
from jaxcompact._scans.backward_pass import BackwardPass, BackwardStep
from jaxcompact._scans.tangents import has_scalar_slopes


def plan_backward_pass(call: BackwardPass, tuning: SimdTuning) -> Plan[BackwardPass] | Refusal:
    scan, axis = call.scan, call.scan.direction.axis
    if math.prod(scan.shape) <= tuning.few_backward_elements:
        return TOO_SMALL
    batch = batch_lengths([x.shape for x in (*scan.leaves, *call.results)], axis)
    if max(batch, default=1) < lanes_for(1) or len(batch) > OUTER_AXES:
        return NextIsBest("no batch axis fills a vector, and only scans can be cut into chunks")
    if _xla_is_as_fast(call, batch, tuning):
        return NextIsBest("XLA is as fast on so cheap a derivative")
    if check_operator(scan.operator) or not (step := call.step):
        return NextIsBest("the kernels can't run the operator")
    kernel = _kernel_for(step, call)
    if why_unknown(kernel.operator) or kernel.check_stack():
        return NextIsBest("the kernels can't run the operator's derivative")
    return Plan(functools.partial(_run, step, kernel, tuning), "kernel")


def _xla_is_as_fast(call: BackwardPass, batch: Sequence[int], tuning: SimdTuning) -> bool:
    scan = call.scan
    if not (scan.operator.names <= CHEAP and has_scalar_slopes(scan.operator)):
        return False
    is_last = math.prod(scan.shape[scan.direction.axis + 1 :]) == 1
    is_side_by_side = not is_last and batch[-1] >= lanes_for(1)
    if "mul" in scan.operator.names:
        # XLA sums the gradient of a shared factor as it computes that, and stores none of it.
        is_short = call.length < tuning.least_backward_product
        return call.sums_a_gradient or is_short or not is_side_by_side
    return is_side_by_side and call.length < tuning.least_backward_length


def _kernel_for(step: BackwardStep, call: BackwardPass) -> BlockScanKernel:
    is_long = call.length > precision.LONGEST_SINGLE_PRECISION_LOOP
    return BlockScanKernel(
        precision.with_wide_carries(step.operator) if is_long else step.operator,
        arrays=tuple(map(ElementType, step.operator.dtypes)),
        carried=(*range(len(step.carried)), *step.gradients),
        stored=step.gradients,
        lanes=lanes_for(len(step.carried)),
        exclusive=False,
        applies_carry_last=False,
        fuses_products=not precision.why_not_widened(call.scan.operator),
        stores_ends=True,
    )


def _run(
    step: BackwardStep, kernel: BlockScanKernel, tuning: SimdTuning, call: BackwardPass
) -> list[Array]:
    """The pass covers all positions but the scan's first, and reads some arrays one earlier."""
    (axis, reverse, _), shape, launch = call.scan.direction, call.scan.shape, Launch(tuning)
    arrays, dtypes = call.arguments(step), step.operator.dtypes
    one_position, ones = (*shape[:axis], 1, *shape[axis + 1 :]), (1,) * len(shape)

    def view(buffer: int, shape: tuple[int, ...], leaf: int) -> View:
        is_element = leaf >= step.first_element
        return View(buffer, shape, dtypes[leaf].itemsize, skipped=int(is_element != reverse))

    with jax.enable_x64(True):
        views = [view(launch.operand(arrays[k]), arrays[k].shape, k) for k in kernel.loaded]
        views += [view(launch.result(shape, dtypes[k]), shape, k) for k in kernel.stored]
        for dtype in kernel.dtypes_of_ends:
            ends = launch.result(one_position, dtype)
            views.append(View(ends, one_position, dtype.itemsize, per_chunk=True))
        # The kernel wants a carry for each leaf that it computes. No step reads a gradient's.
        starts = [*call.last_adjoints(step), *(jnp.zeros(ones) for _ in step.gradients)]
        has_carry = jnp.full(ones, True)
        for x in *map(jnp.astype, starts, kernel.dtypes_of_ends), has_carry:
            views.append(View(launch.operand(x), x.shape, x.dtype.itemsize, per_chunk=True))
        uncut = Cut(call.length - 1, call.length - 1, 1)
        outputs = run_pass(launch, kernel, views, call.scan.direction.opposite, uncut)
        gradients, finals = outputs[: len(kernel.stored)], outputs[len(kernel.stored) :]
        adjoints = [finals[k].astype(dtypes[k]) for k in range(len(step.carried))]
    return call.finish(step, adjoints, gradients)
