"""The one function that XLA calls. It finds the buffers and the kernels, and runs their tasks.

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

import numpy as np
from llvmlite import ir

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import FIELD_BYTES
from jaxcompact._backends.simd.lang import CACHE_LINE, Buffer, Int, Variable
from jaxcompact._backends.simd.protocol import KernelHeader, LaunchHeader
from jaxcompact._backends.simd.runtime import abi
from jaxcompact._backends.simd.runtime.abi import Struct, Xla

HANDLER = "handler"
ATTRIBUTES = "kernels", "records"  # the FFI call's attributes, sorted by name as XLA passes them
FIRST_ENTRY = "entry"  # the name of the global that heads the linked list of `KernelEntry`s

# The caller polls this many times for the helpers to finish their last tasks, which are short. Only
# then does it return a future, since that makes XLA resume the program on another thread.
_MOST_POLLS = 20_000
_MADV_HUGEPAGE = 14  # from Linux's mman-common.h; not every Python's mmap module has it
_NO_MEMORY = "jaxcompact's vector kernels could not allocate memory for a launch"
_NOT_BUILT = "this program calls a vector kernel of jaxcompact that this process could not build"


class _Header(ctypes.Structure):
    _fields_ = (
        ("tasks_taken", ctypes.c_int64),
        # The number of unfinished tasks, plus 1 until the calling thread has stored `future`. The
        # thread that counts down to 0 completes the future, which the extra 1 ensures exists.
        ("unfinished", ctypes.c_int64),
        # The number of threads that still use this launch's memory. The last to leave frees it.
        ("holders", ctypes.c_int64),
        ("api", ctypes.c_void_p),
        ("future", ctypes.c_void_p),
        ("buffers", ctypes.c_void_p),  # points at operand 0 in the table of buffer addresses
        ("scratch_bytes", ctypes.c_int64),  # the most scratch memory that any kernel needs
    )


HEADER_BYTES = ctypes.sizeof(_Header)


class SharedLaunch(Struct):
    """What a launch's threads share: a header, a copy of the records, and a table of the buffers.

    It is on the heap, since helper threads may outlive XLA's call frame.
    """

    def __init__(self, address: Int) -> None:
        super().__init__(_Header, address)
        self.records = Buffer.at(address + HEADER_BYTES, np.int64)

    def launch_header(self) -> LaunchHeader:
        return lang.RecordReader(self.records).read(LaunchHeader)

    @contextlib.contextmanager
    def for_each_kernel(self) -> Iterator[tuple[Buffer, Buffer]]:
        """Yields pointers to each kernel's header, whose first field names it, and its records."""
        offset = Variable(LaunchHeader.size())
        with lang.for_(0, self.launch_header().kernels):
            header = self.records[offset:]
            yield header, header[KernelHeader.size() :]
            offset += KernelHeader.size() + lang.RecordReader(header).read(KernelHeader).fields

    def tasks(self) -> Int:
        header = self.launch_header()
        return (header.items + header.items_per_task - 1) // header.items_per_task

    def add(self, counter: str, amount: int) -> Int:
        return self.field(counter).atomic_add(0, amount)

    def new_scratch(self) -> Int:
        """Memory for one thread's kernels, which that thread must free, or 0 if there is none.

        The stack would do for speed, but musl gives a thread only 128 KiB.
        """
        return lang.call("malloc", self["scratch_bytes"] + CACHE_LINE)

    def run(self, api: Int, context: Int, scratch: Int) -> Int:
        """Runs the tasks. Returns a future if helpers are still at work, or else 0."""
        self["tasks_taken"], self["unfinished"], self["holders"] = 0, self.tasks() + 1, 1
        self["api"] = api
        with lang.if_(self.tasks() > 1):
            self._ask_for_helpers(context)
        lang.call("take_tasks", self.address, scratch)
        future = self._future_for_helpers()
        self.leave()
        return future

    def take_tasks(self, scratch: Int) -> None:
        """Frees `scratch` when no task is left."""
        header, tasks = self.launch_header(), self.tasks()
        aligned = (scratch + (CACHE_LINE - 1)) & -CACHE_LINE
        task = Variable(self.add("tasks_taken", 1) - 1)
        with lang.while_(lambda: task < tasks):
            start = task * header.items_per_task
            stop = lang.minimum(start + header.items_per_task, header.items)
            with self.for_each_kernel() as (kernel, records):
                lang.call(kernel[0], records, self["buffers"], start, stop, aligned)
            self._finish_one()
            task.set(self.add("tasks_taken", 1) - 1)
        lang.call("free", scratch)

    def leave(self) -> None:
        with lang.if_(self.add("holders", -1) == 0):
            lang.call("free", self.address)

    def _ask_for_helpers(self, context: Int) -> None:
        xla = Xla(self["api"])
        with lang.for_(1, lang.minimum(xla.count_threads(context), self.tasks())):
            self.add("holders", 1)
            is_scheduled = xla.schedule(context, lang.address_of("help"), self.address)
            with lang.if_(~is_scheduled):
                self.add("holders", -1)

    def _future_for_helpers(self) -> Int:
        future, polls = Variable(0), Variable(0)
        with lang.while_(lambda: (polls < _MOST_POLLS) & (self.add("unfinished", 0) > 1)):
            polls += 1
        # While helpers still have tasks, ask XLA for a future. If XLA fails to make one, retry.
        with lang.while_(lambda: (future == 0) & (self.add("unfinished", 0) > 1)):
            future.set(Xla(self["api"]).new_future())
        with lang.if_(future != 0):
            self["future"] = future
            self._finish_one()
        return future.now()

    def _finish_one(self) -> None:
        with lang.if_(self.add("unfinished", -1) == 0):
            Xla(self["api"]).complete(self["future"])


