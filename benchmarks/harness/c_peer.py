"""Builds `peer.c`, the hand-written peer for one core, if there is a C compiler."""

import ctypes
import functools
import pathlib
import shutil
import subprocess
import tempfile

import numpy as np

from benchmarks.harness.race import Contender

STEP = 64  # The peer takes lengths that are multiples of this, and may write so far past a result.
_CACHE_LINE = 64


@functools.cache
def load(processor="native"):
    """The library, or None without a compiler."""
    if not shutil.which("cc"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        source, built = pathlib.Path(__file__).with_name("peer.c"), f"{folder}/peer.so"
        flags = "-O3", f"-march={processor}", "-shared", "-fPIC"
        subprocess.run(["cc", *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.instructions.restype = ctypes.c_char_p
    return library


def contenders(name, arrays, like, processor="native"):
    """The peer's function `name` by its label, or nothing. Its result has the type of `like`.

    As ours does, each call gets inputs that start at a cache line, and allocates its result.
    """
    if (library := load(processor)) is None or arrays[0].size % STEP:
        return {}
    function, arrays = library[name], list(map(_aligned, arrays))
    function.restype = ctypes.c_int64
    arguments = [*(ctypes.c_void_p(x.ctypes.data) for x in arrays), ctypes.c_int64(arrays[0].size)]

    def call(_kept_alive=arrays):
        result = np.empty(like.size + STEP, like.dtype)
        return result[: function(*arguments, ctypes.c_void_p(result.ctypes.data))]

    return {
        f"C, {library.instructions().decode()}": Contender(
            call, lambda x: x.reshape(like.shape), on_device=False
        )
    }


def _aligned(x):
    room = np.empty(x.nbytes + _CACHE_LINE, np.uint8)
    start = -room.ctypes.data % _CACHE_LINE
    copy = room[start : start + x.nbytes].view(x.dtype)
    copy[:] = x.ravel()
    return copy
