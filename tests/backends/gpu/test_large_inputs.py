"""Grids and buffers beyond 32 bits. Only the last blocks run, on memory that is barely touched."""

import functools

import jax
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.emulator.machine import run_kernel
from tests.support.reference import assert_same, flat_indices, random_mask

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
TILES = 2**31 // TILE + 2
TAIL = random_mask(TILE + 1013, 0.5)  # the last two tiles
LENGTH, HITS = 2**31 + TAIL.size, 2**31 + np.flatnonzero(TAIL)


def prepare(program, name=""):
    """The one kernel with `name` in its own, with zeroed inputs and outputs."""
    (call,) = (call for call in program.compiled.calls.values() if name in call.kernel.name)
    assert not call.kernel.spill_bytes
    inputs, outputs = (
        [np.zeros(n, np.uint8) for n in sizes] for sizes in (call.inputs, call.outputs)
    )
    return call.kernel, inputs, outputs


def largest(buffers):
    return max(buffers, key=len)


def test_a_predicate_on_more_elements_than_int32_can_number(emulate):
    earlier = 2**28 + 5  # hits in the other tiles, so that the result passes 2^31 bytes
    with jax.enable_x64(True):
        find = functools.partial(jaxcompact.findall, size=earlier + HITS.size)
        program = emulate(find, jax.ShapeDtypeStruct((LENGTH,), np.int16))
    kernel, (x,), (words, counts) = prepare(program, "tile_count")
    x.view(np.int16)[2**31 :] = TAIL
    run_kernel(kernel, [x], [words, counts], only_blocks=[TILES - 2, TILES - 1])
    assert counts.view(np.int64)[-2:].tolist() == [TAIL[:TILE].sum(), TAIL[TILE:].sum()]

    kernel, (_, _, fill), (out,) = prepare(program, "scatter")
    ends = (earlier + counts.view(np.int64).cumsum()).view(np.uint8)
    run_kernel(kernel, [words, ends, fill], [out], only_blocks=[TILES - 2, TILES - 1])
    assert_same(out.view(np.int64)[earlier:], HITS)


@pytest.mark.parametrize("x64", [False, True])
def test_look_back_counts_up_to_the_index_limit(emulate, x64):
    """Every flag is set: 2^31 - 1 of them in int32, and more than 2^32 in int64."""
    length, dtype = (2**32 + 2 * TILE - 1, np.int64) if x64 else (2**31 - 1, np.int32)
    tiles = -(-length // TILE)
    with jax.enable_x64(x64):
        find = functools.partial(jaxcompact.findall, size=9, return_count=True)
        program = emulate(find, jax.ShapeDtypeStruct((length,), bool), algorithm="lookback")
    kernel, inputs, outputs = prepare(program)
    largest(inputs)[(tiles - 2) * TILE :] = 1
    state = largest(outputs)
    inputs = [state if x.size == state.size else x for x in inputs]
    cells = state.view(np.uint64)
    cells[0] = tiles - 2
    # The nodes that the earlier tiles would have published, level by level.
    start, span, by_word = 0, 1, cells[1:].reshape(2 if x64 else 1, -1)
    while span < tiles:
        for word, nodes in enumerate(by_word):
            nodes[start:][: (tiles - 2) // span] = 1 << 32 | span * TILE >> 32 * word & 0xFFFFFFFF
        start, span = start + tiles // span, 32 * span
    run_kernel(kernel, inputs, outputs, only_blocks=[0, 1])
    assert min(outputs, key=len).view(dtype).tolist() == [length]


def test_more_rows_and_bytes_than_a_grid_axis_or_int32_holds(emulate):
    rows, tail = 2**29 + 3, random_mask((3, 5), 0.5)
    find = jax.vmap(functools.partial(jaxcompact.findall, size=2))
    program = emulate(find, jax.ShapeDtypeStruct((rows, 5), bool))
    kernel, inputs, (out,) = prepare(program)
    assert kernel.blocks > 65_535 and program.compiled.launches == 1
    largest(inputs)[-tail.size :] = tail.ravel()
    run_kernel(kernel, inputs, [out], only_blocks=[kernel.blocks - 1])
    assert_same(out.view(np.int32)[-6:].reshape(3, 2), flat_indices(tail, 2))
