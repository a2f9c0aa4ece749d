"""sort_by's arguments, and how it chains into a group-by of any keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same

KEYS = np.float32([2.5, -1, 2.5, 9, -1])
ORDER = np.int32([1, 4, 0, 2, 3])


def test_keys_and_values_keep_their_structure():
    values = {"row": np.arange(10, dtype=np.int32).reshape(5, 2), "key": jax.random.key(0)}
    values["key"] = jax.random.split(values["key"], 5)
    keys, rows = jaxcompact.sort_by([KEYS], values)
    assert_same((keys, rows["row"]), ([KEYS[ORDER]], values["row"][ORDER]))
    assert (rows["key"] == values["key"][ORDER]).all()
    assert_same(jaxcompact.sort_by(KEYS), (KEYS[ORDER], None))


def test_descending_keeps_equal_keys_in_order():
    keys = np.float32([0.0, np.nan, -0.0, 3, np.nan])
    found = jaxcompact.sort_by(keys, np.arange(5), descending=True)[1]
    assert_same(found, jnp.argsort(keys, descending=True))


@pytest.mark.slow
def test_complex_keys_empty_keys_and_one_key_twice():
    keys = np.complex64([1j, 1, -1j, 1])
    assert_same(jaxcompact.sort_by(keys, np.arange(4))[1], jnp.argsort(keys))
    assert_same(jaxcompact.sort_by(KEYS[:0], KEYS[:0]), (KEYS[:0], KEYS[:0]))
    twice = jax.jit(lambda x: jaxcompact.sort_by((x, x), descending=(True, False))[0])
    assert_same(twice(KEYS), (KEYS[ORDER][::-1],) * 2)


def test_numpys_keys_are_compared_at_their_full_width():
    times = 1.7e9 + np.float64([2, 0, 1])  # In float32 they are equal.
    assert_same(jaxcompact.sort_by(times, np.arange(3))[1], np.int32([1, 2, 0]))
    assert_same(jaxcompact.sort_by(times, np.arange(3), descending=True)[1], np.int32([0, 2, 1]))


@pytest.mark.parametrize("tiny", [np.float32(1e-40), 1e-310, np.complex64(1e-40j)], ids=repr)
def test_subnormal_keys_from_numpy_keep_their_order(tiny):
    keys, order = np.array([0, tiny, 0, -tiny, 0], type(tiny)), np.int32([3, 0, 2, 4, 1])
    sort_values = lambda values: jaxcompact.sort_by(keys, values)[1]
    assert_same([run(np.arange(5)) for run in (sort_values, jax.jit(sort_values))], [order] * 2)


@pytest.mark.parametrize("size, totals", [(5, [5, 2, 3, -7, -7]), (2, [5, 2]), (0, [])])
def test_runs_have_the_offsets_for_a_reduction(size, totals):
    @jax.jit
    def add_up(keys, values):
        keys, values = jaxcompact.sort_by(keys, values)
        offsets = jaxcompact.run_lengths(keys, size=size).offsets
        sums = jaxcompact.segment_reduce(jnp.add, values, offsets, init=0)
        return jnp.where(jnp.diff(offsets) > 0, sums, -7)

    assert_same(add_up(KEYS, np.arange(5)), np.int32(totals))


def test_a_batch_of_runs_has_offsets():
    runs = jax.vmap(lambda x: jaxcompact.run_lengths(x, size=2))(np.int32([[1, 1, 1], [1, 2, 3]]))
    assert_same(runs.offsets, np.int32([[0, 3, 3], [0, 1, 2]]))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"keys": [3, 1]}, TypeError, "keys must be an array, or a tuple.*jnp.asarray"),
        ({"keys": ()}, TypeError, "keys must be an array"),
        ({"keys": {"a": KEYS}}, TypeError, "keys must be an array"),
        ({"keys": (KEYS, KEYS[1:])}, ValueError, r"keys\[1\] must have length 5, as keys\[0\]"),
        ({"keys": KEYS[None]}, ValueError, "keys must have one axis.*vmap"),
        ({"keys": [KEYS, np.array(list("abcde"))]}, TypeError, r"keys\[1\] must hold booleans or"),
        ({"keys": np.int64([2**40])}, ValueError, "keys holds.*jax_enable_x64"),
        ({"values": {"a": KEYS[1:]}}, ValueError, r"the shape of values\['a'\] must start with"),
        ({"values": {"a": np.array(list("abcde"))}}, TypeError, r"values\['a'\] must have a dtype"),
        ({"descending": [True, False]}, ValueError, "descending must be.*each key.*for 1 key$"),
        ({"descending": "yes"}, ValueError, "descending must be a Python bool"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"sort_by: {message}"):
        jaxcompact.sort_by(**{"keys": KEYS, **arguments})


def test_sharded_keys_are_refused_with_the_fix():
    with pytest.raises(ValueError, match=r"sort_by: .*can't be sharded.*jax.reshard\(keys"):
        jaxcompact.sort_by(shard(make_mesh(2), KEYS[:4], "i"))
