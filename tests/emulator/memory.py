"""Global and shared memory, checked as a sanitizer would and counted as the hardware would."""

import collections

import numpy as np

from tests.emulator.ptx import Fault

SECTOR = 32
_BUFFER_SHIFT = 40
_NOBODY, _MANY = -1, -2


def buffer_address(index):
    return (index + 1) << _BUFFER_SHIFT


def _cells(offsets, width, limit):
    """The bytes that each thread touches, one row per thread."""
    if (offsets % width).any():
        raise Fault("misaligned access")
    if offsets.min() < 0 or offsets.max() + width > limit:
        raise Fault("access out of bounds")
    return offsets[:, None] + np.arange(width)


class GlobalMemory:
    """Inputs are read-only. Each byte of an output must be written exactly once, and not read."""

    def __init__(self, inputs, outputs):
        self.buffers = [*inputs, *outputs]
        self.written = {k: np.zeros(x.size, bool) for k, x in enumerate(outputs, len(inputs))}
        self.traffic = collections.Counter()

    def load(self, addresses, width, threads):
        k, cells = self._locate("load", addresses, width, threads)
        if k in self.written:
            raise Fault("load from an output")
        return self.buffers[k][cells]

    def store(self, addresses, data, threads):
        k, cells = self._locate("store", addresses, data.shape[1], threads)
        if k not in self.written:
            raise Fault("store to an input")
        if self.written[k][cells].any() or np.unique(addresses).size < addresses.size:
            raise Fault("race: an output is written twice")
        self.written[k][cells] = True
        self.buffers[k][cells] = data

    def check_complete(self):
        for k, written in self.written.items():
            if not written.all():
                raise Fault(f"byte {written.argmin()} of buffer {k} is never written")

    def _locate(self, kind, addresses, width, threads):
        k = int(addresses[0] >> _BUFFER_SHIFT) - 1
        limit = self.buffers[k].size if 0 <= k < len(self.buffers) else 0
        offsets = addresses - buffer_address(k)
        cells = _cells(offsets, width, limit)
        # Each warp's request moves whole sectors; no cache is assumed.
        sectors = np.unique(threads // 32 << 36 | offsets // SECTOR).size
        self.traffic.update({f"{kind}_bytes": cells.size, "sector_bytes": SECTOR * sectors})
        return k, cells


class SharedMemory:
    """Between two barriers, a byte that one thread writes is closed to all others."""

    def __init__(self, blocks, threads_per_block, size):
        self.threads_per_block, self.size = threads_per_block, size
        self.data = np.zeros(blocks * size, np.uint8)
        self.initialised = np.zeros(blocks * size, bool)
        self.reader, self.writer = np.full((2, blocks * size), _NOBODY, np.int16)

    def load(self, addresses, width, threads):
        cells = self._claim(addresses, width, threads, self.reader, [self.writer])
        if not self.initialised[cells].all():
            raise Fault("race or bad index: shared memory is read before it is written")
        return self.data[cells]

    def store(self, addresses, data, threads):
        conflicts = [self.writer, self.reader]
        cells = self._claim(addresses, data.shape[1], threads, self.writer, conflicts)
        if (self.writer[cells] == _MANY).any():
            raise Fault("race: threads store to one shared address")
        self.initialised[cells] = True
        self.data[cells] = data

    def synchronise(self, blocks):
        for log in self.reader, self.writer:
            log.reshape(len(blocks), self.size)[blocks] = _NOBODY

    def _claim(self, addresses, width, threads, log, conflicts):
        block, me = np.divmod(threads[:, None], self.threads_per_block)
        cells = _cells(addresses, width, self.size) + block * self.size
        for other in conflicts:
            if ((other[cells] != _NOBODY) & (other[cells] != me)).any():
                raise Fault("race: no barrier since another thread's access to shared memory")
        log[cells] = np.where((log[cells] == _NOBODY) | (log[cells] == me), me, _MANY)
        log[cells[log[cells] != me]] = _MANY  # Several threads in this one access.
        return cells
