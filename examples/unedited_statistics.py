"""Robust statistics in stock JAX. One call of `install()` speeds up the sorts inside them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import rankdata
from timing import print_times

import jaxcompact

SAMPLES = 300_000


def summarise(x, y):
    """The median, the median absolute deviation, the quartiles and Spearman's correlation."""
    median = jnp.median(x)
    quartiles = jnp.percentile(y, jnp.array([25, 75]))
    correlation = jnp.corrcoef(rankdata(x), rankdata(y))[0, 1]
    return median, jnp.median(abs(x - median)), quartiles, correlation


def main():
    x, noise = np.random.default_rng(0).standard_normal((2, SAMPLES), np.float32)
    arrays = jax.device_put((x, np.exp(x + noise)))
    # A compiled program stays as it is, so this example can keep both.
    stock = jax.jit(summarise).lower(*arrays).compile()
    jaxcompact.install()
    installed = jax.jit(summarise).lower(*arrays).compile()
    jax.tree.map(np.testing.assert_array_equal, installed(*arrays), stock(*arrays))
    print(f"The statistics of {SAMPLES:,} samples matched stock JAX, bit for bit")
    print_times(installed, stock, *arrays)


if __name__ == "__main__":
    main()
