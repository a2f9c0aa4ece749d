"""Every backend moves values as NumPy does, bit for bit, there and back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.conformance import check_round_trip
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    compacted,
    expanded,
    random_bits,
    random_mask,
    varied_masks,
)
from tests.support.tiers import SLOW, compaction_cases, on_compacting_backends

SHAPES_AND_SIZES = {
    "ragged tail, truncated": ((1, 3 * TILE + 1013), 2 * TILE - 5),
    "mostly padding": ((1, 100), 5 * TILE + 3),
    "long unaligned rows": ((3, TILE + 811), TILE),
    "short unaligned rows": ((37, 1001), 600),
    "many tiny rows": ((1001, 3), 2),
}


with_the_tpu = on_compacting_backends(tpu=SLOW)


@compaction_cases(SHAPES_AND_SIZES, quick=["long unaligned rows", "many tiny rows"])
def test_scalars_and_rows(build, case):
    shape, size = SHAPES_AND_SIZES[case]
    check_round_trip(build, shape, size, [("float32", ()), ("int16", (3,))], varied_masks(shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    "names, x64",
    [
        ("bool int8 uint16 int32 float16 bfloat16 complex64 float8_e4m3fn float8_e5m2fnuz", False),
        ("int64 uint64 float64 complex128 uint8", True),
    ],
)
@with_the_tpu
def test_every_dtype(build, names, x64):
    shape, size = SHAPES_AND_SIZES["short unaligned rows" if x64 else "long unaligned rows"]
    leaves = [(jnp.dtype(name), ()) for name in names.split()] + [(jnp.bfloat16, (2, 1))]
    with jax.enable_x64(x64):
        check_round_trip(build, shape, size, leaves, [random_mask(shape, 0.6)])


@with_the_tpu
@pytest.mark.slow
def test_dtypes_of_four_bits(build):
    leaves = [(jnp.int4, ()), (jnp.float4_e2m1fn, ())]
    check_round_trip(build, (1, 101), 67, leaves, [random_mask((1, 101), 0.6)])


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(30))
@with_the_tpu
def test_random_shapes(build, seed):
    rng = np.random.default_rng(seed)
    length = int(2 ** rng.uniform(0, 16))
    shape = (int(2 ** rng.uniform(0, np.log2(100_000 / length))), length)
    size = int(length * rng.uniform(0, 1.3)) + 1
    leaves = [(rng.choice(["uint8", "float16", "float32"]), row) for row in ((), (), (2,))]
    with jax.enable_x64(seed % 4 == 0):
        check_round_trip(build, shape, size, leaves, varied_masks(shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, size, row", [((2, 0), 3, ()), ((2, 5), 0, ()), ((2, 5), 3, (0,))], ids=str
)
@with_the_tpu
def test_empty_inputs_and_results(build, shape, size, row):
    check_round_trip(build, shape, size, [("float32", row)], [np.ones(shape, bool)])


@with_the_tpu
@pytest.mark.slow
def test_more_leaves_than_one_launch_takes(build):
    mask, values = random_mask(50, 0.5), list(random_bits((18, 50), "float32"))
    run = build(lambda mask, values: jaxcompact.compact(mask, values, size=30).values, mask, values)
    assert_same_bits(run(mask, values), [compacted(mask, x, 30, 0) for x in values])


@with_the_tpu
@pytest.mark.slow
def test_leaves_with_different_numbers_of_rows(build):
    mask = random_mask(TILE + 811, 0.5)
    rows = [random_bits(shape, "float32") for shape in ((1,), (4200,), (2 * TILE,), (7, 2))]
    run = build(lambda mask, rows: jaxcompact.expand(mask, rows, fill_value=7), mask, rows)
    assert_same_bits(run(mask, rows), [expanded(mask, x, 7) for x in rows])


@with_the_tpu
@pytest.mark.slow
def test_prng_keys(build):
    mask, data = random_mask((9, 11), 0.5), random_bits((9, 11, 2), "uint32")

    def round_trip(mask, data):
        keys = jax.random.wrap_key_data(data)
        kept = jaxcompact.compact(mask, keys, size=70, fill_value=keys[0, 0]).values
        assert kept.dtype == keys.dtype
        return jax.random.key_data(kept), jax.random.key_data(jaxcompact.expand(mask, kept))

    expected = compacted(mask, data, 70, data[0, 0]), data * mask[..., None]
    assert_same(build(round_trip, mask, data)(mask, data), expected)
