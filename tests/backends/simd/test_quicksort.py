"""No keys make the quicksort quadratic. The tests count the words that it partitions."""

import ctypes
import math

import numpy as np
import pytest

from devtools.crafted_keys import CRAFTS, Routine
from jaxcompact._backends.simd.catalogue import WordRoutine, WordType
from jaxcompact._backends.simd.code import Compiler
from jaxcompact._backends.simd.code.vectors import in_lanes
from jaxcompact._backends.simd.kernels import define_kernel, quicksort
from tests.support.tiers import quick_first

pytestmark = pytest.mark.simd

LENGTH = 8192


def passes_to_sort(parts):
    """Sorts the columns of `parts` in place. Returns how often the average word was partitioned."""
    kind, compiler, counts = WordType(parts.itemsize, len(parts)), Compiler(), []

    def build(name, partitions, link=None):
        module = define_kernel(WordRoutine(kind, partitions), compiler.processor, link, name).module
        return Routine(*compiler.load(module, [name]))

    partition = build("partition", True)
    counting = Routine(lambda *arguments: counts.append(arguments[2]) or partition(*arguments))
    sort = build("sort", False, lambda _: ctypes.cast(counting, ctypes.c_void_p).value)
    expected = parts[:, np.lexsort(parts[::-1])]
    sort(parts.ctypes.data, parts.strides[0], parts.shape[1], 0, 0)
    np.testing.assert_array_equal(parts, expected)
    return sum(counts) / parts.shape[1]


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
@pytest.mark.parametrize("dtype, parts", [("int32", 1), ("int64", 1), ("int64", 2)])
def test_midpoints_sort_any_words_when_every_sample_is_the_worst(monkeypatch, dtype, parts):
    def first_word(words, place, *_):
        return [in_lanes(part, words.lanes) for part in words.load(place, 0, 1)]

    monkeypatch.setattr(quicksort, "_sample", first_word)
    monkeypatch.setattr(
        quicksort, "_LOPSIDED", 1
    )  # Nearly every partition then counts as lopsided.
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    spread = rng.integers(limits.min, limits.max, LENGTH, dtype) >> rng.integers(
        0, limits.bits, LENGTH
    )
    extremes = rng.choice([limits.min, -1, 0, limits.max - 1, limits.max], LENGTH)
    for keys in spread, extremes:
        words = np.array([keys, rng.permutation(LENGTH)][:parts], dtype)
        assert passes_to_sort(words) <= 2 * math.log2(LENGTH) + limits.bits
