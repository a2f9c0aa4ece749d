"""Keys that are made to defeat the pivots of the vector kernels' quicksort."""

import ctypes

import numpy as np

from jaxcompact._backends.simd.descriptions import describe, id_of
from jaxcompact._backends.simd.loading import library_with
from jaxcompact._backends.simd.runtime.compiler import Compiler
from jaxcompact._backends.simd.sorting import quicksort
from jaxcompact._backends.simd.sorting.packed_keys import PackedType

# A routine takes the keys' address, limb stride and count, and then the pivot's address and stride.
Routine = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)


def partition_routine(dtype):
    routine = quicksort.Partition(PackedType(np.dtype(dtype)))
    return Routine(library_with([routine], None).entries[id_of(describe(routine))].address)


def against_samples(length, dtype, rounds=None):
    """McIlroy's adversary. It replays the seeded draws, and makes each drawn key the least so far.

    Sampled pivots alone would take quadratic time. The keys that were never drawn are the largest.
    """
    partition, undrawn = partition_routine(dtype), length
    lanes = Compiler().processor.register_bytes // np.dtype(dtype).itemsize
    keys = np.arange(undrawn, undrawn + length, dtype=dtype)
    moving, seed, start, least = keys.copy(), length, 0, 0
    for _ in range(rounds or length):
        if length - start <= 16 * lanes:  # From here on, a network may sort them.
            break
        places = []
        for _ in range(3):
            seed = (seed * quicksort.MULTIPLIER + quicksort.INCREMENT) % 2**64
            places.append(start + ((seed >> 44) * (length - start - lanes) >> 20))
        for k in (place + lane for lane in range(lanes) for place in places[:2]):
            if moving[k] >= undrawn:
                keys[moving[k] - undrawn] = moving[k] = least
                least += 1
        medians = np.sort([moving[place : place + lanes] for place in places], 0)[1]
        pivot = np.sort(medians)[[lanes // 2]]
        rest = moving[start:].ctypes.data, 0, length - start, pivot.ctypes.data, 0
        if not (moved := partition(*rest)):
            pivot += 1  # The sort then sets the pivot's copies aside.
            moved = partition(*rest)
        start += moved
    return keys


def against_midpoints(length, dtype):
    """After one bad sample, each midpoint splits off only a power of two."""
    keys = against_samples(length, dtype, rounds=1)
    powers = 1 << np.arange((2 * length).bit_length(), np.iinfo(dtype).bits - 1, dtype=dtype)
    keys[np.flatnonzero(keys >= length)[: len(powers)]] = powers
    return keys


CRAFTS = {"against samples": against_samples, "against midpoints": against_midpoints}
