"""The vector kernels can be switched, and `explain` says which calls they serve."""

import functools
import platform
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from devtools.processes import python
from tests.support.choices import last_path
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    flat_indices,
    random_bits,
    random_mask,
)
from tests.support.tiers import quick_first

pytestmark = [pytest.mark.simd, pytest.mark.usefixtures("on_the_cpu")]

MASK, X = random_mask(20_011, 0.5), random_bits((20_011,), "float32")
find = functools.partial(jaxcompact.findall, size=9000)


def kernel_calls(fn, *args):
    return jax.jit(fn).lower(*args).compile().as_text().count('target="jaxcompact_simd')


def test_they_are_on_by_default_and_part_of_the_cache_key():
    jitted = jax.jit(find)
    has_kernels = lambda: "jaxcompact_simd" in jitted.lower(MASK).as_text()
    assert has_kernels() == (sys.platform == "linux" and platform.machine() == "x86_64")
    for simd in False, True, False:
        with jaxcompact.options(simd=simd):
            assert has_kernels() == simd
            assert_same(jitted(MASK), flat_indices(MASK, 9000))


@pytest.mark.parametrize(
    "inner, calls",
    [
        ({}, 1),
        ({"algorithm": "scan_scatter"}, 3),
        ({"simd": False}, 0),
        ({"backend": "xla"}, 0),
        ({"backend": "xla", "simd": True}, 0),
    ],
    ids=str,
)
def test_inner_options(inner, calls):
    with jaxcompact.options(simd=True), jaxcompact.options(**inner):
        assert kernel_calls(find, MASK) == calls


def test_they_are_not_the_kernels_of_backend_pallas():
    with jaxcompact.options("pallas", simd=True), pytest.raises(ValueError, match="NVIDIA GPU"):
        find(MASK)


@pytest.mark.parametrize("value", [1, "1", "auto"])
def test_a_value_that_is_no_bool(value):
    with pytest.raises(ValueError, match=r"options: simd must be one of \(True, False, None\)"):
        jaxcompact.options(simd=value)


def test_an_export_never_uses_them():
    with jaxcompact.options(simd=True):
        jax.jit(find)(MASK)  # It must not take this call's lowering from a cache.
        exported = jax.export.export(jax.jit(find), platforms=["cpu"])(MASK)
    assert "jaxcompact_simd" not in exported.mlir_module()
    assert_same(exported.call(MASK), flat_indices(MASK, 9000))


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting, output",
    [
        ("", "False 3 0 True"),
        ("1", "True 3 0 True"),
        ("0", "False 0 0 False"),
        ("yes", "must be 1"),
    ],
)
def test_the_environment_variable(setting, output):
    code = """import sys, numpy as np
try:
    import jaxcompact
except ValueError as error:
    print(error)
    sys.exit()
steps = lambda: jaxcompact.explain(jaxcompact.findall, np.ones(9999, bool)).count(" simd ")
print("llvmlite" in sys.modules, steps(), jaxcompact.options(simd=False)(steps)(), end=" ")
print("llvmlite" in sys.modules)"""
    assert output in python("-c", code, JAXCOMPACT_SIMD=setting, JAX_PLATFORMS="cpu")


def keep(size, axis=None):
    return lambda mask, x: jaxcompact.compress(mask, x, axis, size=size)


SHORT_ROWS = MASK[:8], X[:8000].reshape(-1, 8)
SERVED, GATHERED = ("simd", "kernel"), ("simd", "kernel, then XLA's gather")
IN_ONE_PASS, INSIDE_VECTORS = ("simd", "kernel, in one pass"), ("simd", "kernel, inside vectors")
PATHS = {
    "indices": (find, [MASK], IN_ONE_PASS),
    "indices and their count": (functools.partial(find, return_count=True), [MASK], SERVED),
    "coordinates": (
        functools.partial(jaxcompact.argwhere, size=9000),
        [MASK[:20_000].reshape(8, 50, 50)],
        IN_ONE_PASS,
    ),
    "coordinates in a computed mask": (
        lambda mask: jaxcompact.nonzero(~mask, size=12_000, fill_value=(-1, 7)),
        [MASK[:20_000].reshape(-1, 25)],
        SERVED,
    ),
    "values": (keep(9000), [MASK, X], IN_ONE_PASS),
    "expand": (jaxcompact.expand, [MASK, X], SERVED),
    "a few wide rows": (keep(3, 0), [MASK[:8], X[:8000].reshape(8, -1)], SERVED),
    "one mask for long rows": (
        jax.vmap(keep(600), (None, 0)),
        [MASK[:1000], X[:8000].reshape(8, -1)],
        SERVED,
    ),
    "few values": (keep(99), [MASK, X], IN_ONE_PASS),
    "few values by one mask": (
        jax.vmap(keep(9), (None, 0)),
        [MASK[:9000], X[:18_000].reshape(2, -1)],
        ("simd", "kernel, then XLA's gather, one search for the batch"),
    ),
    "an inner axis": (keep(99, 1), [MASK[:1000], X[:8000].reshape(8, -1)], GATHERED),
    "one mask for short rows": (
        jax.vmap(keep(4), (None, 0)),
        SHORT_ROWS,
        ("cpu", "loop, one hit per iteration, one search for the batch"),
    ),
    "four bits": (keep(9000), [MASK, MASK.astype(jnp.int4)], GATHERED),
    "expand of four bits": (
        jaxcompact.expand,
        [MASK, MASK.astype(jnp.int4)],
        ("cpu", "XLA's gather"),
    ),
    "expand of wide rows": (
        jaxcompact.expand,
        [MASK[:1000], X[:9000].reshape(-1, 9)],
        ("cpu", "XLA's gather"),
    ),
    "a small call": (keep(9), [MASK[:20], X[:20]], ("cpu", "loop, one hit per iteration")),
    "tiny rows": (jax.vmap(keep(3)), [MASK[:7000].reshape(-1, 7)] * 2, ("cpu", "one fusion")),
    "a predicate": (lambda x: find(lambda v: v < 0, x), [X], IN_ONE_PASS),
    "a long scan": (jaxcompact.cumsum, [MASK], INSIDE_VECTORS),
    "a long scan that rounds": (
        jaxcompact.cumsum,
        [MASK.astype("float32")],
        ("simd", "kernel, in chunks"),
    ),
    "a scan of rows": (
        lambda x: jaxcompact.cumsum(x, 1),
        [X[:9600].view(np.int32).reshape(-1, 32)],
        INSIDE_VECTORS,
    ),
    "a small scan": (jaxcompact.cumsum, [MASK[:99]], ("cpu", "loop")),
}


