"""Wherever a gradient adds up half floats, it does so in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.reference import assert_same
from tests.support.tiers import quick_first

# XLA adds up so short an axis one element at a time, and a bfloat16 sum of ones stalls at 256.
BLOCK = (20, 20, 20)
EVERY_OTHER = np.arange(BLOCK[0]) % 2 == 0


def ones(p, shape=BLOCK):
    return jnp.ones(shape, p.dtype)


def scan_of_sums(p, **modes):
    return jaxcompact.associative_scan(jnp.add, ones(p), init=p, **modes)


def for_a_batch_of_keys(permute):
    keys = np.random.default_rng(0).integers(9, size=(512, 4), dtype=np.int32)
    return lambda p: jax.vmap(permute, (0, None))(keys, jnp.pad(p[None], (0, 3)))


# Each copies a scalar many times.
CASES = {
    "repeat": lambda p: jaxcompact.repeat(jnp.stack([p, 0 * p]), np.array([512, 1])),
    "an even repeat": lambda p: jaxcompact.repeat(p, 8000),
    "a fill": lambda p: (
        jaxcompact.compact(ones(p, 4) < 0, ones(p, 4), size=8000, fill_value=p).values
    ),
    "a fill for rows": lambda p: jaxcompact.compress(
        EVERY_OTHER, ones(p), 0, size=30, fill_value=p
    ),
    "a fill for a batch": lambda p: jax.vmap(
        jax.vmap(lambda x: jaxcompact.expand(x < 0, x, fill_value=p))
    )(ones(p)),
    "an init": scan_of_sums,
    "an init of segments": lambda p: scan_of_sums(p, resets=EVERY_OTHER, exclusive=True),
    "a decay": lambda p: jaxcompact.linear_recurrence(p, ones(p), resets=EVERY_OTHER),
    "a recurrence's init": lambda p: jaxcompact.linear_recurrence(ones(p), ones(p), init=p),
    "a shared payload": for_a_batch_of_keys(lambda keys, x: jaxcompact.sort_by(keys, x)[1]),
    "shared rows": for_a_batch_of_keys(lambda keys, x: jaxcompact.sort_by(keys, x[:, None])[1]),
    "shared groups": for_a_batch_of_keys(
        lambda keys, x: jaxcompact.group_by(keys, x, num_groups=9).values
    ),
    "a closed-over scalar": lambda p: jaxcompact.associative_scan(lambda a, b: a + b + p, ones(p)),
}


@pytest.mark.parametrize("case", quick_first(CASES, ["repeat", "a fill for rows", "a decay"]))
def test_the_gradient_is_that_of_float32_rounded_once(case):
    gradient = jax.jit(jax.grad(lambda p: CASES[case](p).astype(np.float32).sum()))
    found, exact = (gradient(jnp.ones((), dtype)) for dtype in (jnp.bfloat16, np.float32))
    assert exact >= 512 and found.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(found), exact, 2**-7)


def test_a_repeated_slice_gets_its_count():
    total = lambda x: jaxcompact.repeat(x, np.array([512, 1])).sum()
    assert_same(jax.grad(total)(jnp.ones(2, jnp.bfloat16)), jnp.bfloat16(np.array([512, 1])))
