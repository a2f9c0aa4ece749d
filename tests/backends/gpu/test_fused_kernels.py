"""The kernels test elements themselves, and a row that fits a block takes one launch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from jaxcompact._explain import choices_of
from tests.support import conformance
from tests.support.backends import build_three_steps
from tests.support.choices import misses_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.reference import assert_same, counts, flat_indices, random_bits, varied_masks
from tests.support.tiers import SLOW, quick_first

LONG_ROWS, SHORT_ROWS = (2, TILE + 811), (19, 1001)
DTYPES = "float32 bfloat16 float16 float64 int8 int16 uint16 int32 uint32 int64 complex64"
PREDICATES = {
    "range": ("float32", lambda v: (v > -0.5) & (abs(v) < 0.25)),
    "not finite": ("float32", lambda v: ~jnp.isfinite(v)),
    "square": ("float32", lambda v: v**2 < 0.3),
    "remainder": ("int32", lambda v: (v % 3 == 1) | (jax.lax.rem(v, v >> 30) == 0)),
    "bytes that wrap": ("uint8", lambda v: v + 100 < 77),
    "halves that round": ("float16", lambda v: v + 1 == 1),
    "bool": ("bool", lambda v: ~v),
    "approximate": ("float32", lambda v: jnp.exp(v) < 1.5),
    "division": ("float32", lambda v: v / 41 >= 1),
    "no kernel": ("float32", lambda v: jnp.sin(v) < 0),
    "a table": ("uint8", lambda v: (jnp.arange(256) % 3 == 0)[v]),
}


def by_speed(cases, quick, *in_ci):
    marks = {quick: ()} | dict.fromkeys(in_ci, pytest.mark.slow)
    return [pytest.param(case, marks=marks.get(case, pytest.mark.sweep)) for case in cases]


def without_subnormals(x):
    """XLA flushes them on a CPU."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    with np.errstate(invalid="ignore"):
        return np.where(abs(x) < jnp.finfo(x.dtype).tiny, x.dtype.type(-0.0), x)


@pytest.mark.parametrize(
    "dtype", by_speed(DTYPES.split(), "float32", "bfloat16", "float64", "int16", "complex64")
)
def test_numbers_are_selected_unless_zero(build, dtype):
    shape = LONG_ROWS if jnp.dtype(dtype).itemsize % 4 == 0 else SHORT_ROWS
    x = without_subnormals(random_bits(shape, jnp.dtype(dtype)))
    x[np.random.default_rng(1).random(shape) < 0.5] = 0
    x = np.where(abs(x.real) < 1e-30, 0, x) if dtype == "complex64" else x
    with jax.enable_x64(dtype in ("float64", "int64")), np.errstate(invalid="ignore"):
        find = jax.vmap(functools.partial(jaxcompact.findall, size=5000, return_count=True))
        assert_same(build(find, x)(x), (flat_indices(x != 0, 5000), counts(x != 0)))


@pytest.mark.parametrize(
    "case",
    by_speed(
        PREDICATES,
        "remainder",
        "halves that round",
        "not finite",
        "square",
        "bytes that wrap",
        "division",
        "a table",
    ),
)
def test_predicates(build, case):
    dtype, predicate = PREDICATES[case]
    x = without_subnormals(random_bits((TILE + 1013,), dtype))
    expected = np.asarray(predicate(jnp.asarray(x)))
    assert 0.02 < expected.mean() < 0.98
    find = functools.partial(jaxcompact.findall, predicate, size=TILE)
    assert_same(build(find, x)(x), flat_indices(expected, TILE))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, in_axes",
    [
        (LONG_ROWS, (0, 0)),
        (SHORT_ROWS, (0, 0)),
        (SHORT_ROWS, (0, None)),
        (SHORT_ROWS, (None, 0)),
        ((9, 20), (0, 0)),
    ],
    ids=str,
)
def test_thresholds_under_vmap(build, shape, in_axes):
    rng = np.random.default_rng(0)
    x, limits = rng.random(shape, np.float32), rng.random(shape[0], np.float32)
    args = [a[0] if axis is None else a for a, axis in zip((x, limits), in_axes, strict=True)]
    find = lambda x, limit: jaxcompact.findall(lambda v: v < limit, x, size=900)
    expected = flat_indices(np.broadcast_to(args[0] < args[1][..., None], shape), 900)
    assert_same(build(jax.vmap(find, in_axes), *args)(*args), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case, step", [("range", None), ("division", "'div'"), ("no kernel", "'sin'")]
)
def test_explain_says_whether_a_mask_is_stored(emulate, case, step):
    find = functools.partial(jaxcompact.findall, PREDICATES[case][1], size=9)
    with compiler.target(SM) as device:
        misses = misses_of(find, compiler.placed_on(device, np.zeros(99_999, np.float32)))
    assert step in misses if step else not misses


