"""On JAX 0.11.1 a native loop that fills an array takes quadratic time, so no call has one."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxcompact
from jaxcompact._backends.cpu import native
from jaxcompact._core import jax_compat
from tests.support.choices import misses_of
from tests.support.cpu_executables import compile_on_cpu, has_loop

pytestmark = pytest.mark.cpu
LENGTH = 500_000


@pytest.fixture(autouse=True)
def with_copying_stores(monkeypatch):
    monkeypatch.setattr(jax_compat, "NATIVE_STORES_COPY", True)
    jax.clear_caches()
    native.why_loops_are_slow.cache_clear()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.clear_caches()
    native.why_loops_are_slow.cache_clear()


def test_a_compaction_takes_no_loop_and_explain_says_why():
    find = functools.partial(jaxcompact.nonzero, size=LENGTH // 2)
    mask = jax.ShapeDtypeStruct((LENGTH,), bool)
    assert not has_loop(compile_on_cpu(find, mask))
    assert "JAX 0.11.1 copies an array" in misses_of(find, mask)


@pytest.mark.skipif(jax_compat.WIDE_LOOPS, reason="a barrier doesn't stop this JAX's native loops")
def test_a_scan_with_small_stores_is_interpreted():
    rows = jax.ShapeDtypeStruct((LENGTH // 64, 64), jnp.int8)
    compiled = compile_on_cpu(functools.partial(jaxcompact.cummax, axis=0), rows)
    assert native.interpreted_loops(compiled)
