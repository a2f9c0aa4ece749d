"""A scan's backward pass as one loop, each iteration of which takes a position of every slice."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.cpu.loops import count_up, counter_for
from jaxcompact._core.jax_compat import WIDE_LOOPS
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._operators.precision import LONGEST_SINGLE_PRECISION_LOOP
from jaxcompact._scans.backward_pass import BackwardPass, BackwardStep

# The loop beats the scans in reverse from these sizes on, at which XLA vectorises an iteration.
_LEAST_ADJACENT_SLICES, _LEAST_LENGTH = 64, 4
# An older XLA interprets the loop, and an iteration must do more work to hide the cost of that.
_LEAST_SLICES = 256 if WIDE_LOOPS else 1024

_State = tuple[list[Array], list[Array]]  # the adjoints, and the gradients so far


def plan_backward_pass(call: BackwardPass) -> Plan[BackwardPass] | Refusal:
    scan = call.scan
    adjacent = math.prod(scan.shape[scan.direction.axis + 1 :])
    if adjacent < _LEAST_ADJACENT_SLICES or math.prod(scan.shape) < _LEAST_SLICES * call.length:
        return NextIsBest("a loop would take too few slices at once")
    if not _LEAST_LENGTH <= call.length <= LONGEST_SINGLE_PRECISION_LOOP:
        return NextIsBest("a loop must fill its results first, and would stall on a long axis")
    if call.sums_a_gradient:
        return NextIsBest("XLA sums a shared leaf's gradient as it computes that, and stores none")
    if any(_is_slow(dtype) for dtype in scan.operator.dtypes) or not (step := call.step):
        return NextIsBest("XLA's loop doesn't suit the operator's dtypes")
    return Plan(functools.partial(_run_loop, step), "loop")


def _is_slow(dtype: np.dtype) -> bool:
    """XLA doesn't vectorise complex numbers, and it packs dtypes of under 8 bits."""
    return dtype.kind == "c" or (dtype.kind != "b" and jax.dtypes.itemsize_bits(dtype) < 8)


def _run_loop(step: BackwardStep, call: BackwardPass) -> list[Array]:
    (axis, reverse, _), shape = call.scan.direction, call.scan.shape
    arrays, dtypes = call.arguments(step), step.operator.dtypes
    position = lambda number: number if reverse else call.length - 1 - number
    read = lambda x, number: lax.dynamic_index_in_dim(x, position(number), axis)

    def advance(number: Array, state: _State) -> _State:
        adjoints, outs = state
        earlier = (read(x, number + 1) for x in arrays[: step.first_element])
        elements = (read(x, number) for x in arrays[step.first_element :])
        adjoints, gradients = step.run(adjoints, [*earlier, *elements])
        write = lambda out, x: lax.dynamic_update_index_in_dim(out, x, position(number), axis)
        return adjoints, list(map(write, outs, gradients))

    one_position = *shape[:axis], 1, *shape[axis + 1 :]
    adjoints = [jnp.broadcast_to(x, one_position) for x in call.last_adjoints(step)]
    outs = [jnp.zeros(shape, dtypes[k]) for k in step.gradients]
    state = count_up(call.length - 1, counter_for(*shape), advance, (adjoints, outs))
    return call.finish(step, *state)
