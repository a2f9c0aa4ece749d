"""Operators on small arrays scan in the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcompact
from tests.support.backends import build_gpu, build_lookback
from tests.support.choices import misses_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.reference import assert_same
from tests.support.scan_reference import affine_maps

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
RNG = np.random.default_rng(0)


def signed_permutations(*batch, side):
    """Their products are exact, and don't commute."""
    orders = RNG.random((*batch, side)).argsort()
    return np.float32(np.eye(side)[orders] * RNG.choice([-1, 1], (*batch, side, 1)))


def vectors(*shape):
    return np.float32(RNG.integers(-9, 10, shape))


SWAP = np.float32([[0, 1], [1, 0]])
CASES = {
    "3 x 3 on a long row": (jnp.matmul, signed_permutations(2100, side=3), {}),
    "a matrix and a vector": (
        affine_maps,
        (signed_permutations(3, 301, side=2), vectors(3, 301, 2)),
        {"axis": 1, "reverse": True},
    ),
    "a matrix that the batch shares": (
        affine_maps,
        (signed_permutations(70, 1, side=2), vectors(70, 9, 2)),
        {},
    ),
    "a closed-over matrix": (
        lambda a, b: a @ SWAP[None] @ b,
        signed_permutations(21, side=2),
        {},
    ),
}


@pytest.mark.parametrize(
    "build, case",
    [*((build_gpu, case) for case in CASES), (build_lookback, "3 x 3 on a long row")],
)
def test_the_same_as_lax(build, case):
    fn, elems, keywords = CASES[case]
    scan = functools.partial(jaxcompact.associative_scan, fn, **keywords)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(functools.partial(lax.associative_scan, fn, **keywords))(elems)
    jax.tree.map(np.testing.assert_array_equal, build(scan, elems)(elems), expected)


def test_a_gradient_whose_scans_are_too_large_falls_back(emulate):
    x = signed_permutations(21, side=2)
    gradient = lambda m: jax.grad(lambda x: m.associative_scan(jnp.matmul, x)[..., 0, 1].sum())
    program = emulate(gradient(jaxcompact), x)
    assert_same(program(x) + 0, np.asarray(jax.jit(gradient(lax))(x)) + 0)
    assert program.launched


@pytest.mark.parametrize("side, words", [(4, "registers"), (9, "64 numbers")])
def test_larger_matrices_take_the_tree(emulate, side, words):
    with compiler.target(SM) as device:
        x = compiler.placed_on(device, signed_permutations(9, side=side))
        assert words in misses_of(functools.partial(jaxcompact.associative_scan, jnp.matmul), x)
