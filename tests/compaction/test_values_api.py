"""The arguments of compress, extract, compact and expand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._explain import choices_of
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    compacted,
    pad_to,
    random_bits,
    random_mask,
)

A = np.arange(60, dtype=np.int32).reshape(3, 5, 4)
MASK = np.array([True, False, True])


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("condition", [[1, 0, 1], [0, 2.5], [0, 1, 1] + [0] * 60, []], ids=len)
@pytest.mark.slow
def test_compress_matches_numpy(condition, axis):
    assert_same(
        jaxcompact.compress(np.float32(condition), A, axis), np.compress(condition, A, axis)
    )


@pytest.mark.parametrize(
    "condition, a, axis, size, fill",
    [
        (MASK, A, 1, 3, -1),
        (MASK, A, 2, 1, 0),
        (MASK, A, None, 0, 0),
        (np.ones(9, bool), A, 0, 2, 0),
        (MASK, A, 1, 3, np.int32([1, 2, 3, 4])),
        (MASK, A, 1, 3, np.ones((1, 3, 1), np.int32)),
        (MASK, A, 0, 3, 1.7),
        (MASK, A, 0, 3, np.nan),
        (MASK, A, 0, 3, -np.inf),
        (MASK, A, 0, 3, jnp.float32(2.5)),
        (MASK, A.astype(np.uint8), 0, 3, -1),
        (MASK, A > 9, 0, 3, 5),
        (MASK, A.astype(np.float64), 0, 3, 0.1),
        (np.ones(1, bool), 5, None, 1, 0),
    ],
)
def test_compress_with_size_matches_jnp(condition, a, axis, size, fill):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        expected = jax.jit(lambda: jnp.compress(condition, a, axis, size=size, fill_value=fill))()
    assert_same(jaxcompact.compress(condition, a, axis, size=size, fill_value=fill), expected)


def test_size_may_exceed_the_length():
    assert_same(jaxcompact.compress(MASK, A, 0, size=5, fill_value=7), compacted(MASK, A, 5, 7))


def test_extract_flattens_both_arguments():
    condition = random_mask((6, 7), 0.5)
    assert_same(jaxcompact.extract(condition, A), np.extract(condition, A))
    padded = jaxcompact.extract(condition=condition, arr=A, size=42, fill_value=-1)
    assert_same(padded, compacted(condition.ravel(), A.ravel()[:42], 42, -1))


def test_exact_size_keeps_every_bit_and_dtype():
    mask = random_mask((9, 11), 0.5)
    values = {name: random_bits((9, 11, 2), jnp.dtype(name)) for name in ("bfloat16", "float32")}
    kept = jaxcompact.compact(mask, values)
    assert_same_bits(kept.values, {name: x[mask] for name, x in values.items()})
    assert_same(kept.indices, np.flatnonzero(mask).astype(np.int32))
    assert kept.valid.all() and not kept.overflowed


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.slow
def test_keys_keep_their_implementation(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    for kept in jaxcompact.compact(MASK, keys).values, jaxcompact.compress(MASK, keys):
        assert kept.dtype == keys.dtype
        assert_same(jax.random.key_data(kept), np.asarray(jax.random.key_data(keys))[MASK])


def test_exact_size_under_a_vmap_of_the_values_alone():
    assert_same(jax.vmap(lambda x: jaxcompact.compress(MASK, x))(A), A.reshape(3, -1)[:, [0, 2]])


def test_compacted_properties_with_and_without_a_batch():
    masks = np.array([[1, 1, 1], [0, 1, 0], [1, 0, 1]], bool)
    kept = jax.jit(jax.vmap(lambda mask: jaxcompact.compact(mask, size=2)))(masks)
    assert isinstance(kept, jaxcompact.Compacted) and kept.values is None
    assert_same(kept.indices, np.int32([[0, 1], [1, 3], [0, 2]]))
    expected = np.array([[1, 1], [1, 0], [1, 1]], bool), np.array([True, False, False])
    assert_same((kept.valid, kept.overflowed), expected)
    assert_same(jax.vmap(lambda one: (one.valid, one.overflowed))(kept), expected)


def test_fill_is_a_pytree_prefix():
    x = np.float32([1, 2, 3])
    values = {"pair": (x, A[:, 0]), "flag": x > 9, "nothing": None, "zero": x}
    fills = {"pair": -1, "flag": True, "nothing": None, "zero": None}
    kept = jaxcompact.compact(MASK, values, size=3, fill_value=fills).values
    last = {"pair": (np.float32(-1), np.int32([-1] * 4)), "flag": np.True_, "zero": np.float32(0)}
    assert_same(jax.tree.map(lambda leaf: leaf[2], kept), {**last, "nothing": None})


@pytest.mark.parametrize(
    "dtype, fill",
    [("int32", 2.0), ("bfloat16", 0.1), ("float16", -np.inf), ("complex64", 1j), ("float32", -0.0)],
)
def test_fills_that_fit(dtype, fill):
    out = jaxcompact.expand(np.zeros(1, bool), np.ones(1, jnp.dtype(dtype)), fill_value=fill)
    assert_same_bits(out, np.array([fill]).astype(jnp.dtype(dtype)))


def test_a_scalar_mask():
    kept = jaxcompact.compact(True, A[0], size=2)
    assert_same(kept.values, np.stack([A[0], 0 * A[0]]))
    assert_same(jaxcompact.expand(True, kept.values), A[0])


@pytest.mark.parametrize("move", [jaxcompact.compact, jaxcompact.expand], ids=lambda f: f.__name__)
@pytest.mark.parametrize(
    "leaf, fill, message",
    [
        (A, 0.5, "must fit its dtype int32, got 0.5"),
        (A, np.nan, "must fit its dtype int32, got nan"),
        (A, 2**31, "must fit its dtype int32"),
        (A, 2**70, "must fit its dtype int32"),
        (A, jnp.float32(1), "must fit its dtype int32, got an array of float32"),
        (A.astype(np.uint8), -1, "must fit its dtype uint8, got -1"),
        (A > 0, 2, "must fit its dtype bool"),
        (A.astype(np.float16), 1e9, "must fit its dtype float16"),
        (A.astype(np.float32), 1j, "must fit its dtype float32"),
        (jax.random.split(jax.random.key(0), 3), 1, "must fit its dtype key<fry>"),
        (A, jax.random.key(0), "must fit its dtype int32"),
        (A, np.ones(5, np.int32), r"must be a scalar or broadcast to one row, of shape \(5, 4\)"),
        (A, "none", "must be an array, got str"),
    ],
)
def test_a_fill_that_does_not_fit_names_its_leaf(move, leaf, fill, message):
    subject = rf"{move.__name__}: the fill_value for values\['b'\]\[0\] "
    with pytest.raises((ValueError, TypeError), match=subject + message):
        move(MASK, {"a": A, "b": [leaf]}, fill_value={"a": 0, "b": fill})


@pytest.mark.parametrize(
    "call, error, message",
    [
        (
            lambda: jaxcompact.compact(MASK, {"a": A, "b": A.T}),
            ValueError,
            r"values\['b'\] must start with the mask's shape \(3,\), got \(4, 5, 3\)",
        ),
        (lambda: jaxcompact.compact(MASK, [A, "x"]), TypeError, r"values\[1\] must be an array"),
        (
            lambda: jaxcompact.expand(MASK, (A, 3)),
            ValueError,
            r"values\[1\] must start with an axis",
        ),
        (lambda: jaxcompact.compact(MASK, [A], fill_value=[1, 2]), ValueError, "pytree prefix"),
        (lambda: jaxcompact.compact(MASK, A, size=-1), ValueError, "size must be 0 or more"),
        (lambda: jax.jit(jaxcompact.compact)(MASK, A), TypeError, "Pass a static size="),
        (lambda: jax.jit(jaxcompact.compress)(MASK, A), TypeError, "Pass a static size="),
        (lambda: jaxcompact.compress(A > 0, A), ValueError, "condition must be a 1D array"),
        (lambda: jaxcompact.compress(MASK, A, size=3, fill_value=2**31), ValueError, "must fit"),
        (lambda: jaxcompact.compress(MASK, A, 3), ValueError, "axis 3 is out of bounds"),
        (lambda: jaxcompact.compress(MASK, A, 1.0), TypeError, "axis must be a static integer"),
        (
            lambda: jaxcompact.compress(MASK, A[0, 0, :2]),
            ValueError,
            "entries that are out of bounds",
        ),
        (lambda: jaxcompact.compress(MASK, A, out=A), NotImplementedError, "out is not supported"),
        (lambda: jaxcompact.extract(MASK, [1, 2, 3]), TypeError, "arr must be an array"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_unused_indices_and_leaves_are_never_computed():
    def lowered(use):
        fn = lambda mask, values: use(jaxcompact.compact(mask, values, size=77))
        text = jax.jit(fn).lower(MASK, (np.ones(3, np.float16), np.ones(3, np.uint8))).as_text()
        return "77xf16" in text, "77xui8" in text

    assert lowered(lambda kept: kept) == (True, True)
    assert lowered(lambda kept: kept.values[1]) == (False, True)
    assert lowered(lambda kept: kept.count) == (False, False)


def test_exact_size_keeps_a_weak_type_and_ignores_the_fill():
    kept = jaxcompact.compress(MASK, jnp.full(3, 2.0), fill_value=np.ones(3))
    assert_same(kept * jnp.ones(2, jnp.float16), np.float16([2, 2]))


def test_an_empty_leaf_does_not_change_the_path_of_the_others():
    _, _, *scatters = choices_of(jaxcompact.compact, MASK, (A, np.zeros((3, 0))))
    assert sorted(choice.backend == "portable" for choice in scatters) == [False, True]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"])
def test_nan_payloads_survive_a_short_condition_another_axis_and_a_fill(dtype):
    a, fill = random_bits((3, 40, 30), jnp.dtype(dtype)), random_bits((30,), jnp.dtype(dtype), 1)
    condition = random_mask(33, 0.5)
    expected = compacted(condition, np.moveaxis(a, 1, 0)[:33], 25, fill)
    found = jaxcompact.compress(condition, a, 1, size=25, fill_value=fill)
    assert_same_bits(found, np.moveaxis(expected, 0, 1))
    spread = jax.vmap(lambda mask: jaxcompact.expand(mask, fill))(np.ones((2, 30), bool))
    assert_same_bits(spread, np.stack([fill, fill]))


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("size", [None, 7])
def test_a_far_shorter_condition_is_not_padded(axis, size):
    condition, a = random_mask(11, 0.5), random_bits((90, 100), jnp.bfloat16)
    keep = lambda condition, a: jaxcompact.compress(condition, a, axis, size=size)
    expected = np.compress(condition, a.view(np.uint16), axis)
    if size:
        rows = np.moveaxis(expected, axis or 0, 0)
        expected = np.moveaxis(pad_to(rows, size, 0), 0, axis or 0)
    assert_same_bits(keep(condition, a), expected.view(a.dtype))
    assert choices_of(keep, condition, a)[0].shape == "bool[11]"


def test_the_gradient_by_a_far_shorter_condition():
    gradient = jax.grad(lambda x: jaxcompact.compress(MASK, x, size=3).sum())(jnp.ones(99))
    assert_same(gradient, np.pad(np.float32(MASK), (0, 96)))


@pytest.mark.parametrize("size", [None, 1, 9])
@pytest.mark.slow
def test_compress_and_extract_return_their_count(live_backend, size):
    longer = np.append(MASK, size is not None)  # What lies beyond the axis doesn't count.
    for keep, args, count in (
        (jaxcompact.compress, (longer, A, 0), 2),
        (jaxcompact.extract, (A > 9, A), 50),
    ):
        found = keep(*args, size=size, return_count=True)
        assert_same(found, (keep(*args, size=size), np.int32(count)))
