"""Sorts packed keys in registers, by a sorting network, which never branches on the data."""

from collections.abc import Sequence

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.sorting.packed_keys import Packed, is_less


def by_network(vectors: Sequence[Packed]) -> list[Packed]:
    """Batcher's bitonic sort, on a power of two of vectors.

    While it runs, key k is in vector k % len(vectors). Most comparisons then pair whole vectors,
    and need no shuffle.
    """
    vectors, size = list(vectors), len(vectors) * vectors[0][0].lanes
    for level in range(1, size.bit_length()):
        # A merge starts by pairing mirrored keys, so that all runs ascend.
        for distance in (1 << level) - 1, *(1 << k for k in reversed(range(level - 1))):
            _exchange(vectors, *divmod(distance, len(vectors)))
    by_limb = (lang.interleave(limb) for limb in zip(*vectors, strict=True))
    return list(map(list, zip(*by_limb, strict=True)))


def in_order(a: Packed, b: Packed) -> tuple[Packed, Packed]:
    """Lane by lane, the lesser key and the greater."""
    if len(a) == 1:
        return [a[0].minimum(b[0])], [a[0].maximum(b[0])]
    less = is_less(a, b)
    return list(map(less.where, a, b)), list(map(less.where, b, a))


def _exchange(vectors: list[Packed], lane_bits: int, vector_bits: int) -> None:
    """Orders each pair of keys whose lane and vector numbers differ in just these bits."""
    lanes = range(vectors[0][0].lanes)
    partners = lambda keys: [x.shuffled(k ^ lane_bits for k in lanes) for x in keys]
    # Of each pair of lanes, the higher one gets the greater key.
    choices = [k + len(lanes) * (k > k ^ lane_bits) for k in lanes]
    blend = lambda a, b: [x.shuffled(choices, y) for x, y in zip(a, b, strict=True)]
    for own in range(len(vectors)):
        if own <= (other := own ^ vector_bits):
            low, high = in_order(vectors[own], partners(vectors[other]))
            if own < other:
                vectors[other] = partners(blend(high, low))
            vectors[own] = blend(low, high)
