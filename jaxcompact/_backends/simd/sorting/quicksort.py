"""A quicksort of packed keys in place, which partitions a vector at a time.

A sorting network finishes the short ranges in registers. Neither of the two branches on the data.

Random pivots are fast, but keys can be made to defeat any fixed generator. So the range that is
left after a lopsided partition is split in the middle of its values. That halves their span, which
can happen only once for each bit of a key. A key is thus partitioned O(log n + bits) times.
"""

import dataclasses

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Routine, processor
from jaxcompact._backends.simd.lang import (
    Buffer,
    Condition,
    Int,
    IntLike,
    Variable,
    Vector,
    VectorVariable,
)
from jaxcompact._backends.simd.sorting.network import by_network, in_order
from jaxcompact._backends.simd.sorting.packed_keys import Packed, PackedArray, PackedType, is_less

# The depth of the stack of unsorted ranges. The shorter side of a partition is sorted first, so
# each push at least halves the current range.
_DEEPEST = 64
_LOPSIDED = 8  # A partition is lopsided if it takes less than one key in this many off a range.
# Knuth's linear congruential generator, which picks the places that pivots are drawn from.
MULTIPLIER, INCREMENT = 6364136223846793005, 1442695040888963407


def sort(keys: PackedArray, count: Int, first: IntLike, last: IntLike) -> None:
    """Fills `keys[first:last]` as a full sort would, with lesser keys before and greater after."""
    Quicksort(keys.kind).call(keys.memory, keys.limb_stride, count, first, last)


def partition(keys: PackedArray, count: Int, pivot: PackedArray) -> Int:
    """Moves the keys that are less than the pivot to the front, and returns their number."""
    arguments = keys.memory, keys.limb_stride, count, pivot.memory, pivot.limb_stride
    return Partition(keys.kind).call(*arguments)


def are_sorted(keys: PackedArray, count: Int) -> Condition:
    """On unsorted keys it stops at once."""
    is_sorted, (dtype, _), lanes = Variable(1), keys.kind, keys.kind.lanes
    with lang.for_(1, count, lanes) as k:
        mask = lang.first_lanes(count - k, dtype, lanes)
        with lang.if_(is_less(keys.load(k, mask=mask), keys.load(k - 1, mask=mask)).any()):
            is_sorted.set(0)
            lang.break_()
    return is_sorted != 0


def _network_vectors(kind: PackedType) -> int:
    """The network has half of the registers for its keys. AVX-512 has 32, and the others 16."""
    return (16 if processor().register_bytes == 64 else 8) // kind.limbs


