"""The parts of XLA's foreign function interface that the handler uses.

A struct `Name` mirrors `XLA_FFI_Name` in the header `xla/ffi/api/c_api.h`, which jaxlib ships.
"""

import ctypes
import pathlib
import re
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax

# The FFI version of JAX 0.10.2. A later minor version only adds to it, or XLA refuses the handler.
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


class Buffer(ctypes.Structure):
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
