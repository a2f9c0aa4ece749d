"""Sharded programs across processes, and compiled for several GPUs."""

import concurrent.futures
import socket

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxcompact
from devtools.hlo import collectives
from devtools.processes import python
from devtools.sharded_calls import BATCHED_CALLS, batch_of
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
        outputs = list(pool.map(run, "01"))
    assert [output.count("2 of 4 shards are right") for output in outputs] == [2, 2]


def on_four_gpus(kind, fn, *types):
    """Compiles with every first axis sharded. Returns the program, and the backends in it."""
    with compiler.target(SM):
        mesh = jax.sharding.Mesh(compiler.devices(SM, 4), ("i",), (kind,))
        sharding = jax.NamedSharding(mesh, jax.P("i"))
        args = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in types]
        return jax.jit(fn).lower(*args).compile(), backends_of(fn, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_sharded_axis_on_four_gpus(emulate, kind):
    def program(mask, x):
        return jaxcompact.compress(mask, x, size=5000), jaxcompact.cumsum(x)

    types = [jax.ShapeDtypeStruct((400_000,), dtype) for dtype in (bool, np.float32)]
    compiled, backends = on_four_gpus(kind, program, *types)
    assert backends == {"gpu"} and compiled.as_text().count('"mosaic_gpu_v2"') >= 4
    assert 20_000 <= sum(collectives(compiled)) <= 20_100


@pytest.mark.gpu
@pytest.mark.parametrize("name", BATCHED_CALLS)
def test_a_sharded_batch_on_an_auto_mesh_of_four_gpus(emulate, name):
    compiled, backends = on_four_gpus(AxisType.Auto, BATCHED_CALLS[name], *batch_of(8, 20_000))
    has_kernel = name != "argsort"
    assert backends == {"gpu" if has_kernel else "portable"} and not collectives(compiled)
    assert ('"mosaic_gpu_v2"' in compiled.as_text()) == has_kernel
