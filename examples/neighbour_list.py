"""Simulates particles that fall together, with a neighbour list that grows when it overflows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_times

import jaxcompact

PARTICLES, CUTOFF, STEPS = 2000, 0.05, 60


def close_pairs(positions):
    x, y = positions.T
    squared = (x[:, None] - x[None]) ** 2 + (y[:, None] - y[None]) ** 2
    return (squared < CUTOFF**2) & ~jnp.eye(len(positions), dtype=bool)


@functools.partial(jax.jit, static_argnums=1)
def with_jaxcompact(positions, capacity):
    """Each particle's neighbours, padded with the number of particles, and how many it has."""
    lists = jax.vmap(lambda row: jaxcompact.compact(row, size=capacity))(close_pairs(positions))
    return lists.indices, lists.count


@functools.partial(jax.jit, static_argnums=1)
def with_jnp(positions, capacity):
    close = close_pairs(positions)
    find = lambda row: jnp.nonzero(row, size=capacity, fill_value=len(positions))[0]
    return jax.vmap(find)(close), close.sum(1)


@jax.jit
def move(positions, neighbours):
    """Neighbours push each other apart, while everything is drawn to the centre."""
    others = positions.at[neighbours].get(mode="fill", fill_value=jnp.nan)
    push = jnp.nansum(positions[:, None] - others, axis=1)
    return positions + 0.005 * push - 0.015 * (positions - 0.5)


def main():
    positions, capacity = jax.random.uniform(jax.random.key(0), (PARTICLES, 2)), 32
    for step in range(STEPS):
        neighbours, counts = with_jaxcompact(positions, capacity)
        # The counts are never clipped, so they say how much room is needed.
        if (needed := int(counts.max())) > capacity:
            capacity = needed * 3 // 2
            print(f"step {step}: a particle has {needed} neighbours; regrowing to {capacity}")
            neighbours, counts = with_jaxcompact(positions, capacity)
        jax.tree.map(
            np.testing.assert_array_equal, (neighbours, counts), with_jnp(positions, capacity)
        )
        positions = move(positions, neighbours)
    print(f"{int(counts.sum()) // 2:,} pairs after {STEPS} steps; every list matched jnp's")
    print_times(with_jaxcompact, with_jnp, positions, capacity)


if __name__ == "__main__":
    main()
