"""Sharded programs across processes, and compiled for several GPUs."""

import concurrent.futures
import socket

import jax
import numpy as np
import pytest

import jaxcompact
from benchmarks.hlo import collectives
from tests.emulator import compiler
from tests.emulator.program import SM
from tests.processes import python

pytestmark = pytest.mark.slow


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    run = lambda k: python("-m", "tests.two_processes", port, k, timeout=120, JAX_PLATFORMS="cpu")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all("2 of 4 shards are right" in output for output in pool.map(run, "01"))


@pytest.mark.kernel
@pytest.mark.generation
def test_the_kernels_compile_for_four_gpus(emulate):
    def program(mask, x):
        return jaxcompact.compress(mask, x, size=5000), jaxcompact.cumsum(x)

    with compiler.target(SM):
        mesh = jax.sharding.Mesh(compiler.devices(SM, 4), ("i",), (jax.sharding.AxisType.Explicit,))
        sharding = jax.NamedSharding(mesh, jax.P("i"))
        args = [jax.ShapeDtypeStruct((400_000,), t, sharding=sharding) for t in (bool, np.float32)]
        lines = jaxcompact.explain(program, *args).splitlines()
        compiled = jax.jit(program).lower(*args).compile()
    assert all(": pallas, because" in line for line in lines)
    assert compiled.as_text().count('"mosaic_gpu_v2"') >= 7
    assert 20_000 <= sum(collectives(compiled)) <= 20_100


@pytest.mark.sweep
def test_the_report_of_costs():
    table = python("-m", "benchmarks.sharding", JAX_PLATFORMS="cpu")
    assert "| cumsum | 8 | 32 |" in table
