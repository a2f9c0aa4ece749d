"""Sharded programs across processes, and compiled for several GPUs."""

import concurrent.futures
import socket

import jax
import numpy as np
import pytest

import jaxcompact
from devtools.hlo import collectives
from devtools.processes import python
from tests.support.choices import backends_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM

pytestmark = pytest.mark.slow


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    run = lambda k: python(
        "-m", "tests.sharding.two_processes", port, k, timeout=120, JAX_PLATFORMS="cpu"
    )
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all("2 of 4 shards are right" in output for output in pool.map(run, "01"))


@pytest.mark.gpu
def test_the_kernels_compile_for_four_gpus(emulate):
    def program(mask, x):
        return jaxcompact.compress(mask, x, size=5000), jaxcompact.cumsum(x)

    with compiler.target(SM):
        mesh = jax.sharding.Mesh(compiler.devices(SM, 4), ("i",), (jax.sharding.AxisType.Explicit,))
        sharding = jax.NamedSharding(mesh, jax.P("i"))
        args = [jax.ShapeDtypeStruct((400_000,), t, sharding=sharding) for t in (bool, np.float32)]
        assert backends_of(program, *args) == {"gpu"}
        compiled = jax.jit(program).lower(*args).compile()
    assert compiled.as_text().count('"mosaic_gpu_v2"') >= 7
    assert 20_000 <= sum(collectives(compiled)) <= 20_100
