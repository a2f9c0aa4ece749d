"""Checks a backend's compaction against NumPy."""

import functools

import jax
import numpy as np

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    compacted,
    counts,
    expanded,
    flat_indices,
    random_bits,
    rowwise,
)

SHAPES_AND_SIZES = {
    "one element": ((1,), 3),
    "under a vector": ((13,), 7),
    "one whole tile": ((TILE,), TILE),
    "a tile and one": ((TILE + 1,), TILE + 1),
    "ragged tail, truncated": ((3 * TILE + 1013,), 2 * TILE - 5),
    "room for a tenth": ((2, 3 * TILE + 37), 2500),
    "first hit": ((2 * TILE + 48,), 1),
    "mostly padding": ((100,), 5 * TILE + 3),
    "long unaligned rows": ((3, TILE + 811), TILE),
    "long aligned rows": ((2, 2 * TILE + 16), 3001),
    "rows of over half a tile": ((5, TILE // 2 + 7), 2500),
    "short unaligned rows": ((37, 1001), 600),
    "short aligned rows": ((70, 256), 256),
    "many tiny rows": ((1001, 3), 2),
    "short rows, long results": ((3, 50), 3 * TILE),
    "two batch axes": ((3, 5, 333), 400),
}


def find_in_rows(size, ndim):
    find = lambda mask, fill: jaxcompact.findall(
        mask, size=size, fill_value=fill, return_count=True
    )
    return functools.reduce(lambda f, _: jax.vmap(f), range(ndim - 1), find)


def check_rows(build, shape, size, masks):
    fills = -1 - np.arange(np.prod(shape[:-1], dtype=int), dtype=np.int32).reshape(shape[:-1])
    run = build(find_in_rows(size, len(shape)), np.zeros(shape, bool), fills)
    for mask in masks:
        assert_same(run(mask, fills), (flat_indices(mask, size, fills), counts(mask)))


def check_round_trip(build, shape, size, leaves, masks):
    """`leaves` lists a dtype and a row shape for each leaf."""
    draw = lambda axes, seed: [random_bits((*axes, *row), dtype, seed) for dtype, row in leaves]
    values, rows, fills = draw(shape, 0), draw((shape[0], size), 1), draw(shape[:1], 2)

    @jax.vmap
    def both(mask, values, rows, fills):
        kept = jaxcompact.compact(mask, values, size=size, fill_value=fills)
        return kept, jaxcompact.expand(mask, rows, fill_value=fills)

    run = build(both, np.zeros(shape, bool), values, rows, fills)
    for mask in masks:
        kept, spread = run(mask, values, rows, fills)
        assert_same((kept.indices, kept.count), (flat_indices(mask, size, shape[1]), counts(mask)))
        for k, fill in enumerate(fills):
            expected = rowwise(lambda m, x, f: compacted(m, x, size, f), mask, values[k], fill)
            assert_same_bits(kept.values[k], expected)
            assert_same_bits(spread[k], rowwise(expanded, mask, rows[k], fill))
