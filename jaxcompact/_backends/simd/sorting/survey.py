"""The kernel that looks for a shortcut to a sort.

Keys may be in order already. Or they may be *countable*: in a small range, or of a few distinct
values, so that each has a small integer, its *digit*, by which a counting sort can place it. On any
other keys the survey stops within the first block.
"""

import dataclasses
import enum

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task, processor
from jaxcompact._backends.simd.lang import Buffer, Int, Variable, Vector, VectorVariable
from jaxcompact._backends.simd.sorting.packed_keys import KeyPacker, SortType

# Keys in a wide range are still countable if they have at most this many distinct values. Every key
# is compared with each value twice: to list the values, and then to find its digit.
MOST_VALUES = 32
# Each distinct value is compared with this many keys at once, to pay for loading the value.
COMPARED_KEYS = 64
_BLOCK_KEYS = 1024  # The survey decides whether to go on after each block of this many keys.


class Verdict(enum.IntEnum):
    SORTED = 0
    COUNTABLE = 1
    NEITHER = 2


class DigitRule(lang.Record):
    """Every digit is less than `count`. The keys' distinct values may follow, in ascending order.

    If they do, a key's digit is its rank among those. Otherwise it is `(key - least) >> shift`.
    """

    count: Int
    has_values: Int
    least: Int
    shift: Int  # the low bits in which all keys agree, as floats that hold small integers do


def digits_of(ordered: Vector, memory: Buffer) -> Vector:
    """`memory` holds the `DigitRule`."""
    reader = lang.RecordReader(memory)
    rule, values = reader.read(DigitRule), reader.skip(MOST_VALUES)
    found = VectorVariable((ordered - rule.least).bits("uint") >> rule.shift)
    with lang.if_(rule.has_values != 0):
        found.set(0)
        with lang.for_(1, rule.count) as k:
            found += (ordered >= values[k]).astype(found.dtype)
    return found.astype(np.uint16)


class SurveyRecord(lang.Record):
    """The kernel reads it after the `SortRecord`."""

    most_digits: Int  # how many different digits a counting sort has room for
    verdict: Buffer  # one int32
    rule: Buffer  # room for the `DigitRule`, which holds if the keys are countable


@dataclasses.dataclass(frozen=True)
class SortSurveyKernel(Kernel):
    """The only work item is all of the rows. Each must have more than `COMPARED_KEYS` keys."""

    kind: SortType

    def emit(self, task: Task) -> None:
        packer, own = KeyPacker(self.kind, task), task.read(SurveyRecord)
        verdict = Variable(_check_order_and_range(packer, own))
        with lang.if_(verdict == Verdict.NEITHER):
            count = _list_values(packer, own.rule.view(np.int64)[DigitRule.size() :])
            DigitRule(count=count, has_values=1).write(own.rule)
            verdict.set(lang.select(count > 0, Verdict.COUNTABLE, Verdict.NEITHER))
        own.verdict.view(np.int32)[0] = verdict


def _check_order_and_range(packer: KeyPacker, own: SurveyRecord) -> Int:
    """Returns a `Verdict`, and writes the `DigitRule` of the keys' range."""
    length, lanes = packer.record.length, processor().register_bytes // packer.keys.dtype.itemsize
    load = lambda index: packer.ordered(packer.keys.load(index, lanes))
    first = load(0).broadcast(lanes)
    least, most, differing = (VectorVariable(x) for x in (first, first, first ^ first))
    falls, verdict = VectorVariable(Vector.full(False, bool, lanes)), Variable(Verdict.SORTED)
    with lang.for_(0, packer.record.rows * length, length) as row_start:
        last = row_start + length - lanes - 1  # The last vector overlaps the one before it.
        with lang.for_(row_start, last + lanes, _BLOCK_KEYS) as block:
            with lang.for_(block, lang.minimum(block + _BLOCK_KEYS, last + lanes), lanes) as wanted:
                before, after = (load(lang.minimum(wanted, last) + k) for k in (0, 1))
                falls |= after < before
                least.set(least.minimum(before.minimum(after)))
                most.set(most.maximum(before.maximum(after)))
                differing |= (before ^ first) | (after ^ first)
            rule = _rule_for_range(least, most, differing, own.most_digits)
            rule.write(own.rule)
            if_unsorted = lang.select(rule.count > 0, Verdict.COUNTABLE, Verdict.NEITHER)
            verdict.set(lang.select(falls.any(), if_unsorted, Verdict.SORTED))
            with lang.if_(verdict == Verdict.NEITHER):
                lang.break_()
        with lang.if_(verdict == Verdict.NEITHER):
            lang.break_()
    return verdict.now()


def _rule_for_range(least: Vector, most: Vector, differing: Vector, most_digits: Int) -> DigitRule:
    """The rule's count is 0 if the range needs more than `most_digits` digits."""
    least, most = least.reduce(Vector.minimum), most.reduce(Vector.maximum)
    low_bits_alike = lang.lowest_bit(differing.reduce(lambda a, b: a | b).item())
    shift = lang.minimum(low_bits_alike, 8 * least.dtype.itemsize - 1)
    last = ((most - least).bits("uint") >> shift).item()
    fits = (last >= 0) & (last < most_digits)
    return DigitRule(count=lang.select(fits, last + 1, 0), least=least.item(), shift=shift)


def _list_values(packer: KeyPacker, values: Buffer) -> Int:
    """Lists the distinct ordered keys in order. Returns their number, or 0 if they are too many."""
    size, lanes = packer.record.rows * packer.record.length, COMPARED_KEYS
    position, count = Variable(0), Variable(0)
    with lang.while_(lambda: position < size):
        first = lang.minimum(position, size - lanes)
        keys = packer.ordered(packer.keys.load(first, lanes))
        is_new = VectorVariable(Vector.full(True, bool, lanes))
        with lang.for_(0, count) as k:
            is_new &= keys != values[k]
        with lang.if_(~is_new.any()):
            position += lanes
        with lang.else_():
            with lang.if_(count == MOST_VALUES):
                count.set(0)
                lang.break_()
            new = packer.keys.load(first + lang.lowest_bit(is_new.bitmask()), lanes=1)
            carried = Variable(packer.ordered(new).item())
            with lang.for_(0, count) as k:  # Insert the new value, and shift greater ones up.
                listed = values[k]
                values[k] = lang.minimum(listed, carried)
                carried.set(lang.maximum(listed, carried))
            values[count] = carried
            count += 1
    return count.now()
