"""repeat is a drop-in for jax.numpy's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from devtools.hlo import collectives
from tests.support.choices import primitives_of
from tests.support.grouping_reference import repeated
from tests.support.meshes import make_mesh, shard, spec
from tests.support.reference import assert_same, random_bits, rowwise
from tests.support.tiers import quick_first

A = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
THREE = np.int32([2, 0, 3])
CALLS = {
    "one count": (A, 2, None),
    "one count along an axis": (A, 3, -1),
    "one count in an array": (A, np.int32([2]), 1),
    "a count of zero": (A, 0, 1),
    "a JAX scalar": (A, jnp.int32(2), 0),
    "a count for each": (A, THREE, 1),
    "the last is zero": (A, np.int32([2, 1, 0]), -2),
    "all are zero": (A, 0 * THREE, 1),
    "flattened": (A, np.arange(24, dtype=np.int32) % 3, None),
    "counts with several axes": (A, A.astype(np.int32) % 3, None),
    "counts whose sum passes their dtype": (A, np.int8([100, 100, 100]), 1),
    "unsigned counts": (A, THREE.astype(np.uint8), 1),
    "a scalar": (np.float32(1.5), 3, None),
    "a Python number": (1.5, 3, None),
    "no slices": (A[:, :0], 2, 1),
    "no slices and no counts": (A[:, :0], THREE[:0], 1),
    "empty slices": (A[:0], THREE, 1),
}


@pytest.mark.parametrize("total", quick_first([None, 0, 4, 40], [4]))
@pytest.mark.parametrize("case", CALLS)
def test_the_same_as_jnp(case, total):
    a, repeats, axis = CALLS[case]
    wide = repeats if np.ndim(repeats) == 0 else repeats.astype(np.int32)  # jnp's sums would wrap.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        expected = jnp.repeat(a, wide, axis, total_repeat_length=total)
    assert_same(jaxcompact.repeat(a, repeats, axis, total_repeat_length=total), expected)


@pytest.mark.parametrize("repeats", [2, THREE, jnp.asarray(THREE)], ids=["int", "numpy", "jax"])
def test_known_counts_need_no_total_under_jit(repeats):
    found = jax.jit(lambda a: jaxcompact.repeat(a, repeats, 1))(A)
    assert_same(found, A.repeat(np.asarray(repeats), 1))


def test_traced_counts_need_a_total():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="static total_repeat_length="):
        jax.jit(lambda repeats: jaxcompact.repeat(A, repeats, 1))(THREE)
    assert primitives_of(jaxcompact.repeat, A, THREE, axis=1) in ({"repeat"}, {"block_scan"})


def test_a_traced_negative_count_is_zero():
    repeat = jax.jit(lambda repeats: jaxcompact.repeat(THREE, repeats, total_repeat_length=4))
    assert repeat(np.int32([-5, 2, 1])).tolist() == [0, 0, 3, 3]
    assert repeat(-1).tolist() == [3, 3, 3, 3]


def test_prng_keys():
    data = random_bits((3, 2), "uint32")
    for repeats in THREE, 2:
        found = jaxcompact.repeat(jax.random.wrap_key_data(data), repeats)
        assert_same(jax.random.key_data(found), data.repeat(repeats, 0))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"repeats": -1}, ValueError, "repeats must be 0 or more, got -1"),
        ({"repeats": THREE - 2}, ValueError, "repeats must be 0 or more, got -2"),
        ({"repeats": jnp.asarray(THREE - 2)}, ValueError, "repeats must be 0 or more, got -2"),
        ({"repeats": 2**70}, ValueError, "repeats is 1180591620717411303424"),
        ({"repeats": 1.5}, TypeError, "repeats must hold integers"),
        ({"repeats": [1, 2, 3]}, TypeError, "repeats must be an array, got list"),
        ({"repeats": THREE[:2]}, ValueError, r"repeats must have .* the 3 slices.*\(2,\)"),
        ({"repeats": THREE + 2**30}, ValueError, "repeats add up to 3221225477.*jax_enable_x64"),
        ({"axis": 3}, ValueError, "axis"),
        ({"total_repeat_length": -1}, ValueError, "total_repeat_length must be 0 or more"),
        ({"total_repeat_length": 2.0}, TypeError, "total_repeat_length must be an integer"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"repeat: {message}"):
        jaxcompact.repeat(**{"a": A, "repeats": THREE, "axis": 1, **arguments})


def test_a_sharded_axis():
    mesh, a, counts = make_mesh(4), A.reshape(8, 3), np.arange(8, dtype=np.int32) % 4
    args = shard(mesh, (a, counts), "i")
    with jax.set_mesh(mesh):
        whole, split = (jaxcompact.repeat(*args, 0, out_sharding=to) for to in (None, jax.P("i")))
    assert_same([whole, split], [a.repeat(counts, 0)] * 2)
    assert (spec(whole), spec(split)) == ((None, None), ("i", None))


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("sharded_axis", [0, 1])
def test_one_count_keeps_the_sharding(sharded_axis, axis, count):
    a, names = A.reshape(4, 6), [None] * sharded_axis + ["i"]
    sharded = shard(make_mesh(2), a, *names)
    compiled = jax.jit(lambda a: jaxcompact.repeat(a, count, axis)).lower(sharded).compile()
    assert_same(compiled(sharded), a.repeat(count, axis))
    if count and (axis, sharded_axis) != (None, 1):
        assert spec(compiled(sharded))[sharded_axis] == "i" and not collectives(compiled)


def test_numpy_counts_beyond_32_bits_do_not_wrap():
    found = jaxcompact.repeat(THREE, np.array([2**32, 1, 1]), total_repeat_length=3)
    assert found.tolist() == [2, 2, 2]


def test_a_batch_of_empty_results_in_half_floats():
    repeat = lambda a, counts: jaxcompact.repeat(a, counts, total_repeat_length=0)
    assert jax.vmap(repeat)(np.ones((2, 3), np.float16), A[:, :, 0]).shape == (2, 0)


def test_no_loop_where_xla_would_interpret_it(no_native_loops):
    call = functools.partial(jaxcompact.repeat, axis=1, total_repeat_length=5)
    assert primitives_of(call, A, THREE) == {"block_scan"}
    assert_same(call(A, THREE), A.repeat(THREE, 1))


@pytest.mark.parametrize("mean", [1, 4, 40])
@pytest.mark.slow
def test_runs_of_any_length_whatever_the_mean(live_backend, mean):
    counts = np.random.default_rng(0).geometric(1 / (mean + 1), (3, 500)).astype(np.int32) - 1
    repeat = functools.partial(jaxcompact.repeat, total_repeat_length=500 * mean)
    a = random_bits(counts.shape, "int32")
    expected = rowwise(functools.partial(repeated, total=500 * mean), a, counts)
    assert_same(jax.vmap(repeat)(a, counts), expected)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "counts", [np.array([2**62] * 4), np.uint64([2**63, 2**63, 0, 1]), np.array(2**62)], ids=str
)
def test_counts_whose_sum_would_wrap_are_refused(counts, x64):
    with jax.enable_x64(x64), pytest.raises(ValueError, match="repeat: repeats"):
        jaxcompact.repeat(np.arange(4), counts)


def test_the_gradient_of_an_empty_result_is_zero():
    total = lambda x: jaxcompact.repeat(x, np.zeros(4, np.int32)).sum()
    assert_same(jax.grad(total)(np.ones(4, np.float32)), np.zeros(4, np.float32))
