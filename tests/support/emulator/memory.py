"""Global and shared memory, checked as a sanitizer would and counted as the hardware would."""

import numpy as np

from tests.support.emulator.ptx import Fault

SECTOR = 32
_BANKS = 32
_BUFFER_SHIFT = 40
# Who has accessed a byte of shared memory: a thread's number, one of these, `_whole_warp` or
# `_several_lanes`.
_NOBODY, _MANY = -1, -2
_MOST_WARPS = 32  # in a block


def buffer_address(index):
    return (index + 1) << _BUFFER_SHIFT


def is_state(buffer, inputs, outputs):
    among = lambda buffers: any(x.ctypes.data == buffer.ctypes.data for x in buffers)
    return among(inputs) and among(outputs)


def _whole_warp(threads):
    """After a warp's barrier, its earlier accesses are open to its own lanes only."""
    return _MANY - 1 - threads // 32


def _several_lanes(threads):
    """Accesses by several lanes of a warp are closed to all, until that warp's barrier."""
    return _whole_warp(threads) - _MOST_WARPS


def _warp_of(who):
    """The one warp that made the accesses, or else -1."""
    return np.select([who >= 0, who < _MANY], [who // 32, (_MANY - 1 - who) % _MOST_WARPS], -1)


def _cells(offsets, width, limit):
    """The bytes that each thread touches, one row per thread."""
    if (offsets % width).any():
        raise Fault("misaligned access")
    if offsets.min() < 0 or offsets.max() + width > limit:
        raise Fault("access out of bounds")
    return offsets[:, None] + np.arange(width)


class GlobalMemory:
    """Inputs are read-only. Each byte of an output must be written exactly once, and not read.

    A buffer that is both is state that blocks share, and takes only relaxed 64-bit accesses. A
    block sees the stores to one cell in order, but each of them late and apart from other cells'.
    """

    def __init__(self, inputs, outputs, traffic, scheduler, threads_per_block):
        self.buffers, self.traffic = [*inputs, *outputs], traffic
        self.scheduler, self.threads_per_block = scheduler, threads_per_block
        self.state = {k for k, x in enumerate(self.buffers) if is_state(x, inputs, outputs)}
        self.written = {
            k: np.zeros(x.size, bool)
            for k, x in enumerate(outputs, len(inputs))
            if k not in self.state
        }
        traffic["state_bytes"] += sum(x.size for k, x in enumerate(inputs) if k in self.state)
        self.history = {}  # by cell: each value, and the round from which each block sees it

    def load_relaxed(self, addresses, threads):
        cells, places = self._locate_state("load", addresses, threads)
        values = cells[places]
        for k, (place, thread) in enumerate(zip(places.tolist(), threads.tolist(), strict=True)):
            for value, rounds in self.history.get(place, ()):
                if (
                    rounds is None
                    or rounds[thread // self.threads_per_block] <= self.scheduler.round
                ):
                    values[k] = value
        return values

    def store_relaxed(self, addresses, values, threads):
        cells, places = self._locate_state("store", addresses, threads)
        for place, value in zip(places.tolist(), values, strict=True):
            history = self.history.setdefault(place, [(cells[place], None)])
            history.append((value, self.scheduler.visible_from()))
            cells[place] = value

    def fetch_and_add(self, addresses, values, threads):
        cells, places = self._locate_state("store", addresses, threads)
        found = np.empty_like(values)
        for k in self.scheduler.order(len(places)):
            found[k] = cells[places[k]]
            cells[places[k]] += values[k]
        return found

    def _locate_state(self, kind, addresses, threads):
        k, cells = self._locate(kind, addresses, 8, threads, relaxed=True)
        return self.buffers[k].view(np.uint64), cells[:, 0] // 8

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

    def check_bounds(self, addresses):
        """For a prefetch, which moves no byte that a load doesn't move anyway."""
        k = int(addresses[0] >> _BUFFER_SHIFT) - 1
        _cells(addresses - buffer_address(k), 1, self.buffers[k].size)

    def check_complete(self):
        for k, written in self.written.items():
            if not written.all():
                raise Fault(f"byte {written.argmin()} of buffer {k} is never written")

    def _locate(self, kind, addresses, width, threads, relaxed=False):
        k = int(addresses[0] >> _BUFFER_SHIFT) - 1
        if relaxed != (k in self.state):
            raise Fault(
                "race: state that blocks share takes relaxed accesses, and nothing else does"
            )
        limit = self.buffers[k].size if 0 <= k < len(self.buffers) else 0
        offsets = addresses - buffer_address(k)
        cells = _cells(offsets, width, limit)
        # Each warp's request moves whole sectors; no cache is assumed.
        sectors = np.unique(threads // 32 << 36 | offsets // SECTOR).size
        self.traffic.update({f"{kind}_bytes": cells.size, "sector_bytes": SECTOR * sectors})
        return k, cells


class SharedMemory:
    """Between two barriers, a byte that one thread writes is closed to all others."""

    def __init__(self, blocks, threads_per_block, size, profile):
        self.threads_per_block, self.size, self.profile = threads_per_block, size, profile
        self.data = np.zeros(blocks * size, np.uint8)
        self.initialised = np.zeros(blocks * size, bool)
        self.logs = np.full((3, blocks * size), _NOBODY, np.int16)
        self.reader, self.writer, self.adder = self.logs

    def load(self, addresses, width, threads):
        cells = self._claim(addresses, width, threads, self.reader, [self.writer, self.adder])
        if not self.initialised[cells].all():
            raise Fault("race or bad index: shared memory is read before it is written")
        return self.data[cells]

    def store(self, addresses, data, threads):
        cells = self._claim(addresses, data.shape[1], threads, self.writer, self.logs)
        if (self.writer[cells] < 0).any():
            raise Fault("race: threads store to one shared address")
        self.initialised[cells] = True
        self.data[cells] = data

    def add_atomically(self, addresses, values, threads):
        """Atomic additions may meet each other, but no other thread's load or store."""
        cells = self._claim(addresses, 4, threads, self.adder, [self.writer, self.reader])
        if not self.initialised[cells].all():
            raise Fault("race or bad index: shared memory is added to before it is written")
        np.add.at(self.data.view(np.uint32), cells[:, 0] // 4, values)

    def synchronise(self, blocks):
        for log in self.logs:
            log.reshape(len(blocks), self.size)[blocks] = _NOBODY

    def synchronise_warps(self, threads):
        blocks, warps = np.divmod(threads[::32] // 32, self.threads_per_block // 32)
        for block in np.unique(blocks):
            for log in self.logs:
                own = log[block * self.size :][: self.size]
                (used,) = np.nonzero(own != _NOBODY)
                by = _warp_of(own[used])
                passed = np.isin(by, warps[blocks == block])
                own[used[passed]] = _whole_warp(32 * by[passed])

    def _count_conflicts(self, cells, threads):
        """A warp's request takes a pass for each distinct word in its busiest bank.

        Wide accesses are served in several requests, of 128 bytes each.
        """
        lanes = min(32, 4 * _BANKS // cells.shape[1])
        warps = np.unique(threads // lanes, return_inverse=True)[1]
        words = np.unique(warps[:, None] << 32 | cells % self.size // 4)
        per_bank = np.bincount(
            (words >> 32) * _BANKS + words % _BANKS, minlength=(warps.max() + 1) * _BANKS
        )
        passes = per_bank.reshape(-1, _BANKS).max(1)
        self.profile.update(shared_requests=len(passes), bank_conflicts=int((passes - 1).sum()))

    def _claim(self, addresses, width, threads, log, conflicts):
        block, me = np.divmod(threads[:, None], self.threads_per_block)
        cells = _cells(addresses, width, self.size) + block * self.size
        if self.profile is not None:
            self._count_conflicts(cells, threads)
        is_open = lambda by: (by == _NOBODY) | (by == me) | (by == _whole_warp(me))
        for other in conflicts:
            if not is_open(other[cells]).all():
                raise Fault("race: no barrier since another thread's access to shared memory")
        earlier, me = log[cells], np.broadcast_to(me, cells.shape)
        log[cells] = me
        # Of the threads in this one access, the last has left its number.
        for rival in (earlier, log[cells]):
            meets = ~is_open(rival)
            cell, lane = cells[meets], me[meets]
            is_one_warp = (_warp_of(rival[meets]) == lane // 32) & (log[cell] != _MANY)
            log[cell[is_one_warp]] = _several_lanes(lane[is_one_warp])
            log[cell[~is_one_warp]] = _MANY
        return cells
