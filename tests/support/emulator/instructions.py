"""What each PTX instruction does, for many threads at once. An unknown one raises."""

import functools
import operator
import re

import numpy as np

from tests.support.emulator import floats
from tests.support.emulator.memory import buffer_address
from tests.support.emulator.ptx import Fault

U64 = np.uint64
TYPES = {"pred": np.bool_, **floats.TYPES} | {
    f"{kind}{bits}": np.dtype(f"{'i' if kind == 's' else 'u'}{bits // 8}").type
    for kind in "bus"
    for bits in (8, 16, 32, 64)
}
WARP_WIDE = {"shfl", "vote", "elect"}
_UNSUPPORTED_MODIFIERS = {"sat", "ftz", "cc", "rz", "rm", "rp", "shiftamt", "relu"}
_HANDLERS = {}


class Step:
    """One instruction on the given threads."""

    def __init__(self, machine, instruction, threads):
        self.machine, self.threads = machine, threads
        _, self.opcode, self.operands = instruction
        self.type = self.opcode[-1]

    def execute(self):
        name = self.opcode[0]
        if floats.TYPES.keys() & self.opcode and name not in ("mov", "selp"):
            handler = floats.HANDLERS.get(name)
        else:
            handler = None if _UNSUPPORTED_MODIFIERS & set(self.opcode) else _HANDLERS.get(name)
        if handler is None:
            self.unsupported()
        if (result := handler(self)) is not None:
            self.put(self.operands[0], result)

    def unsupported(self):
        raise NotImplementedError(f"the emulator lacks {'.'.join(self.opcode)}")

    @property
    def bits(self):
        return 8 * np.dtype(TYPES[self.type]).itemsize

    def get(self, name, as_type=None):
        return self.machine.get(name, as_type or self.type, self.threads)

    def source(self, k, as_type=None):
        return self.get(self.operands[k], as_type)

    def group(self, k):
        return re.findall(r"[^{},\s]+", self.operands[k])

    def put(self, name, value):
        self.machine.put(name, value, self.threads)

    def with_predicate(self, result):
        """Finishes a comparison, which may have a predicate as its last operand."""
        if "|" in self.operands[0]:
            self.unsupported()
        if len(self.operands) == 4:
            return _PLAIN[self.opcode[2]](result, self.source(3, "pred"))
        return result

    def address(self, k):
        """The memory and the addresses that operand k names."""
        base, _, offset = self.operands[k].strip("[] ").replace(" ", "").partition("+")
        shared = "shared" in self.opcode
        if not shared and "global" not in self.opcode:
            self.unsupported()
        addresses = self.get(base, "s32" if shared else "s64").astype(np.int64) + int(offset or 0)
        return self.machine.shared if shared else self.machine.memory, addresses


def _handles(*names):
    def register(handler):
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "popc": np.bitwise_count,
}


@_handles(*_PLAIN)
def _plain(step):
    return _PLAIN[step.opcode[0]](*(step.source(k) for k in range(1, len(step.operands))))


@_handles("fence")
def _ordering(step):
    """No kernel may rely on a fence, so it orders nothing here."""


@_handles("nanosleep")
def _sleep(step):
    """Time is not modelled."""


@_handles("bar")
def _warp_barrier(step):
    _check_members(step, 0)
    step.machine.shared.synchronise_warps(step.threads)