def define_workers(module: ir.Module) -> None:
    """Emits the functions that `SharedLaunch.run` calls or schedules."""
    with lang.function(module, "take_tasks", [Int, Int], is_hot=False) as (launch, scratch):
        SharedLaunch(launch).take_tasks(scratch)
    with lang.function(module, "help", [Int], is_hot=False) as (launch,):
        scratch = SharedLaunch(launch).new_scratch()
        with lang.if_(scratch != 0):  # A helper without scratch memory leaves the tasks to others.
            lang.call("take_tasks", launch, scratch)
        SharedLaunch(launch).leave()


class KernelEntry(ctypes.Structure):
    """The handler's module starts a list of these, and each kernel's module adds one at its end."""

    _fields_ = (
        ("id", ctypes.c_int64),
        ("address", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_int64),
        ("next", ctypes.c_void_p),
    )


def add_entry(module: ir.Module, name: str) -> ir.Module:
    kind = ir.ArrayType(ir.IntType(64), len(KernelEntry._fields_))
    ir.GlobalVariable(module, kind, name).initializer = kind(None)
    return module


def define_handler(rebuild: int) -> ir.Module:
    """Emits the handler, which receives XLA's call frame and returns an error or null.

    `rebuild` is the address of a function that builds the kernels in a call's first attribute.
    """
    module = add_entry(ir.Module(), FIRST_ENTRY)
    define_workers(module)
    with lang.function(module, HANDLER, [Int], is_hot=False) as (address,):
        frame = Struct(abi.CallFrame, address)
        _return_if_asked_for_metadata(frame)
        _return_if_not_wanted(frame)
        launch = _new_shared_launch(frame)

        def fail(code: int, message: str) -> None:
            lang.call("free", launch.address)
            lang.return_(Xla(frame["api"]).new_error(code, message))

        launch["scratch_bytes"] = 0
        with launch.for_each_kernel() as (kernel, _):
            entry = Struct(KernelEntry, found := Variable(_entry_of_kernel(kernel[0])))
            with lang.if_(found == 0):
                _run_in_a_new_thread(rebuild, _attribute(frame, "kernels"))
                found.set(_entry_of_kernel(kernel[0]))
            with lang.if_(found == 0):
                fail(abi.FAILED_PRECONDITION, _NOT_BUILT)
            kernel[0] = entry["address"]
            launch["scratch_bytes"] = lang.maximum(launch["scratch_bytes"], entry["scratch_bytes"])
        scratch = launch.new_scratch()
        with lang.if_(scratch == 0):
            fail(abi.RESOURCE_EXHAUSTED, _NO_MEMORY)
        frame["future"] = launch.run(frame["api"], frame["ctx"], scratch)
    return module


