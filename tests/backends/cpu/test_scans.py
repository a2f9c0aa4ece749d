"""The forms of a scan on the CPU, and their numerics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxcompact._backends.cpu.scan_forms import Choice, Form

import jaxcompact
from jaxcompact._backends.cpu import backend
from tests.support.cpu_executables import compile_on_cpu, has_loop
from tests.support.reference import assert_same
from tests.support.scan_reference import (
    compose,
    first_argmax,
    odd_maps,
    serial_scan,
    sums,
    three_leaves,
)

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=[form for form in Form if form is not Form.XLA], ids=lambda form: form.name)
def form(request, monkeypatch):
    """Every scan takes this form, whatever its shape, and with steps as large as they get."""
    monkeypatch.setattr(backend, "choose_form", lambda *_: Choice(request.param))
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


def shapes_for(form):
    """Lengths that leave every remainder, at every level of the blocks."""
    lengths = [1, 7, 16] if form is Form.EACH_RESULT else [1, 7, 8, 37, 174, 203]
    return zip([3, 1, 2, 1, 5, 2], lengths, [2, 11, 1, 3, 1, 5], strict=False)


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_each_form_gives_a_serial_scans_results(form, reverse):
    # The float leaves hold small integers, so they are exact too.
    fn = lambda f, g: (*compose(f[:2], g[:2]), *compose(f[2:], g[2:]))
    for shape in shapes_for(form):
        a, b = odd_maps(shape)
        elems = a, b, np.float32(np.sign(a)), np.float32(b % 99)
        found = jaxcompact.associative_scan(fn, elems, reverse, 1)
        assert_same(found, serial_scan(fn, elems, 1, reverse))


def test_each_loop_finds_the_leaves_that_it_reads():
    # The second reads the first, the third keeps the right side and the fourth the left.
    fn = lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1], g[2], f[3])
    elems = *odd_maps((5003,)), *odd_maps((5003,), seed=1)
    assert "a loop for each result" in jaxcompact.explain(jaxcompact.associative_scan, fn, elems)
    assert_same(jaxcompact.associative_scan(fn, elems), serial_scan(fn, elems))


def test_an_unused_result_takes_no_loop():
    x = jax.ShapeDtypeStruct((500_000,), jnp.float32)
    loops = lambda fn: compile_on_cpu(fn, (x, x)).as_text().count(" while(")
    scan = functools.partial(jaxcompact.associative_scan, compose)
    assert 2 * loops(lambda elems: scan(elems)[1]) == loops(scan) > 0


def log_of_sum(f, g):
    return (jnp.log(jnp.exp(f[0]) + jnp.exp(g[0])),)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn, leaves, shape, reason",
    [
        (sums, 9, (70,), "no loop, as the operator is too large for a native loop"),
        (sums, 9, (19,), "portable, because the operator is too large for a native loop"),
        (three_leaves, 3, (70,), "no loop, as a loop would have to carry several leaves"),
        (first_argmax, 2, (70,), "no loop, as a loop would have to carry several leaves"),
        (
            log_of_sum,
            1,
            (99,),
            "no loop, as a serial loop would wait on the operator's 'exp'",
        ),
        (compose, 2, (5, 2000), "it takes one fusion"),
        (compose, 2, (3, 2000), "portable, because a tree is as fast"),
    ],
)
def test_other_scans_take_no_loop_at_all(fn, leaves, shape, reason):
    elems = tuple(np.float32(np.random.default_rng(0).integers(-1, 2, (leaves, *shape))))
    scan = functools.partial(jaxcompact.associative_scan, fn)
    assert reason in jaxcompact.explain(scan, elems)
    compiled = compile_on_cpu(scan, elems)
    assert not has_loop(compiled)
    np.testing.assert_allclose(compiled(elems), serial_scan(fn, elems), 1e-5)


def test_cumlogsumexp_takes_no_loop_along_a_short_axis():
    x = np.random.default_rng(0).normal(0, 9, (3000, 2)).astype(np.float32)
    compiled = compile_on_cpu(functools.partial(jaxcompact.cumlogsumexp, axis=1), x)
    assert not has_loop(compiled)
    np.testing.assert_allclose(compiled(x), np.logaddexp.accumulate(x, 1), 1e-5, 1e-6)


@pytest.mark.slow
def test_an_untested_jax_gets_only_loops_of_wide_steps(untested_jax):
    scan = lambda maps: (jaxcompact.associative_scan(compose, maps), jaxcompact.cumsum(maps[0], 0))
    for shape, wide in ((1003, 5), False), ((70, 100), False), ((33, 300), True):
        maps = odd_maps(shape)
        compiled = compile_on_cpu(scan, maps)
        assert has_loop(compiled) == wide
        assert ("is newer than any tested" in jaxcompact.explain(scan, maps)) != wide
        assert_same(compiled(maps), (serial_scan(compose, maps), maps[0].cumsum(0, np.int32)))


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
def test_a_sum_of_weights_is_monotone_in_blocks_too(untested_jax, reverse):
    check_a_sum_of_weights((1003, 99), 0, reverse)


def test_infinities_in_blocks(untested_jax):
    x = np.ones((3, 99), np.float32)
    x[0, [5, 11]], x[1, 18], x[2, 33] = [-np.inf, np.inf], np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_same(jaxcompact.cumsum(x, 1), x.cumsum(1))


@pytest.mark.slow
def test_a_hundred_million_float32_values_stay_accurate():
    for x in np.random.default_rng(0).random(10**8, np.float32), np.full(10**8, 0.1, np.float32):
        error = np.asarray(jaxcompact.cumsum(x))[::1009] / x.cumsum(dtype=np.float64)[::1009] - 1
        assert abs(error).max() < 2e-7
