"""The one function that XLA calls. It finds the buffers and the kernels, and runs them as a job."""

import ctypes
import mmap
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
from jaxcompact._backends.simd.code.integers import INT64, Int, Variable, select
from jaxcompact._backends.simd.code.memory import copy, load, store
from jaxcompact._backends.simd.records import FIELD_BYTES
from jaxcompact._backends.simd.runtime import abi
from jaxcompact._backends.simd.runtime.job import HEADER_BYTES, Job, define_workers
from jaxcompact._backends.simd.runtime.xla_api import Struct, Xla

HANDLER = "handler"
ATTRIBUTES = "kernels", "records"  # XLA passes them in the order of their names.
ENTRY_OF_LIST = "entry"  # the variable that holds a module's `KernelEntry`

_MADV_HUGEPAGE = 14  # from Linux's mman-common.h; not every Python's mmap module has it
_NO_MEMORY = "jaxcompact's vector kernels could not allocate a job"
_NOT_BUILT = "this program calls a vector kernel of jaxcompact that this process could not build"


class KernelEntry(ctypes.Structure):
    """The handler's module starts a list of these, and each kernel's module adds one at its end."""

    _fields_ = (("id", ctypes.c_int64), ("address", ctypes.c_void_p), ("next", ctypes.c_void_p))


def add_entry(module: ir.Module) -> ir.Module:
    kind = ir.ArrayType(INT64, len(KernelEntry._fields_))
    ir.GlobalVariable(module, kind, ENTRY_OF_LIST).initializer = kind(None)
    return module


def define_handler() -> ir.Module:
    """Emits the handler, which receives XLA's call frame and returns an error or null."""
    module = add_entry(ir.Module())
    define_workers(module)
    with function(module, HANDLER, arguments=1) as (address,):
        frame = Struct(abi.CallFrame, address)
        _return_if_asked_for_metadata(frame)
        job = _new_job(frame)
        with job.each_part() as (kernel, _):
            store(kernel, _address_of_kernel(load(kernel)))
            with if_(load(kernel) == 0):
                call("free", job.address)
                return_(Xla(frame["api"]).new_error(abi.FAILED_PRECONDITION, _NOT_BUILT))
        frame["future"] = job.run(frame["api"], frame["ctx"])
    return module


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


def _new_job(frame: Struct) -> Job:
    """Allocates a job, with a copy of the records and the addresses of the buffers."""
    attributes = frame.inner("attrs", abi.Attrs)["attrs"]
    records = Struct(abi.Array, load(attributes + ATTRIBUTES.index("records") * FIELD_BYTES))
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
    entry = Struct(KernelEntry, address := Variable(address_of(ENTRY_OF_LIST)))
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
