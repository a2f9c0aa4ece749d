"""Derivatives of compact and expand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.reference import assert_same, compacted, expanded, random_mask, rowwise
from tests.support.tiers import SLOW, on_compacting_backends

RNG = np.random.default_rng(0)
MASK = np.array([1, 0, 1, 1, 0, 0, 1], bool)
X, ROWS = RNG.normal(size=7), RNG.normal(size=(7, 2))


def through_compact(size):
    def fn(x, rows, fill):
        values = {"x": x, "rows": rows, "id": jnp.arange(7)}
        fills = {"x": fill[0], "rows": fill, "id": -1}
        kept = jaxcompact.compact(MASK, values, size=size, fill_value=fills).values
        return jnp.sin(kept["x"])[:, None] * kept["rows"] ** 2

    return fn


def through_expand(x, rows, fill):
    x, rows = jaxcompact.expand(MASK, (x[:3], rows), fill_value=(fill[0], fill))
    return jnp.sin(x)[:, None] * rows**2


def through_compress(x, rows, fill):
    return jaxcompact.compress(MASK[:5], (x[:, None] * rows).T, 1, size=4, fill_value=fill) ** 2


@pytest.mark.parametrize(
    "fn",
    [through_compact(3), through_compact(9), through_expand, through_compress],
    ids=["truncated", "padded", "expand", "compress"],
)
@pytest.mark.slow
def test_against_finite_differences(fn):
    with jax.enable_x64(True):
        check_grads(jax.jit(fn), (X, ROWS, ROWS[0]), order=2, modes=("fwd", "rev"))


def test_complex_values_against_finite_differences():
    fn = lambda z: jaxcompact.expand(
        MASK, jaxcompact.extract(MASK, z, size=3, fill_value=z[1]) ** 2
    )
    with jax.enable_x64(True):
        check_grads(jax.jit(fn), (X + 1j * ROWS[:, 0],), order=1)


def test_padding_gets_no_gradient(live_backend):
    mask = np.array([False, True, False])
    for size in 3, None:
        gradient = jax.grad(lambda x, s=size: jaxcompact.compress(mask, x, size=s).sum())
        assert_same(gradient(jnp.ones(3)), np.float32([0, 1, 0]))


def test_dropped_elements_get_exact_zeros_even_if_they_are_nan(live_backend):
    x = np.float32([2, np.nan, 3, np.nan, np.inf, 1, np.nan])
    loss = lambda x: (jaxcompact.compress(MASK, x, size=2) ** 2).sum()
    assert_same(jax.grad(loss)(x), np.float32([4, 0, 6, 0, 0, 0, 0]))
    assert_same(jax.jvp(loss, (x,), (x,))[1], np.float32(26))


def test_nan_cotangents_stay_where_they_belong(live_backend):
    pad = lambda x, fill: jaxcompact.compress(MASK, x, size=5, fill_value=fill)
    _, pull = jax.vjp(pad, jnp.ones(7), 0.0)
    assert_same(pull(np.float32([1, 2, 3, 4, np.nan]))[0], np.float32([1, 0, 2, 3, 0, 0, 4]))
    assert_same(pull(np.float32([1, np.nan, 3, 4, 5]))[1], np.float32(5))


@pytest.mark.parametrize("shape, size", [((3, TILE + 811), TILE), ((37, 1001), 600)], ids=str)
@on_compacting_backends(gpu=SLOW)
@pytest.mark.slow
def test_backward_passes_on_every_backend(build, shape, size):
    masks = random_mask(shape, np.linspace(0.1, 0.99, shape[0])[:, None])
    long, short = (RNG.integers(-9, 9, (shape[0], n)).astype(np.float32) for n in (shape[1], size))

    @jax.vmap
    def pull_back(mask, long, short):
        keep = lambda x, fill: jaxcompact.compact(mask, x, size=size, fill_value=fill).values
        spread = lambda x, fill: jaxcompact.expand(mask, x, fill_value=fill)
        return jax.vjp(keep, long, long[0])[1](short), jax.vjp(spread, short, long[0])[1](long)

    def expected(mask, long, short):
        kept = compacted(mask, long, size, 0)
        to_fills = short[mask.sum() :].sum(), long.sum() - kept.sum()
        return (expanded(mask, short, 0), to_fills[0]), (kept, to_fills[1])

    run = build(pull_back, masks, long, short)
    assert_same(run(masks, long, short), rowwise(expected, masks, long, short))


def test_the_backward_pass_reuses_the_count_and_scatters_nothing_through_xla():
    loss = lambda x: (jaxcompact.compress(x > 0, x, size=5) ** 2).sum()
    text = str(jax.make_jaxpr(jax.grad(loss))(X.astype(np.float32)))
    assert [text.count(f"jaxcompact_{step}[") for step in ("tile_count", "expand")] == [1, 1]
    assert "scatter-add" not in text and "gather" not in text


def test_linear_transpose(live_backend):
    x, y = np.float32(X), np.float32(ROWS[:3, 0])
    keep = lambda x: jaxcompact.compress(MASK, x, size=3)
    transposed = jax.linear_transpose(keep, x)
    assert_same(transposed(y), (expanded(MASK, y, 0),))
    assert_same(jax.linear_transpose(transposed, y)((x,)), (compacted(MASK, x, 3, 0),))


def test_linear_transpose_beside_a_constant_leaf_and_the_indices():
    x, weights, y = np.float32(X), np.float32(ROWS[:, 0]), np.float32([1, 2, 4])

    def weighted(x):
        kept = jaxcompact.compact(MASK, (x, weights), size=3)
        return kept.values[0] * jnp.where(kept.indices > 0, kept.values[1], 0)

    expected = expanded(MASK, y, 0) * weights * (np.arange(7) > 0)
    assert_same(jax.linear_transpose(weighted, x)(y), (expected,))
