"""Without x64, the package's own functions don't silently cut a NumPy array of 64 bits to 32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.reference import assert_same

TIMES = 1.7e9 + np.arange(6.0)  # In float32 they are all equal.
WIDE = np.int64([1, 1 + 2**32])
BOTH = np.array([True, True])


@pytest.mark.parametrize(
    "predicate, x",
    [
        (lambda v: v > 1.7e9 + 2, TIMES),
        (lambda v: v > 1, WIDE),
        (lambda v: v % 3, WIDE - 1),
        (lambda v: v * 1e-60, np.arange(3.0)),
        (lambda v: v / 3 > 2**24, np.int32([3 * 2**24, 3 * 2**24 + 1])),
    ],
)
def test_a_predicate_selects_what_it_does_when_it_is_called(predicate, x):
    expected = np.int32(np.flatnonzero(predicate(x)))
    assert_same(jaxcompact.findall(predicate, x), expected)
    assert_same(jax.jit(lambda: jaxcompact.findall(predicate, x, size=len(expected)))(), expected)


def test_the_predicate_of_compact_does_too():
    table = {"time": TIMES, "id": np.arange(6)}
    kept = jaxcompact.compact(lambda row: row["time"] > 1.7e9 + 2, table)
    assert_same(kept.values["id"], np.int32([3, 4, 5]))


def test_a_predicate_that_needs_jax_arrays_gets_them():
    assert_same(jaxcompact.findall(lambda v: v.at[0].set(0) > 0, np.ones(3)), np.int32([1, 2]))
    later = lambda k: jaxcompact.findall(lambda v: v > v[k], TIMES, size=3)
    assert_same(jax.jit(later)(2), np.int32([3, 4, 5]))


def test_a_predicate_cant_change_the_callers_array():
    def above_the_mean(v):
        v -= v.mean()
        return v > 0

    x = np.float32([1, 2, 6])
    assert_same((jaxcompact.compact(above_the_mean, x).values, x), (x[2:], np.float32([1, 2, 6])))


@pytest.mark.parametrize("mask", [np.int64([0, 2**32]), np.float64([0, 1e-60])], ids=str)
def test_a_mask_is_tested_at_its_full_width(mask):
    assert_same(jaxcompact.findall(mask), np.int32([1]))
    assert_same(jaxcompact.compact(mask, np.int32([7, 8])).values, np.int32([8]))
    assert_same(jaxcompact.expand(mask, np.int32([7])), np.int32([0, 7]))


def test_runs_of_floats_are_found_at_full_width():
    keys = np.array([*TIMES[[0, 0, 1]], 0.0, -0.0, np.nan, -np.nan])
    assert_same(jaxcompact.run_lengths(keys).lengths, np.int32([2, 1, 2, 2]))


@pytest.mark.parametrize("keys", [WIDE, np.uint64(WIDE), 2 - WIDE], ids=str)
def test_a_key_beyond_32_bits_is_in_no_group(keys):
    assert_same(jaxcompact.group_by(keys, num_groups=2).counts, np.int32([0, 1]))


RETURNING = {
    "run_lengths: keys": lambda x: jaxcompact.run_lengths(x).values,
    "compact: values": lambda x: jaxcompact.compact(BOTH, x).values,
    "expand: values": lambda x: jaxcompact.expand(BOTH, x),
    "expand: into": lambda x: jaxcompact.expand(~BOTH, np.zeros_like(x), into=x),
    "group_by: values": lambda x: jaxcompact.group_by(BOTH, x, num_groups=2).values,
    "segment_reduce: values": lambda x: jaxcompact.segment_reduce(jnp.add, x, np.arange(3), init=0),
    "linear_recurrence: b": lambda x: jaxcompact.linear_recurrence(0, x),
}


@pytest.mark.parametrize("subject", RETURNING)
def test_an_integer_that_would_wrap_is_an_error_until_x64_is_on(subject):
    call = RETURNING[subject]
    assert_same(call(np.int64([-(2**31), 5])), np.int32([-(2**31), 5]))
    with pytest.raises(ValueError, match=f"{subject} holds 4294967297.*jax_enable_x64"):
        call(WIDE)
    with jax.enable_x64(True):
        assert_same(call(WIDE), WIDE)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jaxcompact.segment_reduce(jnp.add, x, np.array([0, 4]), init=0),
        lambda x: jaxcompact.linear_recurrence(1, x),
        lambda x: jaxcompact.segment_reduce(jnp.maximum, x, np.array([0, 4]), init=2**32),
    ],
)
def test_a_result_that_would_wrap_is_an_error_too(call):
    x = np.full(4, 2**30)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        call(x)
    with jax.enable_x64(True):
        assert call(x)[-1] == np.int64(2**32)


def test_a_row_that_is_not_selected_may_be_wide():
    assert_same(jaxcompact.compact(WIDE < 9, WIDE).values, np.int32([1]))


def test_drop_ins_cut_as_jax_does():
    mask = np.int64([0, 2**32, 1])
    assert_same(jaxcompact.flatnonzero(mask), jnp.flatnonzero(mask))
    assert_same(jaxcompact.cumsum(WIDE), jnp.cumsum(WIDE))
