"""Compiles the public calls with the real TPU compiler. It needs libtpu, but no chip.

    unshare -rn python -m tests.support.tpu.compile [--quick]

libtpu asks a cloud metadata address about the machine unless told not to. This module tells it
not to, and refuses to load it in a process that has a network.
"""

import os
import socket
import sys

if any(name != "lo" for _, name in socket.if_nameindex()):
    raise SystemExit("This loads libtpu, so run it without a network: unshare -rn python -m ...")
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_ACCELERATOR_TYPE="v5litepod-4",  # Any valid name will do: the topology picks the chip.
    ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import AxisType

import jaxcompact
from devtools.hlo import collectives
from jaxcompact._explain import choices_of
from jaxcompact._selfcheck.operations import checks

TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "7x": "tpu7x:2x2x1",
}
NARROW_AND_WIDE = (jnp.float32, jnp.bfloat16, jnp.int8, jnp.bool_, jnp.uint32)
# A mask's shape, `size`, and the dtypes of the values.
CASES = {
    "tiny": ((1, 5), 9, ()),
    "tiny rows": ((100_000, 20), 7, NARROW_AND_WIDE[:3]),
    "short rows": ((4096, 1000), 600, NARROW_AND_WIDE[:3]),
    "the longest short rows, for VMEM": ((16, 8192), 8192, (jnp.float32,) * 4),
    "the most columns, for VMEM": ((3, 1_000_003), 500_000, NARROW_AND_WIDE),
    "a billion elements": ((1, 1 << 30), 1 << 28, ()),
    "the most steps, for SMEM": ((65_536, 20_000), 10, ()),
}
ON_EVERY_CHIP = ("tiny", "the longest short rows, for VMEM", "a billion elements")


def compile_on(devices, fn, *args, spec=(), kind=AxisType.Auto):
    """The compiled program, and what `explain` says of it."""
    mesh = jax.sharding.Mesh(devices, ("i",), (kind,))
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(fn).lower(*args).compile(), choices_of(fn, *args)


def expect_kernel(label, compiled, paths):
    assert "tpu_custom_call" in compiled.as_text() and {c.backend for c in paths} == {"tpu"}, paths
    print(f"{label}: compiles", flush=True)


def check_chip(chip, quick):
    devices = topologies.get_topology_desc(TOPOLOGIES[chip], "tpu").devices
    for name, (shape, size, dtypes) in CASES.items():
        if quick and name not in ON_EVERY_CHIP and chip != "v4":  # It has the least memory.
            continue
        keep = jax.vmap(lambda *args, size=size: jaxcompact.compact(*args, size=size))
        mask, *values = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (bool, *dtypes))
        expect_kernel(f"{chip}, {name}", *compile_on(devices[:1], keep, mask, values))
    if chip == "v5e":
        check_everything_else(devices, quick)


def check_everything_else(devices, quick):
    """The self-check's calls, a mask that is sharded, and int64."""
    for check in checks()[:: 5 if quick else 1]:
        compiled, paths = compile_on(devices[:1], check.run, *check.arguments)
        scatters = any(choice.primitive == "jaxcompact_scatter" for choice in paths)
        assert ("tpu_custom_call" in compiled.as_text()) == scatters, check.name
    mask = jax.ShapeDtypeStruct((400_000,), bool)
    find = lambda mask: jaxcompact.findall(mask, size=999)
    mesh = jax.sharding.Mesh(devices, ("i",), (AxisType.Explicit,))
    for fn in find, jax.shard_map(find, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")):
        compiled, _ = compile_on(devices, fn, mask, spec=["i"], kind=AxisType.Explicit)
        assert "tpu_custom_call" in compiled.as_text()
    assert "tpu_custom_call" in compile_on(devices, find, mask, spec=["i"])[0].as_text()
    masks = jax.ShapeDtypeStruct((8, 50_000), bool)
    compiled, paths = compile_on(devices, jax.vmap(find), masks, spec=["i"])
    expect_kernel("a batch on an auto mesh", compiled, paths)
    assert not collectives(compiled)
    with jax.enable_x64(True):
        compiled, paths = compile_on(devices[:1], find, mask)
    assert "tpu_custom_call" not in compiled.as_text() and "int64" in paths[-1].misses[0].reason
    print("self-check calls, a sharded mask and int64 compile", flush=True)


if __name__ == "__main__":
    print(f"JAX {jax.__version__}")
    for chip in TOPOLOGIES:
        check_chip(chip, quick="--quick" in sys.argv)
