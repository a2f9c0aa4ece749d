"""Thins a point cloud: the points in each voxel of a grid become one, their mean."""

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_times

import jaxcompact

POINTS, VOXEL, CAPACITY = 1_000_000, 1 / 8, 100_000
SIDE = 1024  # voxels along each axis, so that a table of them all would be too large


def voxel_of(points):
    x, y, z = (jnp.floor(points / VOXEL).astype(int) + SIDE // 2).T
    return (x * SIDE + y) * SIDE + z


@jax.jit
def with_jaxcompact(points):
    voxels, points = jaxcompact.sort_by(voxel_of(points), points)
    runs = jaxcompact.run_lengths(voxels, size=CAPACITY)
    sums = jaxcompact.segment_reduce(jnp.add, points, runs.offsets, init=0)
    return sums / jnp.maximum(runs.lengths, 1)[:, None], runs.count


@jax.jit
def with_jnp(points):
    """This is faster than jnp.unique with its inverse."""
    voxels, order = jax.lax.sort((voxel_of(points), jnp.arange(POINTS)), num_keys=1)
    ids = jnp.cumsum(jnp.diff(voxels, prepend=voxels[0]) != 0)
    add_up = lambda rows: jax.ops.segment_sum(rows, ids, CAPACITY, indices_are_sorted=True)
    return add_up(points[order]) / jnp.maximum(add_up(jnp.ones(POINTS)), 1)[:, None], ids[-1] + 1


def main():
    points = np.random.default_rng(0).standard_normal((POINTS, 3), np.float32)
    _, ids, counts = np.unique(voxel_of(points), return_inverse=True, return_counts=True)
    expected = np.stack([np.bincount(ids, column) / counts for column in points.T], 1)
    points = jax.device_put(points)
    for thin in with_jaxcompact, with_jnp:
        means, count = thin(points)
        assert count == len(expected) <= CAPACITY
        np.testing.assert_allclose(means[:count], expected, atol=1e-5)
    print(f"{POINTS:,} points in {len(expected):,} voxels matched NumPy")
    print_times(with_jaxcompact, with_jnp, points)


if __name__ == "__main__":
    main()
