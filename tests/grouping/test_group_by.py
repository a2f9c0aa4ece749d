"""group_by's arguments, its edge cases, and the path that it takes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._explain import choices_of
from tests.support import backends
from tests.support.choices import primitives_of
from tests.support.cpu_executables import compile_on_cpu
from tests.support.grouping_reference import grouped, random_keys
from tests.support.reference import assert_same, random_bits, random_mask

KEYS = random_keys((9, 11), 5)
both_kinds = pytest.mark.parametrize("keys", [KEYS, KEYS > 1], ids=["integers", "booleans"])


@both_kinds
def test_a_pytree_and_the_way_back(keys):
    values = {"a": random_keys((9, 11), 999), "b": (random_keys((9, 11, 2, 3), 999, "int16"), None)}
    found = jaxcompact.group_by(keys, values, num_groups=5)
    assert_same(found, grouped(keys, values, 5))
    assert_same(found.values["a"][found.positions], values["a"].ravel())


def test_prng_keys_as_values():
    data = random_bits((9, 11, 2), "uint32")
    found = jaxcompact.group_by(KEYS, jax.random.wrap_key_data(data), num_groups=5).values
    assert_same(jax.random.key_data(found), grouped(KEYS, data, 5).values)


@both_kinds
@pytest.mark.parametrize("num_groups", [0, 1, 3])
def test_keys_without_a_group_go_last(live_backend, keys, num_groups):
    assert_same(jaxcompact.group_by(keys, num_groups=num_groups), grouped(keys, None, num_groups))


@pytest.mark.parametrize("dtype", [bool, np.int32])
@pytest.mark.parametrize("shape", [(0,), (3, 0), ()], ids=str)
def test_no_keys_or_a_scalar(shape, dtype):
    keys, values = np.ones(shape, dtype), np.ones((*shape, 2), np.float32)
    assert_same(jaxcompact.group_by(keys, values, num_groups=3), grouped(keys, values, 3))


@pytest.mark.usefixtures("on_the_cpu")
def test_a_mask_too_long_to_number_twice_is_sorted():
    for length, sorts in (2**30 - 1, False), (2**30, True):
        mask = jax.ShapeDtypeStruct((length,), bool)
        assert ("group" in primitives_of(jaxcompact.group_by, mask, num_groups=2)) == sorts


def test_any_byte_but_zero_is_true():
    raw = random_keys(999, 3, "uint8")
    assert_same(jaxcompact.group_by(raw.view(bool), num_groups=2), grouped(raw != 0, None, 2))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"keys": np.float32(KEYS)}, TypeError, "keys must hold integers or booleans.*astype"),
        ({"keys": [1, 2]}, TypeError, "keys must be an array, got list"),
        ({"num_groups": -1}, ValueError, "num_groups must be 0 or more, got -1"),
        ({"num_groups": None}, TypeError, "num_groups must be an integer, got None"),
        ({"num_groups": 2.0}, TypeError, "num_groups must be an integer, got 2.0"),
        ({"num_groups": 2**31}, ValueError, "num_groups is 2147483648.*jax_enable_x64"),
        (
            {"values": {"x": KEYS.T}},
            ValueError,
            r"the shape of values\['x'\] must start with the keys' shape \(9, 11\), got \(11, 9\)",
        ),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"group_by: {message}"):
        jaxcompact.group_by(**{"keys": KEYS, "num_groups": 5, **arguments})


def test_a_traced_number_of_groups():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="num_groups must be static"):
        jax.jit(lambda n: jaxcompact.group_by(KEYS, num_groups=n))(5)


def choice_on_cpu(num_groups, keys=KEYS):
    with jax.default_device(jax.devices("cpu")[0]):
        (choice,) = choices_of(jaxcompact.group_by, keys, num_groups=num_groups)
    return choice.form, len(choice.misses)


@pytest.mark.usefixtures("native_loops")
def test_the_vector_kernels_sort_where_the_groups_are_many():
    keys = random_keys((9, 111), 9999)
    with jaxcompact.options(simd=True):
        assert choice_on_cpu(5, keys) == ("counting sort", 0)
        assert choice_on_cpu(9999, keys) == ("kernel that sorts", 0)
        assert_same(jaxcompact.group_by(keys, num_groups=9999), grouped(keys, None, 9999))


@pytest.mark.cpu
@pytest.mark.usefixtures("native_loops")
def test_the_choice_of_a_sort():
    assert choice_on_cpu(5) == ("counting sort", 0)
    assert choice_on_cpu(9999) == ("stable sort", 0)
    with backends.forcing("portable"):
        assert choice_on_cpu(5) == ("stable sort", 1)


def test_no_loop_where_xla_would_interpret_it(no_native_loops):
    assert choice_on_cpu(5) == ("stable sort", 1)
    assert_same(jaxcompact.group_by(KEYS, num_groups=5), grouped(KEYS, None, 5))


def test_a_partition_counts_its_mask_once_and_does_not_sort():
    partition = functools.partial(jaxcompact.group_by, num_groups=2)
    with jax.default_device(jax.devices("cpu")[0]):
        choices = choices_of(lambda mask: partition(mask).indices, random_mask(999, 0.5))
    steps = [choice.primitive.removeprefix("jaxcompact_") for choice in choices]
    assert steps == ["tile_count", "block_scan", "scatter"]


@pytest.mark.cpu
@pytest.mark.parametrize(
    "used, loops", [("counts", 1), ("offsets", 2), ("indices", 3), ("positions", 3)]
)
@pytest.mark.usefixtures("native_loops")
def test_unused_results_cost_nothing(used, loops):
    def one_result(keys, values):
        return getattr(jaxcompact.group_by(keys, values, num_groups=9), used)

    program = compile_on_cpu(one_result, jnp.zeros(9999, int), jnp.zeros(9999)).as_text()
    assert program.count(" while(") == loops and "f32[9999]" not in program
