"""Which kernels the grouping functions launch, and what they leave to XLA."""

import functools

import jax
import numpy as np
import pytest

import jaxcompact
from jaxcompact._explain import choices_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.grouping_reference import grouped, random_keys, repeated
from tests.support.reference import assert_same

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
