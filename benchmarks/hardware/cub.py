"""Builds cub.cu with nvcc, and calls it on JAX's buffers.

`python -m benchmarks.hardware.cub sm_90` only builds it, which takes no GPU.
"""

import ctypes
import functools
import pathlib
import shutil
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.race import Contender, put_with_jax, rotating

SOURCE, LIBRARY = pathlib.Path(__file__).with_suffix(".cu"), "libcub_peer.so"


class _Call(ctypes.Structure):
    """As in cub.cu."""

    _fields_ = (
        ("scratch", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_size_t),
        ("inputs", ctypes.c_void_p * 2),
        ("out", ctypes.c_void_p),
        ("keys_out", ctypes.c_void_p),
        ("numbers", ctypes.c_void_p),
        ("count", ctypes.c_void_p),
        ("length", ctypes.c_int),
        ("limit", ctypes.c_float),
        ("key_bits", ctypes.c_int),
        ("segments", ctypes.c_int),
    )


def build(folder, architecture="native", seconds=None):
    """Builds the library in `folder`, and returns CUB's version."""
    library = pathlib.Path(folder) / LIBRARY
    command = ["nvcc", "-O3", "-std=c++17", f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run([*command, SOURCE, "-o", library], check=True, timeout=seconds)
    major, minor = divmod(ctypes.CDLL(str(library)).cub_version(), 100_000)
    return f"{major}.{minor // 100}.{minor % 100}"


def build_check(folder, seconds):
    """`build`, as an entry of the report."""
    (folder / LIBRARY).unlink(missing_ok=True)  # It may be for another GPU.
    entry = {"check": "building the CUB peer"}
    if missing := [tool for tool in ("nvcc", "nvidia-smi") if not shutil.which(tool)]:
        return entry | {"passed": None, "detail": f"{missing[0]} is not on the PATH"}
    try:
        return entry | {"passed": True, "detail": f"CUB {build(folder, seconds=seconds)}"}
    except (subprocess.SubprocessError, OSError) as error:
        return entry | {"passed": False, "detail": str(error)}


def contender(path, workload):
    """Everything is allocated beforehand, and a call brings nothing back to the host."""
    library = ctypes.CDLL(str(path))
    library.describe_error.restype = ctypes.c_char_p
    function, length = getattr(library, workload.in_cub), workload.args[0].size

    def check(error):
        if error:
            raise RuntimeError(library.describe_error(error).decode())

    call = _Call(length=length, limit=workload.limit, key_bits=workload.key_bits)
    call.segments = workload.expected.size
    check(function(ctypes.byref(call)))
    # CUB writes to these behind JAX's back. A sum or a sort leaves the count as it is.
    keeps_count = "sum" in workload.in_cub or "sort" in workload.in_cub
    buffers = {
        "scratch": jnp.zeros(max(call.scratch_bytes, 1), np.uint8),
        "out": jnp.zeros(length, workload.expected.dtype),
        "keys_out": jnp.zeros(length, np.int32),
        "numbers": jnp.arange(length if workload.key_bits else 1, dtype=np.int32),
        "count": jnp.full(1, workload.expected.size if keeps_count else -1, np.int32),
    }
    for name, buffer in jax.block_until_ready(buffers).items():
        setattr(call, name, buffer.unsafe_buffer_pointer())
    inputs = rotating(workload.args, put_with_jax)

    def run():
        for number, x in enumerate(next(inputs)):
            call.inputs[number] = x.unsafe_buffer_pointer()
        check(function(ctypes.byref(call)))
        check(library.wait_for_device())
        return buffers

    def erase():
        buffers["out"] = jnp.ones_like(buffers["out"]).block_until_ready()
        call.out = buffers["out"].unsafe_buffer_pointer()

    return Contender(run, functools.partial(as_our_result, workload.in_cub), erase=erase)


def as_our_result(function, buffers):
    """The copies matter: JAX would keep the array that it fetched first, and show it again."""
    out, (count,) = (np.asarray(jnp.copy(buffers[name])) for name in ("out", "count"))
    if function == "partition_indices":
        return np.concatenate([out[count:][::-1], out[:count]])
    return out[:count]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Built with CUB {build(scratch, *sys.argv[1:])}.")
