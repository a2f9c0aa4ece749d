"""Shares a call's tasks among XLA's threads.

The caller asks for helper threads, and then runs tasks as they do. Nobody waits for a helper, since
the pool may be busy with other devices, or with the caller itself. So a result is ready once its
tasks have finished, even if a helper has yet to start. Such a helper finds nothing to do.
"""

import contextlib
import ctypes
from collections.abc import Iterator

from llvmlite import ir

from jaxcompact._backends.simd.code.control import (
    address_of,
    call,
    call_at,
    for_,
    function,
    if_,
    while_,
)
from jaxcompact._backends.simd.code.integers import Int, Variable, minimum
from jaxcompact._backends.simd.code.memory import atomic_add, load
from jaxcompact._backends.simd.kernels.record import RecordReader
from jaxcompact._backends.simd.records import FIELD_BYTES, CallHeader, PartHeader
from jaxcompact._backends.simd.runtime.xla_api import Struct, Xla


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

    def run(self, api: Int, context: Int) -> Int:
        """Runs the job. Returns a future if helpers are still at work, or else 0."""
        self["tasks_taken"], self["unfinished"], self["holders"] = 0, self.tasks() + 1, 1
        self["api"] = api
        with if_(self.tasks() > 1):
            self._ask_for_helpers(context)
        call("take_tasks", self.address)
        future = self._future_for_helpers()
        self.leave()
        return future

    def take_tasks(self) -> None:
        header, tasks = self.call_header(), self.tasks()
        task = Variable(self.add("tasks_taken", 1) - 1)
        with while_(lambda: task < tasks):
            start = task * header.task_units
            stop = minimum(start + header.task_units, header.units)
            with self.each_part() as (kernel, record):
                call_at(load(kernel), record, self["buffers"], start, stop)
            self._finish_one()
            task.set(self.add("tasks_taken", 1) - 1)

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
    with function(module, "take_tasks", arguments=1, is_hot=False) as (job,):
        Job(job).take_tasks()
    with function(module, "help", arguments=1, is_hot=False) as (job,):
        call("take_tasks", job)
        Job(job).leave()
