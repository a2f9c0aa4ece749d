"""XLA calls back while it compiles for an auto mesh. Caches, options and exports still work."""

import concurrent.futures
import contextlib
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxcompact
from devtools.processes import python
from jaxcompact._core import jax_compat
from jaxcompact._core.auto_mesh import callback, probe
from tests.support.choices import backends_of, misses_of
from tests.support.meshes import auto_mesh, shard
from tests.support.reference import assert_same, flat_indices

ROWS = np.random.default_rng(0).integers(-99, 99, (2, 20_000), np.int32)
SUMS = ROWS.cumsum(1, ROWS.dtype)


def sharded(x=ROWS):
    return shard(auto_mesh(2), x, "i")


def new_sums():
    """A function that no cache has seen."""
    return jax.jit(lambda x: jaxcompact.cumsum(x, axis=1))


@pytest.mark.parametrize("simd", [False, True])
def test_options_hold_though_the_compilation_comes_later(simd):
    with jaxcompact.options(simd=simd):
        lowered = new_sums().lower(sharded())
    with jaxcompact.options(simd=not simd):
        program = lowered.compile()
    assert ("jaxcompact_simd" in program.as_text()) == simd
    assert_same(program(sharded()), SUMS)


def test_options_that_cannot_be_honoured_raise_their_own_error():
    with jaxcompact.options(backend="pallas"), pytest.raises(ValueError, match="backend='auto'"):
        new_sums()(sharded())


@pytest.mark.slow
@pytest.mark.parametrize("spec", [("i",), (None, "i")], ids=["batch", "axis"])
def test_x64_holds_though_the_compilation_comes_later(spec):
    fn = jax.vmap(lambda x: (jaxcompact.cumsum(x), jaxcompact.compress(x > 0, x, size=9)))
    wide = ROWS.astype(np.int64) << 40
    with jax.enable_x64(True):
        lowered = jax.jit(fn).lower(x := shard(auto_mesh(2), wide, *spec))
    program = lowered.compile()
    with jax.enable_x64(True):
        assert_same(program(x), (wide.cumsum(1), np.stack([row[row > 0][:9] for row in wide])))


def test_under_compile_time_eval():
    x = sharded()
    with jax.ensure_compile_time_eval():
        assert_same(jaxcompact.cumsum(x, axis=1), SUMS)


@pytest.mark.cpu
def test_a_compilation_under_disable_jit():
    lowered = jax.jit(jax.vmap(lambda x: jaxcompact.flatnonzero(x > 0, size=99))).lower(sharded())
    with jax.disable_jit():
        program = lowered.compile()
    assert_same(program(sharded()), flat_indices(ROWS > 0, 99))


def test_a_callback_lives_as_long_as_any_program_that_names_it():
    first, second = (new_sums().lower(sharded()) for _ in range(2))
    assert first.as_text() == second.as_text()
    del first
    jax.clear_caches()
    gc.collect()
    assert_same(second.compile()(sharded()), SUMS)


def test_operators_that_differ_only_in_a_constant_have_callbacks_of_their_own():
    def saturating(x):
        sums_up_to = lambda most: lambda a, b: jnp.minimum(a + b, most)
        return [jaxcompact.associative_scan(sums_up_to(n), abs(x), axis=1) for n in (999, 5000)]

    expected = [np.minimum(abs(ROWS).cumsum(1, ROWS.dtype), most) for most in (999, 5000)]
    assert_same(jax.jit(saturating)(sharded()), expected)


@pytest.mark.slow
@pytest.mark.cpu
def test_threads_compile_at_once_while_the_callbacks_compile_too():
    """Each callback asks XLA whether the loop of this operator is native."""

    def work(length):
        with jaxcompact.options(simd=False):
            x = sharded(np.broadcast_to(np.eye(2, dtype=np.int32), (2, length, 2, 2)))
            return jax.jit(functools.partial(jaxcompact.associative_scan, jnp.matmul, axis=1))(x)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for products in pool.map(work, range(2000, 2006), timeout=200):
            assert (np.asarray(products) == np.eye(2)).all()


def test_the_code_for_a_shard_has_no_stack_frames_for_xla_to_lose(monkeypatch):
    modules, strip = [], jax_compat.strip_locations
    monkeypatch.setattr(jax_compat, "strip_locations", lambda m: (modules.append(m), strip(m)))
    other_rows = sharded(ROWS[:, 1:])
    new_sums().lower(other_rows).compile()
    (finished,) = (module.operation.get_asm(enable_debug_info=True) for module in modules)
    assert "jaxcompact_simd" in finished and "_partition." not in finished


