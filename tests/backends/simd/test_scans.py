"""The scans on the vector kernels: small arrays, numerics, and what the kernels refuse."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcompact
from jaxcompact._backends.simd import SimdBackend
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._explain import choices_of
from jaxcompact._operators.directions import Direction
from jaxcompact._operators.reader import operator_from
from jaxcompact._scans.description import BlockScan
from tests.support.backends import SMALL_TASKS, build_cpu, build_simd, using_simd
from tests.support.choices import backends_of, last_path
from tests.support.reference import assert_same
from tests.support.scan_reference import affine_maps, serial_scan
from tests.support.simd.guarded import running_guarded
from tests.support.tiers import SLOW, quick_first

pytestmark = pytest.mark.simd
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def on_the_kernels():
    with jax.default_device(jax.devices("cpu")[0]), using_simd(SMALL_TASKS):
        yield


def scan_with(fn, **keywords):
    return functools.partial(jaxcompact.associative_scan, fn, **keywords)


def rotations(*shape):
    return np.float32(np.linalg.qr(RNG.normal(size=shape))[0])


def normal(*shape):
    return np.float32(RNG.normal(size=shape))


def quaternion_product(p, q):
    real = p[..., :1] * q[..., :1] - (p[..., 1:] * q[..., 1:]).sum(-1, keepdims=True)
    cross = jnp.stack(
        [p[..., j] * q[..., k] - p[..., k] * q[..., j] for j, k in ((2, 3), (3, 1), (1, 2))], -1
    )
    return jnp.concatenate([real, p[..., :1] * q[..., 1:] + q[..., :1] * p[..., 1:] + cross], -1)


WEIGHTS = np.float32([[1, 0], [0, -1]])
SMALL_ARRAYS = {
    "2 x 2": (jnp.matmul, rotations(301, 2, 2), 0),
    "a batch of 3 x 3": (jnp.matmul, rotations(5, 99, 3, 3), 1),
    "8 x 8": (jnp.matmul, rotations(70, 8, 8), 0),
    "a matrix and a vector": (affine_maps, (0.9 * rotations(99, 17, 4, 4), normal(99, 17, 4)), 0),
    "max-plus": (lambda a, b: (a[..., None] + b[..., None, :, :]).max(-2), normal(301, 3, 3), 0),
    "an HMM in logarithms": (
        lambda a, b: jax.nn.logsumexp(a[..., None] + b[..., None, :, :], -2),
        normal(301, 3, 3) - 1.5,
        0,
    ),
    "quaternions": (quaternion_product, rotations(301, 4, 4)[:, 0], 0),
    "a closed-over matrix": (lambda a, b: a @ WEIGHTS[None] @ b, rotations(301, 2, 2), 0),
    "transposes": (lambda a, b: (b.mT @ a.mT).mT, rotations(301, 2, 2), 0),
}


@pytest.mark.parametrize("name", quick_first(SMALL_ARRAYS, ["2 x 2"]))
def test_small_arrays(name):
    fn, elems, axis = SMALL_ARRAYS[name]
    scan = scan_with(fn, axis=axis)
    assert backends_of(scan, elems) == {"simd"}
    expected = lax.associative_scan(fn, elems, axis=axis)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4),
        jax.jit(scan)(elems),
        expected,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2 x 2", "a matrix and a vector", "quaternions"])
def test_their_gradients_run_on_the_kernels_too(name):
    fn, elems, _ = SMALL_ARRAYS[name]
    loss = lambda module, elems: jnp.sin(
        jax.tree.leaves(module.associative_scan(fn, elems))[-1]
    ).sum()
    ours, theirs = (jax.grad(functools.partial(loss, module)) for module in (jaxcompact, lax))
    assert backends_of(ours, elems) == {"simd"}
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3),
        jax.jit(ours)(elems),
        jax.jit(theirs)(elems),
    )


def _fused_decision(a, b):
    return jnp.where(a * b + a < 1e30, jnp.maximum(a, b), a)


REFUSED = {
    "a function that it lacks": (jnp.arctan2, normal(99), "'atan2'"),
    "a decision on a product and a sum": (_fused_decision, normal(99), "a * b + c"),
    "a decision on half floats": (
        lambda a, b: jnp.where(a + b > 0, a + b, b),
        normal(99).astype(np.float16),
        "float32",
    ),
    "a large matrix": (jnp.matmul, rotations(9, 9, 9), "64 numbers"),
    "a sort": (
        lambda a, b: jnp.sort(jnp.concatenate([a, b], 1))[:, 2:],
        np.sort(normal(99, 2)),
        "'sort'",
    ),
    "an empty slice": (lambda a, b: a + b + b[:, :0].sum(1, keepdims=True), normal(99, 2), "empty"),
    "a decision on a sum of products": (
        lambda a, b: jnp.where(a @ b < 1e30, a @ b, a),
        rotations(99, 2, 2),
        "order of its terms",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_kernels_refuse_has_a_reason(name):
    fn, elems, words = REFUSED[name]
    (choice,) = choices_of(scan_with(fn), elems)
    assert choice.backend != "simd" and words in choice.misses[0].reason


def _states(x):
    return jaxcompact.associative_scan(affine_maps, (x, x[..., 0]))[1]


@pytest.mark.parametrize(
    "scan, on_xla, on_kernels",
    [
        (jaxcompact.cumsum, (8192,), (8193,)),
        (functools.partial(jaxcompact.cumsum, axis=0), (9999, 7), (9999, 8)),
        (functools.partial(jaxcompact.cummax, axis=0), (9999, 15), (9999, 16)),
        (functools.partial(jaxcompact.cumsum, axis=1), (9999, 8), (9999, 9)),
        (functools.partial(jaxcompact.cumsum, axis=1), (39_999, 16), (39_999, 17)),
        (functools.partial(jaxcompact.cumsum, axis=1), (3, 9999), (2, 9999)),
        (scan_with(jnp.matmul), (999, 15, 4, 4), (999, 16, 4, 4)),
        (scan_with(jnp.matmul), (99, 127, 5, 5), (99, 128, 5, 5)),
        (_states, (9999, 3, 3), (9999, 2, 2)),
        (_states, (99, 127, 3, 3), (99, 128, 3, 3)),
    ],
    ids=[
        "few elements",
        "few slices",
        "few slices of an exact operator",
        "a short axis",
        "a short axis and threads",
        "a few short slices",
        "4 x 4",
        "5 x 5",
        "a larger matrix",
        "a smaller batch",
    ],
)
@pytest.mark.slow
def test_the_shapes_on_which_xla_is_faster_stay_with_it(scan, on_xla, on_kernels):
    with using_simd(SimdTuning()):
        assert "simd" not in backends_of(scan, normal(*on_xla))
        assert backends_of(scan, normal(*on_kernels)) == {"simd"}


@pytest.mark.parametrize(
    "on_xla, on_kernels",
    [((1, 999, 49, 9), (1, 999, 48, 9)), ((99, 999, 1, 127), (99, 999, 1, 128))],
    ids=["many columns", "tiny segments"],
)
@pytest.mark.slow
def test_the_segments_on_which_xla_is_faster_stay_with_it(on_xla, on_kernels):
    def backend(batch, rows, columns, segments):
        reduce = jax.vmap(functools.partial(jaxcompact.segment_reduce, jnp.add, init=0))
        offsets = np.zeros((batch, segments + 1), np.int32)
        choices = choices_of(reduce, normal(batch, rows, columns), offsets)
        return [c.backend for c in choices if c.primitive == "jaxcompact_segment_reduce"]

    with using_simd(SimdTuning()):
        assert "simd" not in backend(*on_xla) and backend(*on_kernels) == ["simd"]


def test_members_of_a_batch_that_meet_become_one_element():
    """The sum over axis 1 joins what looks like a batch, so each element is a whole (3, 2)."""
    fn = lambda a, b: a + b + 0 * b.sum(1, keepdims=True, dtype=np.int32)
    x = RNG.integers(-9, 9, (99, 3, 2), np.int32)
    assert backends_of(scan_with(fn), x) == {"simd"}
    assert_same(jax.jit(scan_with(fn))(x), x.cumsum(0, np.int32))


@pytest.mark.parametrize(
    "mode", [{}, pytest.param({"reverse": True, "exclusive": True}, marks=SLOW)], ids=str
)
@pytest.mark.parametrize("dtype", quick_first([np.float32, np.float64], [np.float32]))
def test_a_sum_of_weights_is_monotone_where_chunks_meet(dtype, mode):
    """In float64 no final rounding hides a carry that differs from the end of its chunk."""
    weights = dtype(RNG.random((16_001, 3)) ** 20 * (RNG.random((16_001, 3)) < 0.3))
    weights[0], weights[-1] = (np.finfo(dtype).smallest_subnormal,) * 2
    scan = functools.partial(jaxcompact.cumsum, axis=0, **mode)
    with jax.enable_x64(True):
        assert last_path(scan, weights) == ("simd", "kernel, in chunks")
        order = slice(None, None, -1 if mode else 1)
        rises = np.diff(np.asarray(scan(weights))[order], axis=0)
    added = weights[order][:-1] if mode else weights[1:]
    assert (rises >= 0).all() and not rises[added == 0].any() and rises.any()


@pytest.mark.parametrize("scan", [jaxcompact.cummax, jaxcompact.cummin])
@pytest.mark.slow
def test_extremes_flush_subnormal_numbers_as_xla_does(scan):
    x = np.tile(np.float32([1e-39, 1e-40, 0, -1e-40, 1e-40]), (40, 20))
    assert backends_of(functools.partial(scan, axis=1), x) == {"simd"}
    assert not np.asarray(scan(x, axis=1))[:, 1:].any()


def _guarded_sum(a, b):
    return jnp.where(a + b < 1e30, a + b, jnp.inf)


@pytest.mark.parametrize("fn", quick_first([lambda a, b: a + b, _guarded_sum], [_guarded_sum]))
def test_a_long_float32_sum_does_not_stall(fn):
    x = np.full(3_000_000, 0.1, np.float32)
    assert backends_of(scan_with(fn), x) == {"simd"}
    np.testing.assert_allclose(scan_with(fn)(x), x.cumsum(dtype=np.float64), 2e-5)


def test_the_bits_do_not_depend_on_the_tasks():
    a, b = np.float32(RNG.uniform(0.99, 1, 200_003)), normal(200_003)
    many = jaxcompact.linear_recurrence(a, b)
    with using_simd(dataclasses.replace(SMALL_TASKS, least_shared_bytes=1 << 60)):
        assert_same(jaxcompact.linear_recurrence(a, b), many)


@pytest.mark.slow
def test_a_new_shape_builds_no_kernel(monkeypatch):
    scan = scan_with(lambda a, b: a ^ b ^ 5)
    for shape in (99, 32), (999, 2), (999,):  # in one pass, in chunks, and inside vectors
        scan(np.ones(shape, np.int16))
    monkeypatch.delattr(Compiler, "load")
    for shape in (100_003,), (999, 3), (7, 5, 41):
        x = RNG.integers(0, 999, shape, np.int16)
        assert backends_of(scan, x) == {"simd"}
        assert_same(scan(x), serial_scan(lambda a, b: a ^ b ^ 5, x))


@pytest.mark.posix
@pytest.mark.parametrize("reverse", [False, True])
def test_pieces_of_a_row_combine_alike_whichever_thread_comes_first(reverse):
    """The operator is not associative, so any other grouping of the totals would show."""
    x = np.random.default_rng(0).integers(-999, 999, (2, 30_001), np.int32)
    scan = functools.partial(
        jaxcompact.associative_scan, lambda a, b: 3 * a + b, axis=1, reverse=reverse
    )
    threaded = build_simd(scan)
    with using_simd(SMALL_TASKS):
        assert last_path(scan, x) == ("simd", "kernel, inside vectors")
    operator = operator_from(lambda a, b: [3 * a[0] + b[0]], [x.dtype])
    call = BlockScan(operator, [x], [], Direction(1, reverse))
    with running_guarded(None, "end"):  # This runs the last piece first.
        (backwards,) = SimdBackend(SMALL_TASKS).plan(call).run(call)
    for _ in range(20):
        assert_same(threaded(x), backwards)


@pytest.mark.parametrize("dtype", quick_first([np.float32, np.float64], [np.float32]))
@pytest.mark.parametrize("scan", [jaxcompact.cummax, jaxcompact.cummin])
def test_extremes_inside_vectors_order_floats_as_xla_does(scan, dtype):
    tiny = np.finfo(dtype).tiny
    kinds = np.array([0, -0.0, tiny / 4, -tiny / 4, 1, -1, np.inf, -np.inf, np.nan, -np.nan], dtype)
    x = RNG.permuted(np.tile(kinds, (200, 1)), axis=1).repeat(5, axis=1)
    along_rows = functools.partial(scan, axis=1)
    with jax.enable_x64(True):
        found, expected = build_simd(along_rows)(x), build_cpu(along_rows)(x)
    # XLA's loop copies a row's first element, even if that is subnormal.
    np.testing.assert_array_equal(found[:, 1:], expected[:, 1:])
    assert (np.signbit(found) == np.signbit(expected))[found == found].all()


@pytest.mark.parametrize(
    "dtype", quick_first(["float8_e5m2", "float16", "bfloat16"], ["float8_e5m2"])
)
def test_an_exact_scan_of_narrow_floats(dtype):
    x = np.sort(RNG.integers(0, 8, (9, 100)), axis=0).ravel()
    found = build_simd(jaxcompact.cummax)(x.astype(jnp.dtype(dtype)))
    assert_same(found, np.maximum.accumulate(x).astype(jnp.dtype(dtype)))
