"""The handler shares out tasks, waits for no helper to start, and copes with XLA's errors."""

import ctypes
import threading

import pytest

from jaxcompact._backends.simd.runtime import abi
from tests.support.simd.fake_xla import ERROR, FUTURE, FakeXla, call_handler

pytestmark = pytest.mark.simd

TASKS = [(0, 4), (4, 8), (8, 10)]
AT_ONCE = None, None  # no error, and no future


def recording(**settings):
    done = []
    return FakeXla(lambda *task: done.append(task), **settings), done


def test_one_task_asks_nothing_of_xla():
    xla, done = recording()
    assert xla.run(10, 10) == AT_ONCE
    assert done == [(0, 10)] and not xla.calls


@pytest.mark.parametrize("threads, helpers", [(1, 0), (2, 1), (64, 2)])
def test_the_caller_finishes_alone_if_no_helper_starts(threads, helpers):
    xla, done = recording(threads=threads)
    assert xla.run(10, 4) == AT_ONCE
    assert done == TASKS and len(xla.helpers) == helpers
    for late_helper in xla.helpers:
        late_helper()
    assert done == TASKS and "Future_SetAvailable" not in xla.calls


def test_a_helper_may_finish_everything_first():
    xla, done = recording(on_schedule=lambda helper: helper())
    assert xla.run(10, 4) == AT_ONCE and done == TASKS


@pytest.mark.parametrize("failing", ["ThreadPool_NumThreads", "ThreadPool_Schedule"])
def test_without_a_pool_the_caller_does_it_all(failing):
    xla, done = recording(failing=[failing])
    assert xla.run(10, 4) == AT_ONCE and done == TASKS
    assert xla.calls[-2:] == [failing, "Error_Destroy"]


class SlowHelper:
    """It takes the first task, and stays in that until it is released."""

    def __init__(self):
        self.done, self.started, self.released = [], threading.Event(), threading.Event()

    def kernel(self, *task):
        if threading.current_thread() is self.thread:
            self.started.set()
            self.released.wait(60)
        self.done.append(task)

    def start(self, helper):
        self.thread = threading.Thread(target=helper)
        self.thread.start()
        self.started.wait(60)


def test_the_last_task_completes_the_future():
    slow = SlowHelper()
    xla = FakeXla(slow.kernel, on_schedule=slow.start)
    assert xla.run(10, 4) == (None, FUTURE)
    assert slow.done == TASKS[1:] and "Future_SetAvailable" not in xla.calls
    slow.released.set()
    slow.thread.join()
    assert sorted(slow.done) == TASKS and xla.calls.count("Future_SetAvailable") == 1


def test_without_a_future_the_caller_waits_for_running_tasks():
    slow = SlowHelper()
    xla = FakeXla(slow.kernel, failing=["Future_Create"], on_schedule=slow.start)
    threading.Timer(0.1, slow.released.set).start()
    assert xla.run(10, 4) == AT_ONCE and sorted(slow.done) == TASKS
    slow.thread.join()
    assert xla.calls.count("Future_Create") == xla.calls.count("Error_Destroy")


def test_a_kernel_that_was_not_built_is_an_error():
    xla = FakeXla(None)
    assert xla.run(10, 4) == (ERROR, None)
    ((code, message),) = xla.messages
    assert code == abi.FAILED_PRECONDITION and "could not build" in message


@pytest.mark.parametrize("fields, scratch_bytes", [(1 << 59, 0), (None, 1 << 62)])
def test_a_lack_of_memory_is_an_error(fields, scratch_bytes):
    xla, done = recording(scratch_bytes=scratch_bytes)
    assert xla.run(10, 4, claimed_fields=fields) == (ERROR, None) and not done
    assert [code for code, _ in xla.messages] == [abi.RESOURCE_EXHAUSTED]


def test_it_tells_its_version():
    metadata = abi.Metadata()
    base = abi.Extension(type=abi.METADATA_EXTENSION)
    extension = abi.Metadata_Extension(base, ctypes.addressof(metadata))
    assert call_handler(abi.CallFrame(extension_start=ctypes.addressof(extension))) is None
    assert (metadata.api_version.major_version, metadata.api_version.minor_version) == abi.VERSION