@pytest.mark.parametrize(
    "case", quick_first(PATHS, ["values", "a predicate", "a long scan", "a small call"])
)
@pytest.mark.usefixtures("native_loops")
def test_explain_tells_what_runs_and_the_bits_are_the_same(case):
    fn, args, path = PATHS[case]
    with jaxcompact.options(simd=False):
        expected = jax.jit(fn)(*args)
    with jaxcompact.options(simd=True):
        assert last_path(fn, *args) == path
        assert_same_bits(jax.jit(fn)(*args), expected)


def test_many_leaves_take_one_call_and_xla_adds_no_copy():
    leaves = [X, MASK, X.view(np.int16).reshape(-1, 2), np.stack([X, X, X], 1)]
    together = lambda mask, leaves: jaxcompact.compact(mask, leaves, size=9000)
    with jaxcompact.options(simd=True):
        assert kernel_calls(together, MASK, leaves) == 3
        compiled = jax.jit(together).lower(MASK, leaves).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < MASK.size // 4


@pytest.mark.slow
def test_another_process_finds_the_program_in_jaxs_cache(tmp_path):
    code = """import jax, numpy as np, jaxcompact
jax.monitoring.register_event_listener(lambda name, **_: "cache_hits" in name and print("hit"))
print(jaxcompact.findall(np.arange(99_999) % 50_000 == 7, size=3))"""
    run = functools.partial(
        python,
        "-c",
        code,
        JAXCOMPACT_SIMD="1",
        JAX_PLATFORMS="cpu",
        JAX_COMPILATION_CACHE_DIR=str(tmp_path),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    first, second = run(), run()
    assert first == "[    7 50007     0]\n" and "hit" in second and second.endswith(first)


_SAVE = """import pickle, sys, jax, numpy as np, jaxcompact
from jax.experimental import serialize_executable
def program(x):
    latest = jaxcompact.associative_scan(lambda a, b: jax.numpy.where(b > 0.5, b, a), x)
    return jaxcompact.findall(lambda v: v > 0.9, latest, size=99), jaxcompact.cumsum(x)
x = np.random.default_rng(0).random(99_999, np.float32)
compiled = jax.jit(program).lower(x).compile()
assert compiled.as_text().count('target="jaxcompact_simd') >= 5
saved = serialize_executable.serialize(compiled), x, jax.device_get(compiled(x))
pickle.dump(saved, open(sys.argv[1], "wb"))"""
_LOAD = """import contextlib, pickle, sys, jax, numpy as np, jaxcompact
from jax.experimental import serialize_executable
saved, x, expected = pickle.load(open(sys.argv[1], "rb"))
with jaxcompact.options(simd=True) if sys.argv[2] == "options" else contextlib.nullcontext():
    found = serialize_executable.deserialize_and_load(*saved)(x)
print(all(map(np.array_equal, found, expected)))"""


@pytest.mark.slow
def test_a_saved_executable_loads_in_a_fresh_process(tmp_path):
    run = functools.partial(python, "-c", JAX_PLATFORMS="cpu")
    run(_SAVE, tmp_path / "saved", JAXCOMPACT_SIMD="1")
    assert run(_LOAD, tmp_path / "saved", "variable", JAXCOMPACT_SIMD="1") == "True\n"
    assert run(_LOAD, tmp_path / "saved", "options") == "True\n"


def test_a_predicate_stores_no_mask():
    x = jax.ShapeDtypeStruct((1_000_003,), np.float32)
    with jaxcompact.options(simd=True):
        compiled = jax.jit(lambda x: find(lambda v: abs(v) < 0.5, x)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 0.15 * x.size
