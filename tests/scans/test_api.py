"""The scans are drop-ins for JAX's, and check their arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcompact
from tests.support.choices import misses_of
from tests.support.reference import assert_same
from tests.support.scan_reference import compose, odd_maps, serial_scan

A = np.random.default_rng(0).integers(-3, 4, (3, 5, 4), np.int32)
X = np.float32([1, 2, 3])


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
@pytest.mark.parametrize(
    "a, axis, dtype",
    [
        (A, None, None),
        (A, -2, None),
        (A > 0, 2, None),
        (A.astype(np.int8), None, None),
        (A.astype(np.uint8), 0, np.float16),
        (A, 1, bool),
        (A / 2, 1, int),
        (A.astype(jnp.int4), 1, None),
        (3.5, None, None),
        (np.int16(3), None, None),
    ],
)
def test_like_jnp(name, a, axis, dtype):
    if a is not A and np.asarray(a).dtype == jnp.int4:  # jnp can't scan these on every version.
        expected = getattr(np, name)(A, axis).astype(np.int8).astype(jnp.int4)
    else:
        with jax.numpy_dtype_promotion("standard"):
            expected = getattr(jnp, name)(a, axis, dtype)
    assert_same(getattr(jaxcompact, name)(a, axis, dtype), expected)


@pytest.mark.parametrize("name", ["cummax", "cummin"])
@pytest.mark.parametrize("args", [(), (2, True)], ids=str)
def test_like_lax(name, args):
    assert_same(getattr(jaxcompact, name)(A, *args), getattr(lax, name)(A, *args))


@pytest.mark.parametrize(
    "name, a, first",
    [
        ("cumsum", X, 0),
        ("cumprod", X, 1),
        ("cummax", X, -np.inf),
        ("cummin", X, np.inf),
        ("cumlogsumexp", X, -np.inf),
        ("cummax", np.int8(X), -128),
        ("cummin", np.uint32(X), 2**32 - 1),
        ("cummax", X.astype(jnp.float8_e4m3fn), -448),
        ("cummin", X > 1, True),
    ],
)
def test_exclusive_starts_from_the_identity(name, a, first):
    scan = getattr(jaxcompact, name)
    expected = np.concatenate([np.array([first], a.dtype), np.asarray(scan(a))[:-1]])
    assert_same(scan(a, exclusive=True), expected)


def test_exclusive_is_not_computed_by_subtraction():
    found = jaxcompact.cumsum(np.float32([1, np.inf, 1]), exclusive=True)
    assert_same(found, np.float32([0, 1, np.inf]))


MATRICES = np.random.default_rng(0).integers(-2, 3, (9, 2, 2), np.int32)
NOT_SCALAR = {
    "matmul": (jnp.matmul, MATRICES, np.int32([[1, 2], [0, 1]]), "uses 'dot_general'"),
    "transpose": (lambda a, b: a + b.mT, MATRICES + MATRICES.transpose(0, 2, 1), 5, "'transpose'"),
    "other axis": (
        lambda f, g: (f[0] + g[0], f[1] + g[1] + 0 * g[0][:, None, :]),
        (MATRICES[:, 0], MATRICES),
        (3, 5),
        "combines elements along different axes",
    ),
}


@pytest.mark.parametrize("name", NOT_SCALAR)
@pytest.mark.slow
@pytest.mark.usefixtures("on_the_cpu")  # A GPU unrolls some of them.
def test_operators_that_are_no_function_of_scalars(name):
    fn, elems, init, reason = NOT_SCALAR[name]
    for mode in {}, {"reverse": True, "exclusive": True, "init": init}:
        scan = lambda elems, mode=mode: jaxcompact.associative_scan(fn, elems, **mode)
        assert_same(jax.jit(scan)(elems), serial_scan(fn, elems, **mode))
    for _ in range(2):  # The second time, too.
        assert reason in misses_of(jax.jit(scan), elems)
    with jaxcompact.options(backend="pallas"), pytest.raises(ValueError, match=reason):
        scan(elems)


def test_init_is_a_pytree_prefix_and_is_combined_once():
    maps = odd_maps((40, 3))
    found = jaxcompact.associative_scan(compose, maps, init=7)
    assert_same(found, serial_scan(compose, maps, init=(7, 7)))


def test_a_list_may_stand_for_a_tuple():
    maps = odd_maps((40,))
    assert_same(jaxcompact.associative_scan(compose, list(maps)), list(serial_scan(compose, maps)))


def test_an_operator_that_changes_its_constant_is_read_anew():
    offset = [0]
    fn = lambda a, b: a + b + offset[0]
    assert_same(jaxcompact.associative_scan(fn, X), np.float32([1, 3, 6]))
    offset[0] = 1
    assert_same(jaxcompact.associative_scan(fn, X), np.float32([1, 4, 8]))


scan = jaxcompact.associative_scan


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: scan(lambda a, b: (a, b), X), TypeError, "fn must keep the structure"),
        (lambda: scan(lambda a, b: a > b, X), TypeError, r"dtype of elems.*float32\[2\] into bool"),
        (lambda: scan(lambda a, b: [a[0].sum()], [X]), TypeError, r"shape and dtype of elems\[0\]"),
        (lambda: scan(X, X), TypeError, "fn must be callable"),
        (lambda: scan(jnp.add, X, exclusive=True), ValueError, "exclusive=True needs init="),
        (lambda: scan(compose, (X, X[:2])), ValueError, r"elems\[1\] must have length 3"),
        (lambda: scan(compose, (X, X), init=(None, 1)), ValueError, "init must have a value"),
        (lambda: scan(jnp.add, ()), ValueError, "at least one array"),
        (lambda: scan(jnp.add, A, init=0.5), ValueError, "init for elems must fit its dtype"),
        (lambda: scan(jnp.add, X, init=X), ValueError, "init for elems must be a scalar"),
        (lambda: scan(jnp.add, X, axis=1), ValueError, "axis 1 is out of bounds"),
        (lambda: jaxcompact.cumsum([1, 2]), TypeError, "a must be an array"),
        (lambda: jaxcompact.cumsum(X, out=X), NotImplementedError, "out is not supported"),
        (lambda: jaxcompact.cummax(1.0), ValueError, "axis 0 is out of bounds"),
        (lambda: jaxcompact.cumlogsumexp(A), TypeError, "a must hold floats"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_compensated_sum_keeps_its_error_term():
    def add_exactly(p, q):
        high = p[0] + q[0]
        part = high - p[0]
        return high, (p[0] - (high - part)) + (q[0] - part) + p[1] + q[1]

    _, low = scan(add_exactly, (np.float32([1e8, 1, 1, 1]), np.zeros(4, np.float32)))
    assert_same(low, np.float32([0, 1, 2, 3]))


def test_an_operator_that_closes_over_a_key():
    key = jax.random.key(0)
    assert_same(scan(lambda a, b: jnp.maximum(jnp.maximum(a, b), jax.random.uniform(key)), X), X)


@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
@pytest.mark.parametrize(
    "dtype, shape, keywords",
    [
        (np.int8, (9,), {}),
        (np.bool_, (9,), {"include_initial": True}),
        (np.uint8, (3, 4), {"axis": -1, "dtype": np.int16}),
        (np.float16, (3, 0), {"axis": 1, "include_initial": True}),
    ],
)
def test_the_array_api_scans_match_jnp(name, dtype, shape, keywords):
    x = np.random.default_rng(0).integers(1, 4, shape).astype(dtype)
    assert_same(getattr(jaxcompact, name)(x, **keywords), getattr(jnp, name)(x, **keywords))


@pytest.mark.parametrize("shape, message", [((), "at least one axis"), ((2, 2), "axis is needed")])
def test_the_array_api_scans_need_an_axis(shape, message):
    with pytest.raises(ValueError, match=f"cumulative_sum: .*{message}"):
        jaxcompact.cumulative_sum(np.ones(shape))
