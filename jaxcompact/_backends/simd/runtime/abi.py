"""The structs and functions of XLA's foreign function interface that the handler uses.

A struct `Name` or `FfiName` mirrors `XLA_FFI_Name` in jaxlib's header `xla/ffi/api/c_api.h`.
"""

import ctypes
import pathlib
import re
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.lang import Condition, Int, IntLike

# The FFI version (major, minor) that the handler declares, which is that of JAX 0.10.2. An XLA with
# a later minor version either stays compatible with it, or refuses to register the handler.
VERSION = (0, 3)

METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED, FAILED_PRECONDITION = 8, 9

_HEAD: list[tuple[str, Any]] = [("struct_size", c_size_t), ("extension_start", c_void_p)]


def _pointers(*names: str) -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in names]


class Api_Version(ctypes.Structure):
    _fields_ = (*_HEAD, ("major_version", c_int), ("minor_version", c_int))


class Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", Api_Version))


class Extension(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


class Metadata_Extension(ctypes.Structure):
    _fields_ = (("extension_base", Extension), ("metadata", c_void_p))


class FfiBuffer(ctypes.Structure):
    _fields_ = (*_HEAD, ("dtype", c_int), ("data", c_void_p))


class Array(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("size", c_size_t), ("data", c_void_p))


class Args(ctypes.Structure):
    _fields_ = (*_HEAD, ("size", c_int64), *_pointers("types", "args"))


class Rets(ctypes.Structure):
    _fields_ = (*_HEAD, ("size", c_int64), *_pointers("types", "rets"))


class Attrs(ctypes.Structure):
    _fields_ = (*_HEAD, ("size", c_int64), *_pointers("types", "names", "attrs"))


class CallFrame(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        *_pointers("api", "ctx"),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
        ("future", c_void_p),
    )


class Api(ctypes.Structure):
    """XLA's functions. Each receives a struct of arguments, and returns an error or null."""

    _fields_ = (
        *_HEAD,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", c_void_p),
        ("_unused_1", c_void_p),
        ("XLA_FFI_Error_Destroy", c_void_p),
        ("_unused_2", c_void_p * 8),
        *_pointers("XLA_FFI_ThreadPool_Schedule", "XLA_FFI_ThreadPool_NumThreads"),
        *_pointers("XLA_FFI_Future_Create", "XLA_FFI_Future_SetAvailable"),
    )


class Error_Create_Args(ctypes.Structure):
    _fields_ = (*_HEAD, ("message", c_void_p), ("errc", c_int))


class Error_Destroy_Args(ctypes.Structure):
    _fields_ = (*_HEAD, *_pointers("error"))


class ThreadPool_Schedule_Args(ctypes.Structure):
    _fields_ = (*_HEAD, *_pointers("ctx", "task", "data"))


class ThreadPool_NumThreads_Args(ctypes.Structure):
    _fields_ = (*_HEAD, *_pointers("ctx", "num_threads"))


class Future_Create_Args(ctypes.Structure):
    _fields_ = (*_HEAD, *_pointers("future"))


class Future_SetAvailable_Args(ctypes.Structure):
    _fields_ = (*_HEAD, *_pointers("future"))


def function_name(arguments: type[ctypes.Structure]) -> str:
    """The name of the `Api` field whose function receives this struct."""
    return f"XLA_FFI_{arguments.__name__.removesuffix('_Args')}"


def header() -> pathlib.Path:
    return pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


def installed_version() -> tuple[int, int]:
    numbers = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header().read_text()))
    return int(numbers["MAJOR"]), int(numbers["MINOR"])


class Struct:
    """A C struct at an address. Its fields are read and written by name."""

    def __init__(self, kind: type[ctypes.Structure], address: Int) -> None:
        self.kind, self.address = kind, address

    def __getitem__(self, name: str) -> Int:
        return self.field(name)[0]

    def __setitem__(self, name: str, x: IntLike) -> None:
        self.field(name)[0] = x

    def field(self, name: str) -> lang.Buffer:
        """Points at a field that is an unsigned integer or an address."""
        field = getattr(self.kind, name)
        return lang.Buffer.at(self.address + field.offset, f"uint{8 * field.size}")

    def inner(self, name: str, kind: type[ctypes.Structure]) -> "Struct":
        return Struct(kind, self.address + getattr(self.kind, name).offset)


class Xla:
    """Emits calls of XLA's FFI functions. The methods that may fail report whether they did."""

    def __init__(self, api: Int) -> None:
        self._api = Struct(Api, api)

    def new_error(self, code: int, message: str) -> Int:
        text = lang.constant(np.frombuffer(f"{message}\0".encode(), np.uint8)).address
        return self._call(_arguments(Error_Create_Args, message=text, errc=code))

    def count_threads(self, context: Int) -> Int:
        """The number of threads in XLA's pool, or 0 if there is no pool."""
        threads = lang.on_stack(1, np.int64, zeroed=True)
        self._try(_arguments(ThreadPool_NumThreads_Args, ctx=context, num_threads=threads.address))
        return threads[0]

    def schedule(self, context: Int, function: Int, argument: Int) -> Condition:
        kind = ThreadPool_Schedule_Args
        return self._try(_arguments(kind, ctx=context, task=function, data=argument))

    def new_future(self) -> Int:
        """A new future, or 0 if XLA fails to create one."""
        arguments = _arguments(Future_Create_Args)
        self._try(arguments)
        return arguments["future"]

    def complete(self, future: Int) -> None:
        self._try(_arguments(Future_SetAvailable_Args, future=future))

    def _call(self, arguments: Struct) -> Int:
        return lang.call(self._api[function_name(arguments.kind)], arguments.address)

    def _try(self, arguments: Struct) -> Condition:
        error = self._call(arguments)
        with lang.if_(error != 0):
            self._call(_arguments(Error_Destroy_Args, error=error))
        return error == 0


def _arguments(kind: type[ctypes.Structure], **fields: IntLike) -> Struct:
    struct = Struct(kind, lang.on_stack(ctypes.sizeof(kind), np.uint8, zeroed=True).address)
    for name, x in {"struct_size": ctypes.sizeof(kind), **fields}.items():
        struct[name] = x
    return struct
