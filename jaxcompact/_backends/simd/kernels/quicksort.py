"""A quicksort of signed words in place, which partitions a vector at a time.

A sorting network finishes the short ranges in registers. Neither step branches on the data. Equal
words may change places, so a stable sort puts each key's index into its word. A word may have two
parts, which lie in arrays of their own and compare in order.

Random pivots are fast, but keys can be made to defeat any fixed generator. So the range that is
left after a lopsided partition is split in the middle of its values. That halves their span, which
can happen only once for each bit of a word. A word thus takes part in O(log n + bits) partitions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcompact._backends.simd.catalogue import WordRoutine, WordType
from jaxcompact._backends.simd.code.scalars import (
    Condition,
    Int,
    IntLike,
    Variable,
    as_int,
    call_at,
    copy,
    for_,
    if_,
    if_else,
    load,
    maximum,
    minimum,
    popcount,
    return_,
    room_on_stack,
    select,
    store,
    while_,
)
from jaxcompact._backends.simd.code.vectors import (
    Numbers,
    ValueVariable,
    as_bits_of_an_int,
    first_lanes,
    interleave,
    load_lanes,
    store_lanes,
)
from jaxcompact._backends.simd.kernels.elements import flagged_first
from jaxcompact._backends.simd.records import FIELD_BYTES

Word = list[Numbers]  # a vector for each part

_DEEPEST = 64  # The shorter side is sorted first, so each waiting range is twice the next.
_LOPSIDED = 8  # A partition is lopsided if it takes less than one word in this many off a range.
# Knuth's linear congruential generator, which picks the places that pivots are drawn from.
MULTIPLIER, INCREMENT = 6364136223846793005, 1442695040888963407


class WordAddress(NamedTuple):
    """Where words lie."""

    address: Int
    part_step: Int  # the bytes from the first part of a word to its second


class Words:
    """Moves and compares words of one type, and calls the routines that sort them."""

    def __init__(self, kind: WordType, register_bytes: int, link: Callable[[Any], int]) -> None:
        self.kind, self._link, self.dtype = kind, link, kind.dtype
        self.lanes = register_bytes // kind.width
        # The network has half of the registers for its words. AVX-512 has 32, and the others 16.
        self.most_vectors = (16 if register_bytes == 64 else 8) // kind.parts

    def room(self, count: int) -> WordAddress:
        return WordAddress(room_on_stack(count * self.kind.bytes), as_int(count * self.kind.width))

    def at(self, place: WordAddress, index: IntLike) -> WordAddress:
        return place._replace(address=place.address + index * self.kind.width)

    def addresses(self, place: WordAddress, index: IntLike) -> list[Int]:
        first = self.at(place, index).address
        return [first + place.part_step * part for part in range(self.kind.parts)]

    def load(
        self, place: WordAddress, index: IntLike, lanes: "int | Numbers | None" = None
    ) -> Word:
        """`lanes` is a number or a mask. A lane that it leaves out holds the greatest word."""
        greatest = np.iinfo(self.dtype).max
        return [
            load_lanes(x, self.dtype, lanes or self.lanes, greatest)
            for x in self.addresses(place, index)
        ]

    def store(self, place: WordAddress, index: IntLike, word: Word, lanes: Any = None) -> None:
        for address, part in zip(self.addresses(place, index), word, strict=True):
            store_lanes(address, part, lanes)

    def copy(self, to: WordAddress, source: WordAddress, count: IntLike) -> None:
        for addresses in zip(self.addresses(to, 0), self.addresses(source, 0), strict=True):
            copy(*addresses, count * self.kind.width)

    def sort(self, place: WordAddress, count: Int) -> None:
        call_at(as_int(self._link(WordRoutine(self.kind, partitions=False))), *place, count, 0, 0)

    def partition(self, place: WordAddress, count: Int, pivot: WordAddress) -> Int:
        """Moves the words that are less than the pivot to the front, and returns their number."""
        routine = self._link(WordRoutine(self.kind, partitions=True))
        return call_at(as_int(routine), *place, count, *pivot)

    def are_sorted(self, place: WordAddress, count: Int) -> Condition:
        """On unsorted words it stops at once."""
        checked, is_sorted = Variable(0), Variable(1)
        with while_(lambda: (checked + 1 < count) & (is_sorted != 0)):
            lanes = first_lanes(count - checked - 1, self.dtype, self.lanes)
            falls = is_less(self.load(place, checked + 1, lanes), self.load(place, checked, lanes))
            is_sorted.set(select(as_bits_of_an_int(falls) == 0, 1, 0))
            checked += self.lanes
        return is_sorted != 0


def is_less(a: Word, b: Word) -> Numbers:
    less = a[0] < b[0]
    return less | (a[0].equals(b[0]) & is_less(a[1:], b[1:])) if a[1:] else less


def run_routine(routine: WordRoutine, words: Words, arguments: Sequence[Int]) -> None:
    place, count, pivot = WordAddress(*arguments[:2]), arguments[2], WordAddress(*arguments[3:])
    if routine.partitions:
        return_(_partition(words, place, count, pivot))
    else:
        _quicksort(words, place, count)


def _quicksort(words: Words, place: WordAddress, count: Int) -> None:
    longest = words.most_vectors * words.lanes
    with if_(count > longest), if_(words.are_sorted(place, count)):
        return_(0)
    start, stop, was_lopsided = current = Variable(0), Variable(count), Variable(0)
    entry_bytes = FIELD_BYTES * len(current)
    waiting, depth, seed = room_on_stack(entry_bytes * _DEEPEST), Variable(0), Variable(count)
    pivots = words.room(words.lanes)
    pivot = words.at(pivots, words.lanes // 2)
    with while_(lambda: depth >= 0):
        with while_(lambda: stop - start > longest):
            first, length = words.at(place, start), stop - start
            with if_else(was_lopsided != 0) as (by_value, by_sample):
                with by_value:
                    words.store(pivot, 0, _midpoint(words, first, length))
                with by_sample:
                    words.store(pivots, 0, _sample(words, first, length, seed))
            middle = start + words.partition(first, length, pivot)
            leaves_most = lambda taken: select(taken * _LOPSIDED < length, 1, 0)
            with if_else(middle == start) as (pivot_is_least, otherwise):
                with pivot_is_least:
                    copies = _skip_copies(words, first, length, pivot)
                    start += copies
                    was_lopsided.set(leaves_most(copies))
                with otherwise:
                    is_front_shorter = middle - start < stop - middle
                    entry = waiting + depth * entry_bytes
                    store(entry, select(is_front_shorter, middle, start))
                    store(entry + FIELD_BYTES, select(is_front_shorter, stop, middle))
                    start.set(select(is_front_shorter, start, middle))
                    stop.set(select(is_front_shorter, middle, stop))
                    store(entry + 2 * FIELD_BYTES, leaves_most(stop - start))
                    was_lopsided.set(0)
                    depth += 1
        _sort_short_range(words, words.at(place, start), stop - start, words.most_vectors)
        depth += -1
        entry = waiting + maximum(depth, 0) * entry_bytes
        for k, variable in enumerate(current):
            variable.set(load(entry + k * FIELD_BYTES))


def _sample(words: Words, place: WordAddress, count: Int, seed: Variable) -> Word:
    """The lanes' medians of three vectors from random places, sorted. The pivot is their median."""
    vectors = []
    for _ in range(3):
        seed.set(seed * MULTIPLIER + INCREMENT)
        # This is a fraction of 20 bits, times the last place at which a vector starts.
        vectors.append(words.load(place, (seed >> 44) * (count - words.lanes) >> 20))
    low, high = _in_order(*vectors[:2])
    _, medians = _in_order(low, _in_order(high, vectors[2])[0])
    return by_network([medians])[0]


