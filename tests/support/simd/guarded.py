"""Runs the kernels on buffers that touch inaccessible pages, so that a stray access crashes."""

import contextlib
import ctypes
import mmap
from types import SimpleNamespace
from unittest import mock

import numpy as np

from jaxcompact._backends.simd import launch
from jaxcompact._backends.simd.descriptions import read_description
from jaxcompact._backends.simd.loading import library_with
from jaxcompact._backends.simd.protocol import KernelHeader, LaunchHeader

_KERNEL = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)
_GUARD_BYTES = 16 * mmap.PAGESIZE
_NO_ACCESS = 0
_UNWRITTEN = 0xA5


def _protect(address, size, access):
    """Windows has no mprotect, so a test that comes here must be marked `posix`."""
    mprotect = ctypes.CDLL(None).mprotect
    assert mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access) == 0


def guarded(x, side, writable):
    """A copy of `x`, whose "start" or "end" touches a page that can't be read or written."""
    x = np.ascontiguousarray(x).reshape(np.shape(x))
    room = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD_BYTES), np.uint8)
    start = _GUARD_BYTES + (0 if side == "start" else room - x.nbytes)
    copy = pages[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    _protect(pages.ctypes.data, pages.size, _NO_ACCESS)
    _protect(pages.ctypes.data + _GUARD_BYTES, room, access)
    return copy


@contextlib.contextmanager
def running_guarded(cpu, side):
    """Makes each launch run at once, on NumPy arrays. It gives the set of kernels that have run."""
    ran = set()

    def bind(*operands, target, result_types, aliases, kernels, records):
        junk = (np.full(t.size * t.dtype.itemsize, _UNWRITTEN, np.uint8) for t in result_types)
        results = [
            guarded(x.view(t.dtype).reshape(t.shape), side, writable=True)
            for x, t in zip(junk, result_types, strict=True)
        ]
        inputs = [guarded(x, side, writable=False) for x in operands]
        for operand, result in aliases:
            results[result][...] = inputs[operand]
        _run_tasks(library_with([], cpu), np.int64(records), inputs, results, side)
        ran.update(map(read_description, kernels.decode().splitlines()))
        return [x.copy() for x in results]

    with mock.patch.object(launch, "_primitive_named", lambda _: SimpleNamespace(bind=bind)):
        yield ran


def _run_tasks(library, records, operands, results, side):
    """Last task first, so that one which writes beyond its own work items spoils the result."""
    table = np.int64([x.ctypes.data for x in [*reversed(results), *operands]])
    (items, per_task, kernels, is_conditional), rest = np.split(records, [LaunchHeader.size()])
    for _ in range(0 if is_conditional and not operands[-1] else kernels):
        (kernel, fields), rest = np.split(rest, [KernelHeader.size()])
        record, rest = np.split(rest, [fields])
        entry = library.entries[kernel]
        junk = np.full(entry.scratch_bytes, _UNWRITTEN, np.uint8)
        run, scratch = _KERNEL(entry.address), guarded(junk, side, writable=True)
        for start in reversed(range(0, items, per_task)):
            stop = min(start + per_task, items)
            run(
                record.ctypes.data,
                table[len(results) :].ctypes.data,
                start,
                stop,
                scratch.ctypes.data,
            )
