"""The nearest neighbours of some queries by Hamming distance, among binary embeddings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_times

import jaxcompact

CODES, QUERIES, NEIGHBOURS = 200_000, 16, 10


@functools.partial(jax.jit, static_argnums=0)
def search(top_k, codes, queries):
    """Each code has 64 bits, in two halves. Of equally near codes, the first are returned."""
    halves = (jnp.bitwise_count(c ^ q[:, None]) for c, q in zip(codes, queries, strict=True))
    negated, indices = top_k(-sum(half.astype(jnp.int32) for half in halves), NEIGHBOURS)
    return -negated, indices


def main():
    rng = np.random.default_rng(0)
    codes, queries = (rng.integers(0, 1 << 32, (2, n), np.uint32) for n in (CODES, QUERIES))
    distances = np.bitwise_count(codes[:, None] ^ queries[..., None]).sum(0)
    expected = distances.argsort(1, stable=True)[:, :NEIGHBOURS]
    ours, theirs = (functools.partial(search, module.top_k) for module in (jaxcompact, jax.lax))
    arrays = jax.device_put((codes, queries))
    for find in ours, theirs:
        np.testing.assert_array_equal(find(*arrays)[1], expected)
    print(f"The {NEIGHBOURS} nearest of {CODES:,} codes matched NumPy for {QUERIES} queries")
    print_times(ours, theirs, *arrays)


if __name__ == "__main__":
    main()
