"""Which calls `install` takes over, that the others compile as before, and what `explain` says."""

import re
import sys
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcompact
from devtools.stock_calls import installed
from jaxcompact._core import jax_compat
from jaxcompact._core.choice import recording_choices
from jaxcompact._explain import choices_of
from jaxcompact._install import selections, takeover
from tests.support.emulator import compiler
from tests.support.emulator.program import SM, EmulatedProgram
from tests.support.reference import assert_same, flat_indices, random_mask

X = np.random.default_rng(0).random(100_000, np.float32)
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def each_kind(x):
    return jnp.sort(x), jnp.cumsum(x), jnp.nonzero(x < 0.5, size=9, fill_value=-1)


def text_of(fn, *args):
    return jax.jit(lambda *args: fn(*args)).lower(*args).as_text()


def verdicts(fn, *args):
    return {c.primitive: c.form for c in choices_of(fn, *args) if "jaxcompact_" not in c.primitive}


def test_both_switches_reach_compiled_functions_and_may_be_called_twice():
    jitted, stock = jax.jit(lambda x: lax.sort(x)), text_of(each_kind, X)

    def was_taken_over():
        with recording_choices() as choices:
            jitted(X)
        return any(choice.form == "taken over" for choice in choices)

    assert not was_taken_over()
    with installed():
        jaxcompact.install()
        assert was_taken_over() and text_of(each_kind, X) != stock
    jaxcompact.uninstall()
    assert text_of(each_kind, X) == stock and "stablehlo.sort" in jitted.lower(X).as_text()


def test_it_holds_for_every_thread():
    found, x = [], jax.device_put(X, jax.devices("cpu")[0])
    with installed():
        thread = threading.Thread(target=lambda: found.append(text_of(jnp.sort, x)))
        thread.start()
        thread.join()
    assert found != [text_of(jnp.sort, x)]


def test_explain_lists_jaxs_calls_before_and_after():
    names, stock = ["lax.sort", "lax.cumsum", "jnp.nonzero"], text_of(each_kind, X)
    rows = jaxcompact.explain(each_kind, X).splitlines()[1:]
    assert [row.split()[0] for row in rows if row.endswith("waiting for install()")] == names
    assert text_of(each_kind, X) == stock
    with installed():
        assert verdicts(each_kind, X) == dict.fromkeys(names, "taken over")


LEFT = {
    "small": (each_kind, X[:999], "under"),
    "small, in a loop": (lambda x: lax.map(each_kind, x), X.reshape(100, -1), "under"),
    "a short axis": (lambda x: jnp.cumsum(x, 1), X.reshape(-1, 2), "is short"),
    "unstable, with a payload": (lambda x: jnp.argsort(x, stable=False), X, "unstable"),
    "complex": (lambda x: (jnp.sort(x), jnp.cumsum(x)), X.astype(np.complex64), "complex64"),
    "bytes": (jnp.sort, X.astype(np.uint8), "as fast"),
}


@pytest.mark.parametrize("name", LEFT)
def test_a_call_that_is_left_says_why_and_has_the_same_text(name):
    fn, x, reason = LEFT[name]
    stock = text_of(fn, x)
    with installed():
        forms = verdicts(fn, x).values()
        assert forms and all(form.startswith("left, as") and reason in form for form in forms)
        assert text_of(fn, x) == stock


@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda", "tpu"]], ids=str)
def test_an_export_has_the_same_text(platforms):
    def exported():
        module = jax.export.export(jax.jit(each_kind), platforms=platforms)(X).mlir_module()
        return re.sub(r"(?m)^#loc.*\n| ?loc\(.*", "", module)

    stock = exported()
    with installed():
        assert exported() == stock


def test_a_symbolic_shape_is_left():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    with installed():
        exported = jax.export.export(jax.jit(each_kind), platforms=["cpu"])(spec)
    assert_same(exported.call(X[:99]), each_kind(X[:99]))


@pytest.mark.parametrize(
    "name, length, is_left",
    [
        ("cumsum", 40, True),
        ("cumsum", X.size, False),
        ("cumprod", X.size, True),
        ("cummax", 40, False),
    ],
)
def test_float64_keeps_xlas_tree_where_that_is_more_accurate(name, length, is_left):
    with installed(), jax.enable_x64(True):
        (verdict,) = verdicts(
            lambda x: getattr(lax, name)(x, 1), np.float64(X).reshape(-1, length)
        ).values()
    assert ("less accurate" if is_left else "taken over") in verdict


