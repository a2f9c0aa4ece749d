"""Doing what an error advises gives the result that the caller was after."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import jaxcompact
from tests.support.meshes import make_mesh, shard
from tests.support.scan_reference import affine_maps
from tests.support.tiers import quick_first

X, IDS = np.int32([1, 2, 3, 4]), np.int32([0, 0, 7, 7])
FLOATS, MASK, OFFSETS = np.float32(X), X % 2 == 0, np.int32([0, 1, 4])
GRID = X.reshape(2, 2)
SWAPS = np.tile(np.float32([[0, 1], [1, 0]]), (2, 1, 1))
add_up = functools.partial(jaxcompact.segment_reduce, jnp.add, init=0)
sums = lambda resets, **mode: jaxcompact.cumsum(X, resets=resets, **mode)
find = functools.partial(jaxcompact.findall, size=2)
keys = lambda: jax.random.wrap_key_data(np.uint32([[0, 1], [0, 2], [0, 3], [0, 4]]))
last_of = functools.partial(jaxcompact.segment_reduce, lambda _, b: b, offsets=OFFSETS, init=0)
sharded = lambda x, *spec: shard(make_mesh(2), x, *spec)
squares = lambda x: jaxcompact.associative_scan(jnp.multiply, x)


def on_a_mesh(call):
    def run():
        with jax.set_mesh(make_mesh(2)):
            return call()

    return run


def with_x64(call):
    with jax.enable_x64(True):
        return call()


def shape_of_indices(size):
    return jax.eval_shape(lambda: jaxcompact.findall(MASK, size=size)).shape


# For a part of each message: the call that fails, the call that follows the advice, and its result.
ADVICE = {
    r"Convert it with jnp.asarray": (
        lambda: find([0, 1, 1]),
        lambda: find(jnp.asarray([0, 1, 1])),
        [1, 2],
    ),
    r"keys must hold integers.*astype\(int\)": (
        lambda: jaxcompact.group_by(FLOATS, num_groups=3),
        lambda: jaxcompact.group_by(FLOATS.astype(int), num_groups=3).counts,
        [0, 1, 1],
    ),
    r"any other keys, use sort_by and then run_lengths": (
        lambda: jaxcompact.group_by(FLOATS % 2 / 4, num_groups=3),
        lambda: jaxcompact.run_lengths(jaxcompact.sort_by(FLOATS % 2 / 4)[0]).offsets,
        [0, 2, 4],
    ),
    r"offsets must hold integers.*astype\(int\)": (
        lambda: add_up(X, np.float32(OFFSETS)),
        lambda: add_up(X, np.float32(OFFSETS).astype(int)),
        [1, 9],
    ),
    r"use findall\(predicate, x\)": (
        lambda: jaxcompact.nonzero(jnp.isnan),
        lambda: find(lambda v: v > 2, X),
        [2, 3],
    ),
    r"Call compact\(predicate, values\)": (
        lambda: jaxcompact.compact(lambda v: v > 2),
        lambda: jaxcompact.compact(lambda v: v > 2, X).values,
        [3, 4],
    ),
    r"call findall\(predicate\(x\)\)": (
        lambda: find(lambda v: v[1:] > 2, X),
        lambda: find(X[1:] > 2),
        [1, 2],
    ),
    r"Write &, \|, ~ and jnp.where": (
        lambda: find(lambda v: 1 < v < 4, X),
        lambda: find(lambda v: (v > 1) & (v < 4), X),
        [1, 2],
    ),
    r"list it in static_argnames": (
        lambda: jax.jit(find)(MASK, size=1),
        lambda: jax.jit(find, static_argnames="size")(MASK, size=1),
        [1],
    ),
    r"Pass a static size=": (
        lambda: jax.jit(jaxcompact.findall)(MASK),
        lambda: jax.jit(find)(MASK),
        [1, 3],
    ),
    r"size is 2147483648.*jax_enable_x64": (
        lambda: shape_of_indices(2**31),
        lambda: with_x64(lambda: shape_of_indices(2**31)),
        [2**31],
    ),
    r"no array is that long. Pass a smaller number": (
        lambda: with_x64(lambda: find(MASK, size=2**64)),
        lambda: with_x64(lambda: find(MASK)),
        [1, 3],
    ),
    r"run_lengths: size is 9223372036854775807, and no array is that long": (
        lambda: with_x64(lambda: jaxcompact.run_lengths(IDS, size=2**63 - 1)),
        lambda: jaxcompact.run_lengths(IDS, size=2).values,
        [0, 7],
    ),
    r"takes one more.*jax_enable_x64": (
        lambda: jaxcompact.run_lengths(IDS, size=2**31 - 1),
        lambda: with_x64(
            lambda: jax.eval_shape(lambda: jaxcompact.run_lengths(IDS, size=2**31 - 1)).starts.shape
        ),
        [2**31 - 1],
    ),
    r"its own fill_value with a pytree": (
        lambda: jaxcompact.compact(MASK, (X, FLOATS), size=3, fill_value=0.5),
        lambda: jaxcompact.compact(MASK, (X, FLOATS), size=3, fill_value=(0, 0.5)).values,
        [[2, 4, 0], [2, 4, 0.5]],
    ),
    r"flags of 0 and 1, pass resets != 0": (
        lambda: sums(X % 2),
        lambda: sums(X % 2 != 0),
        [1, 3, 3, 7],
    ),
    r"pass ids != jnp.roll\(ids, 1, axis\)": (
        lambda: sums(IDS),
        lambda: sums(jnp.roll(IDS, 1, 0) != IDS),
        [1, 3, 3, 7],
    ),
    r"roll by -1 in reverse": (
        lambda: sums(IDS, reverse=True),
        lambda: sums(jnp.roll(IDS, -1, 0) != IDS, reverse=True),
        [3, 2, 7, 4],
    ),
    r"row \* columns \+ column": (
        lambda: jaxcompact.group_by((X // 3, X % 2), num_groups=4),
        lambda: jaxcompact.group_by(X // 3 * 2 + X % 2, X, num_groups=4).values,
        [2, 1, 4, 3],
    ),
    r"associative_scan: elems holds PRNG keys.*key_data.*wrap_key_data": (
        lambda: jaxcompact.associative_scan(lambda a, _: a, keys()),
        lambda: (
            keys()[0]
            == jax.random.wrap_key_data(
                jaxcompact.associative_scan(lambda a, _: a, jax.random.key_data(keys()))
            )
        ),
        [True] * 4,
    ),
    r"segment_reduce: values holds PRNG keys.*key_data.*wrap_key_data": (
        lambda: last_of(keys()),
        lambda: keys()[::3] == jax.random.wrap_key_data(last_of(jax.random.key_data(keys()))),
        [True] * 2,
    ),
    r"Cast one of them with astype": (
        lambda: jaxcompact.expand(MASK, FLOATS, into=X),
        lambda: jaxcompact.expand(MASK, FLOATS.astype(X.dtype), into=X),
        [1, 1, 3, 2],
    ),
    r"leave out fill_value": (
        lambda: jaxcompact.expand(MASK, X, into=IDS, fill_value=1),
        lambda: jaxcompact.expand(MASK, X, into=IDS),
        [0, 1, 7, 2],
    ),
    r"use extract or compact": (
        lambda: jaxcompact.compress(GRID > 1, GRID),
        lambda: jaxcompact.extract(GRID > 1, GRID),
        [2, 3, 4],
    ),
    r"Use jnp.atleast_1d\(a\)": (
        lambda: jaxcompact.nonzero(1),
        lambda: jaxcompact.nonzero(jnp.atleast_1d(1)),
        [[0]],
    ),
    r"Use jnp.atleast_1d\(x\)": (
        lambda: jaxcompact.cumulative_sum(5),
        lambda: jaxcompact.cumulative_sum(jnp.atleast_1d(5)),
        [5],
    ),
    r"Use jax.vmap for a batch": (
        lambda: add_up(X, GRID),
        lambda: jax.vmap(add_up, (None, 0))(X, GRID),
        [[2], [4]],
    ),
    r"exclusive=True needs init=": (
        lambda: jaxcompact.associative_scan(jnp.add, X, exclusive=True),
        lambda: jaxcompact.associative_scan(jnp.add, X, exclusive=True, init=0),
        [0, 1, 3, 6],
    ),
    r"Use a.astype\(float\)": (
        lambda: jaxcompact.cumlogsumexp(X[:1]),
        lambda: jaxcompact.cumlogsumexp(X[:1].astype(float)),
        [1],
    ),
    r"Use b.astype\(float\)": (
        lambda: jaxcompact.linear_recurrence(~MASK, MASK),
        lambda: jaxcompact.linear_recurrence(~MASK, MASK.astype(float)),
        [0, 1, 1, 1],
    ),
    r"use associative_scan on the pairs \(a, b\)": (
        lambda: jaxcompact.linear_recurrence(SWAPS, np.float32(GRID)),
        lambda: jaxcompact.associative_scan(affine_maps, (SWAPS, np.float32(GRID)))[1],
        [[1, 2], [5, 5]],
    ),
    r"as in a\[:, None\]": (
        lambda: jaxcompact.linear_recurrence(X[:3], np.ones((3, 2), np.int32)),
        lambda: jaxcompact.linear_recurrence(X[:3, None], np.ones((3, 2), np.int32)),
        [[1, 1], [3, 3], [10, 10]],
    ),
    r"Use jax.vjp, not linear_transpose": (
        lambda: jax.linear_transpose(squares, FLOATS)(FLOATS),
        lambda: jax.vjp(squares, FLOATS)[1](np.float32([0, 0, 0, 1]))[0],
        [24, 12, 8, 6],
    ),
    r"write jnp.log\(jaxcompact.cumsum\(jnp.exp\(a\)\)\)": (
        lambda: jet.jet(jaxcompact.cumlogsumexp, (0 * FLOATS[:2],), ((FLOATS[:2],),)),
        lambda: jet.jet(
            lambda a: jnp.log(jaxcompact.cumsum(jnp.exp(a))), (0 * FLOATS[:2],), ((FLOATS[:2],),)
        )[1],
        [[1, 1.5]],
    ),
    r"Pass jax.reshard\(values, jax.P\(None,\)\)": (
        lambda: add_up(sharded(X, "i"), OFFSETS),
        on_a_mesh(lambda: add_up(jax.reshard(sharded(X, "i"), jax.P(None)), OFFSETS)),
        [1, 9],
    ),
    r"Pass jax.reshard\(mask, jax.P\('i', None\)\)": (
        lambda: find(sharded(GRID > 2, None, "i")),
        on_a_mesh(lambda: find(jax.reshard(sharded(GRID > 2, None, "i"), jax.P("i", None)))),
        [2, 3],
    ),
    r"jax.reshard\(condition, jax.P\(\)\)": (
        lambda: jaxcompact.compress(sharded(MASK[:2], "i"), X, size=1),
        on_a_mesh(
            lambda: jaxcompact.compress(jax.reshard(sharded(MASK[:2], "i"), jax.P()), X, size=1)
        ),
        [2],
    ),
    r"make the length \(size=\) a multiple of 2": (
        on_a_mesh(lambda: find(MASK, size=3, out_sharding=jax.P("i"))),
        on_a_mesh(lambda: find(MASK, size=4, out_sharding=jax.P("i"))),
        [1, 3, 0, 0],
    ),
    r"Set one with jax.set_mesh": (
        lambda: find(MASK, out_sharding=jax.P("i")),
        on_a_mesh(lambda: find(MASK, out_sharding=jax.P("i"))),
        [1, 3],
    ),
}


@pytest.mark.parametrize("advice", quick_first(ADVICE, [a for a in ADVICE if "roll" in a]))
def test_following_the_advice(advice):
    mistaken, advised, expected = ADVICE[advice]
    with jax.numpy_dtype_promotion("standard"), jax.default_device(jax.devices("cpu")[0]):
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=advice):
            mistaken()
        assert np.asarray(advised()).tolist() == expected