def test_a_saved_executable():
    saved = serialize_executable.serialize(new_sums().lower(sharded()).compile())
    devices = list(auto_mesh(2).devices)
    loaded = serialize_executable.deserialize_and_load(
        *saved, backend="cpu", execution_devices=devices
    )
    assert_same(loaded(sharded()), SUMS)


def test_an_export_takes_the_portable_path():
    exported = jax.export.export(new_sums(), platforms=["cpu"])(sharded())
    assert "custom_call @CustomSPMD" not in exported.mlir_module()
    assert_same(exported.call(sharded()), SUMS)


CACHED_PROGRAM = """
import sys, jax, numpy as np, jaxcompact
jax.config.update("jax_num_cpu_devices", 2)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
rows = np.random.default_rng(0).integers(-99, 99, (2, 20_000), np.int32)
x = jax.device_put(rows, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i")))
for name in sys.argv[1:]:
    program = jax.jit(lambda x: getattr(jaxcompact, name)(x, axis=1)).lower(x).compile()
    accumulate = {"cumsum": np.add, "cummax": np.maximum}[name].accumulate
    assert (np.asarray(program(x)) == accumulate(rows, 1)).all()
    print(any(hits), "jaxcompact_simd" in program.as_text())
    hits.clear()
"""


@pytest.mark.slow
@pytest.mark.parametrize("drops_the_name", ["0", "1"])
def test_the_compilation_cache_hits_later_and_tells_calls_apart(tmp_path, drops_the_name):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": drops_the_name,
    }
    run = lambda *names: python("-c", CACHED_PROGRAM, *names, **settings).split()
    assert run("cumsum") == ["False", "True"]
    assert run("cumsum", "cummax") == ["True", "True", "False", "True"]


@pytest.fixture
def probing(monkeypatch):
    monkeypatch.setattr(jax_compat, "is_newer_than_tested", lambda: True)
    monkeypatch.setattr(probe, "_verdict", functools.cache(probe._verdict.__wrapped__))


def test_an_untested_jax_keeps_the_kernels_if_the_probe_passes(probing):
    assert backends_of(new_sums(), sharded()) == {"simd"}


def has_moved(*_):
    raise AttributeError("it has moved")


@pytest.mark.parametrize("broken", ["lower_custom_partitioning", "device_grid_of"])
def test_the_portable_path_serves_if_the_probe_fails(probing, monkeypatch, broken):
    monkeypatch.setattr(jax_compat, broken, has_moved if "lower" in broken else lambda *_: None)
    with pytest.warns(RuntimeWarning, match="could not partition"):
        assert backends_of(new_sums(), sharded()) == {"portable"}
    assert "auto mesh" in misses_of(new_sums(), sharded())
    assert_same(new_sums()(sharded()), SUMS)


def mix_up_callbacks(monkeypatch, choose):
    """`choose(own call, the calls lowered so far)` gives the one whose code a callback emits."""
    calls, rule, on_one_device = [], callback._rule, callback._on_one_device
    monkeypatch.setattr(callback, "_rule", lambda call: calls.append(call) or rule(call))
    mixed_up = lambda call, *args: on_one_device(choose(call, calls), *args)
    monkeypatch.setattr(callback, "_on_one_device", mixed_up)


def test_the_probe_finds_callbacks_that_are_swapped(probing, monkeypatch):
    another = lambda own, calls: next((call for call in calls if call.name != own.name), own)
    mix_up_callbacks(monkeypatch, another)
    with pytest.warns(RuntimeWarning, match="wrong values"):
        assert_same(new_sums()(sharded()), SUMS)


@pytest.mark.parametrize("is_mixed_up", [False, True])
def test_where_the_probe_cannot_run_it_reads_the_program(probing, monkeypatch, is_mixed_up):
    mix_up_callbacks(monkeypatch, lambda own, calls: calls[0] if is_mixed_up else own)
    monkeypatch.setattr(probe, "_is_in_use", lambda _: False)
    monkeypatch.delattr(jax.stages.Compiled, "__call__")
    with pytest.warns(RuntimeWarning, match="lacks") if is_mixed_up else contextlib.nullcontext():
        assert bool(probe.why_xla_cannot_call_back(jax.devices("cpu"), True)) == is_mixed_up
