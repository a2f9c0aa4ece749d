"""The one function that XLA calls. It finds the buffers and the kernels, and runs them as a job."""

import mmap
import sys

from llvmlite import ir

from jaxcompact._backends.simd.catalogue import KERNELS
from jaxcompact._backends.simd.code.control import address_of, call, function, if_, return_
from jaxcompact._backends.simd.code.integers import INT64, Int, select
from jaxcompact._backends.simd.code.memory import copy, load, store
from jaxcompact._backends.simd.kernels.task import load_part
from jaxcompact._backends.simd.records import BUFFERS_OFFSET, FIELD_BYTES, Part
from jaxcompact._backends.simd.runtime import abi
from jaxcompact._backends.simd.runtime.job import HEADER_BYTES, Job, define_workers
from jaxcompact._backends.simd.runtime.xla_api import Struct, Xla

HANDLER = "handler"
KERNEL_TABLE = "kernels"  # the kernels' addresses in catalogue order; 0 until one is compiled

_POINTER_BYTES = 8
_MADV_HUGEPAGE = 14  # from Linux's mman-common.h; not every Python's mmap module has it
_NO_MEMORY = "jaxcompact's vector kernels could not allocate a job"
_NOT_BUILT = (
    "this program calls a vector kernel of jaxcompact that this process has not built. Lower the "
    "function again here, or save it from under options(simd=False)."
)


def define_handler() -> ir.Module:
    """Emits the handler, which receives XLA's call frame and returns an error or null."""
    module, table_type = ir.Module(), ir.ArrayType(INT64, len(KERNELS))
    ir.GlobalVariable(module, table_type, KERNEL_TABLE).initializer = table_type(None)
    define_workers(module)
    with function(module, HANDLER, arguments=1) as (address,):
        frame = Struct(abi.CallFrame, address)
        _return_if_asked_for_metadata(frame)
        job = _new_job(frame)
        with job.each_part() as part:
            _put_in_addresses(part, frame)
            with if_(load_part(part).kernel == 0):
                call("free", job.address)
                return_(Xla(frame["api"]).new_error(abi.FAILED_PRECONDITION, _NOT_BUILT))
            _advise_huge_pages(load_part(part))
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
    """Allocates a job with a copy of the records, which are the call's only attribute."""
    records = Struct(abi.Array, load(frame.inner("attrs", abi.Attrs)["attrs"]))
    size = records["size"] * FIELD_BYTES
    job = Job(call("malloc", size + HEADER_BYTES))
    with if_(job.address == 0):
        return_(Xla(frame["api"]).new_error(abi.RESOURCE_EXHAUSTED, _NO_MEMORY))
    copy(job.grid_address, records["data"], size)
    return job


def _put_in_addresses(address: Int, frame: Struct) -> None:
    part = load_part(address)
    store(address, load(address_of(KERNEL_TABLE) + part.kernel * _POINTER_BYTES))
    for k, place in enumerate(part.buffers):
        store(address + BUFFERS_OFFSET + k * FIELD_BYTES, _buffer(frame, place))


def _buffer(frame: Struct, place: Int) -> Int:
    operands, results = frame.inner("args", abi.Args), frame.inner("rets", abi.Rets)
    entry = select(
        place < operands["size"],
        operands["args"] + place * _POINTER_BYTES,
        results["rets"] + (place - operands["size"]) * _POINTER_BYTES,
    )
    return Struct(abi.Buffer, load(entry))["data"]


def _advise_huge_pages(part: Part[Int]) -> None:
    """Advises the pages that lie wholly in the result. If Linux declines, only speed is lost."""
    if sys.platform == "linux":
        start = (part.buffers.result + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
        end = (part.buffers.result + part.huge_page_bytes) & -mmap.PAGESIZE
        with if_(start < end):
            call("madvise", start, end - start, _MADV_HUGEPAGE)
