"""Lists the set bits with loops that write straight into the result."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.cpu._loops import native_loop, read, write
from jaxcompact._backends.gathering import scatter_by_index
from jaxcompact._backends.layout import WORD, Column

# Row b lists the set bits of the byte b, lowest first.
_SET_BITS = np.argsort(1 - (np.arange(256)[:, None] >> np.arange(8) & 1), axis=1, kind="stable")
# With fewer hits than this per word, a step per hit beats a step per byte.
_DENSE_HITS_PER_WORD = 2

# The next word to read, the number of hits written, and the result.
Cursor = tuple[Array, Array, Array]


def scatter(words: Array, ends: Array, columns: Sequence[Column], *, size: int) -> list[Array]:
    return scatter_by_index(lambda fill: _find(words, ends, fill, size), ends, columns)


def _find(words: Array, ends: Array, fill: Array, size: int) -> Array:
    batch, dtype = fill.shape, ends.dtype
    # Unsigned counters spare each access a sign extension and half of its clamp.
    unsigned = jnp.dtype(f"uint{8 * dtype.itemsize}")
    words = words.reshape(fill.size, -1)
    totals = ends[..., -1].reshape(-1).astype(unsigned)
    zero = jnp.zeros((), unsigned)

    def write_row(row: Array, out: Array) -> Array:
        total = read(totals, row)
        wanted = jnp.minimum(total, size)
        dense = total >= _DENSE_HITS_PER_WORD * words.shape[1]
        cursor = _write_by_byte(words, row, (zero, zero, out), jnp.where(dense, wanted, zero))
        return _write_by_hit(words, row, cursor, wanted)

    out = jnp.broadcast_to(fill.reshape(-1, 1), (fill.size, size))
    return native_loop(fill.size, write_row, out, unsigned).reshape(*batch, size)


def _write_by_byte(words: Array, row: Array, cursor: Cursor, limit: Array) -> Cursor:
    """Stores eight candidates for each byte and keeps those that are set: no branch on the data.

    It stops a word short of `limit`, so later hits overwrite every spare candidate.
    """
    dtype, counter = cursor[2].dtype, limit.dtype
    if cursor[2].shape[1] < WORD:
        return cursor
    table = jnp.asarray(_SET_BITS, dtype)

    def step(cursor: Cursor) -> Cursor:
        position, found, out = cursor
        word = read(words, row, position)
        for shift in range(0, WORD, 8):
            byte = word >> shift & 255
            candidates = read(table, byte) + (WORD * position + shift).astype(dtype)
            out = write(out, candidates, row, found)
            found += lax.population_count(byte).astype(counter)
        return position + 1, found, out

    return lax.while_loop(lambda cursor: cursor[1] + WORD <= limit, step, cursor)


def _write_by_hit(words: Array, row: Array, cursor: Cursor, limit: Array) -> Array:
    """Takes one step for each hit and each empty word, until `limit` hits are written."""
    dtype, counter = cursor[2].dtype, limit.dtype

    def step(state: tuple[Array, Cursor]) -> tuple[Array, Cursor]:
        word, (position, found, out) = state
        lowest = lax.population_count(~word & word - 1).astype(counter)
        # An empty word stores junk, which the next hit overwrites.
        out = write(out, (WORD * position + lowest).astype(dtype), row, found)
        found += (word != 0).astype(counter)
        word &= word - 1
        position += (word == 0).astype(counter)
        return jnp.where(word == 0, read(words, row, position), word), (position, found, out)

    start = read(words, row, cursor[0]), cursor
    return lax.while_loop(lambda state: state[1][1] < limit, step, start)[1][2]
