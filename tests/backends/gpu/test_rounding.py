"""A decision in a kernel sees the same bits as in XLA's own program for that GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from devtools import device_checks
from jaxcompact._backends.gpu import support
from jaxcompact._compaction.tile_count import Flags
from jaxcompact._operators.reader import read_operator, read_predicate
from tests.support.emulator.optimised import as_xla_computes
from tests.support.emulator.program import SM
from tests.support.reference import assert_same, flat_indices
from tests.support.scan_reference import compose, latest
from tests.support.tiers import quick_first

LENGTH = 300


def numbers(dtype):
    """Tenths, whose products round, then random numbers, and the special ones."""
    special = [np.inf, -np.inf, np.nan, -0.0, jnp.finfo(dtype).smallest_subnormal]
    tenths = np.arange(100) / 10
    random = np.random.default_rng(0).normal(size=LENGTH - tenths.size - len(special))
    return np.concatenate([tenths, random, np.array(special, float)]).astype(dtype)


def obstacle(predicate, x):
    test, scalars = read_predicate(jax.make_jaxpr(predicate)(x))
    return support.predicate_obstacle(Flags(x, tuple(scalars), test))


@pytest.mark.gpu
@pytest.mark.parametrize("check", list(device_checks.roundings()), ids=lambda check: check.name)
def test_three_tenths_times_ten_is_three(emulate, check):
    found = emulate(check.run, *check.arguments)(*check.arguments)
    np.testing.assert_array_equal(found, check.expected)


# NumPy rounds each step of these. A fused multiply-add would select other elements.
FUSED = {
    "product": lambda v: v * 10 - 3 == 0,
    "square": lambda v: v**2 - abs(v) * abs(v) == 0,
    "jnp.square": lambda v: (jnp if isinstance(v, jax.Array) else np).square(v) + v == v * (v + 1),
    "subnormal": lambda v: v * 2 > 0,
}
CASES = [f"{name}, float{bits}" for name in FUSED for bits in (16, 32, 64)]


@pytest.mark.gpu
@pytest.mark.parametrize("case", quick_first(CASES, ["square, float32", "product, float64"]))
def test_a_fused_predicate_rounds_each_step(emulate, case):
    name, dtype = case.split(", ")
    predicate, x = FUSED[name], numbers(dtype)
    with jax.enable_x64(dtype == "float64"), np.errstate(invalid="ignore"):
        assert obstacle(predicate, x) is None
        assert_same(as_xla_computes(SM, predicate, x), predicate(x))
        find = functools.partial(jaxcompact.findall, predicate, size=LENGTH)
        assert_same(emulate(find, x)(x), flat_indices(predicate(x), LENGTH))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("case", ["square, float32", "product, float64"])
def test_so_does_a_decision_in_a_scan(emulate, case):
    name, dtype = case.split(", ")
    x = numbers(dtype)[:200]
    source = np.maximum.accumulate(np.arange(x.size) * FUSED[name](x))
    with jax.enable_x64(dtype == "float64"):
        scan = functools.partial(jaxcompact.associative_scan, latest(FUSED[name]))
        assert_same(emulate(scan, x)(x), x[source])


@pytest.mark.gpu
@pytest.mark.slow
def test_a_scan_without_decisions_keeps_its_fused_multiply_adds(emulate):
    pairs = (np.ones(99, np.float32),) * 2
    program = emulate(functools.partial(jaxcompact.associative_scan, compose), pairs)
    assert "fma.rn.f32" in program.compiled.kernels[0].ptx


def through(dtype):
    return lambda v: v.astype(dtype).astype(v.dtype) == v


# XLA's program for each of these selects other elements than rounding step by step does. Constants
# are gathered only before JAX 0.12.
REWRITTEN = {
    "terms": ("float32", lambda v: v + 1 - 1 == v, "constant terms"),
    "terms, hidden": ("float32", lambda v: (v + 1) * 1 - 1 == v, "constant terms"),
    "factors": ("float32", lambda v: v * 0.1 * 10 == v, "constant factors"),
    "a round trip": ("float32", through(jnp.bfloat16), "rounding to bfloat16"),
    "a round trip in float64": ("float64", through(jnp.float32), "rounding to float32"),
    "a flag as a factor": ("float32", lambda v: (v < 0).astype(v.dtype) * v == 0, "false times"),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_what_xla_rewrites_is_left_to_xla(name):
    dtype, predicate, reason = REWRITTEN[name]
    with jax.enable_x64(dtype == "float64"):
        x = numbers(dtype)
        operator = read_operator(jax.make_jaxpr(latest(predicate))(x, x)).operator
        assert reason in obstacle(predicate, x)
        assert support.check_scan(operator, x.shape, 0)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", REWRITTEN)
def test_xla_does_rewrite_those(emulate, name):
    dtype, predicate, reason = REWRITTEN[name]
    with jax.enable_x64(dtype == "float64"):
        x = numbers(dtype)[:-1]  # A CPU would flush the subnormal.
        differs = (as_xla_computes(SM, predicate, x) != predicate(jnp.asarray(x))).any()
    assert differs == ("constant" not in reason or jax.__version_info__ < (0, 12))


@pytest.mark.parametrize(
    "predicate, fused",
    [
        (lambda v: v < 0.1, True),
        (lambda v: abs(v).astype(jnp.float32) * 3 < 0.1, True),
        (lambda v: v * 10 - 3 == 0, False),
    ],
)
def test_bfloat16_is_fused_unless_it_is_rounded(predicate, fused):
    assert (obstacle(predicate, numbers(jnp.bfloat16)) is None) == fused


@pytest.mark.parametrize(
    "fn, fused",
    [
        (latest(lambda b: jnp.exp(b) > 2), False),
        (latest(lambda b: b / 41 >= 1), False),
        (lambda a, b: jnp.maximum(a, b) + jnp.log1p(jnp.exp(-abs(a - b))), True),
        (lambda a, b: 1 - (1 - a) * (1 - b), True),
    ],
)
def test_in_a_scan_only_what_reaches_a_decision_counts(fn, fused):
    x = numbers("float32")
    operator = read_operator(jax.make_jaxpr(fn)(x, x)).operator
    assert (support.check_scan(operator, x.shape, 0) is None) == fused


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_xla_takes_such_a_scan_even_if_the_kernels_are_asked_for(emulate, dtype):
    x = np.array([3, 82, 40, 41], dtype)
    program = emulate(
        functools.partial(jaxcompact.associative_scan, latest(lambda b: b / 2 > 30)), x
    )
    assert_same(program(x), np.array([3, 82, 82, 82], dtype))
    assert not program.launched


@pytest.mark.parametrize("flag_first", [False, True])
def test_a_segment_that_a_product_resets_forgets_an_infinity(build, flag_first):
    def add(a, b):
        keep = (~b[1]).astype(np.float32)
        return (keep * a[0] if flag_first else a[0] * keep) + b[0], a[1] | b[1]

    elems = np.float32([1, np.inf, 1, 1, 1, 1]), np.array([1, 0, 0, 1, 0, 0], bool)
    sums, _ = build(functools.partial(jaxcompact.associative_scan, add), elems)(elems)
    assert_same(sums, np.float32([1, np.inf, np.inf, 1, 2, 3]))


def test_a_round_trip_of_a_scalar_is_left_to_xla():
    limit = jnp.float32(0.1)
    predicate = lambda v: v >= limit.astype(jnp.bfloat16).astype(v.dtype)
    assert "on the way back to float32" in obstacle(predicate, numbers("float32"))


def random_expression(rng, depth):
    """As source code, in the element v and the traced scalar s."""
    if depth == 0:
        return rng.choice(["v", "v", "v", "s", "0.1", "3.0", "1.0", "0.5"])
    forms = ["({} + {})", "({} - {})", "({} * {})"] * 3 + ["({})**2", "abs({})", "(-{})"]
    forms += ["jnp.maximum({}, {})", "jnp.where(v > 1, {}, {})", "({} * (v > 1).astype(v.dtype))"]
    return rng.choice(forms).format(*(random_expression(rng, rng.integers(depth)) for _ in "ab"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "seed", [pytest.param(k, marks=pytest.mark.sweep if k else pytest.mark.slow) for k in range(9)]
)
def test_xla_rewrites_no_random_expression_that_a_kernel_would_take(emulate, seed):
    rng, dtype = np.random.default_rng(seed), ("float32", "float16", "float64")[seed % 3]
    x, scalar, tried = numbers(dtype)[:-1], np.array(0.7, dtype), 0
    while tried < 20:
        code = random_expression(rng, 4)
        value = eval(f"lambda v, s: {code}")
        with jax.enable_x64(dtype == "float64"), np.errstate(all="ignore"):
            predicate = lambda v, value=value: value(v, jnp.asarray(scalar)) < v
            if "v" not in code or len(code) < 9 or obstacle(predicate, x):
                continue
            tried += 1
            found = as_xla_computes(SM, value, x, scalar)
            as_written = value(jnp.asarray(x), jnp.asarray(scalar))  # one operation at a time
            np.testing.assert_array_equal(found, as_written, code)
