"""Repeat as a loop that stores a fixed number of copies of each index, then advances by its count.

So only a long run needs a branch. The indices that follow overwrite the spare copies.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.calls import Repeat
from jaxcompact._backends.cpu.loops import for_each_row, read

COPIES = 4, 8, 16  # XLA stores copies singly, so a spare copy costs as much as a needed one.
_LONG_RUN_STEP = max(COPIES)


def choose_copies(call: Repeat) -> int:
    """Twice the mean count covers most runs."""
    mean = call.total / call.counts.shape[-1]
    return next((copies for copies in COPIES if copies >= 2 * mean), max(COPIES))


def in_loops(copies: int, call: Repeat) -> list[Array]:
    return [numbers_in_loops(call.counts, call.total, copies)]


def numbers_in_loops(counts: Array, total: int, copies: int) -> Array:
    *batch, length = counts.shape
    rows, counts = math.prod(batch), counts.ravel()
    # Unsigned counters spare each access a sign extension and half of its clamp. The largest index
    # that an iteration computes may lie two rows past the end.
    reach = (rows + 2) * max(length, total) + 2 * _LONG_RUN_STEP
    counter = np.dtype(np.uint32 if reach < 2**32 else np.uint64)

    def write_row(row: Array, out: Array) -> Array:
        row_end = (row + 1) * total

        def write_run(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            number, start, out = state
            count = read(counts, row * length + number).astype(counter)
            end = jnp.minimum(start + count, row_end)
            return number + 1, end, _fill(out, start, end, number.astype(out.dtype), copies)

        start = jnp.zeros_like(row), row * total, out
        return lax.while_loop(lambda state: state[1] < row_end, write_run, start)[2]

    with jax.enable_x64(True):
        out = jnp.zeros(rows * total + _LONG_RUN_STEP, counts.dtype)
        out = for_each_row(rows, counter, write_row, out)
        return out[:-_LONG_RUN_STEP].reshape(*batch, total)


def _fill(out: Array, start: Array, end: Array, value: Array, copies: int) -> Array:
    """Writes `value` from `start` to `end`, and perhaps a little further."""

    def store(state: tuple[Array, Array], width: int) -> tuple[Array, Array]:
        place, out = state
        return place + width, lax.dynamic_update_slice(out, jnp.full(width, value), (place,))

    more = lambda state: store(state, _LONG_RUN_STEP)
    return lax.while_loop(lambda state: state[0] < end, more, store((start, out), copies))[1]
