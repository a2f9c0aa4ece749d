"""Every backend gives NumPy's indices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.conformance import SHAPES_AND_SIZES, check_rows, find_in_rows
from tests.support.reference import (
    assert_same,
    counts,
    flat_indices,
    pad_to,
    random_mask,
    varied_masks,
)
from tests.support.tiers import SLOW, SWEEP, compaction_cases, on_compacting_backends

with_the_tpu = on_compacting_backends(tpu=SLOW)
QUICK = (
    "ragged tail, truncated",
    "mostly padding",
    "long unaligned rows",
    "short unaligned rows",
    "many tiny rows",
)


@compaction_cases(SHAPES_AND_SIZES, QUICK)
def test_indices_padding_and_count(build, case):
    shape, size = SHAPES_AND_SIZES[case]
    check_rows(build, shape, size, varied_masks(shape))


@pytest.mark.parametrize("case", ["long unaligned rows", "short unaligned rows", "mostly padding"])
@with_the_tpu
@pytest.mark.slow
def test_int64_indices(build, case):
    shape, size = SHAPES_AND_SIZES[case]
    with jax.enable_x64(True):
        check_rows(build, shape, size, varied_masks(shape))


@with_the_tpu
def test_more_tiles_than_a_warp_scans(build):
    shape = (70 * TILE + 5,)
    check_rows(build, shape, 150_000, [random_mask(shape, 0.25)])


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
@with_the_tpu
def test_random_shapes(build, seed):
    rng = np.random.default_rng(seed)
    length = int(2 ** rng.uniform(0, 16))
    shape = (int(2 ** rng.uniform(0, np.log2(150_000 / length))), length)
    size = int(length * rng.uniform(0, 1.3)) + 1
    with jax.enable_x64(seed % 4 == 0):
        check_rows(build, shape, size, varied_masks(shape))


@pytest.mark.parametrize(
    "shape, size", [((0,), 4), ((0,), 0), ((13,), 0), ((0, 13), 7), ((3, 0), 2)], ids=str
)
@with_the_tpu
def test_empty_inputs_and_results(build, shape, size):
    check_rows(build, shape, size, [np.ones(shape, bool)])


@on_compacting_backends(gpu=SLOW, tpu=SWEEP)
@pytest.mark.parametrize("fill", [None, -1, (7, -8, 9)], ids=str)
@pytest.mark.slow
def test_coordinates(build, fill):
    mask, size = random_mask((11, 7, 130), 0.3), 3200
    both = lambda mask: (
        jaxcompact.nonzero(mask, size=size, fill_value=fill),
        jaxcompact.argwhere(mask, size=size, fill_value=fill),
    )
    expected = pad_to(np.argwhere(mask).astype(np.int32), size, fill or 0)
    assert 0 < mask.sum() < size
    assert_same(build(both, mask)(mask), (tuple(expected.T), expected))


@with_the_tpu
@pytest.mark.slow
def test_predicate_with_a_traced_threshold(build):
    x = np.random.default_rng(0).normal(size=(3, 2731)).astype(np.float32)
    find = lambda x, limit: jaxcompact.findall(lambda v: jnp.abs(v) < limit, x, size=TILE + 1)
    limit = np.float32(0.7)
    assert_same(build(find, x, limit)(x, limit), flat_indices(abs(x).ravel() < limit, TILE + 1))


@pytest.mark.parametrize("case", ["ragged tail, truncated", "under a vector"])
@with_the_tpu
def test_any_bool_byte_but_zero_is_true(build, case):
    (length,), size = SHAPES_AND_SIZES[case]
    raw = np.random.default_rng(0).choice(np.uint8([0, 0, 0, 1, 2, 4, 128, 254, 255]), length)
    run = build(find_in_rows(size, 1), raw.view(bool), np.int32(0))
    assert_same(run(raw.view(bool), np.int32(0)), (flat_indices(raw, size), counts(raw)))
