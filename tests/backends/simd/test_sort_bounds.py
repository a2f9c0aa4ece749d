"""The kernels that sort stay inside their buffers, and write only their own work items."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcompact._backends.simd.sorting import packed_keys, top_k
from jaxcompact._backends.simd.sorting.plans import sort_rows, top_k_of_rows
from tests.support.backends import SMALL_TASKS
from tests.support.reference import assert_same_bits
from tests.support.simd.guarded import running_guarded
from tests.support.sort_reference import order_of, top_k_of, varied_keys
from tests.support.tiers import SIMD_CPUS, quick_first

pytestmark = [pytest.mark.simd, pytest.mark.posix]

# The keys' dtype, and that of the indices. Between them they have each type of packed key.
KINDS = [("float32", None), ("float32", "int32"), ("float64", "int64"), ("int64", None)]
KINDS += [("uint32", "int64"), ("bfloat16", None), ("int8", "int32")]
# The longest rows don't fit the scratch, whole or as the bucket of a common key.
LENGTHS = [1, 2, 3, 8, 9, 32, 33, 63, 64, 65, 127, 129, 255, 256, 257, 383, 1000, 4099, 70_001]


@contextlib.contextmanager
def as_python():
    """Makes `lax.switch` call only the branch that it takes, and keeps NumPy's 64 bits."""
    with (
        mock.patch.object(jax.lax, "switch", lambda k, branches: branches[k]()),
        jax.enable_x64(True),
    ):
        yield


@pytest.mark.parametrize("cpu", SIMD_CPUS)
@pytest.mark.parametrize("kind", quick_first(KINDS, [KINDS[1]]), ids=str)
def test_against_an_inaccessible_page(cpu, kind):
    dtype, index = jnp.dtype(kind[0]), kind[1] and np.dtype(kind[1])
    rng, names = np.random.default_rng(0), set()
    for length in LENGTHS:
        for keys in varied_keys((2, length), dtype, seed=length):
            bucket = int(rng.choice([64, 4096, 1 << 30]))
            tuning = dataclasses.replace(SMALL_TASKS, cpu=cpu, task_bytes=1, bucket_bytes=bucket)
            with running_guarded(cpu, rng.choice(["start", "end"])) as ran, as_python():
                found = sort_rows(tuning, keys, index, True)
            order = order_of(keys)
            expected = np.take_along_axis(keys, order, 1), index and order.astype(index)
            assert_same_bits(found, expected)
            names |= {kernel.name for kernel in ran}
    passes = ["rows", "sample", "split", "buckets"] + ["restore"] * ("float" in dtype.name)
    passes += ["survey", "count", "place"] * (index is not None or dtype.itemsize < 4)
    assert names == {f"sort_{name}" for name in passes}


TOP_K_KINDS = [("float32", True), ("uint32", False), ("float64", True), ("float16", True)]


@pytest.mark.parametrize("cpu", SIMD_CPUS)
@pytest.mark.parametrize(
    "kind", quick_first([*TOP_K_KINDS, ("uint8", False)], TOP_K_KINDS[:1]), ids=str
)
def test_top_k_against_an_inaccessible_page(cpu, kind):
    (dtype, wants_indices), rng, names = kind, np.random.default_rng(0), set()
    tuning = dataclasses.replace(SMALL_TASKS, cpu=cpu, task_bytes=1)
    for length in LENGTHS[1:]:
        for number, keys in enumerate(varied_keys((2, length), dtype, seed=length)):
            k = length // 4 + 1 - number % 2 if number < 3 else int(length ** rng.random())
            with running_guarded(cpu, rng.choice(["start", "end"])) as ran, as_python():
                found = top_k_of_rows(tuning, keys, max(k, 1), True, wants_indices)
            values, indices = top_k_of(keys, max(k, 1))
            assert_same_bits(found, (values, indices if wants_indices else None))
            names |= {kernel.name for kernel in ran}
    assert names == {"top_k", "sort_rows", "sort_sample", "sort_split", "sort_buckets"}


def test_top_k_reads_the_row_again_if_its_sample_misleads():
    """The sampled places hold the largest keys, so too few others pass the first bound."""
    length, k = 5000, 1000
    size = top_k.top_k_record(length, k)[0].sample_size
    stride, j = (length << 16) // size, np.arange(size)
    keys = np.random.default_rng(0).random((1, length), np.float32)
    keys[0, (j * stride + (j * packed_keys._GOLDEN_RATIO % 65536 * stride >> 16)) >> 16] += 1
    with running_guarded(None, "end") as ran:
        assert_same_bits(list(top_k_of_rows(SMALL_TASKS, keys, k, True, True)), top_k_of(keys, k))
    assert [kernel.name for kernel in ran] == ["top_k"] and size < k
