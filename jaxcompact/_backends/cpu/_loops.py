"""Parts of loops that XLA:CPU compiles to native code.

It does that only if a step accesses under 1 KiB by its cost model, counting each inner loop's step
once. It interprets a larger loop, 10 to 40 times slower and without a warning. So steps stay small.
Setting XLA's `xla_cpu_small_call` attribute by hand is no way out:
XLA aborts the process if such a call ends up with an unused parameter.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

State = TypeVar("State")


def read(x: Array, *index: Array) -> Array:
    """x[index] for unsigned indices, which need no wrapping."""
    rest = x.shape[len(index) :]
    starts = index + (jnp.zeros_like(index[0]),) * len(rest)
    return lax.dynamic_slice(x, starts, (1,) * len(index) + rest).reshape(rest)


def write(out: Array, values: Array, row: Array, column: Array) -> Array:
    """`out` with `values` stored from out[row, column] on."""
    return lax.dynamic_update_slice(out, values.reshape(1, -1), (row, column))


def count_up(
    stop: int | Array, counter: DTypeLike, body: Callable[[Array, State], State], state: State
) -> State:
    """lax.fori_loop, which would make the counter signed when its bounds are static."""
    step = lambda loop: (loop[0] + 1, body(*loop))
    return lax.while_loop(lambda loop: loop[0] < stop, step, (jnp.zeros((), counter), state))[1]
