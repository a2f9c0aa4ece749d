"""The kernels that sort stay inside their buffers, and write only their own work items."""

import dataclasses

import numpy as np
import pytest

from jaxcompact._backends.simd.sorting.plans import sort_rows
from tests.support.backends import SMALL_TASKS
from tests.support.reference import assert_same_bits
from tests.support.simd.guarded import running_guarded
from tests.support.sort_reference import order_of, varied_keys
from tests.support.tiers import SIMD_CPUS, quick_first

pytestmark = [pytest.mark.simd, pytest.mark.posix]

# The keys' dtype, and that of the indices. Between them they have each type of packed key.
KINDS = [("float32", None), ("float32", "int32"), ("float64", "int64"), ("int64", None)]
KINDS += [("uint32", "int64")]
# The longest rows don't fit the scratch, whole or as the bucket of a common key.
LENGTHS = [1, 2, 3, 8, 9, 32, 33, 63, 64, 65, 127, 129, 255, 256, 257, 383, 1000, 4099, 70_001]


@pytest.mark.parametrize("cpu", SIMD_CPUS)
@pytest.mark.parametrize("kind", quick_first(KINDS, [KINDS[1]]), ids=str)
def test_against_an_inaccessible_page(cpu, kind):
    dtype, index = np.dtype(kind[0]), kind[1] and np.dtype(kind[1])
    rng, names = np.random.default_rng(0), set()
    for length in LENGTHS:
        for keys in varied_keys((2, length), dtype, seed=length):
            bucket = int(rng.choice([64, 4096, 1 << 30]))
            tuning = dataclasses.replace(SMALL_TASKS, cpu=cpu, task_bytes=1, bucket_bytes=bucket)
            with running_guarded(cpu, rng.choice(["start", "end"])) as ran:
                found = sort_rows(tuning, keys, index, True)
            order = order_of(keys)
            expected = np.take_along_axis(keys, order, 1), index and order.astype(index)
            assert_same_bits(found, expected)
            names |= {kernel.name for kernel in ran}
    passes = ["rows", "sample", "split", "buckets"] + ["restore"] * (dtype.kind == "f")
    assert names == {f"sort_{name}" for name in passes}
