"""Turns a user's predicate into a mask, or into a `Program` that a kernel can evaluate."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._compaction.tile_count import Flags
from jaxcompact._core.alignment import align_argument
from jaxcompact._core.checks import check_mask, exact_mask, is_too_wide
from jaxcompact._core.jax_compat import core
from jaxcompact._core.known import computing_known
from jaxcompact._core.types import x64_if_needed
from jaxcompact._operators.reader import read_predicate


def apply_predicate(
    name: str, predicate: Callable[[Any], Any], values: Any, *, counted_now: bool
) -> Array | Flags:
    """`predicate(values)` as a mask, or as unevaluated `Flags` if tile count can compute it.

    With `counted_now`, a mask of concrete values is computed eagerly, even under jit.
    """
    try:
        traced, result, leaves = _trace(predicate, values)
    except (jax.errors.TracerBoolConversionError, ValueError) as error:
        if isinstance(error, ValueError) and "truth value" not in str(error):
            raise
        raise TypeError(
            f"{name}: predicate must be array code, but it asked for one Python bool. "
            "Write &, |, ~ and jnp.where for and, or, not and if."
        ) from error
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise ValueError(f"{name}: predicate must return one array, got a {type(result).__name__}")
    with computing_known((leaves, traced.consts)) if counted_now else contextlib.nullcontext():
        tests_each_element = [x.shape for x in leaves] == [result.shape]
        if tests_each_element and result.dtype == jnp.bool_ and (read := read_predicate(traced)):
            test, scalars = read
            # device_put is an explicit transfer, which jax.transfer_guard allows.
            arrays = (
                align_argument(s) if isinstance(s, Array) else jax.device_put(s) for s in scalars
            )
            return Flags(check_mask(name, "the tested array", leaves[0]), tuple(arrays), test)
        # The predicate's Python constants are transferred implicitly, so lift any transfer guard.
        with jax.transfer_guard_host_to_device("allow"):
            (mask,) = core.jaxpr_as_fun(traced)(*leaves)
        return check_mask(name, "the predicate's result", mask)


def _trace(predicate: Callable[[Any], Any], values: Any) -> tuple[Any, Any, list[Array]]:
    """The predicate's jaxpr, the type of its result, and the jaxpr's arguments."""
    leaves = jax.tree.leaves(values)
    if not any(isinstance(x, np.ndarray) for x in leaves):
        return *jax.make_jaxpr(predicate, return_shape=True)(values), leaves

    def as_called() -> Any:
        """Calls the predicate on the NumPy arrays, since JAX might narrow them to 32 bits."""
        copies = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, values)
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            return exact_mask(predicate(copies))
        # The predicate failed on NumPy arrays, as `v.at[...]` does, so retry with JAX arrays.
        with x64_if_needed(*(x.dtype for x in leaves if is_too_wide(x))):
            return predicate(jax.tree.map(jnp.asarray, values))

    return *jax.make_jaxpr(as_called, return_shape=True)(), []
