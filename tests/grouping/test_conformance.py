"""Every backend groups, finds runs and repeats as NumPy does, bit for bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.grouping_reference import (
    grouped,
    random_keys,
    random_runs,
    repeated,
    runs,
    varied_counts,
    varied_keys,
)
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    random_bits,
    random_mask,
    rowwise,
    varied_masks,
)
from tests.support.tiers import SLOW, on_backends, on_compacting_backends, quick_first

DTYPES = {
    "x32": "bool int4 int8 uint16 float16 bfloat16 float32 complex64 float8_e4m3fn float4_e2m1fn",
    "x64": "int64 uint64 float64 complex128",
}
both_widths = pytest.mark.parametrize("width", DTYPES)


def check_groups(build, shape, num_groups, all_keys):
    all_keys, values = list(all_keys), random_bits(shape, "float32")
    group = jax.vmap(functools.partial(jaxcompact.group_by, num_groups=num_groups))
    run = build(group, all_keys[0], values)
    for keys in all_keys:
        expected = rowwise(lambda keys, x: grouped(keys, x, num_groups), keys, values)
        assert_same_bits(run(keys, values), expected)


# A GPU's tile has 4,096 keys, and a lane counts every 32nd bucket. The last is for other keys.
SHAPES_AND_GROUPS = {
    "ragged tiles": ((2, TILE + 811), 64),
    "one group": ((1, 5003), 1),
    "a bucket for each lane": ((1, TILE), 31),
    "one bucket more": ((3, 4097), 32),
    "the most that the kernels take": ((1, 2 * TILE + 5), 256),
    "more groups than keys": ((2, 13), 200),
    "short rows": ((37, 101), 7),
    "one key": ((1, 1), 3),
}


@pytest.mark.parametrize("case", quick_first(SHAPES_AND_GROUPS, ["ragged tiles"]))
@on_backends()
def test_integer_keys(build, case):
    shape, num_groups = SHAPES_AND_GROUPS[case]
    check_groups(build, shape, num_groups, varied_keys(shape, num_groups))


@pytest.mark.parametrize("num_groups", [4099, 70_000])
def test_many_groups(live_backend, num_groups):
    keys = random_keys(3 * TILE + 5, num_groups)
    assert_same(jaxcompact.group_by(keys, num_groups=num_groups), grouped(keys, None, num_groups))


ROWS = [(2, TILE + 811), (1, 2 * TILE), (37, 101), (3, 1)]
each_shape = pytest.mark.parametrize("shape", quick_first(ROWS, ROWS[:1]), ids=str)


@each_shape
@on_compacting_backends(gpu=SLOW, tpu=SLOW)
def test_boolean_keys(build, shape):
    check_groups(build, shape, 2, varied_masks(shape))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int4", "int8", "uint8", "int16", "uint32", "int64", "uint64"])
@on_backends()
def test_keys_of_every_dtype(build, dtype):
    """There are more groups than the narrow dtypes can name, and no wide key may wrap into one."""
    shape, dtype = (1, 4500), jnp.dtype(dtype)
    any_bits, small = random_bits(shape, dtype), random_keys(shape, 200, dtype)
    above_32_bits = (random_keys(shape, 200, "int64") + 2**32 * random_mask(shape, 0.5)).astype(
        dtype
    )
    with jax.enable_x64(dtype.itemsize == 8):
        check_groups(build, shape, 200, [any_bits, small, above_32_bits])


@pytest.mark.slow
@pytest.mark.parametrize("kept", ["indices", "positions", "counts"])
@on_backends()
def test_one_result_alone(build, kept):
    keys = random_keys(TILE + 811, 40)
    run = build(lambda keys: getattr(jaxcompact.group_by(keys, num_groups=40), kept), keys)
    assert_same(run(keys), getattr(grouped(keys, None, 40), kept))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(20))
@on_backends()
def test_random_shapes(build, seed):
    rng = np.random.default_rng(seed)
    length, num_groups = int(2 ** rng.uniform(0, 15)), int(2 ** rng.uniform(0, 8))
    shape = int(2 ** rng.uniform(0, min(6, np.log2(50_000 / length)))), length
    with jax.enable_x64(seed % 4 == 0):
        check_groups(build, shape, num_groups, varied_keys(shape, num_groups))


@each_shape
@on_compacting_backends(gpu=SLOW, tpu=SLOW)
@pytest.mark.slow
def test_runs(build, shape):
    size = shape[1] // 3 + 2
    find = jax.vmap(functools.partial(jaxcompact.run_lengths, size=size, fill_value=-1))
    run = build(find, np.zeros(shape, np.int32))
    for keys in (random_runs(shape, mean_length) for mean_length in (1, 2, 7, 3000, np.inf)):
        assert_same(run(keys), rowwise(lambda row: runs(row, size, -1), keys))


@each_shape
@on_backends(gpu=SLOW)
def test_repeats(build, shape):
    a, total = random_bits(shape, "float32"), shape[1] + 5
    repeat = jax.vmap(functools.partial(jaxcompact.repeat, total_repeat_length=total))
    run = build(repeat, a, np.zeros(shape, np.int32))
    for counts in varied_counts(shape):
        expected = rowwise(lambda a, counts: repeated(a, counts, total), a, counts)
        assert_same_bits(run(a, counts), expected)


@pytest.mark.slow
@both_widths
def test_values_of_every_dtype(live_backend, width):
    keys, counts = random_keys(999, 9), random_keys(999, 3)
    values = [random_bits((999, 2), jnp.dtype(name)) for name in DTYPES[width].split()]

    @jax.jit
    def move(keys, counts, values):
        groups = [jaxcompact.group_by(k, values, num_groups=9) for k in (keys, keys > 4)]
        repeat = functools.partial(jaxcompact.repeat, axis=0)
        uneven = [repeat(x, counts, total_repeat_length=1500) for x in values]
        return groups, uneven, [repeat(x, 3) for x in values]

    with jax.enable_x64(width == "x64"):
        groups = [grouped(k, values, 9) for k in (keys, keys > 4)]
        uneven, even = [repeated(x, counts, 1500) for x in values], [x.repeat(3, 0) for x in values]
        assert_same_bits(move(keys, counts, values), (groups, uneven, even))


@pytest.mark.slow
@both_widths
@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy, of the signalling NaNs
def test_runs_of_every_dtype(live_backend, width):
    for name in DTYPES[width].split():
        keys = random_bits((300,), jnp.dtype(name)).repeat(random_keys(300, 3) % 4)
        with jax.enable_x64(width == "x64"):
            assert_same_bits(jaxcompact.run_lengths(keys, size=200), runs(keys, 200))
