"""Stands in for XLA, so that a test decides when helpers start and which functions fail."""

import ctypes
import functools

import numpy as np

from jaxcompact._backends.simd.protocol import KernelHeader, LaunchHeader
from jaxcompact._backends.simd.runtime import abi
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.runtime.handler import (
    ATTRIBUTES,
    FIRST_ENTRY,
    HANDLER,
    KernelEntry,
    define_handler,
)

ERROR, FUTURE = 0xE0, 0xF0  # They stand for addresses.
_UNARY = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_BUILD_NOTHING = _UNARY(lambda _kernels: None)


@functools.cache
def _handler_and_entry():
    module = define_handler(ctypes.cast(_BUILD_NOTHING, ctypes.c_void_p).value)
    handler, entry = Compiler().load(module, [HANDLER, FIRST_ENTRY])
    return _UNARY(handler), KernelEntry.from_address(entry)


def call_handler(frame):
    return _handler_and_entry()[0](ctypes.addressof(frame))


class FakeXla:
    """`kernel(start, stop)` is Python, or None. The functions named in `failing` return errors."""

    def __init__(self, kernel, threads=2, failing=(), on_schedule=None, scratch_bytes=0):
        self.calls, self.helpers, self.messages = [], [], []
        self._threads, self._failing = threads, failing
        self._on_schedule = on_schedule or self.helpers.append
        self._kernel = kernel and _KERNEL(
            lambda _record, _buffers, start, stop: kernel(start, stop)
        )
        _handler_and_entry()[1].address = ctypes.cast(self._kernel, ctypes.c_void_p).value
        _handler_and_entry()[1].scratch_bytes = scratch_bytes
        self._api, self._functions = abi.Api(), []
        for name, _ in abi.Api._fields_:
            if name.startswith("XLA_FFI_"):
                function = _UNARY(functools.partial(self._answer, name.removeprefix("XLA_FFI_")))
                self._functions.append(function)
                setattr(self._api, name, ctypes.cast(function, ctypes.c_void_p))

    def run(self, items, items_per_task, claimed_fields=None):
        """Gives the handler's error and its future. The frame is wiped once it has returned."""
        header = LaunchHeader(items=items, items_per_task=items_per_task, kernels=1)
        records = np.int64([*header.flattened(), *KernelHeader().flattened()])
        attribute = abi.Array(size=claimed_fields or records.size, data=records.ctypes.data)
        buffer = abi.FfiBuffer()
        attributes = (ctypes.c_void_p * len(ATTRIBUTES))(*[ctypes.addressof(attribute)] * 2)
        buffers = ctypes.pointer(buffer)
        frame = abi.CallFrame(
            api=ctypes.addressof(self._api),
            args=abi.Args(size=1, args=ctypes.addressof(buffers)),
            attrs=abi.Attrs(size=len(ATTRIBUTES), attrs=ctypes.addressof(attributes)),
        )
        outcome = call_handler(frame), frame.future
        records[:] = -1
        ctypes.memset(ctypes.addressof(frame), 0xFF, ctypes.sizeof(frame))
        return outcome

    def _answer(self, name, address):
        self.calls.append(name)
        arguments = getattr(abi, f"{name}_Args").from_address(address)
        if name in self._failing:
            return ERROR
        match name:
            case "ThreadPool_NumThreads":
                ctypes.c_int64.from_address(arguments.num_threads).value = self._threads
            case "ThreadPool_Schedule":
                self._on_schedule(functools.partial(_UNARY(arguments.task), arguments.data))
            case "Future_Create":
                arguments.future = FUTURE
            case "Error_Create":
                self.messages.append((arguments.errc, ctypes.string_at(arguments.message).decode()))
                return ERROR
        return None
