"""Asks XLA whether it compiles a function's loops to native code, by compiling the function."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxcompact._core.jax_compat import in_fresh_thread, is_newer_than_tested

# XLA's runtime interprets a list of "thunks", which a serialised executable holds as protocol
# buffers. A native loop is a kernel there. An interpreted one is a thunk of the kind "while"
# (field 1), whose info (field 2) starts with its instruction's name.
# The HLO can't tell them apart: it keeps `xla_cpu_small_call` on a loop that ends up interpreted.
_WHILE_THUNK = re.compile(rb"\n\x05while\x12.\n.(while[\w.]*)", re.S)
# The size below which a loop is compiled, and the flags that can turn that pass of XLA's off.
_FLAG_ON_LOOPS = re.compile(r"\S*(small.while|hlo_passes|thunk_runtime)\S*")


def why_rules_may_differ() -> str | None:
    """Why XLA may compile other loops than it did in the tests, or None."""
    if flag := _FLAG_ON_LOOPS.search(os.environ.get("XLA_FLAGS", "")):
        return f"XLA_FLAGS has {flag[0]}"
    if is_newer_than_tested():
        return f"JAX {jax.__version__} is newer than any tested"
    return None


def interpreted_loops(compiled: jax.stages.Compiled) -> list[str]:
    """The names of the loops in a CPU executable that are not native."""
    executable: Any = compiled.runtime_executable()
    return [name.decode() for name in _WHILE_THUNK.findall(executable.serialize())]


def compiles_natively(fn: Callable[..., Any], *args: Any) -> bool:
    """It is false too if XLA can't be asked. Only the types of the arrays in `args` matter."""
    return why_xla_cannot_tell() is None and not _compile_and_read(fn, *args)


@functools.cache
def why_xla_cannot_tell() -> str | None:
    """A loop that sorts is always interpreted. If that isn't seen, the format has changed."""

    def sorts(x: Array) -> Array:
        return lax.while_loop(lambda x: x[0] < 0, lax.sort, x)

    try:
        seen = _compile_and_read(sorts, jax.ShapeDtypeStruct((9999,), np.int32))
    except Exception as error:  # There may be no CPU device, or JAX may have moved a method.
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None if seen else "its executables have an unknown format"


def _compile_and_read(fn: Callable[..., Any], *args: Any) -> list[str]:
    leaves, tree = jax.tree.flatten(args)
    types = [(x.shape, x.dtype) for x in leaves]

    def work() -> list[str]:
        with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.enable_x64(True):
            flat = [jax.ShapeDtypeStruct(*each) for each in types]
            lowered = jax.jit(lambda *flat: fn(*jax.tree.unflatten(tree, flat))).lower(*flat)
            # XLA decides before LLVM runs, and without LLVM's optimisations it takes half as long.
            return interpreted_loops(lowered.compile({"xla_backend_optimization_level": 0}))

    return in_fresh_thread(work)
