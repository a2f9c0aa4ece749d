"""Tracing and lowering take work in proportion to the number of leaves."""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import pytest

import jaxcompact

CALLS = {
    "compact": lambda mask, xs: jaxcompact.compact(mask, xs, size=9),
    "expand": jaxcompact.expand,
    "associative_scan": lambda _, xs: jaxcompact.associative_scan(
        lambda a, b: list(map(jnp.add, a, b)), xs
    ),
}


def python_calls(call, leaves):
    mask, x = jax.ShapeDtypeStruct((2,), bool), jax.ShapeDtypeStruct((2,), jnp.float32)
    with cProfile.Profile() as profile:
        jax.jit(call).lower(mask, [x] * leaves)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_four_times_the_leaves_take_four_times_the_work(name):
    _warming_up, few, many = (python_calls(CALLS[name], leaves) for leaves in (20, 100, 400))
    assert many < 4.4 * few
