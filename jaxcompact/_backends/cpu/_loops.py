"""Loops that XLA:CPU compiles to native code, and the accesses that suit them."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

State = TypeVar("State")


def native_loop(
    steps: int, body: Callable[[Array, State], State], state: State, counter: jnp.dtype
) -> State:
    """lax.fori_loop as one native function, inner loops included.

    On its own XLA does that only if a step accesses under 1 KiB by its cost model, which varies
    with shapes, dtypes and versions. It interprets larger loops, 10 to 40 times slower and without
    a warning. So this marks the call as XLA marks the loops that it picks.
    """

    def loop(state: State) -> State:
        with set_xla_metadata(xla_cpu_small_call=None, inlineable=None):
            return lax.fori_loop(jnp.zeros((), counter), jnp.asarray(steps, counter), body, state)

    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        return jax.jit(loop)(state)


def read(x: Array, *index: Array) -> Array:
    """x[index] for unsigned indices, which need no wrapping."""
    rest = x.shape[len(index) :]
    starts = index + (jnp.zeros_like(index[0]),) * len(rest)
    return lax.dynamic_slice(x, starts, (1,) * len(index) + rest).reshape(rest)


def write(out: Array, values: Array, row: Array, column: Array) -> Array:
    """`out` with `values` stored from out[row, column] on."""
    return lax.dynamic_update_slice(out, values.reshape(1, -1), (row, column))