def test_an_array_in_the_hosts_memory_is_left():
    halves = np.float16(X)
    pinned = jax.device_put(halves, jax.devices("cpu")[0]).sharding.with_memory_kind("pinned_host")
    with installed():
        assert_same(jnp.sort(jax.device_put(halves, pinned)), np.sort(halves))


def test_a_sort_by_one_boolean_key_is_a_partition():
    with installed():
        steps = {c.primitive for c in choices_of(jnp.argsort, X < 0.5)}
    assert "jaxcompact_scatter" in steps and "jaxcompact_sort" not in steps


def test_options_steer_it_and_never_make_a_call_fail():
    backends = lambda: {c.backend for c in choices_of(jnp.cumsum, X)}
    with installed():
        with jaxcompact.options(simd=False):
            assert "simd" not in backends()
        for options in {"backend": "pallas"}, {"algorithm": "lookback"}:
            with jaxcompact.options(**options):
                assert backends() == {"jax"}


def test_our_own_plans_get_jaxs_rule_beside_an_equal_call_that_is_taken():
    def both(x):
        with jaxcompact.options(backend="xla"):
            ours = jaxcompact.sort(x[None])
        return lax.sort(-x[None]), ours

    keys = np.int32(X * 1e6)
    with installed(), jaxcompact.options(simd=True):
        text = text_of(both, keys)
    assert "stablehlo.sort" in text and "jaxcompact_simd" in text


def test_xla_turns_none_of_jaxs_sorts_into_a_top_k():
    """If it comes to, such a sort must be left to it."""
    slices = lambda x: (jnp.sort(x)[-9:], jnp.argsort(-x)[:9], jnp.argsort(x, descending=True)[:9])
    has_top_k = lambda fn: '"TopK"' in jax.jit(fn).lower(X).compile().as_text()
    assert not has_top_k(slices) and has_top_k(lambda x: lax.top_k(x, 9))


@pytest.mark.slow
@pytest.mark.parametrize("simd", [False, True])
def test_a_top_k_that_is_left_stays_one_before_a_taken_scan(simd, monkeypatch):
    monkeypatch.setattr(selections.JaxTopK, "why_left", lambda _: "a test leaves it")
    sums = lambda x: jnp.cumsum(lax.top_k(x, 500)[0], 1)
    rows = jax.ShapeDtypeStruct((256, 4096), np.float32)
    with installed(), jaxcompact.options(simd=simd):
        assert verdicts(sums, rows)["lax.cumsum"] == "taken over"
        assert '"TopK"' in jax.jit(sums).lower(rows).compile().as_text()


def test_what_jax_has_moved_is_left_alone_with_one_warning(monkeypatch):
    takeover.warn_of_a_change.cache_clear()
    monkeypatch.delattr(lax, "cummax_p")
    with pytest.warns(RuntimeWarning, match="leaves lax.cummax alone") as caught:
        for _ in range(2):
            with installed():
                found = verdicts(lambda x: (lax.cummax(x), lax.cummin(x)), X)
    assert found == {"lax.cummin": "taken over"} and len(caught) == 1


def test_a_new_parameter_leaves_its_primitive_alone():
    takeover.warn_of_a_change.cache_clear()
    stock = text_of(jnp.sort, X)
    without_a_parameter = lambda self, site, count, *, dimension, num_keys: None
    with (
        mock.patch("jaxcompact._install.sorts.JaxSort.__init__", without_a_parameter),
        installed(),
        pytest.warns(RuntimeWarning, match="leaves sort alone.*is_stable"),
    ):
        assert text_of(jnp.sort, X) == stock


def test_without_jaxs_private_modules_nothing_is_taken_and_all_still_works(monkeypatch):
    takeover.warn_of_a_change.cache_clear()
    stock = text_of(each_kind, X)
    monkeypatch.setattr(jax_compat, "_private", lambda name: sys.modules["math"])
    with pytest.warns(RuntimeWarning, match="install.. leaves"), installed():
        assert text_of(each_kind, X) == stock


@pytest.mark.gpu
def test_a_gpu_takes_only_the_search(emulate):
    mask = random_mask(30_011, 0.4)
    with installed():
        program = EmulatedProgram(lambda mask: jnp.flatnonzero(mask, size=15_000), mask)
        with compiler.target(SM) as device:
            found = verdicts(each_kind, compiler.placed_on(device, X))
    assert_same(program(mask), flat_indices(mask, 15_000))
    assert program.launched == ["jaxcompact_tile_count", "jaxcompact_scatter"]
    left = dict.fromkeys(["lax.sort", "lax.cumsum"], "left, as it is not taken over on cuda")
    assert found == {**left, "jnp.nonzero": "taken over"}
