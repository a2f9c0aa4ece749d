"""Accesses for loops that XLA:CPU compiles to native code.

It does that only if a step accesses under 1 KiB by its cost model, counting each inner loop's step
once. It interprets a larger loop, 10 to 40 times slower and without a warning. So steps stay small,
and unrolling is left to LLVM. Setting XLA's `xla_cpu_small_call` attribute by hand is no way out:
XLA aborts the process if such a call ends up with an unused parameter.
"""

import jax.numpy as jnp
from jax import Array, lax


def read(x: Array, *index: Array) -> Array:
    """x[index] for unsigned indices, which need no wrapping."""
    rest = x.shape[len(index) :]
    starts = index + (jnp.zeros_like(index[0]),) * len(rest)
    return lax.dynamic_slice(x, starts, (1,) * len(index) + rest).reshape(rest)


def write(out: Array, values: Array, row: Array, column: Array) -> Array:
    """`out` with `values` stored from out[row, column] on."""
    return lax.dynamic_update_slice(out, values.reshape(1, -1), (row, column))
