"""Lists the primes below ten million from a sieve's mask, beside jnp.nonzero."""

import jax
import numpy as np
from jax import numpy as jnp
from timing import print_times

import jaxcompact

LIMIT, CAPACITY = 10_000_000, 700_000


def sieve(limit):
    is_prime = np.ones(limit, bool)
    is_prime[:2] = False
    for n in range(2, int(limit**0.5) + 1):
        if is_prime[n]:
            is_prime[n * n :: n] = False
    return jnp.asarray(is_prime)


@jax.jit
def with_jaxcompact(mask):
    (primes,), count = jaxcompact.nonzero(mask, size=CAPACITY, return_count=True)
    return primes, count


@jax.jit
def with_jnp(mask):
    return jnp.nonzero(mask, size=CAPACITY)[0], mask.sum()


def main():
    mask = sieve(LIMIT)
    primes, count = with_jaxcompact(mask)
    np.testing.assert_array_equal(primes, with_jnp(mask)[0])
    print(f"{int(count):,} primes below {LIMIT:,}; the last is {int(primes[count - 1]):,}")
    print_times(with_jaxcompact, with_jnp, mask)
    print(jaxcompact.explain(with_jaxcompact, mask))


if __name__ == "__main__":
    main()
