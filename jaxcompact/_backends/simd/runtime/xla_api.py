"""Reads XLA's structs, and calls its functions, from generated code."""

import ctypes
from typing import Any

from jaxcompact._backends.simd.code.control import call_at, if_
from jaxcompact._backends.simd.code.integers import Condition, Int, IntLike
from jaxcompact._backends.simd.code.memory import constant, load, store, zeros_on_stack
from jaxcompact._backends.simd.runtime import abi


class Struct:
    """A C struct at an address. Its fields are read and written by name."""

    def __init__(self, kind: type[ctypes.Structure], address: Int) -> None:
        self.kind, self.address = kind, address

    def __getitem__(self, name: str) -> Int:
        return load(self.address_of(name), self._field(name).size)

    def __setitem__(self, name: str, x: IntLike) -> None:
        store(self.address_of(name), x, self._field(name).size)

    def address_of(self, name: str) -> Int:
        return self.address + self._field(name).offset

    def inner(self, name: str, kind: type[ctypes.Structure]) -> "Struct":
        return Struct(kind, self.address_of(name))

    def _field(self, name: str) -> Any:
        return getattr(self.kind, name)


class Xla:
    """Emits calls of XLA's FFI functions. The methods that may fail report whether they did."""

    def __init__(self, api: Int) -> None:
        self._api = Struct(abi.Api, api)

    def new_error(self, code: int, message: str) -> Int:
        text = constant(f"{message}\0".encode())
        return self._call(_arguments(abi.Error_Create_Args, message=text, errc=code))

    def count_threads(self, context: Int) -> Int:
        """The number of threads in XLA's pool, or 0 if there is no pool."""
        threads = zeros_on_stack(8)
        self._try(_arguments(abi.ThreadPool_NumThreads_Args, ctx=context, num_threads=threads))
        return load(threads)

    def schedule(self, context: Int, function: Int, argument: Int) -> Condition:
        kind = abi.ThreadPool_Schedule_Args
        return self._try(_arguments(kind, ctx=context, task=function, data=argument))

    def new_future(self) -> Int:
        """A new future, or 0 if XLA fails to create one."""
        arguments = _arguments(abi.Future_Create_Args)
        self._try(arguments)
        return arguments["future"]

    def complete(self, future: Int) -> None:
        self._try(_arguments(abi.Future_SetAvailable_Args, future=future))

    def _call(self, arguments: Struct) -> Int:
        return call_at(self._api[abi.function_name(arguments.kind)], arguments.address)

    def _try(self, arguments: Struct) -> Condition:
        error = self._call(arguments)
        with if_(error != 0):
            self._call(_arguments(abi.Error_Destroy_Args, error=error))
        return error == 0


def _arguments(kind: type[ctypes.Structure], **fields: IntLike) -> Struct:
    struct = Struct(kind, zeros_on_stack(ctypes.sizeof(kind)))
    for name, x in {"struct_size": ctypes.sizeof(kind), **fields}.items():
        struct[name] = x
    return struct
