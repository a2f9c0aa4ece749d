"""Building blocks for loops that XLA:CPU compiles to native code, and the rules for when it does.

Any other loop is interpreted, 10 to 40 times slower and without a warning. Two rules decide:

- Before JAX 0.12.2, a loop body must access under 1 KiB by XLA's cost model, counting each inner
  loop's body once. So the bodies here stay small.
- From 0.12.2 on, a body of more than 8 operations must not hold two that use large arrays and could
  run at once. So a loop fills one array, by one chain of stores.

Both are heuristics, and XLA still changes them. So `native` can read from an executable which loops
are interpreted. The tests do that for the backend's own loops, and the backend does it for a user's
operator, and wherever the rules may differ from the tested ones.

Setting XLA's `xla_cpu_small_call` attribute by hand is no way out:
XLA aborts the process if such a call ends up with an unused parameter.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

State = TypeVar("State")


def counter_for(*lengths: int) -> Any:
    """A loop counter's dtype. An unsigned index needs no sign extension, and only half a clamp."""
    return np.uint32 if max(lengths) < 2**31 else np.uint64


def read(x: Array, *index: Array) -> Array:
    """x[index] for unsigned indices, which need no wrapping."""
    rest = x.shape[len(index) :]
    starts = index + (jnp.zeros_like(index[0]),) * len(rest)
    return lax.dynamic_slice(x, starts, (1,) * len(index) + rest).reshape(rest)


def write(out: Array, values: Array, row: Array, column: Array) -> Array:
    """`out` with `values` stored from out[row, column] on."""
    return lax.dynamic_update_slice(out, values.reshape(1, -1), (row, column))


def count_up(
    stop: int | Array,
    counter: DTypeLike,
    body: Callable[[Array, State], State],
    state: State,
    start: int = 0,
) -> State:
    """Like lax.fori_loop, but the counter may be unsigned even when the bounds are static."""
    advance = lambda loop: (loop[0] + 1, body(*loop))
    first = jnp.full((), start, counter)
    return lax.while_loop(lambda loop: loop[0] < stop, advance, (first, state))[1]


def for_each_row(
    rows: int, counter: DTypeLike, body: Callable[[Array, State], State], state: State
) -> State:
    """Hides `rows` from XLA, which would inline a one-row loop and run each op as a kernel."""
    return count_up(lax.optimization_barrier(jnp.asarray(rows, counter)), counter, body, state)