def _midpoint(words: Words, place: WordAddress, count: Int) -> Word:
    """A pivot that halves the span of the first part in which the words differ, if any does."""
    lows, highs = (list(map(ValueVariable, words.load(place, 0))) for _ in range(2))
    with for_(0, count, words.lanes) as wanted:
        word = words.load(place, minimum(wanted, count - words.lanes))
        for part, low, high in zip(word, lows, highs, strict=True):
            low.set(_lesser(low.now(), part))
            high.set(_greater(high.now(), part))
    pivot, is_split = [], Numbers.full(False, bool, 1)
    for low, high in zip(lows, highs, strict=True):
        least, most = _reduce_lanes(_lesser, low.now()), _reduce_lanes(_greater, high.now())
        middle = most - (most - least).apply("lshr", 1)  # Rounding up leaves `least` below it.
        pivot.append(is_split.where(least, middle))
        is_split |= least < most
    return pivot


def _lesser(a: Numbers, b: Numbers) -> Numbers:
    return (a < b).where(a, b)


def _greater(a: Numbers, b: Numbers) -> Numbers:
    return (a < b).where(b, a)


def _reduce_lanes(combine: Callable[[Numbers, Numbers], Numbers], x: Numbers) -> Numbers:
    while x.lanes > 1:
        x = combine(x.shuffled(range(x.lanes // 2)), x.shuffled(range(x.lanes // 2, x.lanes)))
    return x


def _skip_copies(words: Words, place: WordAddress, count: Int, least: WordAddress) -> Int:
    """Moves the copies of the least word to the front, and returns their number."""
    last_part = words.addresses(least, 0)[-1]
    value = load(last_part, words.kind.width)
    store(last_part, value + 1, words.kind.width)
    is_greatest = value == int(np.iinfo(words.dtype).max)
    return select(is_greatest, count, words.partition(place, count, least))


def _partition(words: Words, place: WordAddress, count: Int, pivot: WordAddress) -> Int:
    """Each vector is stored at both ends, with its lesser words first. Those stay at the front.

    A block from each end is set aside first, which makes room for the spare lanes. Reading always
    from the end that has less room keeps it so. A block is read one step before it is stored, so
    that the choice of an end need not wait for the last block's comparisons.
    """
    lanes, block = words.lanes, words.most_vectors // 2 * words.lanes
    aside, set_aside, bound = words.room(3 * block), Variable(count), words.load(pivot, 0, 1)
    front, back = Variable(0), Variable(count)

    def load_block(first: Int) -> list[Word]:
        return [words.load(place, first + k) for k in range(0, block, lanes)]

    def distribute(word: Word) -> None:
        size = word[0].lanes
        is_low = is_less(word, [x.shuffled([0] * size) for x in bound])
        lows = popcount(as_bits_of_an_int(is_low))
        word = [flagged_first(x, is_low) for x in word] if size > 1 else word
        words.store(place, front, word)
        words.store(place, back - size, word)
        front.set(front + lows)
        back.set(back + lows - size)

    with if_else(count >= 2 * block) as (long, short):
        with long:
            unread, unread_end = Variable(block), Variable(count - block)
            words.copy(aside, place, block)
            held = [list(map(ValueVariable, word)) for word in load_block(unread_end)]
            with while_(lambda: unread_end - unread >= block):
                at_front = unread - front <= back - unread_end
                first = select(at_front, unread, unread_end - block)
                unread += select(at_front, block, 0)
                unread_end += select(at_front, 0, -block)
                for variables, word in zip(held, load_block(first), strict=True):
                    distribute([x.now() for x in variables])
                    for variable, part in zip(variables, word, strict=True):
                        variable.set(part)
            for number, variables in enumerate(held):
                words.store(aside, block + number * lanes, [x.now() for x in variables])
            words.copy(words.at(aside, 2 * block), words.at(place, unread), block)
            set_aside.set(unread_end - unread + 2 * block)
        with short:
            words.copy(aside, place, count)
    # Single words go first. The gap is then whole vectors, and the last two stores coincide.
    in_vectors = set_aside & -lanes
    with for_(in_vectors, set_aside) as k:
        distribute(words.load(aside, k, 1))
    with for_(0, in_vectors, lanes) as k:
        distribute(words.load(aside, k))
    return front.now()


def _sort_short_range(words: Words, place: WordAddress, count: Int, vectors: int) -> None:
    """By the smallest network that holds `count` words, of at most `vectors`."""
    lanes, whole = words.lanes, vectors // 2

    def sort() -> None:
        starts = range(0, vectors * lanes, lanes)
        masks = [None] * whole + [
            first_lanes(count - k, words.dtype, lanes) for k in starts[whole:]
        ]
        loaded = [words.load(place, *pair) for pair in zip(starts, masks, strict=True)]
        for k, word, mask in zip(starts, by_network(loaded), masks, strict=True):
            words.store(place, k, word, mask)

    if vectors == 1:
        return sort()
    with if_else(count > whole * lanes) as (long, short):
        with long:
            sort()
        with short:
            _sort_short_range(words, place, count, whole)


def by_network(vectors: Sequence[Word]) -> list[Word]:
    """Batcher's bitonic sort, on a power of two of vectors.

    While it runs, word k is in vector k % len(vectors). Most steps then pair whole vectors, and
    need no shuffle.
    """
    vectors, size = list(vectors), len(vectors) * vectors[0][0].lanes
    for level in range(1, size.bit_length()):
        # The first step of a merge pairs mirrored words, so that all runs ascend.
        for distance in (1 << level) - 1, *(1 << k for k in reversed(range(level - 1))):
            _exchange(vectors, *divmod(distance, len(vectors)))
    by_part = (interleave(part) for part in zip(*vectors, strict=True))
    return list(map(list, zip(*by_part, strict=True)))


def _exchange(vectors: list[Word], lane_bits: int, vector_bits: int) -> None:
    """Orders each pair of words whose lanes, and whose vectors, differ in just these bits."""
    lanes = range(vectors[0][0].lanes)
    partners = lambda word: [x.shuffled(k ^ lane_bits for k in lanes) for x in word]
    # A word whose lane is the higher one of its pair gets the greater.
    choices = [k + len(lanes) * (k > k ^ lane_bits) for k in lanes]
    blend = lambda a, b: [x.shuffled(choices, y) for x, y in zip(a, b, strict=True)]
    for own in range(len(vectors)):
        if own <= (other := own ^ vector_bits):
            low, high = _in_order(vectors[own], partners(vectors[other]))
            vectors[other] = partners(blend(high, low))
            vectors[own] = blend(low, high)


def _in_order(a: Word, b: Word) -> tuple[Word, Word]:
    """Lane by lane, the lesser word and the greater."""
    less = is_less(a, b)
    return list(map(less.where, a, b)), list(map(less.where, b, a))
