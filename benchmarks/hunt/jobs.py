"""A call in all its spellings, and the draws that every kind of call needs."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Job:
    label: str
    spellings: dict[str, Callable]  # ours, and JAX's; each takes the arrays
    arrays: Callable[[], list]  # It draws new values at each call.
    # The spelling that gives the expected result, from floats in double precision if it rounds.
    reference: str
    rounds: bool = False


def pick(rng, choices):
    return list(choices)[rng.integers(len(choices))]


def log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def shape_of(rng, elements, ndim):
    """About that many elements. A third of the lengths are powers of two, as users' often are."""
    lengths = elements ** rng.dirichlet(np.ones(ndim))
    rounded = (2 ** round(math.log2(n)) if rng.random() < 1 / 3 else round(n) for n in lengths)
    return tuple(max(n, 2) for n in rounded)


def numbers(rng, shape, dtype):
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(-99, 100, shape).astype(dtype)
    values = rng.standard_normal(shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)
