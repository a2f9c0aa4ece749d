"""Loads llvmlite and builds kernels, when a call first needs them.

That work runs in a thread of its own, if one can be started. Python raises KeyboardInterrupt only
in the main thread, so Ctrl-C ends the wait at once, and never leaves an import or LLVM half done.

A system that forbids executable memory may end the process inside LLVM, where no error can be
caught. There the kernels must be turned off, with JAXCOMPACT_SIMD=0.
"""

import functools
import platform
import re
import sys
import threading
from collections.abc import Iterable
from typing import Any

from jaxcompact._backends.simd.descriptions import describe
from jaxcompact._backends.simd.kernel import Routine
from jaxcompact._core.jax_compat import in_fresh_thread
from jaxcompact._core.plans import Refusal

_OLDEST_LLVMLITE = 0, 44  # the first with LLVM's new pass manager
_INSTALL = 'Install jaxcompact with its extra "simd": in a clone, that is pip install ".[simd]".'
_loading = threading.Lock()
warn_once = functools.cache(functools.partial(Refusal.warn, instead="XLA's loops"))


class UnsupportedJax(Refusal):
    """JAX's FFI has changed. The user didn't choose to lose the kernels, so this warns."""


def has_run_on_this_system() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


def why_kernels_cannot_load(cpu: str | None) -> Refusal | None:
    library = in_fresh_thread(functools.partial(_library, cpu))
    return library if isinstance(library, Refusal) else None


def load_while_importing(cpu: str | None) -> None:
    """Loads in the calling thread. Another would deadlock on Python's lock on this package."""
    _library(cpu)


def library_with(kernels: Iterable[Routine], cpu: str | None) -> Any:
    """The process's `Library`, once it has these kernels."""

    def build() -> Any:
        (library := _library(cpu)).build(map(describe, kernels))
        return library

    return in_fresh_thread(build)


def _library(cpu: str | None) -> Any:
    with _loading:
        return _load(cpu)


@functools.cache
def _load(cpu: str | None) -> Any:
    """A `Library`, or the `Refusal` that says why there is none."""
    try:
        import llvmlite

        if tuple(map(int, re.findall(r"\d+", llvmlite.__version__))) < _OLDEST_LLVMLITE:
            oldest = ".".join(map(str, _OLDEST_LLVMLITE))
            found = f"llvmlite {oldest} or later, and this is {llvmlite.__version__}"
            return Refusal(f"the vector kernels need {found}", _INSTALL)
        from jaxcompact._backends.simd.runtime import FfiMismatch, Library

        try:
            return Library(cpu)
        except FfiMismatch as error:
            return UnsupportedJax(str(error), "Upgrade jaxcompact, or turn the kernels off.")
    except Exception as error:  # such as an install whose shared library doesn't load
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        return Refusal(f"the vector kernels need llvmlite, which did not load ({cause})", _INSTALL)
