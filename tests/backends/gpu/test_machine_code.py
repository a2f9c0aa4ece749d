"""Which kernels a call launches, and what their machine code holds."""

import re

import jax
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.emulator import sass
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    flat_indices,
    random_bits,
    random_mask,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
KERNELS = ["jaxcompact_tile_count", "jaxcompact_block_scan", "jaxcompact_scatter"]
WITHOUT_THE_SCAN = KERNELS[::2]


def test_short_rows_share_blocks_and_skip_the_scan(emulate):
    masks = np.zeros((4096, 100), bool)
    program = emulate(jax.vmap(lambda mask: jaxcompact.findall(mask, size=50)), masks)
    blocks = {kernel.name: kernel.blocks for kernel in program.compiled.kernels}
    assert blocks == {"jaxcompact_count_and_scatter": 64}


@pytest.mark.parametrize("length, size", [(1000, 553), (1000, 552), (32, 27), (32, 32)])
def test_four_slots_of_short_rows_take_one_store_and_few_instructions(emulate, length, size):
    masks = jax.ShapeDtypeStruct((4096, length), bool)
    program = emulate(jax.vmap(lambda mask: jaxcompact.findall(mask, size=size)), masks)
    loop = sass.loop_around(sass.machine_code(*program.compiled.kernels), "STG.E.128")
    count = lambda opcode: sum(opcode in line for line in loop)
    assert len(loop) <= 75 and count("STG") == 1 and 4 <= count("LDS") <= 7


@pytest.mark.parametrize("shared_fill", [True, False])
@pytest.mark.parametrize("size", [4, 5, 6, 12, 27])
def test_vectors_that_pass_from_one_short_row_into_the_next(emulate, size, shared_fill):
    masks, fills = random_mask((515, 29), size / 30), -np.arange(515, dtype=np.int32)
    fills = fills[7:8] if shared_fill else fills
    find = lambda mask, fill: jaxcompact.findall(mask, size=size, fill_value=fill)
    args = masks, fills.squeeze()
    program = emulate(jax.vmap(find, (0, None if shared_fill else 0)), *args)
    assert_same(program(*args), flat_indices(masks, size, fills))


@pytest.mark.parametrize("length, launches", [(4 << 20, 2), (1024 * TILE, 2), (1024 * TILE + 1, 3)])
def test_scatter_sums_the_counts_of_up_to_1024_tiles(emulate, length, launches):
    mask = jax.ShapeDtypeStruct((length,), bool)
    find = lambda mask: jaxcompact.findall(mask, size=length // 2, return_count=True)
    assert emulate(find, mask).compiled.launches == launches


def test_a_thread_sums_the_counts_of_several_tiles(emulate):
    mask = random_mask(300 * TILE + 5, 0.002)
    mask[: 9 * TILE] = True  # More than 16 bits can count.
    find = lambda mask: jaxcompact.findall(mask, size=80_000, return_count=True)
    assert_same(emulate(find, mask)(mask), (flat_indices(mask, 80_000), np.int32(mask.sum())))


def test_wide_loads_and_shuffle_scans(emulate):
    mask = jax.ShapeDtypeStruct((1 << 24,), bool)
    program = emulate(lambda mask: jaxcompact.findall(mask, size=999), mask)
    kernels = {kernel.name: kernel for kernel in program.compiled.kernels}
    loads = set(re.findall(r"ld\.global\S*", kernels["jaxcompact_tile_count"].ptx))
    assert loads == {"ld.global.v4.b32"}
    assert all("shfl.sync.up" in kernels[name].ptx for name in KERNELS)
    assert max(kernel.registers for kernel in kernels.values()) <= 40


def test_values_move_with_no_index_array(emulate):
    mask, x = random_mask(50_000, 0.5), random_bits((50_000,), "float32")
    size = int(mask.sum())
    program = emulate(lambda mask, x: jaxcompact.compact(mask, x, size=size).values, mask, x)
    kept = program(mask, x)
    assert_same_bits(kept, x[mask])
    assert program.launched == WITHOUT_THE_SCAN and program.compiled.launches == 2
    (scatter,) = (c for c in program.compiled.calls.values() if c.kernel.name == KERNELS[2])
    assert scatter.outputs == [kept.nbytes]


def test_a_gradient_runs_on_the_kernels(emulate):
    mask, x = random_mask(20_000, 0.5), np.ones(20_000, np.float32)
    pull_back = lambda mask, x: jax.vjp(lambda x: jaxcompact.compress(mask, x, size=x.size), x)[1](
        x
    )
    program = emulate(pull_back, mask, x)
    assert_same(program(mask, x), (mask.astype(np.float32),))
    assert program.launched == [*KERNELS[:2], "jaxcompact_expand"]
    assert program.compiled.launches == 3
