"""Look-back gives NumPy's results, whatever the order in which blocks run."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import jaxcompact
from jaxcompact._backends.gpu import GpuBackend
from jaxcompact._backends.gpu.tuning import GpuTuning
from jaxcompact._core.options import Options, current_options
from jaxcompact._core.plans import TILE
from tests.support import conformance
from tests.support.backends import build_lookback
from tests.support.emulator.program import EmulatedProgram
from tests.support.emulator.ptx import Fault
from tests.support.emulator.schedule import Schedule
from tests.support.grouping_reference import reduced
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    flat_indices,
    random_mask,
    varied_masks,
)
from tests.support.scan_reference import compose, odd_maps, serial_scan
from tests.support.tiers import quick_first

pytestmark = pytest.mark.gpu
LONG = [case for case, (shape, _) in conformance.SHAPES_AND_SIZES.items() if shape[-1] > TILE]


@pytest.mark.parametrize("case", quick_first(LONG, ["long unaligned rows"]))
def test_indices(case):
    shape, size = conformance.SHAPES_AND_SIZES[case]
    conformance.check_rows(build_lookback, shape, size, varied_masks(shape))


@pytest.mark.slow
@pytest.mark.parametrize("x64", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_values_there_and_back_with_more_slots_than_elements(x64):
    shape, leaves = (2, 2 * TILE + 811), [("float32", ()), ("int16", (3,))]
    with jax.enable_x64(x64):
        conformance.check_round_trip(
            build_lookback, shape, 9 * TILE + 5, leaves, varied_masks(shape)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, axis, reverse",
    [
        ((2, 9001), 1, False),
        ((9001, 3), 0, True),
        ((2, 2003, 45), 1, False),
        ((2003, 9), 0, True),
        ((70, 32), 0, False),
    ],
)
def test_an_operator_that_does_not_commute(shape, axis, reverse):
    maps = odd_maps(shape)
    scan = functools.partial(jaxcompact.associative_scan, compose, axis=axis, reverse=reverse)
    flip = lambda arrays: tuple(np.flip(x, axis) if reverse else x for x in arrays)
    assert_same(build_lookback(scan, maps)(maps), flip(serial_scan(compose, flip(maps), axis)))


def test_floats_that_never_round_and_an_exclusive_scan():
    x = np.random.default_rng(0).normal(size=20_003).cumsum().astype(np.float32)
    x[17_000] = np.nan
    run = build_lookback(functools.partial(jaxcompact.cummax, exclusive=True), x)
    assert_same(run(x), np.maximum.accumulate(np.insert(x, 0, -np.inf))[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20_003,), (1501, 40)], ids=str)
def test_a_recurrence_and_its_gradient(shape):
    rng = np.random.default_rng(0)
    decay = rng.uniform(0.99, 1, (shape[0], 1)[: len(shape)]).astype(np.float32)
    drive = rng.random(shape, np.float32)

    def with_gradient(decay, drive):
        recur = functools.partial(jaxcompact.linear_recurrence, decay, init=3.0)
        states, pull_back = jax.vjp(recur, drive)
        return states, pull_back(drive)[0]

    found = build_lookback(with_gradient, decay, drive)(decay, drive)
    np.testing.assert_allclose(found, with_gradient(decay, drive), rtol=1e-4)


def test_a_float_sum_without_tiles_is_served():
    x = np.arange(99, dtype=np.float32)
    assert_same(build_lookback(jaxcompact.cumsum, x)(x), x.cumsum())


@pytest.mark.slow
def test_state_is_new_for_each_call_and_each_turn_of_a_loop():
    masks = random_mask((3, 2, 2 * TILE + 5), 0.5)
    find = functools.partial(jaxcompact.findall, size=TILE)
    twice = lambda pair: jnp.stack([find(pair[0]), find(pair[1])])
    run = build_lookback(lambda masks: jax.lax.map(twice, masks), masks)
    for each in masks, ~masks:
        assert_same(run(each), flat_indices(each, TILE))


@pytest.mark.slow
def test_a_gradient():
    mask, x = random_mask(2 * TILE + 5, 0.5), np.ones(2 * TILE + 5, np.float32)
    gradient = jax.grad(lambda mask, x: (jaxcompact.compress(mask, x, size=x.size) ** 2).sum(), 1)
    assert_same(build_lookback(gradient, mask, x)(mask, x), 2 * x * mask)


@pytest.mark.slow
def test_taylor_terms_move_by_the_predicate_on_the_values():
    x, terms = np.random.default_rng(0).standard_normal((2, 2 * TILE + 5), np.float32)
    keep = lambda x: jaxcompact.compact(lambda v: v < 0, x, size=99).values
    expand = lambda x, terms: jet.jet2(keep, (x,), ((terms,),))
    values, (moved,) = build_lookback(expand, x, terms)(x, terms)
    assert_same((values, moved), (x[x < 0][:99], terms[x < 0][:99]))


# Their tiles make trees of two levels, and of three.
FLOAT_SHAPES = {"floats": (34 * 3584 + 5,), "panels": (18 * 108 + 5, 20)}


@functools.cache
def prepared(emulate, name):
    """An emulated program, its argument and its result."""
    if name in FLOAT_SHAPES:  # Any other grouping would round otherwise.
        arg = np.random.default_rng(0).normal(size=FLOAT_SHAPES[name]).astype(np.float32)
        program = emulate(functools.partial(jaxcompact.cumsum, axis=0), arg, algorithm="lookback")
        in_step = program(arg)
        np.testing.assert_allclose(in_step, arg.cumsum(0, np.float64), atol=1e-3)
        return program, arg, in_step
    if name == "segments":  # Of rows of 20 floats, and some of them longer than several tiles.
        offsets = np.int32([3, 5, 5, 900, 901, 1400])
        arg = np.random.default_rng(0).normal(size=(1403, 20)).astype(np.float32)
        program = emulate(lambda x: jaxcompact.segment_reduce(jnp.add, x, offsets, init=0), arg)
        np.testing.assert_allclose(program(arg), reduced(np.add, arg, offsets, 0), atol=1e-3)
        return program, arg, program(arg)
    if name == "pairs":  # Two cells to an element, and an operator that doesn't commute.
        arg = odd_maps((9 * 2048 + 5,))
        call, expected = (
            functools.partial(jaxcompact.associative_scan, compose),
            serial_scan(compose, arg, 0),
        )
    else:
        arg = random_mask({"rows": (2, 3 * TILE + 5), "two levels": (1, 70 * TILE + 5)}[name], 0.01)
        size = arg.shape[1] // 90
        call, expected = (
            jax.vmap(functools.partial(jaxcompact.findall, size=size)),
            flat_indices(arg, size),
        )
    return emulate(call, arg, algorithm="lookback"), arg, expected


def schedules(seeds, residents):
    return [Schedule(k, residents[k % len(residents)], (0, 3, 20)[k // 4 % 3]) for k in seeds]


@pytest.mark.parametrize(
    "name, residents, seeds",
    [
        ("rows", (1, 2, 3, None), range(12)),
        pytest.param("rows", (1, 2, 3, None), range(12, 180), marks=pytest.mark.slow),
        pytest.param("pairs", (2, 4, None, None), range(24), marks=pytest.mark.slow),
        pytest.param("floats", (3, 9, None, None), range(12), marks=pytest.mark.slow),
        pytest.param("panels", (2, 9, None, None), range(12), marks=pytest.mark.slow),
        pytest.param("segments", (2, 4, None, None), range(12), marks=pytest.mark.slow),
        pytest.param("floats", (1, 3, 9, None), range(12, 100), marks=pytest.mark.sweep),
        pytest.param("panels", (1, 3, 9, None), range(12, 100), marks=pytest.mark.sweep),
        pytest.param("two levels", (40, None), range(20), marks=pytest.mark.slow),
        pytest.param("two levels", (2, 9, 40, None), range(20, 500), marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_interleavings(emulate, name, residents, seeds):
    program, arg, expected = prepared(emulate, name)
    traffic = set()
    for schedule in schedules(seeds, residents):
        assert_same_bits(program(arg, schedule=schedule), expected)
        traffic.add(program.traffic["load_bytes"])
    assert len(traffic) > 3  # The schedules did differ.


@pytest.mark.slow
def test_a_tree_of_three_levels(emulate):
    """Small tiles keep 1,060 of them cheap."""
    x = odd_maps((1060 * 512 + 5,))[0]
    with current_options(tuned_gpu(scan_values_per_thread=4)):
        program = EmulatedProgram(jaxcompact.cumsum, x)
    assert_same(program(x, schedule=Schedule(0, most_delay=3)), x.cumsum(dtype=x.dtype))
    assert program.compiled.kernels[0].blocks > 32 * 32


@pytest.mark.slow
@pytest.mark.parametrize("pause", [0, 256])
def test_polls_back_off_unless_that_is_tuned_away(emulate, pause):
    x = odd_maps((20_001,))[0]
    with current_options(tuned_gpu(longest_pause_ns=pause)):
        program = EmulatedProgram(jaxcompact.cumsum, x)
    assert_same(program(x, schedule=Schedule(0, most_delay=3)), x.cumsum(dtype=x.dtype))
    assert ("nanosleep" in program.compiled.kernels[0].ptx) == (pause > 0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(23_003,), (681, 33), (9001, 3)], ids=str)
def test_the_longest_tiles(emulate, shape):
    """By default only arrays of millions of elements get them."""
    x = odd_maps(shape)[0]
    with current_options(tuned_gpu(scan_blocks_wanted=1)):
        program = EmulatedProgram(functools.partial(jaxcompact.cumsum, axis=0), x)
    assert_same(program(x), x.cumsum(0, x.dtype))
    assert program.compiled.kernels[0].shared_bytes > 28 * 1024


def tuned_gpu(**knobs):
    return Options("pallas", "lookback", candidates=(GpuBackend(GpuTuning(**knobs)),))


def run_with_fault(emulate, name, pattern, replacement, schedules):
    program, arg, expected = prepared(emulate, name)

    def edit(kernel):
        ptx, count = re.subn(pattern, replacement, kernel.ptx)
        assert count
        return ptx

    for schedule in schedules:
        assert_same(program(arg, edit=edit, schedule=schedule), expected)


def test_without_tickets_progress_would_depend_on_the_order(emulate):
    by_block = r"mov.u32 %r9999, %ctaid.x; cvt.u64.u32 \1, %r9999;"
    fault = "rows", r"@%p\d+ atom\S+ (%rd\d+).*?;", by_block
    run_with_fault(emulate, *fault, [Schedule()])
    with pytest.raises(Fault, match="hang: blocks wait"):
        run_with_fault(emulate, *fault, schedules(range(4), (2,)))


@pytest.mark.parametrize("access", ["ld", "st"])
def test_a_weak_access_to_the_state_is_a_race(emulate, access):
    with pytest.raises(Fault, match="race"):
        run_with_fault(emulate, "rows", rf"{access}\.relaxed\.gpu", access, [Schedule()])


@pytest.mark.slow
def test_trusting_one_cell_for_another_would_show(emulate, monkeypatch):
    """Only stores that arrive late can reveal that a second cell's mark goes unread."""
    from jaxcompact._backends.gpu.block import lookback

    any_missing = lookback._any_missing
    monkeypatch.setattr(lookback, "_any_missing", lambda seen: any_missing(seen[:1]))
    jax.clear_caches()
    program, arg, expected = prepared.__wrapped__(emulate, "pairs")
    jax.clear_caches()
    assert_same(program(arg), expected)
    with pytest.raises(AssertionError):
        for seed in range(5):
            assert_same(program(arg, schedule=Schedule(seed, most_delay=20)), expected)
