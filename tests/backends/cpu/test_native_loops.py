"""XLA interprets none of the CPU path's loops.

If this fails on a new JAX, XLA has changed its rules: see jaxcompact/_backends/cpu/loops.py.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxcompact
from jaxcompact._backends.cpu.native import interpreted_loops
from jaxcompact._core.jax_compat import WIDE_LOOPS
from tests.support.choices import misses_of
from tests.support.cpu_executables import compile_on_cpu, has_loop
from tests.support.scan_reference import (
    compose,
    first_argmax,
    packed_maps,
    segmented_sum,
    sums,
    three_leaves,
)
from tests.support.tiers import quick_first

pytestmark = [pytest.mark.cpu, pytest.mark.optimised, pytest.mark.usefixtures("native_loops")]
Spec = jax.ShapeDtypeStruct
# The default run takes one setting, and leaves the other to the slow one.
both_index_widths = pytest.mark.parametrize(
    "x64", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["x32", "x64"]
)


def test_an_interpreted_loop_is_noticed():
    sorts = lambda x: lax.fori_loop(0, 99, lambda _, x: lax.sort(x * x), x)
    nested = lambda x: lax.fori_loop(0, 9, lambda _, x: sorts(x + 1), x)
    x = Spec((9999,), jnp.float32)
    assert [len(interpreted_loops(compile_on_cpu(fn, x))) for fn in (sorts, nested)] == [1, 2]


def test_the_long_cases_have_loops_to_guard():
    mask, x = Spec((500_000,), bool), Spec((500_000,), jnp.float32)
    assert has_loop(compile_on_cpu(functools.partial(jaxcompact.nonzero, size=999), mask))
    assert has_loop(compile_on_cpu(jaxcompact.cumsum, x))
    assert has_loop(compile_on_cpu(functools.partial(jaxcompact.associative_scan, compose), (x, x)))


# XLA's rules turn on the number of words in a row, and on arrays of 256 KiB and more.
MASKS = [(1, 1_000_003), (200_003, 7), (50_000, 32), (40_000, 33), (40_000, 129), (4096, 1000)]
MASKS += [(3, 99_999), (1, 130), (9, 300)]


@both_index_widths
@pytest.mark.parametrize("shape", quick_first(MASKS, MASKS[:2]), ids=str)
def test_indices(shape, x64):
    length = shape[1]
    for size in {1, 3, 64, length // 20 + 1, length // 2, 2 * length}:
        with jax.enable_x64(x64):
            find = jax.vmap(functools.partial(jaxcompact.flatnonzero, size=size))
            assert not interpreted_loops(compile_on_cpu(find, Spec(shape, bool))), size


@pytest.mark.slow
@both_index_widths
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(1, 500_000), (40_000, 7), (2000, 300)], ids=str)
def test_values_and_their_gradients(shape, dtype, x64):
    def keep_and_return(mask, x):
        kept, back = jax.vjp(lambda x: jaxcompact.compact(mask, x, size=shape[1] // 2).values, x)
        return kept, None if dtype == "int8" else back(kept), jaxcompact.expand(mask, kept)

    with jax.enable_x64(x64):
        args = Spec(shape, bool), Spec(shape, jnp.dtype(dtype))
        assert not interpreted_loops(compile_on_cpu(jax.vmap(keep_and_return), *args))


# Among them are the largest operators for each number of elements in a step.
OPERATORS = {
    "recurrence": (compose, ("float32",) * 2),
    "segmented sum": (segmented_sum, {"start": "bool", "x": "float32"}),
    "argmax": (first_argmax, ("float32", "int32")),
    "three leaves": (three_leaves, ("float32",) * 3),
    "half recurrence": (compose, ("bfloat16",) * 2),
    "integer recurrence": (compose, ("int32",) * 2),
    "complex recurrence": (compose, ("complex64",) * 2),
    "two recurrences": (
        lambda f, g: (*compose(f[:2], g[:2]), *compose(f[2:], g[2:])),
        ("float32",) * 4,
    ),
    "eight sums": (sums, ("float32", "int32") * 4),
    "packed maps": (packed_maps, "int32"),
    "or": (jnp.logical_or, "bool"),
    "max": (jnp.maximum, "float32"),
}
# Each is scanned along its middle axis. Steps of 256 slices and more may be interpreted.
SCANNED = [(1, 500_000, 1), (1, 4096, 32), (2048, 128, 1), (9000, 33, 1), (1, 100_003, 3)]
SCANNED += [(5, 10_003, 13), (3, 8191, 100), (1, 999, 255), (2, 99, 3)]
WIDER = {"float32": "float64", "int32": "int64", "complex64": "complex128"}


def specs(shape, dtypes, x64):
    widths = WIDER if x64 else {}
    return jax.tree.map(lambda dtype: Spec(shape, jnp.dtype(widths.get(dtype, dtype))), dtypes)


@both_index_widths
@pytest.mark.parametrize("name", quick_first(OPERATORS, ["recurrence"]))
def test_associative_scans(name, x64):
    fn, dtypes = OPERATORS[name]
    for shape, reverse in zip(SCANNED, itertools.cycle([x64, not x64])):
        scan = functools.partial(jaxcompact.associative_scan, fn, reverse=reverse, axis=1)
        with jax.enable_x64(x64):
            elems = specs(shape, dtypes, x64)
            # Compiling a scan without a loop takes long, and would show nothing.
            has_a_loop = "while" in jax.jit(scan).lower(elems).as_text()
            if has_a_loop and interpreted_loops(compile_on_cpu(scan, elems)):
                # An older XLA has no native loop for many leaves. The backend must know that.
                assert not WIDE_LOOPS and len(jax.tree.leaves(elems)) >= 4, shape
                assert "would interpret" in misses_of(scan, elems), shape


NAMED = ["cumsum float32", "cumsum int32", "cumsum bfloat16", "cumsum complex64", "cumsum bool"]
NAMED += ["cumprod float32", "cumprod complex64", "cummax float32", "cummin int8"]
NAMED += ["cumlogsumexp float32", "cumlogsumexp bfloat16"]


@both_index_widths
@pytest.mark.parametrize("case", quick_first(NAMED, NAMED[:1]))
def test_named_scans(case, x64):
    name, dtype = case.split()
    for shape, flag in zip(SCANNED, itertools.cycle([x64, not x64])):
        scan = functools.partial(getattr(jaxcompact, name), axis=1, reverse=flag, exclusive=flag)
        with jax.enable_x64(x64):
            interpreted = interpreted_loops(compile_on_cpu(scan, specs(shape, dtype, x64)))
        # The loop along cumlogsumexp's chunks has wide steps.
        assert len(interpreted) <= (name == "cumlogsumexp"), shape


IN_A_LOOP = {
    "nonzero": lambda x: jaxcompact.nonzero(x, size=x.size // 2),
    "compress": lambda x: jaxcompact.compress(x > 0, x, size=x.size // 2),
    "cumsum": jaxcompact.cumsum,
    "recurrence": lambda x: jaxcompact.associative_scan(compose, (x, 2 * x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2000, 30), (2000, 200), (100, 10_000), (9, 200_000)], ids=str)
@pytest.mark.parametrize("name", IN_A_LOOP)
def test_inside_a_users_loop(name, shape):
    compiled = compile_on_cpu(functools.partial(lax.map, IN_A_LOOP[name]), Spec(shape, jnp.float32))
    assert len(interpreted_loops(compiled)) <= 1  # the user's own


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_compensated_sums(dtype):
    shapes = (500_003,), (2**19,), (40_001, 2), (3, 40_001, 13)
    for shape, reverse in itertools.product(shapes, (False, True)):
        scan = functools.partial(jaxcompact.cumsum, axis=len(shape) // 3, reverse=reverse)
        with jax.enable_x64(True):
            assert not interpreted_loops(compile_on_cpu(scan, Spec(shape, dtype))), shape


@pytest.mark.slow
@pytest.mark.skipif(not WIDE_LOOPS, reason="this XLA interprets any loop with a matrix product")
@both_index_widths
@pytest.mark.parametrize("side, dtype", [(2, jnp.float32), (3, jnp.int32), (4, jnp.float32)])
def test_products_of_small_matrices(side, dtype, x64):
    scan = functools.partial(jaxcompact.associative_scan, jnp.matmul)
    with jax.enable_x64(x64):
        compiled = compile_on_cpu(scan, Spec((100_003, side, side), dtype))
    assert has_loop(compiled) and not interpreted_loops(compiled)


def gradient_of(fn):
    return jax.grad(lambda a, b: (abs(fn(a, b)) ** 2).sum(), (0, 1))


TRAINING = {
    "recurrence": gradient_of(functools.partial(jaxcompact.linear_recurrence, init=1)),
    "cummax": gradient_of(lambda a, b: jaxcompact.cummax(abs(a * b))),
    "resets": gradient_of(lambda a, b: jaxcompact.cumsum(b, 0, resets=abs(a) > 1)),
}


@pytest.mark.parametrize("name", quick_first(TRAINING, ["recurrence"]))
@pytest.mark.parametrize("dtype", quick_first(["float32", "float64", "complex64"], ["float32"]))
def test_gradients_and_broadcasts(name, dtype):
    for a, b in ((500_003,),) * 2, ((30_001, 1), (30_001, 9)), ((9001, 4, 1), (9001, 4, 3)):
        with jax.enable_x64(dtype == "float64"):
            compiled = compile_on_cpu(TRAINING[name], Spec(a, dtype), Spec(b, dtype))
        assert not interpreted_loops(compiled), (a, b)


GROUPINGS = {
    "few groups": functools.partial(jaxcompact.group_by, num_groups=3),
    "many groups": lambda keys: jaxcompact.group_by(keys, num_groups=keys.size),
    "partition": lambda keys: jaxcompact.group_by(keys > 0, num_groups=2),
    "radix sort": jaxcompact.argsort,
    "runs": lambda keys: jaxcompact.run_lengths(keys, size=keys.size // 2),
    "few repeats": lambda keys: jaxcompact.repeat(keys, keys, total_repeat_length=keys.size),
    "many repeats": lambda keys: jaxcompact.repeat(keys, keys, total_repeat_length=9 * keys.size),
}


@both_index_widths
@pytest.mark.parametrize("name", quick_first(GROUPINGS, ["few groups", "many repeats"]))
def test_groupings(name, x64):
    for shape in (1, 1_000_003), (50_000, 7), (300, 1000), (3, 40_000):
        with jax.enable_x64(x64):
            compiled = compile_on_cpu(jax.vmap(GROUPINGS[name]), specs(shape, "int32", x64))
        assert not interpreted_loops(compiled), shape


REDUCTIONS = {
    "sum": (jax.numpy.add, "float32"),
    "complex product": (jax.numpy.multiply, "complex64"),
    "maximum": (jax.numpy.maximum, "bfloat16"),
    "many steps": (packed_maps, "int32"),
}


@both_index_widths
@pytest.mark.parametrize("name", quick_first(REDUCTIONS, []))
def test_segment_reductions(name, x64):
    fn, dtype = REDUCTIONS[name]
    reduce = jax.vmap(functools.partial(jaxcompact.segment_reduce, fn, init=0))
    for shape, segments in ((1, 1_000_003), 300_000), ((9, 20_000, 48), 70), ((1, 999, 4099), 99):
        with jax.enable_x64(x64):
            offsets = Spec((shape[0], segments + 1), "int32")
            assert not interpreted_loops(compile_on_cpu(reduce, Spec(shape, dtype), offsets)), shape
