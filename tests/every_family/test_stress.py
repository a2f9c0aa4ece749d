"""Long runs, threads, donation and very large inputs."""

import concurrent.futures
import gc
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support import backends
from tests.support.choices import backends_of
from tests.support.compilations import counting_compilations
from tests.support.reference import assert_same, flat_indices, random_mask

pytestmark = [pytest.mark.slow, pytest.mark.optimised]


def test_eager_calls_with_changing_counts_compile_and_keep_nothing_more():
    x = jnp.asarray(np.random.default_rng(0).permutation(20_011).astype(np.float32))
    operations = [
        lambda count: jaxcompact.findall(lambda v: v < float(count), x),
        lambda count: jaxcompact.nonzero(x < float(count))[0],
        lambda count: jaxcompact.compress(x < float(count), x),
        lambda count: jaxcompact.compact(x < float(count), x).values,
    ]

    def run(counts):
        for count in counts:
            assert len(operations[count % 4](count)) == count
        gc.collect()
        return len(jax.live_arrays())

    with counting_compilations() as compilations:
        arrays, blocks = run(range(1, 601)), sys.getallocatedblocks()  # JAX's small caches fill.
        assert compilations
        compilations.clear()
        assert run(range(601, 10_601)) <= arrays
    assert not compilations and sys.getallocatedblocks() - blocks < 10_000  # one for each call


def test_threads_keep_their_own_options():
    mask, together = random_mask(20_000, 0.5), threading.Barrier(4)
    find = jax.jit(lambda mask: jaxcompact.findall(mask, size=9999))

    def work(backend):
        with jax.default_device(jax.devices("cpu")[0]), backends.forcing(backend):
            for _ in range(3):
                together.wait(60)
                if backend == "pallas":
                    with pytest.raises(ValueError, match="can't be honoured"):
                        find(mask)
                    continue
                assert_same(find(mask), flat_indices(mask, 9999))
                assert backends_of(find, mask) == {"portable" if backend == "portable" else "cpu"}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, ["auto", "xla", "portable", "pallas"]))


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("donated", [(), (0,), (1,), (0, 1)], ids=str)
def test_inputs_are_never_modified(live_backend, donated):
    host = random_mask(20_003, 0.5), np.random.default_rng(0).integers(-9, 9, 20_003, np.int32)

    def everything(mask, x):
        kept = jaxcompact.compact(mask, x, size=x.size)
        results = kept.indices, jaxcompact.expand(mask, kept.values), jaxcompact.cumsum(x)
        return results, (~mask, -x)  # These may be computed after the others.

    args = [jnp.array(x) for x in host]
    (indices, spread, sums), later = jax.jit(everything, donate_argnums=donated)(*args)
    mask, x = host
    assert_same(indices, flat_indices(mask, x.size, x.size))
    assert_same((spread, sums, later), (x * mask, x.cumsum(dtype=x.dtype), (~mask, -x)))
    for k in {0, 1} - set(donated):
        assert_same(args[k], host[k])


def test_a_mask_of_more_elements_than_int32_can_number():
    mask = np.zeros(2**31 + 100_003, bool)
    mask[5], mask[-200_000:] = True, random_mask(200_000, 0.5)
    hits = np.concatenate([[5], mask.size - 200_000 + np.flatnonzero(mask[-200_000:])])
    with jax.enable_x64(True):
        assert_same(jaxcompact.findall(mask), hits)
