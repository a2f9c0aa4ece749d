"""Finds out whether a scan's function can be read as a program on scalars, for the backends."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core.alignment import align_argument
from jaxcompact._core.types import sharded_alike, spec_of, under_jit, varying_axes
from jaxcompact._operators.directions import Combine, Leaves
from jaxcompact._operators.operator import NamedScan, Operator
from jaxcompact._operators.reader import named_operator, read_operator, recognised, trace_combine
from jaxcompact._scans.tangents import has_scalar_slopes


class ArrayOperator(NamedTuple):
    """A function that can only be called on arrays.

    It may close over anything, so it is called at once, and is never a static argument of jit.
    """

    combine: Combine
    why_not_scalar: str
    # Whether the function has a custom derivative rule. Such a rule may depend on how the elements
    # are grouped, so the scan then takes its derivative from `lax.associative_scan`.
    has_own_derivative: bool = False


class ScalarOperator(NamedTuple):
    """A function of scalars. The values it closes over become extra leaves of one position."""

    operator: Operator
    constants: list[Array]
    has_own_derivative: bool = False

    @property
    def is_plain(self) -> bool:
        return not self.constants and not self.has_own_derivative

    def keeps_its_derivative(self, sharded: bool) -> bool:
        """Whether a scan of the scalar steps can honour the function's custom derivative."""
        if not self.has_own_derivative:
            return True
        # A custom derivative needs an unsharded axis and one slope per leaf. It also rules out half
        # floats, since tangents are computed from the results and would compound their rounding.
        return not (sharded or self.operator.has_half_floats) and has_scalar_slopes(self.operator)


def read_function(
    function: Combine | NamedScan, leaves: Leaves, inits: Leaves, axis: int
) -> ScalarOperator | ArrayOperator:
    if isinstance(function, NamedScan):
        return ScalarOperator(named_operator(function, leaves[0].dtype), [])
    # Trace with two positions, so that only a constant can have length 1 along the axis.
    traced = trace_combine(function, leaves, 2, axis)
    # Inline closed-over JAX scalars as constants only under jit. An eager call would recompile for
    # each new value.
    reading = read_operator(traced, axis, inlines_arrays=under_jit())
    if isinstance(reading, str):
        return ArrayOperator(function, reading)
    if others := reading.own_derivatives - {"custom_jvp_call"}:
        return ArrayOperator(function, f"its {min(others)} has a derivative of its own", True)
    constants = [_as_leaf(value, shape) for value, shape in reading.constants]
    sharded = [aval for aval in map(jax.typeof, constants) if any(spec_of(aval))]
    everywhere = varying_axes(*leaves, *inits, *constants)
    are_alike = sharded_alike([*traced.in_avals[-len(leaves) :], *sharded])
    if any(varying_axes(x) != everywhere for x in leaves) or not are_alike:
        return ArrayOperator(function, "its leaves differ in sharding")
    if reading.own_derivatives:
        return ScalarOperator(reading.operator, constants, has_own_derivative=True)
    return ScalarOperator(recognised(reading.operator), constants)


def _as_leaf(value: Any, shape: tuple[int, ...]) -> Array:
    # Move a NumPy value by device_put, since jax.transfer_guard may forbid an implicit transfer.
    array = align_argument(value) if isinstance(value, Array) else jax.device_put(value)
    return jnp.reshape(array, shape)
