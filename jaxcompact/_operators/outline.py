"""An operator on arrays, such as a matrix product, as a list of steps.

Such an outline shows which leaves read which, and whether wider floats are safe, by the same rules
as for an operator on scalars. Its steps keep the shapes that they were traced with.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.jax_compat import WIDE_LOOPS, called_jaxpr, core, jaxpr_of
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.program import Step
from jaxcompact._operators.reader import CALLS

# Placeholder primitives for an outline's steps, which are never bound. The first stands for a
# closed-over array, the second for a literal array or a value whose dtype is not a NumPy dtype.
_CLOSED_OVER, _OPAQUE = core.Primitive("closed_over"), core.Primitive("opaque")
_SMALL_SIDE = 16  # Up to this side length, `_sum_of_products` beats XLA's library call for a dot.
_LIBRARY_SUM = 4096  # From this many terms on, XLA:CPU computes a sum by a library call.


def count_closed_over(jaxpr: core.Jaxpr) -> int:
    return len(jaxpr.invars) - 2 * len(jaxpr.outvars)


@functools.lru_cache(maxsize=256)
def outline_of(jaxpr: Any, inlined: tuple[str, ...] = CALLS) -> Operator:
    """Outlines a jaxpr whose arguments are its closed-over values, left leaves and right leaves."""
    count = count_closed_over(jaxpr)
    arguments = tuple(var.aval.dtype for var in jaxpr.invars[count:])
    steps: list[Step] = []

    def add(var: Any, primitive: Any, inputs: Sequence[int] = (), /, **params: Any) -> int:
        if isinstance(var.aval.dtype, np.dtype):
            steps.append(Step(var.aval.dtype, primitive, tuple(inputs), tuple(params.items())))
        else:
            steps.append(Step(np.dtype(np.uint32), _OPAQUE, tuple(inputs)))
        return len(arguments) + len(steps) - 1

    def add_literal(literal: Any) -> int:
        if literal.aval.shape:
            return add(literal, _OPAQUE)
        dtype = literal.aval.dtype
        steps.append(Step(dtype, constant=np.asarray(literal.val, dtype).tobytes()))
        return len(arguments) + len(steps) - 1

    def inline(jaxpr: core.Jaxpr, inputs: Sequence[int]) -> list[int]:
        numbers = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        number_of = lambda var: add_literal(var) if isinstance(var, core.Literal) else numbers[var]
        for eqn in jaxpr.eqns:
            operands = list(map(number_of, eqn.invars))
            called = called_jaxpr(eqn)
            if eqn.primitive.name in inlined and not called.consts:
                results = inline(jaxpr_of(called), operands)
            else:
                results = []
                for k, var in enumerate(eqn.outvars):
                    which = {"result": k} if eqn.primitive.multiple_results else {}
                    results.append(add(var, eqn.primitive, operands, **eqn.params, **which))
            numbers.update(zip(eqn.outvars, results, strict=True))
        return list(map(number_of, jaxpr.outvars))

    closed_over = [add(var, _CLOSED_OVER, place=k) for k, var in enumerate(jaxpr.invars[:count])]
    results = inline(jaxpr, [*closed_over, *range(len(arguments))])
    return Operator(arguments, tuple(steps), tuple(results))


def evaluate_outline(
    outline: Operator, closed_over: Sequence[Array], *arguments: Array
) -> list[Array]:
    """Runs the outline in its steps' dtypes. `precision` must have allowed it to be widened."""

    def run(step: Step, inputs: list[Any]) -> Any:
        params = dict(step.params)
        if step.primitive is None:
            return step.value
        if step.primitive is _CLOSED_OVER:
            inputs = [closed_over[params["place"]]]
        if step.name in ("closed_over", "convert_element_type"):
            return jnp.asarray(inputs[0]).astype(step.dtype)
        if step.name == "dot_general":
            a, b = (jnp.asarray(x, step.dtype) for x in inputs)
            if _is_small_product(a, b, params["dimension_numbers"]):
                return _sum_of_products(a, b, params["dimension_numbers"])
        params |= dict.fromkeys(params.keys() & {"dtype", "preferred_element_type"}, step.dtype)
        return step.primitive.bind(*inputs, **params)

    return outline.evaluate(arguments, run)


def _is_small_product(a: Array, b: Array, dimensions: Any) -> bool:
    (summed, _), (batch, _) = dimensions
    if len(summed) != 1 or not 0 < (terms := a.shape[summed[0]]) <= _SMALL_SIDE:
        return False
    return max(a.size, b.size) <= _SMALL_SIDE * terms * math.prod(a.shape[k] for k in batch)


def dot_factors(xp: Any, a: Any, b: Any, dimensions: Any) -> tuple[Any, Any]:
    """A `dot_general`'s operands, broadcastable to (*summed axes, *batch axes, *a's, *b's axes)."""
    (a_summed, b_summed), (a_batch, b_batch) = dimensions
    shared = len(a_summed) + len(a_batch)
    a = xp.moveaxis(a, (*a_summed, *a_batch), range(shared))
    b = xp.moveaxis(b, (*b_summed, *b_batch), range(shared))
    a_room, b_room = range(a.ndim, a.ndim + b.ndim - shared), range(shared, a.ndim)
    return xp.expand_dims(a, tuple(a_room)), xp.expand_dims(b, tuple(b_room))


def _sum_of_products(a: Array, b: Array, dimensions: Any) -> Array:
    """lax.dot_general as a fusion. XLA:CPU interprets any loop that calls a library."""
    a, b = dot_factors(jnp, a, b, dimensions)
    # Use one reduction if possible. Add term by term if XLA would call a library for this sum,
    # or before JAX 0.12.2 (not WIDE_LOOPS): 0.10.2 crashes if vmap gives the products seven axes.
    if WIDE_LOOPS and math.prod(jnp.broadcast_shapes(a.shape, b.shape)) < _LIBRARY_SUM:
        return (a * b).sum(0, a.dtype)
    return functools.reduce(jnp.add, (a[term] * b[term] for term in range(len(a))))
