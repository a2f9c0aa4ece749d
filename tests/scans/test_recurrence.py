"""linear_recurrence, against a loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet
from jax.test_util import check_grads

import jaxcompact
from devtools.hlo import bytes_accessed
from tests.support import backends
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.meshes import make_mesh, shard, spec
from tests.support.reference import assert_same, random_mask
from tests.support.scan_reference import compose, serial_scan
from tests.support.tiers import SLOW, on_backends, quick_first


def signs_and_drives(a_shape, b_shape, dtype=np.float32):
    """Their states are small integers, which come out exactly in any order."""
    rng = np.random.default_rng(0)
    signs = [1, -1, 1j, -1j] if np.dtype(dtype).kind == "c" else [1, -1]
    return np.asarray(rng.choice(signs, a_shape), dtype), rng.integers(-3, 4, b_shape).astype(dtype)


def by_loop(a, b, axis=0, init=None, reverse=False):
    start = None if init is None else (1, init)
    return serial_scan(compose, (np.broadcast_to(a, b.shape), b), axis, reverse, start)[1]


SHAPES = {
    "one long row": ((9001,), (9001,), 0),
    "a decay for each position": ((333, 1), (333, 40), 0),
    "a decay for each channel": ((9,), (3, 70, 9), 1),
    "a scalar": ((), (5, 1001), 1),
    "some inner axes": ((70, 3, 1), (70, 3, 5), 0),
    "some outer axes": ((3, 1, 101), (2, 3, 4, 101), 3),
    "short rows": ((21,), (301, 21), 1),
    "few long columns": ((5003, 1), (5003, 3), 0),
    "one position": ((1, 1), (1, 4), 0),
    "no position": ((4,), (0, 4), 0),
}


@pytest.mark.parametrize("case", quick_first(SHAPES, ["a decay for each position"]))
@pytest.mark.parametrize("reverse, has_init", [(False, False), (True, True)])
def test_states(build, case, reverse, has_init):
    a_shape, b_shape, axis = SHAPES[case]
    a, b = signs_and_drives(a_shape, b_shape)
    init = signs_and_drives((), b_shape[:axis] + b_shape[axis + 1 :])[1] if has_init else None

    def run(a, b, init):
        return jaxcompact.linear_recurrence(a, b, axis, init=init, reverse=reverse)

    assert_same(build(run, a, b, init)(a, b, init), by_loop(a, b, axis, init, reverse))


@on_backends(gpu=SLOW)
@pytest.mark.parametrize(
    "dtype, reverse", [(np.float32, False), pytest.param(np.complex64, True, marks=SLOW)]
)
def test_gradients(build, dtype, reverse):
    (a, b), (init, weights) = (
        signs_and_drives((67, 1), (67, 9), dtype),
        signs_and_drives(9, (67, 9), dtype),
    )

    def pull_back(a, b, init, weights):
        run = lambda a, b, init: jaxcompact.linear_recurrence(a, b, init=init, reverse=reverse)
        return jax.vjp(run, a, b, init)[1](weights)

    def by_lax(a, b, init):
        return jax.lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, init, (a, b), reverse=reverse)[1]

    args = a, b, init, weights
    assert_same(build(pull_back, *args)(*args), jax.vjp(by_lax, a, b, init)[1](weights))


@pytest.mark.slow
@pytest.mark.parametrize("a_shape", [(7, 2), (2,)])
def test_to_the_third_order(a_shape):
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        args = [jnp.asarray(rng.normal(size=shape)) for shape in (a_shape, (7, 2), (2,))]
        run = jax.jit(lambda a, b, init: jaxcompact.linear_recurrence(a, b, init=init))
        check_grads(run, args, order=2)
        check_grads(run, args, order=3, modes=["rev"])


@pytest.mark.parametrize("mode", ["reverse", pytest.param("forward", marks=SLOW)])
def test_checkify_finds_a_nan_that_only_the_derivative_has(mode):
    a, b = jnp.full((3, 2), 0.5), jnp.ones((3, 2)).at[0].set(np.inf)
    run = lambda a: jaxcompact.linear_recurrence(a, b)[0]
    derivative = (
        jax.grad(lambda a: run(a).sum())
        if mode == "reverse"
        else lambda a: jax.jvp(run, (a,), (0 * a,))
    )
    assert "nan" in checkify.checkify(derivative, checkify.nan_checks)(a)[0].get()
    assert checkify.checkify(run, checkify.nan_checks)(a)[0].get() is None


def transposed_twice(pull_back, x):
    return jax.linear_transpose(pull_back, x)((x, x + 1))


def second_term(pull_back, x):
    return jet.jet(pull_back, (x,), ((x + 1, x * 2),))[1]


@pytest.mark.parametrize(
    "transform",
    [
        lambda pull_back, x: jax.vmap(pull_back, 2, 1)(jnp.stack([x, x + 1], 2)),
        pytest.param(transposed_twice, marks=SLOW),
        pytest.param(second_term, marks=SLOW),
    ],
    ids=["vmap", "transpose", "jet"],
)
def test_the_backward_pass_can_be_transformed(transform):
    a, b = signs_and_drives((8, 3), (8, 3))
    by_tree = lambda *pair: jax.lax.associative_scan(
        lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), pair
    )[1]
    ours, theirs = (
        jax.jit(lambda a, b, f=f: transform(jax.vjp(f, a, b)[1], b))(a, b)
        for f in (jaxcompact.linear_recurrence, by_tree)
    )
    np.testing.assert_allclose(ours, theirs, 1e-6)


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=SLOW)])
def test_it_is_linear_in_the_drive_and_the_init(devices):
    (a, b), (init, weights) = signs_and_drives((8, 1), (8, 3)), signs_and_drives(3, (8, 3))
    run = lambda b, init: jaxcompact.linear_recurrence(a, b, init=init)
    expected, mesh = jax.vjp(run, b, init)[1](weights), make_mesh(devices)
    with jax.set_mesh(mesh):
        b, weights = shard(mesh, (b, weights), "i" if devices > 1 else None)
        assert_same(jax.linear_transpose(run, b, jnp.asarray(init))(weights), expected)


@pytest.mark.slow
@pytest.mark.parametrize("a_shape", [(12, 1), (4,)])
@pytest.mark.parametrize("names", [("i", "j"), (None, "j")], ids=str)
def test_sharded(a_shape, names):
    (a, b), mesh = signs_and_drives(a_shape, (12, 4)), make_mesh(4, 2)
    run = functools.partial(jaxcompact.linear_recurrence, init=2, reverse=True)
    found = run(a, shard(mesh, b, *names))
    assert_same(found, by_loop(a, b, init=2, reverse=True))
    assert spec(found) == names
    gradient = jax.jit(jax.grad(lambda a, b: (run(a, b) ** 2).sum(), (0, 1)))
    expected = gradient(a, b)
    with jax.set_mesh(mesh):
        assert_same(gradient(a, shard(mesh, b, *names)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 1, None), (None, None, 0), (0, 1, 0)])
def test_any_mix_of_batched_arguments(in_axes):
    (a, b), (_, init) = signs_and_drives((3, 40, 1), (40, 3, 5)), signs_and_drives((), (3, 5))
    member = lambda k: [
        x.take(0 if n is None else k, m)
        for x, n, m in zip((a, b, init), in_axes, (0, 1, 0), strict=True)
    ]
    args = [
        x if n is not None else y for x, y, n in zip((a, b, init), member(0), in_axes, strict=True)
    ]
    run = jax.vmap(lambda a, b, init: jaxcompact.linear_recurrence(a, b, init=init), in_axes)
    assert_same(run(*args), np.stack([by_loop(a, b, 0, h) for a, b, h in map(member, range(3))]))


def test_dtypes_are_promoted():
    with jax.numpy_dtype_promotion("standard"):
        assert_same(jaxcompact.linear_recurrence(1j, np.float32([1, 1])), np.complex64([1, 1 + 1j]))
    assert_same(jaxcompact.linear_recurrence(2, np.int32([1, 1, 1])), np.int32([1, 3, 7]))
    ones = jnp.ones(1000, jnp.bfloat16)
    assert jaxcompact.linear_recurrence(1, ones)[-1] == 1000  # bfloat16 itself would stall at 256.


def test_a_zero_decay_does_not_stop_a_nan():
    states = jaxcompact.linear_recurrence(np.float32([1, 0]), np.float32([np.nan, 1]))
    assert np.isnan(states).all()


@pytest.mark.parametrize(
    "a, b, init, error, message",
    [
        (
            np.ones(5),
            np.ones((5, 3)),
            None,
            ValueError,
            r"a must broadcast to the shape of b.*None",
        ),
        (np.ones((5, 3)), np.ones(3), None, ValueError, "a must broadcast"),
        (0.5, np.ones((5, 3)), np.ones(5), ValueError, r"init must broadcast to one position"),
        (0.5, 1.0, None, ValueError, "out of bounds for b"),
        ([0.5], np.ones(1), None, TypeError, "a must be an array"),
        (True, np.ones(1, bool), None, TypeError, "must hold numbers"),
    ],
)
def test_bad_input(a, b, init, error, message):
    with pytest.raises(error, match=f"linear_recurrence: .*{message}"):
        jaxcompact.linear_recurrence(a, b, init=init)


def by_segment(a, b, resets, init, reverse):
    """Along the first axis."""
    start, states = 0 if init is None else init, np.empty_like(b)
    state, a = start, np.broadcast_to(a, b.shape)
    for k in range(len(b))[:: -1 if reverse else 1]:
        state = states[k] = a[k] * np.where(resets[k], start, state) + b[k]
    return states


WITH_RESETS = {
    "a decay for each channel": ((5,), (333, 3, 5), (333, 3), np.float32),
    "one long row": ((9001,), (9001,), (9001,), np.float32),
    "complex numbers": ((70, 1), (70, 9), (70,), np.complex64),
    "a short axis": ((), (3, 300), (3, 300), np.float32),
}


@on_backends(gpu=SLOW)
@pytest.mark.parametrize("case", quick_first(WITH_RESETS, ["a decay for each channel"]))
@pytest.mark.parametrize("reverse, init", [(False, None), (True, 2)])
def test_each_segment_starts_from_the_init(build, case, reverse, init):
    a_shape, b_shape, flags_shape, dtype = WITH_RESETS[case]
    args = a, b, resets = *signs_and_drives(a_shape, b_shape, dtype), random_mask(flags_shape, 0.1)
    run = lambda a, b, resets: jaxcompact.linear_recurrence(
        a, b, init=init, reverse=reverse, resets=resets
    )
    flags = resets.reshape(*flags_shape, *[1] * (b.ndim - resets.ndim))
    assert_same(build(run, *args)(*args), by_segment(a, b, flags, init, reverse))


def test_a_nan_stays_in_its_episode(live_backend):
    rewards, done = np.float32([1, 2, np.nan, 4]), np.array([False, True, False, True])
    found = jaxcompact.linear_recurrence(0.5, rewards, reverse=True, resets=done)
    assert_same(found, np.float32([2, 2, np.nan, 4]))


@pytest.mark.parametrize("devices", quick_first([0, 2, 4], [0]))
@pytest.mark.parametrize("spoilt", quick_first(["a", "b"], ["a"]))
def test_a_nan_spoils_no_other_segments_gradient(spoilt, devices):
    arrays = {"a": np.full(8, 0.5, np.float32), "b": np.ones(8, np.float32)}
    resets, others = np.isin(np.arange(8), [3, 5]), np.r_[:3, 5:8]

    def gradient(arrays):
        states = lambda arrays: jaxcompact.linear_recurrence(**arrays, init=2, resets=resets)
        arrays = shard(make_mesh(devices), arrays, "i") if devices else arrays
        found, back = jax.vjp(states, arrays)
        return jax.tree.map(lambda x: np.asarray(x)[others], back(found))

    clean = gradient(arrays)
    arrays[spoilt][3:5] = np.nan
    assert_same(gradient(arrays), clean)


@pytest.mark.parametrize("jit", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_python_decay_is_not_rounded_to_a_half_float(jit):
    found = jit(jaxcompact.linear_recurrence)(0.999, jnp.ones(4096, jnp.bfloat16))
    assert_same(found[-1], jnp.bfloat16(983.4))


@pytest.mark.parametrize("a_shape", [(4, 4), (9, 4, 4)], ids=str)
def test_a_matrix_decay_is_sent_to_associative_scan(a_shape):
    with pytest.raises(ValueError, match="with a matrix, use associative_scan"):
        jaxcompact.linear_recurrence(np.ones(a_shape), np.ones((9, 4)))


@pytest.mark.parametrize("b_spec", [("i", None), (None, None)], ids=["b on time", "b whole"])
def test_a_decay_that_is_sharded_on_channels(b_spec):
    (a, b), mesh = signs_and_drives((4,), (8, 4)), make_mesh(4)
    found = jaxcompact.linear_recurrence(shard(mesh, a, "i"), shard(mesh, b, *b_spec))
    assert_same(found, by_loop(a, b))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1 << 16), (8, 500, 64), (4096, 100)], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_portable_path_moves_about_the_bytes_of_laxs_tree(device, shape):
    x = jax.ShapeDtypeStruct(shape, np.float32)

    def bytes_moved(scan):
        with backends.forcing("portable"):
            if device == "gpu":
                return bytes_accessed(compiler.compile_for(SM, scan, x, x).executable)
            return bytes_accessed(jax.jit(scan).lower(x, x).compile())

    ours = bytes_moved(functools.partial(jaxcompact.linear_recurrence, axis=1))
    tree = bytes_moved(lambda *pair: jax.lax.associative_scan(compose, pair, axis=1)[1])
    assert ours <= 1.3 * tree
