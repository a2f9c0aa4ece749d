"""The one function that XLA calls. It finds the buffers and the kernels, and runs them as a job.

The caller asks for helper threads, and then runs tasks as they do. Nobody waits for a helper, since
the pool may be busy with other devices, or with the caller itself. So a result is ready once its
tasks have finished, even if a helper has yet to start. Such a helper finds nothing to do.
"""

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Iterator

from llvmlite import ir

from jaxcompact._backends.simd.code.scalars import (
    CACHE_LINE,
    INT64,
    Int,
    Variable,
    address_of,
    atomic_add,
    call,
    call_at,
    copy,
    for_,
    function,
    if_,
    load,
    low_bits,
    maximum,
    minimum,
    return_,
    select,
    store,
    while_,
    zeros_on_stack,
)
from jaxcompact._backends.simd.kernels.record import RecordReader
from jaxcompact._backends.simd.records import FIELD_BYTES, CallHeader, PartHeader
from jaxcompact._backends.simd.runtime import abi
from jaxcompact._backends.simd.runtime.abi import Struct, Xla

HANDLER = "handler"
ATTRIBUTES = "kernels", "records"  # XLA passes them in the order of their names.
FIRST_ENTRY = "entry"  # the variable that holds the handler's own `KernelEntry`

_MADV_HUGEPAGE = 14  # from Linux's mman-common.h; not every Python's mmap module has it
_NO_MEMORY = "jaxcompact's vector kernels could not allocate a job or its scratch memory"
_NOT_BUILT = "this program calls a vector kernel of jaxcompact that this process could not build"


class _Header(ctypes.Structure):
    _fields_ = (
        ("tasks_taken", ctypes.c_int64),
        # The number of unfinished tasks, plus 1 for the caller until it has made a future.
        ("unfinished", ctypes.c_int64),
        # A reference count of the caller and the helpers. The last one to leave frees the job.
        ("holders", ctypes.c_int64),
        ("api", ctypes.c_void_p),
        ("future", ctypes.c_void_p),
        ("buffers", ctypes.c_void_p),  # the first operand's entry in the table of addresses
        ("scratch_bytes", ctypes.c_int64),  # the most that any of its kernels needs
    )


HEADER_BYTES = ctypes.sizeof(_Header)


class Job(Struct):
    """A header, the call's records, and a table of its buffers. It outlives XLA's call frame."""

    def __init__(self, address: Int) -> None:
        super().__init__(_Header, address)
        self.records = address + HEADER_BYTES

    def call_header(self) -> CallHeader[Int]:
        return RecordReader(self.records, self["buffers"]).read(CallHeader)

    @contextlib.contextmanager
    def each_part(self) -> Iterator[tuple[Int, Int]]:
        """Loops over the parts. It yields the addresses of the `kernel` field and of the record."""
        part = Variable(self.records + FIELD_BYTES * len(CallHeader._fields))
        with for_(0, self.call_header().parts):
            header = RecordReader(part.now(), self["buffers"]).read(PartHeader)
            record = part + FIELD_BYTES * len(header)
            yield part + FIELD_BYTES * PartHeader._fields.index("kernel"), record
            part.set(record + header.fields * FIELD_BYTES)

    def tasks(self) -> Int:
        header = self.call_header()
        return (header.units + header.task_units - 1) // header.task_units

    def add(self, counter: str, amount: int) -> Int:
        return atomic_add(self.address_of(counter), amount)

    def new_scratch(self) -> Int:
        """Memory for one thread's kernels, which that thread must free, or 0 if there is none.

        The stack would do for speed, but musl gives a thread only 128 KiB.
        """
        return call("malloc", self["scratch_bytes"] + CACHE_LINE)

    def run(self, api: Int, context: Int, scratch: Int) -> Int:
        """Runs the job. Returns a future if helpers are still at work, or else 0."""
        self["tasks_taken"], self["unfinished"], self["holders"] = 0, self.tasks() + 1, 1
        self["api"] = api
        with if_(self.tasks() > 1):
            self._ask_for_helpers(context)
        call("take_tasks", self.address, scratch)
        future = self._future_for_helpers()
        self.leave()
        return future

    def take_tasks(self, scratch: Int) -> None:
        """Frees `scratch` when no task is left."""
        header, tasks = self.call_header(), self.tasks()
        aligned = (scratch + (CACHE_LINE - 1)) & -CACHE_LINE
        task = Variable(self.add("tasks_taken", 1) - 1)
        with while_(lambda: task < tasks):
            start = task * header.task_units
            stop = minimum(start + header.task_units, header.units)
            with self.each_part() as (kernel, record):
                call_at(load(kernel), record, self["buffers"], start, stop, aligned)
            self._finish_one()
            task.set(self.add("tasks_taken", 1) - 1)
        call("free", scratch)

    def leave(self) -> None:
        with if_(self.add("holders", -1) == 0):
            call("free", self.address)

    def _ask_for_helpers(self, context: Int) -> None:
        xla = Xla(self["api"])
        with for_(1, minimum(xla.count_threads(context), self.tasks())):
            self.add("holders", 1)
            is_scheduled = xla.schedule(context, address_of("help"), self.address)
            with if_(~is_scheduled):
                self.add("holders", -1)

    def _future_for_helpers(self) -> Int:
        future = Variable(0)
        # If XLA can't make a future, this retries until the helpers' tasks have finished.
        with while_(lambda: (future == 0) & (self.add("unfinished", 0) > 1)):
            future.set(Xla(self["api"]).new_future())
        with if_(future != 0):
            self["future"] = future
            self._finish_one()
        return future.now()

    def _finish_one(self) -> None:
        with if_(self.add("unfinished", -1) == 0):
            Xla(self["api"]).complete(self["future"])


