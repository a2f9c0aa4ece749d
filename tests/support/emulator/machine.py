"""Runs every thread of a grid. It doesn't model time."""

import collections
import re

import numpy as np

from tests.support.emulator.instructions import TYPES, WARP_WIDE, Step
from tests.support.emulator.memory import GlobalMemory, SharedMemory
from tests.support.emulator.ptx import Fault, is_relaxed, leads_to_relaxed, parse
from tests.support.emulator.schedule import Schedule, Scheduler

_POISON = 0xDEADBEEFDEADBEEF
_MOST_BRANCHES = 200_000


def run_kernel(kernel, inputs, outputs, schedule=None, profile=False, only_blocks=None):
    """Runs `kernel` on flat uint8 buffers, in place, and returns its counts.

    Those are of global memory traffic, and with `profile` also of instructions and bank conflicts.
    """
    blocks = np.arange(kernel.blocks) if only_blocks is None else np.array(only_blocks)
    scheduler, counts = Scheduler(schedule or Schedule(), len(blocks)), collections.Counter()
    memory = GlobalMemory(inputs, outputs, counts, scheduler, kernel.threads)
    with np.errstate(all="ignore"):
        Machine(kernel, blocks, memory, scheduler, counts if profile else None).run()
    if only_blocks is None:
        memory.check_complete()
    return counts


class Machine:
    """Each register is one array, with an entry for every thread of the grid."""

    def __init__(self, kernel, blocks, memory, scheduler, profile):
        self.kernel, self.memory, self.scheduler, self.profile = kernel, memory, scheduler, profile
        self.code, self.labels = parse(kernel.ptx)
        self.shared = SharedMemory(len(blocks), kernel.threads, kernel.shared_bytes, profile)
        count = len(blocks) * kernel.threads
        self.registers = collections.defaultdict(lambda: np.full(count, _POISON, np.uint64))
        self.registers["%ctaid.x"] = self._spread(blocks.astype(np.uint64))
        self.registers["%ctaid.z"] = np.zeros(count, np.uint64)
        self.registers["%tid.x"] = np.arange(count, dtype=np.uint64) % kernel.threads
        self.position = np.zeros(count, np.int32)
        self.at_barrier, self.awaits_warp, self.awaits_turn = np.zeros((3, count), bool)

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
        end, leads_on = len(self.code), leads_to_relaxed(self.kernel.ptx)
        for _ in range(_MOST_BRANCHES):
            finished = self.position == end
            if finished.all():
                return
            self._release_barriers(finished)
            ready = ~(finished | self.at_barrier | self.awaits_warp | self.awaits_turn)
            # Work that no other block can notice is put off to the end, and then done at once.
            if (noticed := leads_on[self.position]).any():
                self.scheduler.start_blocks(self._any(noticed))
                needed = noticed | self._spread(self._any(noticed & self.at_barrier))
                ready &= needed & self._spread(self.scheduler.started)
            if ready.any():
                # Running the earliest instruction first lets diverged threads meet again.
                at = int(self.position[ready].min())
                here = (self.position == at) & (ready | self.awaits_warp)
                self._run_from(at, np.flatnonzero(here))
            elif self.awaits_turn.any():
                self._take_turns()
            else:
                raise Fault("hang: part of a warp never reaches a shuffle or a vote")
        raise Fault("hang: the kernel did not finish")

    def _any(self, of_threads):
        return of_threads.reshape(-1, self.kernel.threads).any(1)

    def _spread(self, of_blocks):
        return of_blocks.repeat(self.kernel.threads)

    def _take_turns(self):
        chosen = self.awaits_turn & self._spread(self.scheduler.next_round())
        groups = [
            np.flatnonzero(chosen & (self.position == at)) for at in set(self.position[chosen])
        ]
        for k in self.scheduler.order(len(groups)):
            self.awaits_turn[groups[k]] = False
            self._run_from(int(self.position[groups[k][0]]), groups[k], has_turn=True)

    def _release_barriers(self, finished):
        waiting = self.at_barrier.reshape(-1, self.kernel.threads)
        released = waiting.any(1) & (waiting | finished.reshape(waiting.shape)).all(1)
        if released.any():
            self._check_warps_agree(self.at_barrier & self._spread(released))
            waiting[released] = False
            self.shared.synchronise(released)

    def _check_warps_agree(self, waiting):
        """A bar.sync is aligned: all of a warp's lanes that still run must be at the same one."""
        positions = np.ma.array(self.position, mask=~waiting).reshape(-1, 32)
        if (positions.min(1) != positions.max(1)).any():
            raise Fault(f"{self.kernel.name}: a warp is split across two barriers")

    def _run_from(self, at, threads, has_turn=False):
        """Runs `threads` up to their next branch, barrier, label or relaxed access."""
        joins = set(self.labels.values())
        while threads.size:
            instruction = guard, (name, *modifiers), operands = self.code[at]
            is_warp_barrier = name == "bar" and "warp" in modifiers
            if is_relaxed(instruction) and not has_turn:
                self.position[threads], self.awaits_turn[threads] = at, True
                return
            has_turn = False
            if name in WARP_WIDE or is_warp_barrier:
                threads = self._whole_warps(at, threads)
            if self.profile is not None:
                self.profile["warp_instructions"] += np.unique(threads // 32).size
                self.profile["shuffles"] += threads.size * (name == "shfl")
            active = threads[self.get(guard, "pred", threads)] if guard else threads
            at += 1
            if name in ("bra", "ret", "bar", "barrier") and not is_warp_barrier:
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