def _gradient(mask, x):
    return jax.grad(lambda x: (jaxcompact.compress(mask, x, size=99) ** 2).sum())(x)


def _with_one_mask(mask, x):
    return jax.vmap(lambda x: jaxcompact.compress(mask, x, size=99))(jnp.stack([x, x]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call, length, folded, kernels",
    [
        (functools.partial(jaxcompact.compress, size=99), TILE, 2, 1),
        (functools.partial(jaxcompact.compress, size=99), 3 * TILE, 2, 2),
        pytest.param(
            functools.partial(jaxcompact.compress, size=99), 1025 * TILE, 0, 3, marks=SLOW
        ),
        pytest.param(_gradient, 3 * TILE, 0, 4, marks=SLOW),
        pytest.param(_with_one_mask, 3 * TILE, 0, 3, marks=SLOW),
    ],
)
def test_a_step_that_is_folded_into_another_builds_no_kernel(
    emulate, call, length, folded, kernels
):
    with compiler.target(SM) as device:
        args = [compiler.placed_on(device, np.zeros(length, t)) for t in (bool, np.float32)]
        forms = [choice.form for choice in choices_of(call, *args)]
        lowered = jax.jit(call).lower(*args).as_text()
    assert sum(form.startswith("folded") for form in forms) == folded
    assert lowered.count("@mosaic_gpu_v2") == kernels


@pytest.mark.gpu
def test_the_count_alone_is_right_where_tile_count_is_folded(emulate):
    *_, mask = varied_masks((3 * TILE + 5,))
    count = lambda mask: jaxcompact.findall(mask, size=9, return_count=True)[1]
    assert_same(emulate(count, mask)(mask), counts(mask))


@pytest.mark.gpu
def test_a_predicate_reads_its_input_once_and_stores_no_mask(emulate):
    x = np.random.default_rng(0).random(12 * TILE, np.float32)
    find = lambda x, limit: jaxcompact.findall(lambda v: v < limit, x, size=99, return_count=True)
    program = emulate(find, x, np.float32(0.5))
    assert_same(program(x, np.float32(0.5)), (flat_indices(x < 0.5, 99), counts(x < 0.5)))
    assert program.compiled.launches == len(program.launched) == 2
    assert program.traffic["load_bytes"] < 1.1 * x.nbytes
    assert program.compiled.executable.memory_analysis().temp_size_in_bytes < x.size // 4


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, dtype",
    [((1, 3 * TILE + 5), "float32"), ((3, TILE + 811), "float16"), ((2, TILE + 9), "int8")],
    ids=str,
)
def test_with_lookback_compact_reads_the_values_that_it_tests_once(emulate, shape, dtype):
    x = random_bits(shape, dtype)
    keep = jax.vmap(lambda x: jaxcompact.compact(lambda v: v < 0, x, size=shape[1] // 2))
    program = emulate(keep, x, algorithm="lookback")
    kept = program(x)
    for row, values, indices in zip(x, kept.values, kept.indices, strict=True):
        with np.errstate(invalid="ignore"):
            assert_same(indices, flat_indices(row < 0, shape[1] // 2, shape[1]))
        assert_same(values, np.append(row, row.dtype.type(0))[indices])
    assert program.launched == ["jaxcompact_count_and_scatter"]
    assert program.traffic["load_bytes"] < 1.2 * x.nbytes


@pytest.mark.gpu
@pytest.mark.slow
def test_the_tangents_of_tested_values_are_not_taken_for_them(emulate):
    x, tangent = np.random.default_rng(0).random((2, TILE + 811), np.float32)
    keep = lambda x: jaxcompact.compact(lambda v: v < 0.5, x, size=999).values
    program = emulate(lambda x, t: jax.jvp(keep, (x,), (t,)), x, tangent, algorithm="lookback")
    assert_same(program(x, tangent), (x[x < 0.5][:999], tangent[x < 0.5][:999]))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", quick_first([(1, TILE), SHORT_ROWS, (3, 5000)], [SHORT_ROWS]))
def test_rows_that_fit_a_block_take_one_launch(emulate, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    program = emulate(jax.vmap(lambda mask, x: jaxcompact.compact(mask, x, size=700)), x < 0.5, x)
    kept = program(x < 0.5, x)
    assert_same((kept.indices, kept.count), (flat_indices(x < 0.5, 700, shape[1]), counts(x < 0.5)))
    assert program.launched == ["jaxcompact_count_and_scatter"] and program.compiled.launches == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    quick_first(
        [
            "short unaligned rows",
            "many tiny rows",
            "mostly padding",
            "long unaligned rows",
            "ragged tail, truncated",
        ],
        ["long unaligned rows"],
    ),
)
def test_three_separate_steps(case):
    shape, size = conformance.SHAPES_AND_SIZES[case]
    conformance.check_rows(build_three_steps, shape, size, varied_masks(shape))
