"""The kernels that this process has built, behind one handler that XLA knows by name."""

import ctypes
import functools
import itertools
import threading
import warnings
import zlib
from collections.abc import Iterable
from typing import Any

import jax

from jaxcompact._backends.interface import Refusal
from jaxcompact._backends.simd.catalogue import KERNELS, Kernel
from jaxcompact._backends.simd.kernels.define import define_kernel
from jaxcompact._backends.simd.records import Grid, KernelBuffers, Part
from jaxcompact._backends.simd.runtime import abi
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.runtime.handler import HANDLER, KERNEL_TABLE, define_handler

# `_FORMAT` is part of the handler's name, so a program saved with another record layout is refused.
_FIELDS = Grid._fields + Part._fields + KernelBuffers._fields
_FORMAT = zlib.crc32(repr((_FIELDS, [kernel.name for kernel in KERNELS])).encode())
_building = threading.Lock()


class FfiMismatch(Exception):
    """XLA's foreign function interface is not the one that the handler is written for."""


class Library:
    def __init__(self, cpu: str | None) -> None:
        _check_version()
        self._compiler = Compiler(cpu)
        module = define_handler()
        handler, table = self._compiler.load(module, [HANDLER, KERNEL_TABLE])
        self.handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handler)
        self.kernel_table = (ctypes.c_void_p * len(KERNELS)).from_address(table)
        self.name = _register(f"jaxcompact_simd_{cpu or 'host'}_{_FORMAT:08x}", self.handler)

    def add(self, kernel: Kernel) -> None:
        place = KERNELS.index(kernel)
        if not self.kernel_table[place]:
            module = define_kernel(kernel, self._compiler.register_bytes)
            (self.kernel_table[place],) = self._compiler.load(module, [kernel.name])


_library_for = functools.cache(Library)


def library_with(kernels: Iterable[Kernel], cpu: str | None) -> Library:
    with _building:
        library = _library_for(cpu)
        for kernel in kernels:
            library.add(kernel)
    return library


@functools.cache
def why_xla_refuses(cpu: str | None) -> Refusal | None:
    """Returns why this JAX can't call the kernels, or None. A failure also warns, once."""
    try:
        library_with([], cpu)
    except FfiMismatch as error:
        reason = (
            f"the vector kernels are written for version {'.'.join(map(str, abi.VERSION))} of "
            f"XLA's FFI, which JAX {jax.__version__} doesn't support ({error})"
        )
        advice = "Upgrade jaxcompact, or turn the kernels off."
        message = f"jaxcompact: {reason}. Using XLA's loops. {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return Refusal(reason, advice)
    return None


def _check_version() -> None:
    """XLA checks the version too, but only by calling the handler. A jaxlib may lack the header."""
    if abi.header().exists():
        installed = abi.installed_version()
        if installed[0] != abi.VERSION[0] or installed < abi.VERSION:
            raise FfiMismatch(f"it has version {'.'.join(map(str, installed))}")


def _register(wanted: str, handler: Any) -> str:
    """Returns the name registered. An earlier import of this package may already hold `wanted`."""
    for earlier in itertools.count():
        name = f"{wanted}_{earlier}" if earlier else wanted
        try:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            break
        except jax.errors.JaxRuntimeError as error:
            if "Duplicate" not in str(error):
                raise FfiMismatch(str(error).partition("\n")[0]) from error
    return name
