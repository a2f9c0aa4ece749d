"""XLA keeps its TopK when one of our functions reads the result. A full sort is far slower."""

import jax
import numpy as np
import pytest
from jax import lax

import jaxcompact
from jaxcompact._core.producers import Producer
from tests.support.cpu_executables import compile_on_cpu
from tests.support.tiers import quick_first

CONSUMERS = {
    "cumsum": lambda top, _: jaxcompact.cumsum(top, axis=-1),
    "cummax under vmap": lambda top, _: jax.vmap(jaxcompact.cummax)(top),
    "a recurrence": lambda top, _: jaxcompact.linear_recurrence(0.5, top, axis=1),
    "runs of the indices": lambda _, indices: jaxcompact.run_lengths(indices.T, size=9).lengths,
}


def compiled_text(name):
    program = lambda x: CONSUMERS[name](*lax.top_k(x, 50))
    return compile_on_cpu(program, np.zeros((8, 4000), np.float32)).as_text()


@pytest.mark.parametrize("name", quick_first(CONSUMERS, ["cumsum"]))
def test_no_sort_is_emitted(name):
    text = compiled_text(name)
    assert "TopK" in text and " sort(" not in text


def test_without_the_barrier_xla_would_sort(monkeypatch):
    """Once this fails on every supported JAX, the barrier in `_core/alignment.py` can go."""
    monkeypatch.setattr(Producer, "is_top_k", False)
    jax.clear_caches()
    try:
        assert any(" sort(" in compiled_text(name) for name in CONSUMERS)
    finally:
        jax.clear_caches()
