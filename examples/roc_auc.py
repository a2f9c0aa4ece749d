"""The area under a classifier's ROC curve, with tied scores counted as half right."""

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_times

import jaxcompact

SAMPLES = 1_000_000


def area(scores, labels, cumsum, cummax, cummin):
    """For sorted scores. A positive beats the negatives below it, and half of those that tie."""
    differs = scores[1:] != scores[:-1]
    is_first, is_last = jnp.append(True, differs), jnp.append(differs, True)
    negatives = cumsum(~labels)
    below = cummax(jnp.where(is_first, negatives - ~labels, 0))
    up_to = cummin(jnp.where(is_last, negatives, negatives[-1]), reverse=True)
    return ((below + up_to) / (2 * negatives[-1])).mean(where=labels)


@jax.jit
def with_jaxcompact(scores, labels):
    in_order = jaxcompact.sort_by(scores, labels)
    return area(*in_order, jaxcompact.cumsum, jaxcompact.cummax, jaxcompact.cummin)


@jax.jit
def with_jnp(scores, labels):
    in_order = jax.lax.sort((scores, labels), num_keys=1, is_stable=False)
    return area(*in_order, jnp.cumsum, jax.lax.cummax, jax.lax.cummin)


def main():
    rng = np.random.default_rng(0)
    labels = rng.random(SAMPLES) < 0.3
    scores = np.float32((labels + rng.standard_normal(SAMPLES)).round(4))
    negatives = np.sort(scores[~labels])
    beaten = [negatives.searchsorted(scores[labels], side) for side in ("left", "right")]
    expected, arrays = np.mean(beaten) / negatives.size, jax.device_put((scores, labels))
    for measure in with_jaxcompact, with_jnp:
        np.testing.assert_allclose(measure(*arrays), expected, 1e-4)
    print(f"The area of {expected:.4f} under {SAMPLES:,} scores matched NumPy")
    print_times(with_jaxcompact, with_jnp, *arrays)


if __name__ == "__main__":
    main()
