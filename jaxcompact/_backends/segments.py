"""The form in which the CPU's loops and its vector kernels take a reduction of segments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core.plans import NextIsBest, Refusal
from jaxcompact._grouping.segments import SegmentReduce
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import half_float_widening, why_it_may_stall


class Segments(NamedTuple):
    """A batch of matrices, whose rows are reduced segment by segment. Half floats are widened."""

    leaves: Sequence[Array]  # (batch, rows, columns)
    inits: Sequence[Array]  # (batch, 1 or segments, columns)
    offsets: Array  # (batch, segments + 1); already ascending and in bounds

    @property
    def per_matrix(self) -> int:
        return self.offsets.shape[1] - 1


def widened_operator(call: SegmentReduce) -> Operator:
    return call.operator.widened(half_float_widening(call.operator))


def check_dtypes_suit_a_loop(call: SegmentReduce) -> Refusal | None:
    """XLA packs dtypes of under 8 bits, and a sum that can't be widened may stall in a loop."""
    operator = widened_operator(call)
    is_packed = any(jax.dtypes.itemsize_bits(d) < 8 for d in operator.dtypes if d.kind != "b")
    if is_packed or operator.has_half_floats or why_it_may_stall(operator):
        return NextIsBest("a serial loop doesn't suit the operator's dtypes")
    return None


def types_of_segments(call: SegmentReduce) -> Segments:
    """The shapes and dtypes of a call's `Segments`, for planning, when it has no arrays yet."""
    with jax.enable_x64(True):
        convert = functools.partial(_as_segments, call)
        return jax.eval_shape(convert, call.leaves, call.inits, call.offsets)


def run_on_segments(reduce: Callable[[Segments], list[Array]], call: SegmentReduce) -> list[Array]:
    shape = list(call.leaves[0].shape)
    shape[call.axis] = call.offsets.shape[-1] - 1
    with jax.enable_x64(True):
        results = reduce(_as_segments(call, call.leaves, call.inits, call.offsets))
    return [y.reshape(shape).astype(x.dtype) for x, y in zip(call.leaves, results, strict=True)]


def _as_segments(
    call: SegmentReduce, leaves: Sequence[Array], inits: Sequence[Array], offsets: Array
) -> Segments:
    batch, widen = math.prod(leaves[0].shape[: call.axis]), half_float_widening(call.operator)
    as_matrices = lambda x: x.reshape(batch, x.shape[call.axis], -1).astype(widen(x.dtype))
    offsets = offsets.reshape(-1, offsets.shape[-1])
    offsets = jnp.repeat(offsets, batch // len(offsets), axis=0)
    return Segments(list(map(as_matrices, leaves)), list(map(as_matrices, inits)), offsets)
