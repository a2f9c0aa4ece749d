"""Every backend reduces segments as NumPy does, however long or short they are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.grouping_reference import reduced, varied_offsets
from tests.support.reference import assert_same, rowwise
from tests.support.scan_reference import (
    affine_maps,
    compose,
    first_argmax,
    odd_maps,
    weighted_mean,
)
from tests.support.tiers import DEFAULT, SLOW, each_backend, on_backends, quick_first


def check(build, fn, values, segments, init, matches=assert_same):
    all_offsets = list(varied_offsets(len(jax.tree.leaves(values)[0]), segments))
    reduce = functools.partial(jaxcompact.segment_reduce, fn, init=init)
    run = build(reduce, values, all_offsets[0])
    for offsets in all_offsets:
        matches(run(values, offsets), reduced(fn, values, offsets, init))


def steps(shape, dtype):
    """Their sums are exact in float32, in any order."""
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


def in_one_word(f, g):
    """`compose` modulo 2**16 on uint32. NumPy can run it, so the reference compiles nothing."""
    return (f >> 16) * (g >> 16) << 16 | ((g >> 16) * f + g) & 0xFFFF


def words(shape):
    return odd_maps(shape, np.uint32)[1] | 1 << 16


SHAPES_AND_SEGMENTS = {
    "short": ((9001,), 2503),
    "long": ((20_011,), 37),
    "rows": ((1003, 21), 300),
    "long segments of matrices": ((2003, 3, 3), 11),
    "three columns": ((3001, 3), 100),
    "more segments than rows": ((5,), 77),
    "one row": ((1,), 1),
}


@pytest.mark.parametrize("case", quick_first(SHAPES_AND_SEGMENTS, ["short"]))
@pytest.mark.parametrize("build", each_backend(gpu=SLOW, simd=DEFAULT))
def test_an_operator_that_does_not_commute(build, case):
    shape, segments = SHAPES_AND_SEGMENTS[case]
    check(build, in_one_word, words(shape), segments, init=(3 << 16) + 5)


@pytest.mark.parametrize("case", quick_first(["short", "long", "rows"], ["long"]))
def test_float_sums_ignore_the_rows_outside(build, case):
    shape, segments = SHAPES_AND_SEGMENTS[case]
    x = steps(shape, np.float32)
    x[[0, shape[0] // 4, -1]] = np.nan
    check(build, jnp.add, x, segments, init=7)


@pytest.mark.slow
@pytest.mark.parametrize("shape, segments", [((9001,), 2000), ((1003, 9), 30)])
def test_leaves_that_read_each_other_or_not(build, shape, segments):
    def fn(a, b):
        return compose(a[0], b[0]), first_argmax(a[1], b[1]), a[2] | b[2]

    labelled = steps(shape, np.float32), odd_maps(shape)[0]
    values = odd_maps(shape), labelled, steps(shape[:1], int) > 8
    check(build, fn, values, segments, init=((3, 5), (-np.inf, -1), False))


@pytest.mark.slow
@on_backends(gpu=SLOW)
def test_dtypes(build):
    def fn(a, b):
        return [x + y for x, y in zip(a, b, strict=True)]

    dtypes = ["int8", "uint16", "int64", "float64", "complex64"]
    with jax.enable_x64(True):
        check(build, fn, [steps((3001,), dtype) for dtype in dtypes], 500, init=[1] * len(dtypes))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_half_floats_accumulate_in_float32(build, dtype):
    x, offsets = np.ones(9000, dtype), np.int32([0, 3008, 3008, 3011, 8899])
    run = build(functools.partial(jaxcompact.segment_reduce, jnp.add, init=0), x, offsets)
    assert_same(run(x, offsets), np.array([3008, 0, 3, 5888], dtype))


@pytest.mark.slow
def test_a_long_float32_sum_is_accurate(build):
    x, offsets = np.full(200_000, 0.1, np.float32), np.int32([0, 199_999])
    run = build(functools.partial(jaxcompact.segment_reduce, jnp.add, init=0), x, offsets)
    np.testing.assert_allclose(run(x, offsets), 199_999 * np.float64(x[0]), rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [3, 5])
def test_long_float64_sums_of_a_few_columns(build, columns):
    with jax.enable_x64(True):
        check(build, jnp.add, steps((20_011, columns), np.float64), 37, init=7)


@pytest.mark.slow
def test_an_operator_that_divides(build):
    values = np.abs(steps((3001,), np.float32)) + 1, steps((3001,), np.float32)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    check(build, weighted_mean, values, 200, (1, 2), close)


@pytest.mark.slow
def test_an_operator_on_matrices(build):
    shears = np.eye(2, dtype=np.int32) + np.triu(steps((2001, 2, 2), np.int32), 1)
    init = np.int32([[0, 1], [1, 0]]), np.int32([1, 2])
    check(build, affine_maps, (shears, steps((2001, 2), np.int32)), 99, init)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (1, None), (None, 0)], ids=str)
def test_a_batch(build, axes):
    x, offsets = words((7, 1501)), np.stack(list(varied_offsets(1501, 200)))
    given = [
        a[1] if axis is None else np.moveaxis(a, 0, axis)
        for a, axis in zip((x, offsets), axes, strict=True)
    ]
    x, offsets = (
        a[[1] * 7] if axis is None else a for a, axis in zip((x, offsets), axes, strict=True)
    )
    reduce = jax.vmap(functools.partial(jaxcompact.segment_reduce, in_one_word, init=1 << 16), axes)
    expected = rowwise(lambda *row: reduced(in_one_word, *row, 1 << 16), x, offsets)
    assert_same(build(reduce, *given)(*given), expected)


@pytest.mark.slow
def test_the_gradients_of_a_sum_and_of_repeat_are_each_other(build):
    x, weights = steps((3001,), np.float32), steps((300,), np.float32)

    def gradients(x, weights, offsets):
        sums = lambda x: jaxcompact.segment_reduce(jnp.add, x, offsets, init=0)
        copies = lambda w: jaxcompact.repeat(w, jnp.diff(offsets), total_repeat_length=x.size)
        return jax.vjp(sums, x)[1](weights)[0], jax.vjp(copies, weights)[1](x)[0]

    even, _, skewed, *_ = varied_offsets(x.size, weights.size)
    run = build(gradients, x, weights, even)
    for offsets in even, skewed:
        expected = weights.repeat(np.diff(offsets)), reduced(np.add, x, offsets, 0)
        assert_same(run(x, weights, offsets), expected)