def _attribute(frame: Struct, name: str) -> Int:
    return Buffer.at(frame.inner("attrs", abi.Attrs)["attrs"], np.int64)[ATTRIBUTES.index(name)]


def _run_in_a_new_thread(work: int, argument: Int) -> None:
    """Calls `work(argument)` and waits. On the main thread, ctypes would swallow a Ctrl-C in it."""
    if os.name == "posix":
        thread = lang.on_stack(1, np.int64)
        # pthread_create returns a C int, so only the low 32 bits of the result are defined.
        status = lang.low_bits(lang.call("pthread_create", thread, 0, work, argument), 32)
        with lang.if_(status == 0):
            lang.call("pthread_join", thread[0], 0)


def _return_if_asked_for_metadata(frame: Struct) -> None:
    """XLA asks for the handler's FFI version at registration, and refuses an unsupported one."""
    extension = Struct(abi.Metadata_Extension, frame["extension_start"])
    with lang.if_(extension.address != 0):
        kind = extension.inner("extension_base", abi.Extension)["type"]
        with lang.if_(kind == abi.METADATA_EXTENSION):
            metadata = Struct(abi.Metadata, extension["metadata"])
            version = metadata.inner("api_version", abi.Api_Version)
            version["major_version"], version["minor_version"] = abi.VERSION
            lang.return_(0)


def _return_if_not_wanted(frame: Struct) -> None:
    records = Struct(abi.Array, _attribute(frame, "records"))["data"]
    with lang.if_(lang.RecordReader(Buffer.at(records)).read(LaunchHeader).is_conditional != 0):
        operands = frame.inner("args", abi.Args)
        with lang.if_(Buffer.at(_data(operands["args"], operands["size"] - 1))[0] == 0):
            lang.return_(0)


def _new_shared_launch(frame: Struct) -> SharedLaunch:
    records = Struct(abi.Array, _attribute(frame, "records"))
    operands, results = frame.inner("args", abi.Args), frame.inner("rets", abi.Rets)
    fields = records["size"] + results["size"] + operands["size"]
    launch = SharedLaunch(lang.call("malloc", fields * FIELD_BYTES + HEADER_BYTES))
    with lang.if_(launch.address == 0):
        lang.return_(Xla(frame["api"]).new_error(abi.RESOURCE_EXHAUSTED, _NO_MEMORY))
    launch.records.copy_from(Buffer.at(records["data"]), records["size"])
    # The table of buffer addresses has operand k at index k, and result k at index -1 - k.
    table = launch.records[records["size"] + results["size"] :]
    huge_bytes = launch.records[records["size"] - results["size"] :]
    launch["buffers"] = table.address
    with lang.for_(0, operands["size"]) as k:
        table[k] = _data(operands["args"], k)
    with lang.for_(0, results["size"]) as k:
        table[-1 - k] = _data(results["rets"], k)
        _advise_huge_pages(table[-1 - k], huge_bytes[k])
    return launch


def _data(buffers: Int, index: Int) -> Int:
    return Struct(abi.FfiBuffer, Buffer.at(buffers, np.int64)[index])["data"]


def _entry_of_kernel(wanted: Int) -> Int:
    """0 if it has not been built. It stops at the kernel, so it never sees a half-written entry."""
    entry = Struct(KernelEntry, address := Variable(lang.address_of(FIRST_ENTRY)))
    with lang.while_(lambda: (entry["id"] != wanted) & (entry["next"] != 0)):
        address.set(entry["next"])
    return lang.select((entry["id"] == wanted) & (entry["address"] != 0), address, 0)


def _advise_huge_pages(result: Int, size: Int) -> None:
    """Advises the pages that lie wholly in the result. If Linux declines, only speed is lost."""
    if sys.platform == "linux":
        start = (result + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
        end = (result + size) & -mmap.PAGESIZE
        with lang.if_(start < end):
            lang.call("madvise", start, end - start, _MADV_HUGEPAGE)
