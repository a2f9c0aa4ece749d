"""run_lengths's arguments and edge cases."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.cpu_executables import compile_on_cpu
from tests.support.grouping_reference import random_runs, runs
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same, assert_same_bits

KEYS = random_runs(999, 9)


def test_sorted_keys_give_what_unique_does():
    keys = np.sort(KEYS)
    found = jaxcompact.run_lengths(keys)
    expected = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    assert_same(
        (found.values, found.starts, found.ids, found.lengths), tuple(map(np.int32, expected))
    )


def test_runs_of_rows():
    found = jaxcompact.run_lengths(np.int32([[1, 2], [1, 2], [1, 3], [1, 2]]))
    assert_same(
        (found.values, found.lengths), (np.int32([[1, 2], [1, 3], [1, 2]]), np.int32([2, 1, 1]))
    )


@pytest.mark.parametrize("size", [None, 5, 1000])
@pytest.mark.slow
def test_runs_of_several_columns(live_backend, size):
    high, low = KEYS // 4, np.float32([0, np.nan, 1, 2])[np.stack([KEYS % 2, KEYS % 4 // 2], 1)]
    keys = {"high": high, "low": low, "none": np.zeros((len(KEYS), 0), bool)}
    found = jaxcompact.run_lengths(keys, size=size, fill_value={"high": -1, "low": 7, "none": 0})
    expected = jaxcompact.run_lengths(KEYS, size=size)
    padded = lambda x, fill: np.concatenate([x, np.full_like(x[:1], fill)])[expected.starts]
    values = jax.tree.map(padded, keys, {"high": -1, "low": 7, "none": 0})
    assert_same(found, dataclasses.replace(expected, values=values))


def test_without_a_size_the_length_is_exact(live_backend):
    assert_same(jaxcompact.run_lengths(KEYS), runs(KEYS))
    assert_same(jax.jit(lambda: jaxcompact.run_lengths(KEYS))(), runs(KEYS))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_nans_are_equal_and_so_are_zeros(dtype):
    keys = np.array([np.nan, -np.nan, -0.0, 0.0, np.inf, np.inf, np.nan, 1]).astype(
        jnp.dtype(dtype)
    )
    found = jaxcompact.run_lengths(keys, size=5)
    assert found.lengths.tolist() == [2, 2, 2, 1, 1]
    assert_same_bits(found.values, keys[[0, 2, 4, 6, 7]])


def test_any_byte_but_zero_is_true():
    assert jaxcompact.run_lengths(np.uint8([1, 2, 0]).view(bool)).lengths.tolist() == [2, 1]


def test_subnormal_numbers_differ():
    assert jaxcompact.run_lengths(np.float32([0, 1e-40, 1e-40, 2e-40])).lengths.tolist() == [
        1,
        2,
        1,
    ]


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4])
def test_a_kept_run_has_its_true_length(size):
    found = jaxcompact.run_lengths(np.int8([4, 4, 9, 9, 9, 4]), size=size)
    assert found.lengths.tolist() == [2, 3, 1, 0][:size]
    assert found.valid.tolist() == [True, True, True, False][:size]
    assert found.overflowed == (size < 3) and found.count == 3
    assert found.ids.tolist() == [0, 0, 1, 1, 1, 2]


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("length", [0, 1])
def test_hardly_any_keys(length, size):
    keys = np.ones(length, np.float32)
    assert_same(jaxcompact.run_lengths(keys, size=size, fill_value=7), runs(keys, size, 7))


def test_a_batch_has_its_own_fills_and_flags():
    find = lambda keys, fill: jaxcompact.run_lengths(keys, size=2, fill_value=fill)
    found = jax.vmap(find)(np.int32([[1, 1, 1], [1, 2, 3]]), np.int32([-1, -2]))
    assert found.values.tolist() == [[1, -1], [1, 2]]
    assert found.valid.tolist() == [[True, False], [True, True]]
    assert found.overflowed.tolist() == [False, True]


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"keys": (KEYS, KEYS[1:])}, ValueError, r"keys\[1\] must have 999 rows, as keys\[0\] has"),
        ({"keys": np.int32(1)}, ValueError, "keys must start with an axis of rows"),
        ({"keys": {}}, TypeError, "keys must be an array, got dict"),
        ({"keys": [1, 1]}, TypeError, "keys must be an array, got list"),
        ({"size": -1}, ValueError, "size must be 0 or more"),
        ({"fill_value": 0.5}, (TypeError, ValueError), "fill_value.*keys"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"run_lengths: .*{message}"):
        jaxcompact.run_lengths(**{"keys": KEYS, "size": 5, **arguments})


def test_traced_keys_need_a_size():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="Pass a static size="):
        jax.jit(jaxcompact.run_lengths)(KEYS)


@pytest.mark.cpu
def test_unused_results_cost_nothing():
    def compiled(used):
        one_result = lambda keys: getattr(jaxcompact.run_lengths(keys, size=777), used)
        return compile_on_cpu(one_result, jnp.zeros(99_999)).as_text()

    assert "s32[99999]" not in compiled("lengths") and "f32[77" not in compiled("lengths")
    assert "s32[99999]" in compiled("ids") and "[778]" not in compiled("ids")


@pytest.mark.slow
def test_leaves_may_vary_over_different_mesh_axes():
    lengths = lambda *keys: jaxcompact.run_lengths(keys, size=3).lengths
    specs = {"in_specs": (jax.P("i"), jax.P()), "out_specs": jax.P("i")}
    with jax.set_mesh(mesh := make_mesh(2)):
        keys = shard(mesh, np.int32([1, 1, 2, 3, 3, 3]), "i"), jnp.array([1, 1, 2])
        assert jax.shard_map(lengths, **specs)(*keys).tolist() == [2, 1, 0, 2, 1, 0]
