"""Mosaic GPU launches a kernel only on buffers that are aligned to 256 bytes."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet

import jaxcompact
from devtools.device_checks import in_loops, on_slices
from jaxcompact._backends.gpu.block import launch
from jaxcompact._core import alignment
from jaxcompact._core.options import ALIGNMENTS
from jaxcompact._core.plans import TILE
from tests.support.backends import build_lookback
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.emulator.ptx import Fault
from tests.support.reference import assert_same
from tests.support.tiers import quick_first

CHECKS = {check.name: check for check in (*on_slices(2 * TILE), *in_loops())}
QUICK = "cumsum of a slice", "cumsum into an update"


@pytest.mark.parametrize("name", quick_first(CHECKS, QUICK))
def test_slices_and_updates(build, name):
    _, run, arguments, expected, _ = CHECKS[name]
    np.testing.assert_array_equal(build(run, *arguments)(*arguments), expected)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["findall into an update", "findall of windows in a loop"])
def test_slices_and_updates_with_lookback(name):
    _, run, arguments, expected, _ = CHECKS[name]
    np.testing.assert_array_equal(build_lookback(run, *arguments)(*arguments), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUICK)
def test_the_emulator_refuses_a_kernel_that_xla_fused(emulate, monkeypatch, name):
    monkeypatch.setattr(launch, "_in_own_buffers", list)
    jax.clear_caches()
    _, run, arguments, *_ = CHECKS[name]
    try:
        if jax.__version_info__ < (0, 11, 1):  # It has no such fusion.
            assert "mosaic_gpu" in emulate(run, *arguments).compiled.executable.as_text()
        else:
            with pytest.raises(Fault, match="misaligned: XLA has fused"):
                emulate(run, *arguments)
    finally:
        jax.clear_caches()


def view_at(offset, data):
    """A DLPack view that starts `offset` bytes after an aligned address. It is not copied."""
    memory = np.zeros(data.nbytes + 512, np.uint8)
    start = -memory.ctypes.data % 256 + offset
    placed = memory[start : start + data.nbytes].view(data.dtype).reshape(data.shape)
    placed[...] = data
    view = jnp.from_dlpack(placed)
    assert view.unsafe_buffer_pointer() % 256 == offset
    return view


@pytest.fixture
def copied(monkeypatch):
    """Treats the CPU as a GPU, and lists the addresses of the arrays that are copied for it."""
    addresses, device_put = [], jax.device_put

    def spy(x, *args, **kwargs):
        result = device_put(x, *args, **kwargs)
        if kwargs.get("may_alias") is False:
            assert result.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
            addresses.append(x.unsafe_buffer_pointer())
        return result

    monkeypatch.setattr(jax, "device_put", spy)
    monkeypatch.setitem(ALIGNMENTS, "cpu", 256)
    with jax.default_device(jax.devices("cpu")[0]):
        yield addresses


X = np.random.default_rng(0).integers(-2, 3, (3, 40)).astype(np.float32)
MASK = X > 0
find = functools.partial(jaxcompact.findall, size=9)
EAGER_CALLS = {
    "mask": (X, jaxcompact.nonzero),
    "predicate": (X, lambda x: find(lambda v: v > 0, x)),
    "threshold": (X[0, 0], lambda limit: find(lambda v: v > limit, jnp.asarray(X))),
    "index fill": (np.int32(-1), lambda fill: find(MASK, fill_value=fill)),
    "values": (X, lambda x: jaxcompact.compact(MASK, {"x": x})),
    "fill": (X[0, 0], lambda fill: jaxcompact.extract(MASK, X, size=99, fill_value=fill)),
    "rows": (X[0], lambda rows: jaxcompact.expand(MASK, rows)),
    "scan": (X, jaxcompact.cumsum),
    "operator": (X, lambda x: jaxcompact.associative_scan(jnp.maximum, x)),
    "vmap": (X, jax.vmap(find)),
    "grad": (X, jax.grad(lambda x: (jaxcompact.cumsum(x) ** 2).sum())),
    "tangent": (X, lambda x: jax.jvp(jaxcompact.cumsum, (X,), (x,))),
    "jet": (X, lambda x: jet.jet(jaxcompact.cumsum, (x,), ((x,),))),
    "checkify": (X, lambda x: checkify.checkify(jaxcompact.cumsum)(x)[1]),
    "known under jit": (X, lambda x: jax.jit(lambda: jaxcompact.findall(x))()),
}


@pytest.mark.parametrize("name", EAGER_CALLS)
def test_an_eager_call_copies_a_misaligned_view(copied, name):
    data, call = EAGER_CALLS[name]
    aligned, misaligned = (view_at(offset, np.asarray(data)) for offset in (0, 64))
    assert_same(call(misaligned), call(aligned))
    assert misaligned.unsafe_buffer_pointer() in copied
    assert aligned.unsafe_buffer_pointer() not in copied


def test_under_jit_it_costs_nothing(copied):
    traced = jax.jit(lambda x: alignment.align_argument(x)).trace(X)
    assert "align_argument" in str(traced.jaxpr)
    assert traced.lower().as_text() == jax.jit(lambda x: x).lower(X).as_text()


@pytest.mark.gpu
def test_an_nvidia_gpu_is_of_the_platform_that_copies():
    assert ALIGNMENTS[compiler.devices(SM)[0].platform] == 256


def test_keys_pass(copied):
    keys = jax.random.split(jax.random.key(0), 3)
    assert jaxcompact.compact(np.array([False, True, False]), keys).values == keys[1:2]


@pytest.mark.parametrize("default", ["cpu", "gpu"])
def test_an_array_on_another_device_is_not_copied(copied, monkeypatch, default):
    device = types.SimpleNamespace(platform=default)
    monkeypatch.delitem(ALIGNMENTS, "cpu")
    monkeypatch.setattr(alignment, "get_default_device", lambda: device)
    jaxcompact.cumsum(view_at(64, X))
    assert not copied