@dataclasses.dataclass(frozen=True)
class Quicksort(Routine):
    kind: PackedType

    def emit(self, memory: Buffer, limb_stride: Int, count: Int, first: Int, last: Int) -> None:
        keys, lanes = PackedArray(self.kind, memory, limb_stride), self.kind.lanes
        longest = _network_vectors(self.kind) * lanes
        with lang.if_(count > longest), lang.if_(are_sorted(keys, count)):
            lang.return_()
        start, stop, was_lopsided = current = Variable(0), Variable(count), Variable(0)
        waiting, depth = [lang.on_stack(_DEEPEST, np.int64) for _ in current], Variable(0)
        sample, seed = PackedArray.on_stack(self.kind, lanes), Variable(count)
        pivot = sample[lanes // 2 :]
        # Skipping the ranges outside `first:last` turns the quicksort into a quickselect.
        is_wanted = lambda: (start < last) & (stop > first)
        with lang.while_(lambda: depth >= 0):
            with lang.while_(lambda: (stop - start > longest) & is_wanted()):
                own, length = keys[start:], stop - start
                with lang.if_(was_lopsided != 0):
                    pivot.store(0, _midpoint(own, length))
                with lang.else_():
                    sample.store(0, _sample(own, length, seed))
                middle = start + partition(own, length, pivot)
                is_lopsided = lambda taken: lang.as_int(taken * _LOPSIDED < length)
                with lang.if_(middle == start):  # The pivot is the least key.
                    start += (copies := _skip_copies(own, length, pivot))
                    was_lopsided.set(is_lopsided(copies))
                with lang.else_():
                    is_front_shorter = middle - start < stop - middle
                    waiting[0][depth] = lang.select(is_front_shorter, middle, start)
                    waiting[1][depth] = lang.select(is_front_shorter, stop, middle)
                    start.set(lang.select(is_front_shorter, start, middle))
                    stop.set(lang.select(is_front_shorter, middle, stop))
                    waiting[2][depth] = is_lopsided(stop - start)
                    was_lopsided.set(0)
                    depth += 1
            with lang.if_(is_wanted()):
                _sort_short_range(keys[start:], stop - start, _network_vectors(self.kind))
            depth -= 1
            for variable, stack in zip(current, waiting, strict=True):
                variable.set(stack[lang.maximum(depth, 0)])


def _sample(keys: PackedArray, count: Int, seed: Variable) -> Packed:
    """The lanes' medians of three vectors from random places, sorted. The pivot is their median."""
    vectors = []
    for _ in range(3):
        seed.set(seed * MULTIPLIER + INCREMENT)
        # The seed's top 20 bits are a fraction of the last index at which a vector can start.
        vectors.append(keys.load(lang.low_bits(seed >> 44, 20) * (count - keys.kind.lanes) >> 20))
    low, high = in_order(*vectors[:2])
    _, medians = in_order(low, in_order(high, vectors[2])[0])
    return by_network([medians])[0]


def _midpoint(keys: PackedArray, count: Int) -> Packed:
    """A pivot that halves the span of the first limb in which the keys differ, if any does."""
    lows, highs = (list(map(VectorVariable, keys.load(0))) for _ in range(2))
    with lang.for_(0, count, lanes := keys.kind.lanes) as wanted:
        limbs = keys.load(lang.minimum(wanted, count - lanes))
        for limb, low, high in zip(limbs, lows, highs, strict=True):
            low.set(low.minimum(limb))
            high.set(high.maximum(limb))
    pivot, is_split = [], Vector.full(False, bool, 1)
    for low, high in zip(lows, highs, strict=True):
        least, most = low.reduce(Vector.minimum), high.reduce(Vector.maximum)
        middle = most - ((most - least).bits("uint") >> 1).bits()  # the mean, rounded up
        pivot.append(is_split.where(least, middle))
        is_split = is_split | (least < most)
    return pivot


def _skip_copies(keys: PackedArray, count: Int, least: PackedArray) -> Int:
    """Moves the copies of the least key to the front, and returns their number."""
    last_limb = least.limbs[-1]
    is_greatest = last_limb[0] == np.iinfo(keys.kind.dtype).max
    last_limb[0] = last_limb[0] + 1
    return lang.select(is_greatest, count, partition(keys, count, least))


def _sort_short_range(keys: PackedArray, count: Int, vectors: int) -> None:
    """Sorts by the smallest network that holds `count` keys, among those of up to `vectors`."""
    lanes, half = keys.kind.lanes, vectors // 2

    def sort_all() -> None:
        starts = range(0, vectors * lanes, lanes)
        partial = [lang.first_lanes(count - k, keys.kind.dtype, lanes) for k in starts[half:]]
        masks = dict(zip(starts[half:], partial, strict=True))
        loaded = [keys.load(k, mask=masks.get(k)) for k in starts]
        for k, vector in zip(starts, by_network(loaded), strict=True):
            keys.store(k, vector, masks.get(k))

    if vectors == 1:
        return sort_all()
    with lang.if_(count > half * lanes):
        sort_all()
    with lang.else_():
        _sort_short_range(keys, count, half)


@dataclasses.dataclass(frozen=True)
class Partition(Routine):
    """Stores each vector at both ends of the range, with its lesser keys first.

    The front then advances by the lesser keys, and the back by the others. A block from each end is
    set aside first, which makes room for the lanes that don't belong there. Reading always from the
    end that has less room keeps it so. A block is read one iteration before it is stored, so that
    the choice of an end need not wait for the last block's comparisons.
    """

    kind: PackedType

    def emit(
        self, memory: Buffer, limb_stride: Int, count: Int, pivot: Buffer, pivot_limb_stride: Int
    ) -> None:
        keys, lanes = PackedArray(self.kind, memory, limb_stride), self.kind.lanes
        bound = PackedArray(self.kind, pivot, pivot_limb_stride).load(0, lanes=1)
        block = _network_vectors(self.kind) // 2 * lanes
        aside, set_aside = PackedArray.on_stack(self.kind, 3 * block), Variable(count)
        front, back = Variable(0), Variable(count)

        def load_block(first: Int) -> list[Packed]:
            return [keys[first:].load(k) for k in range(0, block, lanes)]

        def distribute(vector: Packed) -> None:
            size = vector[0].lanes
            is_low = is_less(vector, [x.broadcast(size) for x in bound])
            lows = lang.popcount(is_low.bitmask())
            vector = [lang.flagged_first(x, is_low) for x in vector] if size > 1 else vector
            keys.store(front, vector)
            keys.store(back - size, vector)
            front.set(front + lows)
            back.set(back + lows - size)

        with lang.if_(count >= 2 * block):
            unread, unread_end = Variable(block), Variable(count - block)
            aside.copy_from(keys, block)
            held = [list(map(VectorVariable, vector)) for vector in load_block(unread_end)]
            with lang.while_(lambda: unread_end - unread >= block):
                at_front = unread - front <= back - unread_end
                first = lang.select(at_front, unread, unread_end - block)
                unread += lang.select(at_front, block, 0)
                unread_end -= lang.select(at_front, 0, block)
                for variables, vector in zip(held, load_block(first), strict=True):
                    distribute([x.now() for x in variables])
                    for variable, limb in zip(variables, vector, strict=True):
                        variable.set(limb)
            for number, variables in enumerate(held):
                aside.store(block + number * lanes, [x.now() for x in variables])
            aside[2 * block :].copy_from(keys[unread:], block)
            set_aside.set(unread_end - unread + 2 * block)
        with lang.else_():
            aside.copy_from(keys, count)
        # Distribute the leftover single keys first. The gap between `front` and `back` is then
        # whole vectors, so the last vector's two stores coincide and overwrite no key.
        in_vectors = set_aside & -lanes
        with lang.for_(in_vectors, set_aside) as k:
            distribute(aside.load(k, lanes=1))
        with lang.for_(0, in_vectors, lanes) as k:
            distribute(aside.load(k))
        lang.return_(front)
