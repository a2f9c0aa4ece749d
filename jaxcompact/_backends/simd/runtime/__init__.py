"""The kernels that this process has built, behind one `handler` that XLA knows by name."""

import ctypes
import itertools
import threading
import traceback
from collections.abc import Iterable

import jax
from llvmlite import ir

from jaxcompact._backends.simd.descriptions import describe, id_of, read_description
from jaxcompact._backends.simd.runtime import abi, handler
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.runtime.handler import KernelEntry
from jaxcompact._core.source import source_digest

_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


class FfiMismatch(Exception):
    """XLA's foreign function interface is not the one that the handler is written for."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the vector kernels are written for version {'.'.join(map(str, abi.VERSION))} of "
            f"XLA's FFI, which JAX {jax.__version__} doesn't support ({cause})"
        )


class Library:
    def __init__(self, cpu: str | None) -> None:
        _check_version()
        self._compiler, self._building = Compiler(cpu), threading.Lock()
        self._rebuild = _Function(self._build_for_saved_program)
        module = handler.define_handler(ctypes.cast(self._rebuild, ctypes.c_void_p).value or 0)
        address, entry = self._compiler.load(module, [handler.HANDLER, handler.FIRST_ENTRY])
        self._last_entry = KernelEntry.from_address(entry)
        self.entries: dict[int, KernelEntry] = {}  # the kernels built so far, by their ids
        # The FFI target's name includes a hash of this package's source, so that XLA refuses a
        # saved executable that another version of the source has lowered.
        self.name = _register(f"jaxcompact_simd_{cpu or 'host'}_{source_digest()[:8]}", address)

    def build(self, descriptions: Iterable[str]) -> None:
        with self._building:
            for description in descriptions:
                self._add(description)

    def _add(self, description: str) -> int:
        """Builds the kernel unless it has been built, and returns its address."""
        if (key := id_of(description)) not in self.entries:
            names, link = (f"kernel_{key}", f"entry_{key}"), lambda m: self._add(describe(m))
            routine, module = read_description(description), ir.Module()
            scratch_bytes = routine.define(module, names[0], self._compiler.processor, link)
            address, entry = self._compiler.load(handler.add_entry(module, names[1]), names)
            new_entry = KernelEntry.from_address(entry)
            new_entry.id, new_entry.address, new_entry.scratch_bytes = key, address, scratch_bytes
            self._last_entry.next, self._last_entry = entry, new_entry
            self.entries[key] = new_entry
        return int(self.entries[key].address)

    def _build_for_saved_program(self, attribute: int) -> None:
        """The handler runs this in a new thread, for a program that another process has lowered."""
        kernels = abi.Array.from_address(attribute)
        try:
            self.build(ctypes.string_at(kernels.data, kernels.size).decode().splitlines())
        except Exception:  # The FFI handler then finds the kernel missing, and returns an error.
            traceback.print_exc()


def _check_version() -> None:
    """XLA checks the version too, but only by calling the handler. A jaxlib may lack the header."""
    if abi.header().exists():
        installed = abi.installed_version()
        if installed[0] != abi.VERSION[0] or installed < abi.VERSION:
            raise FfiMismatch(f"it has version {'.'.join(map(str, installed))}")


def _register(wanted: str, address: int) -> str:
    """Returns the name registered. An earlier import of this package may already hold `wanted`."""
    for earlier in itertools.count():
        name = f"{wanted}_{earlier}" if earlier else wanted
        try:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_Function(address)), platform="cpu")
            break
        except jax.errors.JaxRuntimeError as error:
            if "Duplicate" not in str(error):
                raise FfiMismatch(str(error).partition("\n")[0]) from error
    return name
