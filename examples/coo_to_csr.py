"""Converts a sparse matrix from coordinates in any order to compressed rows."""

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_times

import jaxcompact

SIDE, ENTRIES = 100_000, 1_000_000


@jax.jit
def with_jaxcompact(rows, columns, data):
    (rows, columns), data = jaxcompact.sort_by((rows, columns), data)
    return data, columns, jaxcompact.group_by(rows, num_groups=SIDE).offsets


@jax.jit
def with_jnp(rows, columns, data):
    rows, columns, data = jax.lax.sort((rows, columns, data), num_keys=2)
    counts = jnp.zeros(SIDE, int).at[rows].add(1, indices_are_sorted=True)
    return data, columns, jnp.cumulative_sum(counts, include_initial=True)


def main():
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(0, SIDE, (2, ENTRIES), np.int32)
    data, order = rng.random(ENTRIES, np.float32), np.lexsort((columns, rows))
    expected = data[order], columns[order], rows[order].searchsorted(np.arange(SIDE + 1))
    arrays = jax.device_put((rows, columns, data))
    for convert in with_jaxcompact, with_jnp:
        jax.tree.map(np.testing.assert_array_equal, convert(*arrays), expected)
    print(f"{ENTRIES:,} entries in {SIDE:,} rows matched NumPy")
    print_times(with_jaxcompact, with_jnp, *arrays)


if __name__ == "__main__":
    main()