@_handles("mov")
def _move(step):
    if step.operands[0].startswith("{"):
        parts = step.group(0)
        whole = step.source(1)
        for k, name in enumerate(parts):
            step.put(name, whole >> k * (step.bits // len(parts)))
        return None
    if step.operands[1].startswith("{"):
        parts = step.group(1)
        width = step.bits // len(parts)
        words = (step.get(x, f"u{width}").astype(U64) << k * width for k, x in enumerate(parts))
        return functools.reduce(operator.or_, words)
    return step.source(1)


@_handles("cvta")
def _convert_address(step):
    return step.source(1) if "global" in step.opcode else step.unsupported()


@_handles("cvt")
def _convert(step):
    return step.source(1).astype(TYPES[step.opcode[-2]])


@_handles("mul", "mad")
def _multiply(step):
    half = step.opcode[1]
    double = f"{step.type[0]}{2 * step.bits}"
    if half == "lo":
        result_type, product = step.type, step.source(1) * step.source(2)
    elif half in ("wide", "hi") and double in TYPES:
        result_type, product = double, step.source(1).astype(TYPES[double]) * step.source(2)
        if half == "hi":
            result_type, product = step.type, (product >> step.bits).astype(TYPES[step.type])
    elif half == "hi":
        exact = step.source(1).astype(object) * step.source(2).astype(object) >> step.bits
        result_type, product = step.type, exact.astype(TYPES[step.type])
    else:
        step.unsupported()
    return product + step.source(3, result_type) if step.opcode[0] == "mad" else product


@_handles("div")
def _divide(step):
    a, b = step.source(1), step.source(2)
    return (a - np.fmod(a, b)) // b


@_handles("shl", "shr")
def _shift(step):
    # NumPy saturates oversized shifts, as PTX does.
    distance = np.minimum(step.source(2, "u32"), 64).astype(TYPES[step.type])
    return step.source(1) << distance if step.opcode[0] == "shl" else step.source(1) >> distance


@_handles("shf")
def _funnel_shift(step):
    distance = step.source(3).astype(U64)
    distance = np.minimum(distance, 32) if "clamp" in step.opcode else distance & 31
    both = step.source(2).astype(U64) << 32 | step.source(1)
    return (both << distance >> 32 if step.opcode[1] == "l" else both >> distance).astype(np.uint32)


@_handles("bfind")
def _find_highest_bit(step):
    return np.frexp(step.source(1))[1] - 1 if step.type == "u32" else step.unsupported()


@_handles("bfe")
def _extract_bits(step):
    start, width = step.source(2, "u8").astype(U64), step.source(3, "u8").astype(U64)
    if (start + width > step.bits).any() or not width.all():
        step.unsupported()
    at_top = step.source(1).astype(U64) << 64 - start - width
    return at_top.view(f"{'i' if step.type[0] == 's' else 'u'}8") >> (64 - width).astype(np.uint8)


@_handles("prmt")
def _permute_bytes(step):
    if len(step.opcode) > 2:
        step.unsupported()
    both, result = step.source(2).astype(U64) << 32 | step.source(1), 0
    for k in range(4):
        selector = step.source(3) >> 4 * k
        byte = both >> 8 * (selector & 7) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * k
    return result


@_handles("setp")
def _compare(step):
    return step.with_predicate(getattr(operator, step.opcode[1])(step.source(1), step.source(2)))


@_handles("selp")
def _select(step):
    return np.where(step.source(3, "pred"), step.source(1), step.source(2))


@_handles("ld")
def _load(step):
    if "param" in step.opcode:
        parameter = int(re.search(r"(\d+)\]", step.operands[1])[1])
        return np.full(step.threads.size, buffer_address(step.machine.kernel.buffers[parameter]))
    names = step.group(0)
    memory, addresses = step.address(1)
    if _is_relaxed(step):
        return memory.load_relaxed(addresses, step.threads)
    data = memory.load(addresses, len(names) * step.bits // 8, step.threads)
    for name, column in zip(names, data.view(TYPES[step.type]).T, strict=True):
        step.put(name, column)
    return None


@_handles("prefetch")
def _prefetch(step):
    memory, addresses = step.address(0)
    memory.check_bounds(addresses)


@_handles("red")
def _add_atomically(step):
    if step.opcode[1:] != ("shared", "add", "u32"):
        step.unsupported()
    memory, addresses = step.address(0)
    memory.add_atomically(addresses, step.source(1), step.threads)


@_handles("st")
def _store(step):
    memory, addresses = step.address(0)
    if _is_relaxed(step):
        return memory.store_relaxed(addresses, step.source(1), step.threads)
    data = np.stack([step.get(name) for name in step.group(1)], axis=1)
    memory.store(addresses, data.view(np.uint8), step.threads)
    return None


@_handles("atom")
def _atomic(step):
    if not _is_relaxed(step) or "add" not in step.opcode:
        step.unsupported()
    memory, addresses = step.address(1)
    return memory.fetch_and_add(addresses, step.source(2), step.threads)


def _is_relaxed(step):
    """Other blocks may rely on an access only if its scope is the whole GPU."""
    if "relaxed" in step.opcode and (step.opcode[2:4] != ("gpu", "global") or step.bits != 64):
        step.unsupported()
    return "relaxed" in step.opcode


@_handles("elect")
def _elect(step):
    _check_members(step, 1)
    step.put(step.operands[0].split("|")[1], step.threads % 32 == 0)


@_handles("shfl")
def _shuffle(step):
    mode, lane, operand = step.opcode[2], step.threads % 32, step.source(2, "s32") & 31
    one_segment = step.source(3) == (0 if mode == "up" else 31)
    if mode not in ("up", "idx") or not one_segment.all():
        step.unsupported()
    _check_members(step, 4)
    peer = operand if mode == "idx" else np.where(lane >= operand, lane - operand, lane)
    return step.machine.get(step.operands[1], step.type, step.threads - lane + peer)


@_handles("vote")
def _ballot(step):
    if "ballot" not in step.opcode:
        step.unsupported()
    _check_members(step, 2)
    return (step.source(1, "pred").reshape(-1, 32) @ (1 << np.arange(32))).repeat(32)


def _check_members(step, k):
    """Operand k is a member mask. It must name each lane that executes the instruction."""
    members = step.source(k, "u32")
    if not (members >> (step.threads % 32).astype(np.uint32) & 1).all():
        raise Fault("a lane is missing from its own member mask")
    whole_warps = (np.bincount(step.threads // 32) % 32 == 0).all()
    if (members != 0xFFFFFFFF).any():
        step.unsupported()
    if not whole_warps:
        raise Fault("hang: a guard keeps out lanes that the member mask names")
