"""What only a real GPU can show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.backends import has_gpu
from tests.support.reference import assert_same, random_mask

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_gpu(), reason="needs a GPU")]


def test_repeated_calls_agree_with_numpy_and_each_other():
    mask = random_mask(20_000_003, 0.5)
    x = np.random.default_rng(0).random(mask.size, np.float32)
    size, args = int(mask.sum()), jax.device_put((mask, x))

    @jax.jit
    def run(mask, x):
        kept = jaxcompact.compact(mask, x, size=size)
        return kept.indices, jaxcompact.expand(mask, kept.values), jaxcompact.cumsum(x)

    first = run(*args)
    assert_same(first[:2], (np.flatnonzero(mask).astype(np.int32), x * mask))
    np.testing.assert_allclose(first[2], x.cumsum(dtype=np.float64), rtol=1e-6)
    assert all(all(map(jnp.array_equal, run(*args), first)) for _ in range(100))


def test_more_elements_than_int32_can_number():
    length = 2**31 + 100_003
    hits = np.int64([5, 2**31 - 1, 2**31, length - 1])
    with jax.enable_x64(True):
        mask = jnp.zeros(length, bool).at[hits].set(True)
        assert_same(jaxcompact.findall(mask), hits)
        running = jaxcompact.cumsum(mask, dtype=np.uint8)
        assert_same(running[hits], np.uint8([1, 2, 3, 4]))


@pytest.mark.parametrize("shape", [(100_001,), (5, 3165), (300, 77)], ids=str)
def test_the_largest_magnitude_of_integers(shape):
    """ptxas 13.0 gets this wrong, unless the kernels hide their negations from it."""
    x = np.random.default_rng(0).integers(-(10**6), 10**6, shape, np.int32)
    for sign, pick in (1, jnp.maximum), (-1, jnp.minimum):
        fn = lambda a, b, sign=sign, pick=pick: pick(sign * abs(a), sign * abs(b))
        expected = sign * np.maximum.accumulate(abs(x))
        assert_same(jaxcompact.associative_scan(fn, x)[1:], expected[1:])


def test_a_hundred_million_float32_values_stay_accurate():
    x = np.full(10**8, 0.1, np.float32)
    found = np.asarray(jaxcompact.cumsum(x))[::1009]
    np.testing.assert_allclose(found, x.cumsum(dtype=np.float64)[::1009], rtol=1e-6)
