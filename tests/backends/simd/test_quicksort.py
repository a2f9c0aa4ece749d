"""No keys make the quicksort quadratic. The tests count the keys that it partitions."""

import ctypes
import math

import numpy as np
import pytest

from devtools.crafted_keys import CRAFTS, Routine
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.sorting import quicksort
from jaxcompact._backends.simd.sorting.packed_keys import PackedType
from tests.support.simd.targets import module_of
from tests.support.tiers import quick_first

pytestmark = pytest.mark.simd

LENGTH = 8192


def passes_to_sort(limbs):
    """Sorts the columns of `limbs` in place. Returns how often the average key was partitioned."""
    kind, compiler, counts = PackedType(limbs.dtype, len(limbs)), Compiler(), []

    def build(routine, name, link=None):
        return Routine(*compiler.load(module_of(routine, compiler.processor, link, name), [name]))

    partition = build(quicksort.Partition(kind), "partition")
    counting = Routine(lambda *arguments: counts.append(arguments[2]) or partition(*arguments))
    sort = build(
        quicksort.Quicksort(kind), "sort", lambda _: ctypes.cast(counting, ctypes.c_void_p).value
    )
    expected = limbs[:, np.lexsort(limbs[::-1])]
    sort(limbs.ctypes.data, limbs.shape[1], limbs.shape[1], 0, limbs.shape[1])
    np.testing.assert_array_equal(limbs, expected)
    return sum(counts) / limbs.shape[1]


@pytest.mark.parametrize("dtype", quick_first(["int32", "int64"], ["int32"]))
@pytest.mark.parametrize("craft", CRAFTS)
def test_crafted_keys_cost_at_most_a_pass_for_each_bit(craft, dtype):
    passes = passes_to_sort(CRAFTS[craft](LENGTH, dtype)[None])
    assert passes <= math.log2(LENGTH) + np.iinfo(dtype).bits


@pytest.mark.slow
def test_the_crafted_keys_would_defeat_samples_alone(monkeypatch):
    monkeypatch.setattr(quicksort, "_LOPSIDED", 1 << 40)
    assert passes_to_sort(CRAFTS["against samples"](LENGTH, "int32")[None]) > 100


@pytest.mark.slow
@pytest.mark.parametrize("dtype, limbs", [("int32", 1), ("int64", 1), ("int64", 2)])
def test_midpoints_sort_any_keys_when_every_sample_is_the_worst(monkeypatch, dtype, limbs):
    def first_key(keys, *_):
        return [limb.broadcast(keys.kind.lanes) for limb in keys.load(0, lanes=1)]

    monkeypatch.setattr(quicksort, "_sample", first_key)
    monkeypatch.setattr(quicksort, "_LOPSIDED", 1)  # Nearly every partition then counts as such.
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    spread = rng.integers(limits.min, limits.max, LENGTH, dtype) >> rng.integers(
        0, limits.bits, LENGTH
    )
    extremes = rng.choice([limits.min, -1, 0, limits.max - 1, limits.max], LENGTH)
    for keys in spread, extremes:
        packed = np.array([keys, rng.permutation(LENGTH)][:limbs], dtype)
        assert passes_to_sort(packed) <= 2 * math.log2(LENGTH) + limits.bits
