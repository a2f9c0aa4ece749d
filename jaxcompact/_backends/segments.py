"""The form in which the CPU's loops and its vector kernels take a reduction of segments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.calls import SegmentReduce
from jaxcompact._backends.interface import NextIsBest, Refusal
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.precision import half_float_widening, why_it_may_stall


class Segments(NamedTuple):
    """A batch of matrices, whose rows are reduced segment by segment. Half floats are widened."""

    leaves: Sequence[Array]  # (batch, rows, columns)
    inits: Sequence[Array]  # (batch, 1 or segments, columns)
    offsets: Array  # (batch, segments + 1); they are valid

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
    """For planning, when the call holds types in place of arrays."""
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
    offsets = _made_valid(offsets.reshape(-1, offsets.shape[-1]), call.length)
    offsets = jnp.repeat(offsets, batch // len(offsets), axis=0)
    return Segments(list(map(as_matrices, leaves)), list(map(as_matrices, inits)), offsets)


def _made_valid(offsets: Array, length: int) -> Array:
    """Good offsets skip the loop, which would be slow wherever XLA interprets it."""

    def mend(offsets: Array) -> Array:  # lax.scan compiles much sooner than lax.cummax.
        raise_to = lambda highest, offset: (lax.max(highest, jnp.minimum(offset, length)),) * 2
        return lax.scan(raise_to, jnp.zeros_like(offsets[:, 0]), offsets.T)[1].T

    is_outside = (offsets[:, 0] < 0) | (offsets[:, -1] > length)
    are_bad = jnp.any(is_outside) | jnp.any(offsets[:, 1:] < offsets[:, :-1])
    return lax.cond(are_bad, mend, lambda offsets: offsets, offsets)
