"""Runs every thread of a grid. It models neither time nor weak memory ordering."""

import collections
import re

import numpy as np

from tests.emulator.instructions import TYPES, WARP_WIDE, Step
from tests.emulator.memory import GlobalMemory, SharedMemory
from tests.emulator.ptx import Fault, parse

_POISON = 0xDEADBEEFDEADBEEF
_MOST_BRANCHES = 100_000


def run_kernel(kernel, inputs, outputs):
    """Runs `kernel` on flat uint8 buffers, in place. Returns its global memory traffic."""
    machine = Machine(kernel, GlobalMemory(inputs, outputs))
    with np.errstate(all="ignore"):
        machine.run()
    machine.memory.check_complete()
    return machine.memory.traffic


class Machine:
    """Each register is one array, with an entry for every thread of the grid."""

    def __init__(self, kernel, memory):
        self.kernel, self.memory = kernel, memory
        self.code, self.labels = parse(kernel.ptx)
        self.shared = SharedMemory(kernel.blocks, kernel.threads, kernel.shared_bytes)
        count = kernel.blocks * kernel.threads
        self.registers = collections.defaultdict(lambda: np.full(count, _POISON, np.uint64))
        block, thread = np.divmod(np.arange(count, dtype=np.uint64), kernel.threads)
        self.registers.update({"%ctaid.x": block, "%tid.x": thread})
        self.position = np.zeros(count, np.int32)
        self.at_barrier, self.awaits_warp = np.zeros((2, count), bool)

    def get(self, name, as_type, threads):
        if name[0] == "!":
            return ~self.get(name[1:], as_type, threads)
        if name[0] != "%":
            raw = np.full(threads.size, _literal(name) % 2**64, np.uint64)
        elif name in self.registers or re.fullmatch(r"%[a-z]+\d+", name):
            raw = self.registers[name][threads]
        else:
            raise NotImplementedError(f"the emulator lacks the register {name}")
        if as_type == "pred":
            return raw != 0
        dtype = np.dtype(TYPES[as_type])
        return raw.astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, name, value, threads):
        if value.dtype.kind in "fV":
            value = value.view(f"u{value.itemsize}")
        self.registers[name][threads] = value.astype(np.uint64)

    def run(self):
        end = len(self.code)
        for _ in range(_MOST_BRANCHES):
            finished = self.position == end
            if finished.all():
                return
            self._release_barriers(finished)
            ready = ~(finished | self.at_barrier | self.awaits_warp)
            if not ready.any():
                raise Fault("hang: part of a warp never reaches a shuffle or a vote")
            # Running the earliest instruction first lets diverged threads meet again.
            at = int(self.position[ready].min())
            self._run_from(at, np.flatnonzero((self.position == at) & ~self.at_barrier))
        raise Fault("hang: the kernel did not finish")

    def _release_barriers(self, finished):
        waiting = self.at_barrier.reshape(self.kernel.blocks, -1)
        released = waiting.any(1) & (waiting | finished.reshape(waiting.shape)).all(1)
        if released.any():
            waiting[released] = False
            self.shared.synchronise(released)

    def _run_from(self, at, threads):
        """Runs `threads` up to their next branch, barrier or label."""
        joins = set(self.labels.values())
        while threads.size:
            instruction = guard, (name, *_), operands = self.code[at]
            if name in WARP_WIDE:
                threads = self._whole_warps(at, threads)
            active = threads[self.get(guard, "pred", threads)] if guard else threads
            at += 1
            if name in ("bra", "ret", "bar", "barrier"):
                self.position[threads] = at
                if name in ("bra", "ret"):
                    self.position[active] = self.labels[operands[0]] if operands else len(self.code)
                elif operands == ("0",):
                    self.at_barrier[active] = True
                else:
                    raise NotImplementedError(f"the emulator lacks {instruction}")
                return
            if active.size:
                try:
                    Step(self, instruction, active).execute()
                except Fault as fault:
                    raise Fault(f"{self.kernel.name}: {fault}, at {instruction}") from None
            if at in joins:
                self.position[threads] = at
                return

    def _whole_warps(self, at, threads):
        """Parks the threads whose warp has not all arrived."""
        whole = np.bincount(threads // 32)[threads // 32] == 32
        self.position[threads] = at
        self.awaits_warp[threads] = ~whole
        return threads[whole]


def _literal(text):
    if re.search("shmem|smem", text):  # The symbol of dynamic shared memory.
        return 0
    return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
