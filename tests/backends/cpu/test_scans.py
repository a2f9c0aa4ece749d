"""The forms of a scan on the CPU, and their numerics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._backends.cpu import scan as planning
from jaxcompact._backends.cpu.scan import Transposed
from jaxcompact._backends.cpu.serial_scan import Loop
from jaxcompact._backends.cpu.wide_scans import Chunks, OneFusion
from jaxcompact._explain import choices_of
from tests.support.choices import misses_of
from tests.support.cpu_executables import compile_on_cpu, has_loop
from tests.support.reference import assert_same
from tests.support.scan_reference import affine_maps, compose, odd_maps, serial_scan, three_leaves
from tests.support.tiers import quick_first

pytestmark = [pytest.mark.cpu, pytest.mark.optimised, pytest.mark.usefixtures("on_the_cpu")]


FORMS = {
    "a loop of single slices": Loop(1),
    "a loop of tiles": Loop(4),
    "stacked carries": Loop(8, stacks_carries=True),
    "a transposed copy": Transposed(Loop(99)),
    "chunks": Chunks(Loop(256).run),
    "one fusion": OneFusion(),
    "one fusion on a transposed copy": Transposed(OneFusion()),
}


@pytest.fixture(params=quick_first(FORMS, ["stacked carries"]))
def form(request, monkeypatch):
    """Every scan takes this form, whatever its shape."""
    monkeypatch.setattr(planning, "_choose_form", lambda *_: FORMS[request.param])
    jax.clear_caches()
    yield FORMS[request.param]
    jax.clear_caches()


MODES = {"plain": {}, "from an init": {"reverse": True, "exclusive": True, "init": (3, 5, 1, 2)}}


@pytest.mark.parametrize("mode", quick_first(MODES, ["from an init"]))
def test_each_form_gives_a_serial_scans_results(form, mode):
    # The float leaves hold small integers, so they are exact too.
    fn = lambda f, g: (*compose(f[:2], g[:2]), *compose(f[2:], g[2:]))
    # The tiles and the chunks divide some of these lengths, and not the others.
    lengths = [5, 7, 16] if "one fusion" in form.description else [5, 64, 203]
    for shape in zip([3, 1, 5], lengths, [2, 11, 3], strict=True):
        a, b = odd_maps(shape)
        elems = a, b, np.float32(np.sign(a)), np.float32(b % 99)
        found = jaxcompact.associative_scan(fn, elems, axis=1, **MODES[mode])
        assert_same(found, serial_scan(fn, elems, 1, **MODES[mode]))


def test_each_loop_finds_the_leaves_that_it_reads():
    # The second reads the first, the third keeps the right side and the fourth the left.
    fn = lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1], g[2], f[3])
    elems = *odd_maps((50_003,)), *odd_maps((50_003,), seed=1)
    assert_same(jaxcompact.associative_scan(fn, elems), serial_scan(fn, elems))


@pytest.mark.parametrize(
    "fn, shapes", [(compose, [(), ()]), (affine_maps, [(4, 4), (4,)])], ids=["scalars", "arrays"]
)
@pytest.mark.usefixtures("native_loops")
def test_an_unused_result_takes_no_loop(fn, shapes):
    elems = tuple(jax.ShapeDtypeStruct((50_000, *shape), jnp.float32) for shape in shapes)
    loops = lambda fn: compile_on_cpu(fn, elems).as_text().count(" while(")
    scan = functools.partial(jaxcompact.associative_scan, fn)
    assert 2 * loops(lambda elems: scan(elems)[1]) == loops(scan) > 0


def log_of_sum(f, g):
    return (jnp.log(jnp.exp(f[0]) + jnp.exp(g[0])),)


def guarded_sum(f, g):
    """It decides on a rounded sum, so it is computed in float32."""
    return (jnp.where(f[0] + g[0] < 1e30, f[0] + g[0], jnp.inf),)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn, leaves, shape, expected",
    [
        (three_leaves, 3, (70,), "loop"),
        (guarded_sum, 1, (1000,), "loop"),
        (guarded_sum, 1, (1025,), "chunks"),
        (log_of_sum, 1, (99, 5, 4), "loop on a transposed copy"),
        (log_of_sum, 1, (600,), "chunks"),
        (log_of_sum, 1, (4, 9000), "one fusion"),
        (three_leaves, 3, (3, 20_000), "tree"),
    ],
)
def test_the_choice_of_a_form(fn, leaves, shape, expected):
    elems = tuple(np.float32(np.random.default_rng(0).integers(-1, 2, (leaves, *shape))))
    scan = functools.partial(jaxcompact.associative_scan, fn)
    (choice,) = choices_of(scan, elems)
    assert choice.form == expected and bool(choice.misses) == (shape == (1025,))
    compiled = compile_on_cpu(scan, elems)
    assert has_loop(compiled) == (shape[0] > 4)
    np.testing.assert_allclose(compiled(elems), serial_scan(fn, elems), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("adjacent, is_transposed", [(3, True), (4, False)])
def test_a_short_axis_is_moved_past_a_few_adjacent_slices(adjacent, is_transposed):
    x = np.random.default_rng(0).integers(99, size=(3000, 4, adjacent), dtype=np.int32)
    (choice,) = choices_of(jaxcompact.cumsum, x, 1)
    assert choice.form == "one fusion" + " on a transposed copy" * is_transposed
    assert_same(jaxcompact.cumsum(x, 1), x.cumsum(1, np.int32))


def test_cumlogsumexp_takes_no_loop_along_a_short_axis():
    x = np.random.default_rng(0).normal(0, 9, (3000, 2)).astype(np.float32)
    compiled = compile_on_cpu(functools.partial(jaxcompact.cumlogsumexp, axis=1), x)
    assert not has_loop(compiled)
    np.testing.assert_allclose(compiled(x), np.logaddexp.accumulate(x, 1), 1e-5, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(100_003, 5), (70, 100), (33, 300)], ids=str)
def test_interpreted_loops_take_few_steps(no_native_loops, shape):
    scan = lambda maps: (jaxcompact.associative_scan(compose, maps), jaxcompact.cumsum(maps[0], 0))
    maps = odd_maps(shape)
    assert ("interprets" in misses_of(scan, maps)) == (shape[1] < 256)
    assert_same(jax.jit(scan)(maps), (serial_scan(compose, maps), maps[0].cumsum(0, np.int32)))


def _with_leading_ones(x):
    return jnp.stack([jnp.ones_like(x), x, jnp.zeros_like(x), jnp.ones_like(x)], -1)


def _scan_of(fn):
    return lambda x: jaxcompact.associative_scan(fn, x)


# Each is a running sum, in the guise of another operator.
LONG_SUMS = {
    "a recurrence": lambda x: jaxcompact.linear_recurrence(1.0, x),
    "coupled leaves": lambda x: _scan_of(three_leaves)((jnp.ones_like(x), x, 0 * x))[1],
    "beside a division": lambda x: _scan_of(lambda f, g: (f[0] + g[0] / g[1], g[1]))((x, x / x))[0],
    "in its own dtype": lambda x: _scan_of(guarded_sum)((x,))[0],
    "matrices": lambda x: _scan_of(jnp.matmul)(_with_leading_ones(x).reshape(-1, 2, 2))[:, 0, 1],
    "a gradient": lambda x: jax.vjp(LONG_SUMS["coupled leaves"], x)[1](x)[0][::-1],
    "a gradient of matrices": lambda x: jax.vjp(LONG_SUMS["matrices"], x)[1](x)[0][::-1],
}


@pytest.mark.parametrize("name", quick_first(LONG_SUMS, ["in its own dtype"]))
def test_a_long_float32_sum_does_not_stall(name):
    x = np.full(1_000_000, 0.1, np.float32)
    expected = x.cumsum(dtype=np.float64)
    assert abs(x.cumsum()[-1] / expected[-1] - 1) > 1e-3  # as a plain serial loop would be
    np.testing.assert_allclose(jax.jit(LONG_SUMS[name])(x), expected, 1e-5)


def _decayed_sum(f, g):
    return f[0] + g[0], f[1] * jnp.exp(g[0]) + g[1]


def _online_softmax(f, g):
    peak = jnp.maximum(f[0], g[0])
    return peak, f[1] * jnp.exp(f[0] - peak) + g[1] * jnp.exp(g[0] - peak)


@pytest.mark.parametrize("fn", quick_first([_decayed_sum, _online_softmax], [_decayed_sum]))
@pytest.mark.parametrize("width", quick_first([15, 16], [16]))
def test_a_factor_that_float32_would_round_to_1_still_compounds(fn, width):
    length, rate = 1 << 17, 2e-8
    logs = np.full(length, -rate) if fn is _decayed_sum else rate * np.arange(length)
    logs = np.float32(logs)[:, None].repeat(width, 1)
    _, sums = jaxcompact.associative_scan(fn, (logs, np.ones_like(logs)))
    np.testing.assert_allclose(sums[-1], -np.expm1(-rate * length) / rate, 1e-5)


def check_a_sum_of_weights(shape, axis, reverse):
    """It never decreases, and is flat across zeros."""
    rng = np.random.default_rng(0)
    weights = np.float32(rng.random(shape) ** 20 * (rng.random(shape) < 0.7))
    sums = np.asarray(jaxcompact.cumsum(weights, axis, reverse=reverse))
    in_order = lambda x: np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    rises = np.diff(in_order(sums), axis=0)
    assert (rises >= 0).all()
    assert not rises[in_order(weights)[1:] == 0].any()
    np.testing.assert_allclose(in_order(sums), in_order(weights).cumsum(0, np.float64), 1e-6, 1e-30)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "shape, axis",
    [((100_003,), 0), ((3001, 5), 0), ((301, 300), 0), ((9000, 13), 1), ((9, 16), 1), ((99,), 0)],
    ids=str,
)
def test_a_sum_of_weights_is_monotone(shape, axis, reverse):
    check_a_sum_of_weights(shape, axis, reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_sum_of_weights_is_monotone_in_chunks_too(no_native_loops, reverse):
    check_a_sum_of_weights((1003, 99), 0, reverse)


@pytest.mark.parametrize("length", quick_first([3, 13, 99], [13]))
@pytest.mark.parametrize("dtype", quick_first([np.float32, np.float64], [np.float32]))
def test_a_sum_that_begins_with_a_subnormal_number_does_not_decrease(dtype, length):
    x = np.zeros((300, length), dtype)
    x[:, 0] = np.finfo(dtype).smallest_subnormal
    with jax.enable_x64(True):
        assert not np.diff(np.asarray(jaxcompact.cumsum(x, 1))).any()


def test_infinities_in_chunks(no_native_loops):
    x = np.ones((3, 99), np.float32)
    x[0, [5, 11]], x[1, 18], x[2, 33] = [-np.inf, np.inf], np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_same(jaxcompact.cumsum(x, 1), x.cumsum(1))


@pytest.mark.slow
def test_a_hundred_million_float32_values_stay_accurate():
    for x in np.random.default_rng(0).random(10**8, np.float32), np.full(10**8, 0.1, np.float32):
        error = np.asarray(jaxcompact.cumsum(x))[::1009] / x.cumsum(dtype=np.float64)[::1009] - 1
        assert abs(error).max() < 2e-7


@pytest.mark.slow
def test_the_gradient_of_affine_maps_with_many_axes():
    """On JAX 0.10.2 this takes chunks, whose products of matrices have seven axes."""
    rng = np.random.default_rng(0)
    a, b = 0.5 * rng.random((429, 4, 5, 2, 2), np.float32), rng.random((429, 4, 5, 2), np.float32)

    def gradient(scan):
        loss = lambda a, b: (scan(affine_maps, (a, b))[1] ** 2).sum()
        return jax.jit(jax.grad(loss, (0, 1)))(a, b)

    def serially(fn, maps):
        start = jnp.zeros_like(a[0]), jnp.zeros_like(b[0])
        return jax.lax.scan(lambda state, row: (fn(state, row),) * 2, start, maps)[1]

    for found, expected in zip(
        gradient(jaxcompact.associative_scan), gradient(serially), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-3)
