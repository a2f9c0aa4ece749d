"""Asks XLA whether it compiles loops to native code, by compiling them.

A probe asks that once for the backend's own loops, where XLA's rules may have changed.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxcompact._backends.cpu import compaction
from jaxcompact._backends.cpu.group import counting_sort
from jaxcompact._compaction.tile_count import WORD
from jaxcompact._core import jax_compat
from jaxcompact._core.jax_compat import in_fresh_thread, is_newer_than_tested
from jaxcompact._core.plans import Refusal
from jaxcompact._grouping.group_by import Group

# Finds the names of the interpreted loops in a serialised executable, which lists its operations
# ("thunks") as protocol buffers. Only an interpreted loop has a thunk whose kind (field 1) is
# "while", and that thunk's info (field 2) starts with the name. The HLO text is no substitute: its
# mark for a native loop, `xla_cpu_small_call`, stays on loops that end up interpreted.
_WHILE_THUNK = re.compile(rb"\n\x05while\x12.\n.(while[\w.]*)", re.S)
# Matches any of XLA_FLAGS that may change which loops XLA compiles to native code.
_FLAG_ON_LOOPS = re.compile(r"\S*(small.while|hlo_passes|thunk_runtime)\S*")

# `_probe` uses arrays this long, since XLA is more likely to interpret a loop over large arrays.
_LENGTH = 1 << 20
_INDEX = np.dtype(np.int32)
# `why_loops_are_slow` returns this without a warning. Colab ships JAX 0.11.1, and most calls on
# Colab run in the vector backend's kernels, which don't use XLA's loops.
_STORES_COPY = Refusal(
    "JAX 0.11.1 copies an array at each store of a native loop", "Take any other JAX."
)


def why_rules_may_differ() -> str | None:
    """Why XLA's rules for native loops may differ from the tested ones, or None."""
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
    """Whether XLA confirms that all of `fn`'s loops are native. Only the types of `args` matter."""
    return why_xla_cannot_tell() is None and not _compile_and_read(fn, *args)


@functools.cache
def why_xla_cannot_tell() -> str | None:
    """Why interpreted loops can't be detected, or None. The test loop sorts, so is never native."""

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
            # Level 0 halves the compile time. XLA picks the same native loops, before LLVM runs.
            return interpreted_loops(lowered.compile({"xla_backend_optimization_level": 0}))

    return in_fresh_thread(work)


@functools.cache
def why_loops_are_slow() -> Refusal | None:
    """Returns why loops can't be relied on to be native and fast, or None."""
    return _probe() or (_STORES_COPY if jax_compat.NATIVE_STORES_COPY else None)


def _probe() -> Refusal | None:
    """Asks XLA whether the loops are native, if its rules may differ. A failure also warns."""
    cause = why_rules_may_differ()
    if cause is None:
        return None
    words = jax.ShapeDtypeStruct((_LENGTH // WORD,), np.uint32)
    if unreadable := why_xla_cannot_tell():
        reason = f"{cause}, and XLA can't tell whether it compiles loops ({unreadable})"
    elif not compiles_natively(_sample_loops, words, jax.ShapeDtypeStruct((_LENGTH,), _INDEX)):
        reason = f"{cause}, and XLA interprets loops"
    else:
        return None
    fix = "Remove that flag" if "XLA_FLAGS" in cause else "Upgrade jaxcompact, or take an older JAX"
    return Refusal(reason, f"{fix} to get the speed back.").warn("slower forms on the CPU")


def _sample_loops(words: Array, numbers: Array) -> list[Array]:
    """The probe: the backend's largest loop bodies. A toy loop would miss a tighter size limit."""
    passes = compaction.every_pass()
    results = [compaction.find(passes, words, numbers[0], numbers[1], _LENGTH)]
    return results + counting_sort(Group(numbers, 64, _INDEX, ("indices",)))
