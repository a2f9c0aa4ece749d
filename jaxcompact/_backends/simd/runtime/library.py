"""The kernels that this process has built, behind one handler that XLA knows by name."""

import ctypes
import functools
import itertools
import pathlib
import pickle
import threading
import traceback
import warnings
import zlib
from collections.abc import Iterable
from typing import Any

import jax

from jaxcompact._backends.interface import Refusal
from jaxcompact._backends.simd.catalogue import AnyKernel, describe, id_of
from jaxcompact._backends.simd.kernels.define import ENTRY, define_kernel
from jaxcompact._backends.simd.runtime import abi
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.runtime.handler import (
    ATTRIBUTES,
    ENTRY_OF_LIST,
    HANDLER,
    KernelEntry,
    add_entry,
    define_handler,
)

_Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_building = threading.Lock()


class FfiMismatch(Exception):
    """XLA's foreign function interface is not the one that the handler is written for."""


class Library:
    def __init__(self, cpu: str | None) -> None:
        _check_version()
        self._compiler = Compiler(cpu)
        handler, entry = self._compiler.load(define_handler(), [HANDLER, ENTRY_OF_LIST])
        self._last_entry = KernelEntry.from_address(entry)
        self.addresses: dict[int, int] = {}  # by the kernel's id
        self._execute, self._instantiate = _Handler(handler), _Handler(self._build_for_call)
        stages = {"instantiate": self._instantiate, "execute": self._execute}
        self.name = _register(
            f"jaxcompact_simd_{cpu or 'host'}_{_checksum_of_source():08x}", stages
        )

    def add(self, description: bytes) -> int:
        """Builds the kernel unless it has been built, and returns its address."""
        if (key := id_of(description)) not in self.addresses:
            link = lambda mover: self.add(describe(mover))
            module = define_kernel(pickle.loads(description), self._compiler.register_bytes, link)
            address, entry = self._compiler.load(add_entry(module), [ENTRY, ENTRY_OF_LIST])
            new_entry = KernelEntry.from_address(entry)
            new_entry.id, new_entry.address = key, address
            self._last_entry.next, self._last_entry = entry, new_entry
            self.addresses[key] = address
        return self.addresses[key]

    def _build_for_call(self, address: int) -> int | None:
        """XLA runs this when it compiles or loads a call, which may come from another process."""
        frame = abi.CallFrame.from_address(address)
        if frame.extension_start:
            extension = abi.Extension.from_address(frame.extension_start)
            if extension.type == abi.METADATA_EXTENSION:
                return self._execute(address)  # It answers with the version.
        attributes = (ctypes.c_size_t * len(ATTRIBUTES)).from_address(frame.attrs.attrs)
        kernels = abi.Array.from_address(attributes[ATTRIBUTES.index("kernels")])
        try:
            with _building:
                for description in pickle.loads(ctypes.string_at(kernels.data, kernels.size)):
                    self.add(description)
        except BaseException:  # ctypes would return junk to XLA. The call reports the failure.
            traceback.print_exc()
        return None


def _checksum_of_source() -> int:
    """It is part of the handler's name, so that a program saved by other code is refused."""
    folder = pathlib.Path(__file__).parents[1]
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py"))))


_library_for = functools.cache(Library)


def library_with(kernels: Iterable[AnyKernel], cpu: str | None) -> Library:
    with _building:
        library = _library_for(cpu)
        for kernel in kernels:
            library.add(describe(kernel))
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


def _register(wanted: str, stages: dict[str, Any]) -> str:
    """Returns the name registered. An earlier import of this package may already hold `wanted`."""
    for earlier in itertools.count():
        name = f"{wanted}_{earlier}" if earlier else wanted
        try:
            capsules = {stage: jax.ffi.pycapsule(handler) for stage, handler in stages.items()}
            jax.ffi.register_ffi_target(name, capsules, platform="cpu")
            break
        except jax.errors.JaxRuntimeError as error:
            if "Duplicate" not in str(error):
                raise FfiMismatch(str(error).partition("\n")[0]) from error
    return name
