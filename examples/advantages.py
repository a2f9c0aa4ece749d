"""Generalised advantage estimates for reinforcement learning, over episodes that end anywhere."""

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_times

import jaxcompact

STEPS, ENVIRONMENTS = 4096, 16
DISCOUNT, SMOOTHING = 0.99, 0.95


def errors_of(rewards, values, done):
    """Time is the first axis. `values` has one more step, unused after an episode ends."""
    return rewards + DISCOUNT * jnp.where(done, 0, values[1:]) - values[:-1]


@jax.jit
def advantages(rewards, values, done):
    errors = errors_of(rewards, values, done)
    return jaxcompact.linear_recurrence(DISCOUNT * SMOOTHING, errors, reverse=True, resets=done)


@jax.jit
def advantages_by_a_loop(rewards, values, done):
    def step(later, now):
        error, ends = now
        return (error + DISCOUNT * SMOOTHING * jnp.where(ends, 0, later),) * 2

    steps = errors_of(rewards, values, done), done
    return jax.lax.scan(step, jnp.zeros_like(rewards[0]), steps, reverse=True)[1]


def main():
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=(STEPS, ENVIRONMENTS)).astype(np.float32)
    values = rng.normal(size=(STEPS + 1, ENVIRONMENTS)).astype(np.float32)
    done = rng.random((STEPS, ENVIRONMENTS)) < 0.01
    args = jax.device_put((rewards, values, done))

    found = np.asarray(advantages(*args))
    np.testing.assert_allclose(found, advantages_by_a_loop(*args), atol=1e-4)
    # An episode's last step gets nothing from the next episode.
    np.testing.assert_allclose(found[done], (rewards - values[:-1])[done], atol=1e-6)
    print(f"Advantages of {rewards.size:,} steps, with {done.sum():,} ends of episodes.")
    print_times(advantages, advantages_by_a_loop, *args)


if __name__ == "__main__":
    main()
