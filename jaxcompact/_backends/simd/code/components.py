"""Loads and stores a vector of elements that each have several scalars, such as matrices.

Memory holds one element after another. Arithmetic wants one vector for each scalar of an element.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from jax.typing import DTypeLike

from jaxcompact._backends.simd.code.integers import Int, builder
from jaxcompact._backends.simd.code.memory import pointer
from jaxcompact._backends.simd.code.numbers import (
    Complex,
    Numbers,
    Value,
    in_lanes,
    parts_of,
    vector_type,
)


def load_components(address: Int, dtype: np.dtype, components: int, lanes: int) -> list[Value]:
    real = _stored_dtype(dtype)
    size, count = lanes * real.itemsize, components * dtype.itemsize // real.itemsize
    chunks = [load_numbers(address + k * size, real, lanes) for k in range(count)]
    scalars = _deinterleave(chunks)
    if dtype.kind == "c":
        return list(map(Complex, scalars[::2], scalars[1::2]))
    return [x.astype(dtype) for x in scalars]


def store_components(address: Int, values: Sequence[Value]) -> None:
    scalars = [x.astype(_stored_dtype(x.dtype)) for value in values for x in parts_of(value)]
    for k, chunk in enumerate(_interleave(scalars)):
        store_numbers(address + k * chunk.lanes * chunk.dtype.itemsize, chunk)


def load_numbers(address: Int, dtype: DTypeLike, lanes: int) -> Numbers:
    kind = vector_type(np.dtype(dtype), lanes)
    return Numbers(builder().load(pointer(address, kind), align=1), dtype)


def store_numbers(address: Int, x: Numbers) -> None:
    builder().store(x.value, pointer(address, x.value.type), align=1)


def load_scalar(address: Int, dtype: np.dtype, lanes: int) -> Value:
    """One scalar, in every lane."""
    (value,) = load_components(address, dtype, components=1, lanes=1)
    return in_lanes(value, lanes)


def transpose(rows: Sequence[Numbers]) -> list[Numbers]:
    """For a square. Each round swaps blocks of half the side, which any instruction set can do."""
    rows, side = list(rows), len(rows)
    for block in (side >> level for level in range(1, side.bit_length())):
        upper = [side + k - block if k & block else k for k in range(side)]
        for row in (row for row in range(side) if not row & block):
            a, b = rows[row], rows[row + block]
            rows[row] = a.shuffled(upper, b)
            rows[row + block] = a.shuffled([k + block for k in upper], b)
    return rows


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    """A boolean is a byte, and a complex number two floats."""
    if dtype.kind == "c":
        return np.finfo(dtype).dtype
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def _deinterleave(chunks: Sequence[Numbers]) -> list[Numbers]:
    """An even number of scalars is halved. With an odd number, each lane has one of each."""
    count, lanes = len(chunks), chunks[0].lanes
    if count % 2 == 0:
        pairs = list(zip(chunks[::2], chunks[1::2], strict=True))
        evens, odds = ([a.shuffled(range(k, 2 * lanes, 2), b) for a, b in pairs] for k in (0, 1))
        halves = zip(_deinterleave(evens), _deinterleave(odds), strict=True)
        return [scalar for pair in halves for scalar in pair]
    if count == 1:
        return list(chunks)
    scalars = []
    for scalar in range(count):
        offsets = range(scalar, count * lanes, count)
        blended = _blend({offset % lanes: chunks[offset // lanes] for offset in offsets})
        scalars.append(blended.shuffled(offset % lanes for offset in offsets))
    return scalars


def _interleave(scalars: Sequence[Numbers]) -> list[Numbers]:
    """The inverse of `_deinterleave`."""
    count, lanes = len(scalars), scalars[0].lanes
    if count % 2 == 0:
        zipped = [k // 2 + k % 2 * lanes for k in range(2 * lanes)]
        pairs = zip(_interleave(scalars[::2]), _interleave(scalars[1::2]), strict=True)
        return [a.shuffled(half, b) for a, b in pairs for half in (zipped[:lanes], zipped[lanes:])]
    if count == 1:
        return list(scalars)
    placed = [
        x.shuffled(sorted(range(lanes), key=lambda element: (element * count + k) % lanes))
        for k, x in enumerate(scalars)
    ]
    return [
        _blend({lane: placed[(first + lane) % count] for lane in range(lanes)})
        for first in range(0, count * lanes, lanes)
    ]


def _blend(sources: Mapping[int, Numbers]) -> Numbers:
    """The vector that has each lane from that lane's own source."""
    result, *others = dict.fromkeys(sources.values())
    for other in others:
        lanes = (k + len(sources) * (sources[k] is other) for k in range(len(sources)))
        result = result.shuffled(lanes, other)
    return result
