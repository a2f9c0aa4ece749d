"""Which kernels the grouping functions launch, and what they leave to XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from jaxcompact._explain import choices_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.grouping_reference import grouped, random_keys, repeated
from tests.support.reference import assert_same, random_mask, varied_masks
from tests.support.scan_reference import odd_maps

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


@pytest.mark.parametrize("algorithm, scans", [("scan_scatter", 6), ("auto", 2)])
def test_repeat_runs_its_scans_under_the_options_that_it_was_traced_with(emulate, algorithm, scans):
    counts = KEYS % 3
    repeat = functools.partial(jaxcompact.repeat, total_repeat_length=19_999)
    program = emulate(repeat, KEYS, counts, algorithm=algorithm)
    assert_same(program(KEYS, counts), repeated(KEYS, counts, 19_999))
    assert len(program.launched) == scans


def test_with_no_groups_the_keys_keep_their_order(emulate):
    program = emulate(lambda keys: jaxcompact.group_by(keys, num_groups=0).indices, KEYS)
    assert_same(program(KEYS), np.arange(KEYS.size, dtype=np.int32))


def with_offsets(lengths, first=0):
    return np.int32(first + np.cumsum([0, *lengths]))


@pytest.mark.parametrize("row", [(), (3,), (33,)], ids=str)
def test_segments_of_any_lengths_take_one_pass(emulate, row):
    """A tile may hold only rows, or only empty segments, and a segment may end at its edge."""
    tile = 31 * 256 // {(): 1, (3,): 4, (33,): 32}[row]
    lengths = [tile - 3, *[0] * (2 * tile), 2 * tile + 5, 1, *[tile - 1] * 2, 7]
    x, rng = odd_maps((sum(lengths) + 9, *row))[0], np.random.default_rng(0)
    init = rng.integers(0, 99, (len(lengths), *row), np.int32)
    reduce = lambda x, offsets, init: jaxcompact.segment_reduce(jnp.add, x, offsets, init=init)
    program = emulate(reduce, x, with_offsets(lengths), init)
    for offsets in with_offsets(lengths, 2), with_offsets(rng.permutation(lengths)):
        totals = np.diff(np.insert(x.cumsum(0), 0, 0, axis=0)[offsets], axis=0)
        assert_same(program(x, offsets, init), np.int32(init + totals))
    assert program.launched[-2:] == ["jaxcompact_segment_bounds", "jaxcompact_segment_reduce"]


@pytest.mark.parametrize(
    "fn, length, algorithm",
    [(jnp.multiply, 99, "auto"), (jnp.add, 2**31 - 9, "auto"), (jnp.add, 99, "scan_scatter")],
)
def test_other_segments_take_a_scan_with_resets(emulate, fn, length, algorithm):
    reduce = functools.partial(jaxcompact.segment_reduce, fn, init=1)
    args = jax.ShapeDtypeStruct((length,), np.float32), np.zeros(20, np.int32)
    with compiler.target(SM) as device, jaxcompact.options(algorithm=algorithm):
        choices = choices_of(reduce, *compiler.placed_on(device, args))
    assert {(each.primitive, each.backend) for each in choices} == {
        ("jaxcompact_block_scan", "gpu")
    }


def test_no_scatter_is_told_that_its_indices_are_sorted():
    """XLA's kernel for those is several times slower."""

    def program(x, counts):
        segments = lambda x: jaxcompact.segment_reduce(
            lambda a, b: a + b + a * b, x, counts, init=0
        )
        return (
            jaxcompact.repeat(x, counts, total_repeat_length=999),
            jaxcompact.flatnonzero(x, size=99),
            jaxcompact.expand(x > 0, x[:3], into=x),
            jax.grad(lambda x: segments(x).sum())(x),
        )

    with jaxcompact.options("xla"):
        traced = jax.jit(program).trace(np.float32(KEYS), KEYS)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    scatters = [line for line in text.splitlines() if "stablehlo.scatter" in line]
    assert len(scatters) >= 3 and not any("indices_are_sorted = true" in x for x in scatters)


def test_lookback_scans_the_histograms(emulate):
    keys = random_keys(57 * 4096, 256)  # Their counts are more than one block scans.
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
