"""The vector kernels on XLA's own threads: many callers, few cores, many devices, large arrays."""

import concurrent.futures
import ctypes
import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from devtools.processes import python
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.tuning import SimdTuning
from tests.support.backends import SMALL_TASKS, forcing, using_simd
from tests.support.choices import backends_of
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same, compacted, flat_indices, random_mask

pytestmark = [pytest.mark.simd, pytest.mark.optimised, pytest.mark.usefixtures("on_the_cpu")]


def test_new_shapes_compile_no_more_kernels(monkeypatch):
    def run(shape, size):
        masks = random_mask(shape, 0.5)
        with jaxcompact.options(simd=True):
            found = jax.vmap(functools.partial(jaxcompact.findall, size=size))(masks)
        assert_same(found, flat_indices(masks, size))

    for shape in (1, 20_000), (99, 200):  # in one pass, and in three steps
        run(shape, 9000)
    monkeypatch.delattr(Compiler, "load")
    for shape, size in ((3, 30_001), 5), ((999, 9), 4), ((1, 800), 999):
        run(shape, size)


def test_callers_in_many_threads():
    def work(seed):
        mask, x = random_mask(30_011, 0.5, seed), np.arange(30_011, dtype=np.int32) + seed
        expected = compacted(mask, x, 16_000, 0)
        with jax.default_device(jax.devices("cpu")[seed]), forcing("simd"):
            for _ in range(50):
                assert_same(jaxcompact.compress(mask, x, size=16_000), expected)
                assert_same(jaxcompact.cumsum(x), x.cumsum(dtype=np.int32))  # in pieces

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8), timeout=120))


def check_devices_that_wait_for_each_other():
    """While some sit in a collective, they hold threads that the others' helpers would need."""
    mesh, masks = make_mesh(8), random_mask((8, 30_011), 0.5)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    def sums(masks):
        step = lambda total, k: (total + jax.lax.psum(find(jnp.roll(masks[0], k)), "i"), None)
        return jax.lax.scan(step, jnp.zeros(9000, int), jnp.arange(20))[0]

    stored = jax.lax.optimization_barrier
    find = lambda mask: jaxcompact.cummax(jaxcompact.findall(stored(mask), size=9000))
    # The indices rise, so their running maximum changes nothing.
    expected = sum(flat_indices(np.roll(masks, k, 1), 9000).sum(0, np.int32) for k in range(20))
    with forcing("simd"):
        assert backends_of(sums, shard(mesh, masks, "i")) == {"simd"}
        for _ in range(5):
            assert_same(sums(shard(mesh, masks, "i")), expected)


def test_more_devices_than_cores():
    check_devices_that_wait_for_each_other()


@pytest.mark.slow
@pytest.mark.linux
def test_one_core():
    code = f"""import os, runpy
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax
jax.config.update("jax_num_cpu_devices", 8)
tests = runpy.run_path({__file__!r})
tests["check_devices_that_wait_for_each_other"]()
tests["test_callers_in_many_threads"]()
print("finished")"""
    assert python("-c", code, timeout=300, JAX_PLATFORMS="cpu") == "finished\n"


class MallocInfo(ctypes.Structure):
    """What `mallinfo` returns. Its counts wrap at 4 GiB, but every glibc has it."""

    _fields_ = (
        ("_others", ctypes.c_int * 7),
        ("in_use", ctypes.c_int),
        ("_rest", ctypes.c_int * 2),
    )


@pytest.mark.linux
@pytest.mark.parametrize("tuning", [SimdTuning(), SMALL_TASKS], ids=["one task", "many tasks"])
def test_jobs_are_freed(tuning):
    """With 50 leaves a job takes 4 kB, so a leak would add 8 MB."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallocInfo
    args = jax.device_put((random_mask(800, 0.5), [np.ones(800, np.int8)] * 50))
    with using_simd(tuning):
        keep = jax.jit(functools.partial(jaxcompact.compact, size=200)).lower(*args).compile()
    assert "jaxcompact_simd" in keep.as_text()

    def in_use_after(calls):
        for _ in range(calls):
            keep(*args).count.block_until_ready()
        return mallinfo().in_use

    before = in_use_after(200)
    assert ctypes.c_int(in_use_after(2000) - before).value < 1_000_000


def is_advised(x):
    """Whether the mapping in the middle of `x` has Linux's flag for huge pages."""
    address = x.unsafe_buffer_pointer() + x.nbytes // 2
    smaps = pathlib.Path("/proc/self/smaps").read_text()
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps, re.M | re.S)
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16))
    return "hg" in flags.split()


@pytest.mark.slow
@pytest.mark.skipif(
    not pathlib.Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages here"
)
def test_large_results_are_on_huge_pages():
    """In a new process, since NumPy's own advice stays with memory that is used again."""
    code = f"""import runpy, numpy as np, jaxcompact
is_advised = runpy.run_path({__file__!r})["is_advised"]
for size in 1_000_000, 2_000_000:
    print(is_advised(jaxcompact.findall(np.ones(999, bool), size=size).block_until_ready()))"""
    assert python("-c", code, JAXCOMPACT_SIMD="1", JAX_PLATFORMS="cpu") == "False\nTrue\n"


@pytest.mark.slow
def test_more_elements_than_int32_can_number():
    length, tail = 2**31 + 100_003, random_mask(200_000, 0.5)
    x = np.zeros(length, np.int8)
    x[5], x[-tail.size :] = 7, tail * np.random.default_rng(0).integers(1, 99, tail.size, np.int8)
    hits = np.concatenate([[5], length - tail.size + np.flatnonzero(tail)])
    with jax.enable_x64(True), jaxcompact.options(simd=True):
        on_device = jax.device_put(x)
        kept = jaxcompact.compact(on_device, on_device, size=hits.size)
        assert_same((kept.indices, kept.values), (hits, x[hits]))
        spread = np.asarray(jaxcompact.expand(on_device, kept.values))
    assert np.count_nonzero(spread) == hits.size and (spread[hits] == x[hits]).all()
