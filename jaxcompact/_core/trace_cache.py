"""jit for a function that is new at each call, and may close over anything.

jax.jit caches by a function's identity, so it would compile such a function at every call. Here
the function is traced at every call, but compiled only if no equal jaxpr is in the cache.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Hashable
from typing import Any

import jax
import numpy as np

from jaxcompact._core import jax_compat
from jaxcompact._core.jax_compat import Tracer, core

# The size of the two LRU caches below. It is small, since each entry keeps its executables alive.
_REMEMBERED = 64
# The equation parameters that hold derivative rules. They are new functions in every trace and
# would never match, so `call_jitted` leaves them out of its key unless it may be differentiated.
_DERIVATIVE_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")


def call_jitted(fn: Callable[..., Any], *args: Any) -> Any:
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    given = jax.tree.leaves((args, traced.consts))
    differentiated = any(isinstance(x, Tracer) for x in given)
    jaxpr = jax_compat.without_constants(traced)
    description = _describe(jaxpr, ignored=() if differentiated else _DERIVATIVE_RULES)
    run = _jitted(_DescribedJaxpr((differentiated, description), jaxpr))
    with jax.transfer_guard("allow"):  # Allow moving closed-over arrays, as jit itself does.
        constants = list(map(_free_of_its_device, traced.consts))
        results = run(*constants, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def intern_jaxpr(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """An equal jaxpr from an earlier call, or else this one, for caches keyed by identity."""
    return _jaxpr_of(_DescribedJaxpr(_describe(jaxpr, ignored=()), jaxpr))


@dataclasses.dataclass(frozen=True)
class _DescribedJaxpr:
    description: Hashable
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=_REMEMBERED)
def _jitted(program: _DescribedJaxpr) -> Callable[..., Any]:
    return jax.jit(functools.partial(jax_compat.eval_jaxpr, program.jaxpr, []))


@functools.lru_cache(maxsize=_REMEMBERED)
def _jaxpr_of(program: _DescribedJaxpr) -> core.Jaxpr:
    return program.jaxpr


def _free_of_its_device(x: Any) -> Any:
    is_array = isinstance(x, jax.Array) and not isinstance(x, Tracer)
    return jax.device_get(x) if is_array and x.committed and len(x.devices()) == 1 else x


def _describe(jaxpr: core.Jaxpr, ignored: Container[str]) -> Hashable:
    """A cache key that is equal only for jaxprs that compute the same thing."""
    numbers: dict[Any, int] = {}

    def of_variable(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, np.asarray(var.val).tobytes()
        return var.aval, numbers.setdefault(var, len(numbers))

    def of_equation(eqn: Any) -> Hashable:
        params = tuple(
            (name, _describe_parameter(value, ignored))
            for name, value in eqn.params.items()
            if name not in ignored
        )
        variables = tuple(map(of_variable, (*eqn.invars, *eqn.outvars)))
        return eqn.primitive, params, variables, repr(eqn.ctx)

    inputs = tuple(map(of_variable, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(of_equation, jaxpr.eqns)), tuple(map(of_variable, jaxpr.outvars))


def _describe_parameter(value: Any, ignored: Container[str]) -> Hashable:
    """A parameter's cache key. An `id` is safe, since the cache keeps the object alive."""
    if jax_compat.is_jaxpr(value):
        constants = tuple(map(id, getattr(value, "consts", ())))
        return _describe(jax_compat.jaxpr_of(value), ignored), constants
    if isinstance(value, tuple | list):
        return tuple(_describe_parameter(item, ignored) for item in value)
    return value if isinstance(value, Hashable) else id(value)