def define_workers(module: ir.Module) -> None:
    """Emits the functions that `Job.run` calls or schedules."""
    with function(module, "take_tasks", arguments=2, is_hot=False) as (job, scratch):
        Job(job).take_tasks(scratch)
    with function(module, "help", arguments=1, is_hot=False) as (job,):
        scratch = Job(job).new_scratch()
        with if_(scratch != 0):  # Otherwise the other threads take this one's share.
            call("take_tasks", job, scratch)
        Job(job).leave()


class KernelEntry(ctypes.Structure):
    """The handler's module starts a list of these, and each kernel's module adds one at its end."""

    _fields_ = (
        ("id", ctypes.c_int64),
        ("address", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_int64),
        ("next", ctypes.c_void_p),
    )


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

        def fail(code: int, message: str) -> None:
            call("free", job.address)
            return_(Xla(frame["api"]).new_error(code, message))

        job["scratch_bytes"] = 0
        with job.each_part() as (kernel, _):
            entry = Struct(KernelEntry, found := Variable(_entry_of_kernel(load(kernel))))
            with if_(found == 0):
                _run_in_a_new_thread(rebuild, _attribute(frame, "kernels"))
                found.set(_entry_of_kernel(load(kernel)))
            with if_(found == 0):
                fail(abi.FAILED_PRECONDITION, _NOT_BUILT)
            store(kernel, entry["address"])
            job["scratch_bytes"] = maximum(job["scratch_bytes"], entry["scratch_bytes"])
        scratch = job.new_scratch()
        with if_(scratch == 0):
            fail(abi.RESOURCE_EXHAUSTED, _NO_MEMORY)
        frame["future"] = job.run(frame["api"], frame["ctx"], scratch)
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


def _entry_of_kernel(wanted: Int) -> Int:
    """0 if it has not been built. It stops at the kernel, so it never sees a half-written entry."""
    entry = Struct(KernelEntry, address := Variable(address_of(FIRST_ENTRY)))
    with while_(lambda: (entry["id"] != wanted) & (entry["next"] != 0)):
        address.set(entry["next"])
    return select((entry["id"] == wanted) & (entry["address"] != 0), address, 0)


def _advise_huge_pages(result: Int, size: Int) -> None:
    """Advises the pages that lie wholly in the result. If Linux declines, only speed is lost."""
    if sys.platform == "linux":
        start = (result + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
        end = (result + size) & -mmap.PAGESIZE
        with if_(start < end):
            call("madvise", start, end - start, _MADV_HUGEPAGE)
