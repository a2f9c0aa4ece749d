"""The one function that XLA calls. It finds the buffers and the kernels, and runs them as a job."""

import ctypes
import mmap
import os
import sys

from llvmlite import ir

from jaxcompact._backends.simd.code.control import (
    address_of,
    call,
    for_,
    function,
    if_,
    return_,
    while_,
)
from jaxcompact._backends.simd.code.integers import INT64, Int, Variable, low_bits, select
from jaxcompact._backends.simd.code.memory import copy, load, store, zeros_on_stack
from jaxcompact._backends.simd.records import FIELD_BYTES, CallHeader
from jaxcompact._backends.simd.runtime import abi
from jaxcompact._backends.simd.runtime.job import HEADER_BYTES, Job, define_workers
from jaxcompact._backends.simd.runtime.xla_api import Struct, Xla

HANDLER = "handler"
ATTRIBUTES = "kernels", "records"  # XLA passes them in the order of their names.
FIRST_ENTRY = "entry"  # the variable that holds the handler's own `KernelEntry`

_MADV_HUGEPAGE = 14  # from Linux's mman-common.h; not every Python's mmap module has it
_NO_MEMORY = "jaxcompact's vector kernels could not allocate a job"
_NOT_BUILT = "this program calls a vector kernel of jaxcompact that this process could not build"


class KernelEntry(ctypes.Structure):
    """The handler's module starts a list of these, and each kernel's module adds one at its end."""

    _fields_ = (("id", ctypes.c_int64), ("address", ctypes.c_void_p), ("next", ctypes.c_void_p))


def add_entry(module: ir.Module, name: str) -> ir.Module:
    kind = ir.ArrayType(INT64, len(KernelEntry._fields_))
    ir.GlobalVariable(module, kind, name).initializer = kind(None)
    return module


def define_handler(rebuild: int) -> ir.Module:
    """Emits the handler, which receives XLA's call frame and returns an error or null.

    `rebuild` is the address of a function that builds the kernels in a call's first attribute.
    """
    module = add_entry(ir.Module(), FIRST_ENTRY)
    define_workers(module)
    with function(module, HANDLER, arguments=1, is_hot=False) as (address,):
        frame = Struct(abi.CallFrame, address)
        _return_if_asked_for_metadata(frame)
        _return_if_not_wanted(frame)
        job = _new_job(frame)
        with job.each_part() as (kernel, _):
            found = Variable(_address_of_kernel(load(kernel)))
            with if_(found == 0):
                _run_in_a_new_thread(rebuild, _attribute(frame, "kernels"))
                found.set(_address_of_kernel(load(kernel)))
            with if_(found == 0):
                call("free", job.address)
                return_(Xla(frame["api"]).new_error(abi.FAILED_PRECONDITION, _NOT_BUILT))
            store(kernel, found)
        frame["future"] = job.run(frame["api"], frame["ctx"])
    return module


def _attribute(frame: Struct, name: str) -> Int:
    return load(frame.inner("attrs", abi.Attrs)["attrs"] + ATTRIBUTES.index(name) * FIELD_BYTES)


def _run_in_a_new_thread(work: int, argument: Int) -> None:
    """The caller may be Python's main thread, where a callback would swallow a Ctrl-C."""
    if os.name == "posix":
        thread = zeros_on_stack(FIELD_BYTES)
        status = low_bits(call("pthread_create", thread, 0, work, argument), 32)  # It is a C int.
        with if_(status == 0):
            call("pthread_join", load(thread), 0)


def _return_if_asked_for_metadata(frame: Struct) -> None:
    """XLA asks for the handler's FFI version at registration, and refuses an unsupported one."""
    extension = Struct(abi.Metadata_Extension, frame["extension_start"])
    with if_(extension.address != 0):
        kind = extension.inner("extension_base", abi.Extension)["type"]
        with if_(kind == abi.METADATA_EXTENSION):
            metadata = Struct(abi.Metadata, extension["metadata"])
            version = metadata.inner("api_version", abi.Api_Version)
            version["major_version"], version["minor_version"] = abi.VERSION
            return_(0)


def _return_if_not_wanted(frame: Struct) -> None:
    records = Struct(abi.Array, _attribute(frame, "records"))["data"]
    with if_(load(records + CallHeader._fields.index("is_conditional") * FIELD_BYTES) != 0):
        operands = frame.inner("args", abi.Args)
        with if_(load(_data(operands["args"], operands["size"] - 1), size=1) == 0):
            return_(0)


def _new_job(frame: Struct) -> Job:
    """Allocates a job, with a copy of the records and the addresses of the buffers."""
    records = Struct(abi.Array, _attribute(frame, "records"))
    operands, results = frame.inner("args", abi.Args), frame.inner("rets", abi.Rets)
    size = records["size"] * FIELD_BYTES
    table_bytes = (results["size"] + operands["size"]) * FIELD_BYTES
    job = Job(call("malloc", size + table_bytes + HEADER_BYTES))
    with if_(job.address == 0):
        return_(Xla(frame["api"]).new_error(abi.RESOURCE_EXHAUSTED, _NO_MEMORY))
    copy(job.records, records["data"], size)
    job["buffers"] = table = job.records + size + results["size"] * FIELD_BYTES
    with for_(0, operands["size"]) as k:
        store(table + k * FIELD_BYTES, _data(operands["args"], k))
    with for_(0, results["size"]) as k:
        store(table - (k + 1) * FIELD_BYTES, _data(results["rets"], k))
        huge_bytes = load(job.records + size - (results["size"] - k) * FIELD_BYTES)
        _advise_huge_pages(_data(results["rets"], k), huge_bytes)
    return job


def _data(buffers: Int, index: Int) -> Int:
    return Struct(abi.Buffer, load(buffers + index * FIELD_BYTES))["data"]


def _address_of_kernel(wanted: Int) -> Int:
    """0 if it has not been built. It stops at the kernel, so it never sees a half-written entry."""
    entry = Struct(KernelEntry, address := Variable(address_of(FIRST_ENTRY)))
    with while_(lambda: (entry["id"] != wanted) & (entry["next"] != 0)):
        address.set(entry["next"])
    return select(entry["id"] == wanted, entry["address"], 0)


def _advise_huge_pages(result: Int, size: Int) -> None:
    """Advises the pages that lie wholly in the result. If Linux declines, only speed is lost."""
    if sys.platform == "linux":
        start = (result + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
        end = (result + size) & -mmap.PAGESIZE
        with if_(start < end):
            call("madvise", start, end - start, _MADV_HUGEPAGE)
