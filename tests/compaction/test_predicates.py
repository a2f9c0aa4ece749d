"""findall and compact accept any predicate that gives a mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.reference import assert_same, pad_to
from tests.support.tiers import SLOW, on_compacting_backends, quick_first

pytestmark = pytest.mark.optimised

X = np.random.default_rng(0).integers(0, 9, (6, 6)).astype(np.int32)
TABLE = np.arange(9) % 3 == 0

ELEMENTWISE = {
    "arithmetic": lambda v: (v % 2 == 0) & (v > 2),
    "returns numbers": lambda v: v % 3,
    "where": lambda v: jnp.where(v > 4, v, 0) > 5,
    "custom_jvp": lambda v: jax.nn.relu(v.astype(jnp.float32) - 4) > 0,
    "closes over an array": lambda v: v > X[:1],
    "closes over a reduction": lambda v: v > jnp.asarray(X).min(),
    "table look-up": lambda v: jnp.asarray(TABLE)[v],
    "isin": lambda v: jnp.isin(v, jnp.array([1, 5])),
    "searchsorted": lambda v: jnp.searchsorted(jnp.array([2, 6]), v) == 1,
    "einsum": lambda v: jnp.einsum("ij,ij->ij", v, v) > 9,
    "stack": lambda v: jnp.stack([v, 8 - v]).max(0) > 6,
    "vectorize": jnp.vectorize(lambda s: jax.lax.cond(s > 3, lambda: s < 7, lambda: False)),
}
NO_MASK_OF_X = {
    "returns a scalar": lambda v: v.sum() > 0,
    "returns a tuple": lambda v: (v > 0, v > 1),
    "returns nothing": lambda v: None,
    "changes the shape": lambda v: v.ravel() > 0,
}
NOT_ELEMENTWISE = {
    "compares with the mean": lambda v: v.astype(np.float32) > v.mean(),
    "isin by sorting": lambda v: jnp.isin(v, jnp.array([1, 5]), method="sort"),
    "a column against a row": lambda v: v.reshape(6, 1, 6)[:, 0] > v[:, :1],
    "compares with a reduction": lambda v: v == v.max(),
    "reduces inside jit": jax.jit(lambda v: v == (v * 2).min(axis=0, keepdims=True)),
    "cumsum": lambda v: jnp.cumsum(v, axis=0) > 9,
    "flat cumsum": lambda v: jnp.cumsum(v).reshape(v.shape) > 9,
    "sort": lambda v: jnp.sort(v) > 4,
    "roll": lambda v: v > jnp.roll(v, 1),
    "diff": lambda v: jnp.diff(v, prepend=0) > 0,
    "pad": lambda v: jnp.pad(v, ((1, 0), (0, 0)))[:-1] > 2,
    "reverse": lambda v: v > v[::-1],
    "transpose": lambda v: v > v.T,
    "one element": lambda v: v > v[0, 0],
    "gather": lambda v: v[np.array([1, 0, 2, 3, 4, 5])] > 4,
    "matmul": lambda v: v @ v > 99,
}


@pytest.mark.parametrize("name", ELEMENTWISE | NOT_ELEMENTWISE)
def test_it_finds_what_the_predicate_selects(name):
    predicate = (ELEMENTWISE | NOT_ELEMENTWISE)[name]
    expected = np.flatnonzero(predicate(jnp.asarray(X))).astype(np.int32)
    assert 0 < expected.size < X.size
    assert_same(jaxcompact.findall(predicate, X), expected)


@pytest.mark.parametrize("name", NO_MASK_OF_X)
def test_a_predicate_that_gives_no_mask_of_x(name):
    with pytest.raises(ValueError, match="findall: predicate must return one array"):
        jaxcompact.findall(NO_MASK_OF_X[name], X, size=3)


OF_VALUES = {
    "each element": (lambda v: v > 4, X),
    "each row": (lambda v: v[:, 0] > v[:, 1], X),
    "one leaf": (lambda v: v["x"] > 4, {"x": X}),
    "several leaves": (lambda v: v[0] > v[1][:, 2], (X[0], X)),
}


@pytest.mark.parametrize("size", quick_first([None, 3, 40], [3]))
@pytest.mark.parametrize("name", OF_VALUES)
def test_compact_takes_a_predicate_of_its_values(name, size):
    predicate, values = OF_VALUES[name]
    keep = functools.partial(jaxcompact.compact, size=size, fill_value=-1)
    expected = keep(predicate(values), values)
    assert_same(keep(predicate, values), expected)
    assert_same(jax.jit(lambda: keep(predicate, values))(), expected)


@on_compacting_backends(gpu=SLOW)
def test_compact_by_a_traced_threshold_with_its_gradient(build):
    def keep(x, least):
        kept, back = jax.vjp(
            lambda x: jaxcompact.compact(lambda v: v > least, x, size=9000).values, x
        )
        return kept, *back(kept)

    args = x, least = np.random.default_rng(0).random(9001, np.float32), np.float32(0.3)
    expected = pad_to(x[x > least], 9000, 0), np.where(x > least, x, 0)
    assert_same(build(keep, *args)(*args), expected)


def test_a_predicate_needs_values():
    with pytest.raises(TypeError, match=r"Call compact\(predicate, values\)"):
        jaxcompact.compact(lambda v: v > 0, size=3)


def test_python_logic_gets_advice():
    with pytest.raises(TypeError, match=r"predicate must be array code.*&, \|, ~"):
        jaxcompact.findall(lambda v: 2 < v < 5, X)


def test_predicate_is_called_once():
    calls = []
    jaxcompact.findall(lambda v: calls.append(v.shape) or v > 4, X)
    assert calls == [X.shape]
