"""Lists the set bits with loops that write straight into the result."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.cpu._loops import count_up, read, write
from jaxcompact._backends.gathering import scatter_by_index
from jaxcompact._backends.layout import WORD, Column, Counted

# Row b lists the set bits of the byte b, lowest first.
_SET_BITS = np.argsort(1 - (np.arange(256)[:, None] >> np.arange(8) & 1), axis=1, kind="stable")
# With fewer hits than this per word, a step per hit beats a step per byte.
_DENSE_HITS_PER_WORD = 2


def scatter(counted: Counted, columns: Sequence[Column], *, size: int, total: bool) -> list[Array]:
    find = lambda fill: _find(counted.words, counted.ends, fill, size)
    return scatter_by_index(find, counted, columns, total)


def _find(words: Array, ends: Array, fill: Array, size: int) -> Array:
    words = words.reshape(fill.size, -1)
    # Unsigned counters spare each access a sign extension and half of its clamp.
    totals = ends[..., -1].reshape(-1).astype(f"uint{8 * ends.dtype.itemsize}")
    wanted = jnp.minimum(totals, size)
    out = jnp.broadcast_to(fill.reshape(-1, 1), (fill.size, size))
    # For each row, the next word to read and the number of hits written.
    cursors = jnp.zeros((fill.size, 2), totals.dtype)
    # Two passes over the rows, since one loop with both would be too large to be native.
    if size >= WORD and words.shape[1] > 1:
        dense = totals >= _DENSE_HITS_PER_WORD * words.shape[1]
        cursors, out = _write_by_byte(words, jnp.where(dense, wanted, 0), cursors, out)
    return _write_by_hit(words, wanted, cursors, out).reshape(*fill.shape, size)


def _write_by_byte(words: Array, limits: Array, cursors: Array, out: Array) -> tuple[Array, Array]:
    """Stores eight candidates for each byte and keeps those that are set: no branch on the data.

    It stops a word short of each row's limit, so later hits overwrite every spare candidate.
    """
    dtype, counter = out.dtype, limits.dtype
    table, zero = jnp.asarray(_SET_BITS, dtype), jnp.zeros((), counter)

    def write_row(row: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        def write_word(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            position, found, out = state
            word, first = read(words, row, position), (WORD * position).astype(dtype)

            def write_byte(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                found, out = state
                byte = word >> 8 * k.astype(word.dtype) & 255
                out = write(out, read(table, byte) + first + 8 * k.astype(dtype), row, found)
                return found + lax.population_count(byte).astype(counter), out

            unroll = dtype.itemsize == 4  # Four 64-bit stores would make the step too large.
            found, out = lax.fori_loop(0, 4, write_byte, (found, out), unroll=unroll)
            return position + 1, found, out

        (cursors, out), limit = state, read(limits, row)
        has_room = lambda state: state[1] + WORD <= limit
        position, found, out = lax.while_loop(has_room, write_word, (zero, zero, out))
        return write(cursors, jnp.stack([position, found]), row, zero), out

    return count_up(len(words), counter, write_row, (cursors, out))


def _write_by_hit(words: Array, limits: Array, cursors: Array, out: Array) -> Array:
    """Takes one step for each hit and each empty word, until each row's limit is reached."""
    dtype, counter = out.dtype, limits.dtype

    def write_row(row: Array, out: Array) -> Array:
        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            word, position, found, out = state
            lowest = lax.population_count(~word & word - 1).astype(counter)
            # An empty word stores junk, which the next hit overwrites.
            out = write(out, (WORD * position + lowest).astype(dtype), row, found)
            found += (word != 0).astype(counter)
            word &= word - 1
            position += (word == 0).astype(counter)
            return jnp.where(word == 0, read(words, row, position), word), position, found, out

        (position, found), limit = read(cursors, row), read(limits, row)
        start: tuple[Array, ...] = read(words, row, position), position, found, out
        return lax.while_loop(lambda state: state[2] < limit, step, start)[3]

    return count_up(len(words), counter, write_row, out)
