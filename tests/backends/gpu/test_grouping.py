"""Which kernels the grouping functions launch, and what they leave to XLA."""

import functools

import jax
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from jaxcompact._explain import choices_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.grouping_reference import grouped, random_keys, repeated
from tests.support.reference import assert_same, random_mask, varied_masks

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
KEYS = random_keys(20_003, 64)


@pytest.mark.parametrize(
    "used, kernels",
    [
        ("indices", ["group_count", "block_scan", "group_scatter"]),
        ("counts", ["group_count", "block_scan"]),
    ],
)
def test_a_histogram_a_scan_and_a_scatter(emulate, used, kernels):
    program = emulate(lambda keys: getattr(jaxcompact.group_by(keys, num_groups=64), used), KEYS)
    assert_same(program(KEYS), getattr(grouped(KEYS, None, 64), used))
    assert program.launched == [f"jaxcompact_{name}" for name in kernels]


@pytest.mark.parametrize(
    "shape, num_groups, limit",
    [((1, 999), 257, "256 groups"), ((1, 2**31), 9, "2147483647 keys"), ((9999, 32), 9, "rows")],
)
def test_what_the_kernels_refuse_takes_a_sort(emulate, shape, num_groups, limit):
    group = jax.vmap(functools.partial(jaxcompact.group_by, num_groups=num_groups))
    with compiler.target(SM) as device, jax.enable_x64(True):
        keys = compiler.placed_on(device, jax.ShapeDtypeStruct(shape, np.int8))
        (choice,) = choices_of(group, keys)
    assert choice.form == "stable sort" and limit in choice.misses[0].reason


@pytest.mark.parametrize("algorithm, scans", [("auto", 6), ("lookback", 2)])
def test_repeat_runs_its_scans_under_the_options_that_it_was_traced_with(emulate, algorithm, scans):
    counts = KEYS % 3
    repeat = functools.partial(jaxcompact.repeat, total_repeat_length=19_999)
    program = emulate(repeat, KEYS, counts, algorithm=algorithm)
    assert_same(program(KEYS, counts), repeated(KEYS, counts, 19_999))
    assert len(program.launched) == scans


def test_lookback_scans_the_histograms(emulate):
    keys = random_keys(33 * 4096, 256)  # Their counts are more than one block scans.
    group = functools.partial(jaxcompact.group_by, num_groups=256)
    program = emulate(group, keys, algorithm="lookback")
    assert_same(program(keys), grouped(keys, None, 256))
    assert len(program.launched) == 3


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("shape", [(1, 3 * TILE + 37), (3, TILE + 1), (5, 301)], ids=str)
def test_a_partition_counts_its_mask_once(emulate, shape, x64):
    group = jax.vmap(functools.partial(jaxcompact.group_by, num_groups=2))
    with jax.enable_x64(x64):
        program = emulate(group, np.zeros(shape, bool))
        for masks in varied_masks(shape):
            found = program(masks)
            order = masks.argsort(stable=True)
            np.testing.assert_array_equal(found.indices, order)
            np.testing.assert_array_equal(found.positions, order.argsort())
            np.testing.assert_array_equal(found.counts[:, 1], masks.sum(1))
    kernels = ["tile_count", "partition_indices", "partition_positions"]
    kernels += ["block_scan"] * (shape[1] > TILE)
    assert sorted(program.launched) == sorted(f"jaxcompact_{name}" for name in kernels)


def test_a_partition_of_many_short_rows_is_a_compaction(emulate):
    masks = random_mask((600, 20), 0.5)
    program = emulate(jax.vmap(lambda mask: jaxcompact.group_by(mask, num_groups=2).indices), masks)
    assert_same(program(masks), np.int32(masks.argsort(stable=True)))
    assert program.launched == ["jaxcompact_count_and_scatter"]
