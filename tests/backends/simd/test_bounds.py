"""Each kernel gives NumPy's result, stays inside its buffers, and writes only its work items."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

from devtools.processes import ROOT
from jaxcompact._backends.simd.compaction import plans as compaction
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._compaction.columns import Column, MaskAxis
from jaxcompact._compaction.scatter import Coordinates, Expand, Scatter
from jaxcompact._compaction.tile_count import WORD, Counted, Flags, TileCount
from jaxcompact._operators.reader import read_predicate
from jaxcompact._scans.block_scan import SumCounts
from tests.support.reference import compacted, expanded, flat_indices, rowwise
from tests.support.simd.catalogue import COUNT, KERNELS, ONE_PASS_WIDTHS
from tests.support.simd.guarded import running_guarded
from tests.support.tiers import SIMD_CPUS, SWEEP, quick_first

pytestmark = [pytest.mark.simd, pytest.mark.posix]

# The least and the most that each kernel takes.
WIDTHS = 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 32, 33, 64, 65
TILE = 4 * WORD  # Short tiles put many of their edges into a small input.
# Only a longer tile is walked as a thin one. These end within a test of words, and within a block.
LONG_TILES = 21 * WORD, 160 * WORD, 256 * WORD


def draw_case(rng, cpu):
    """Masks, a size for their results, and a tuning."""
    length = int(
        rng.choice(
            [
                rng.integers(1, 10),
                rng.integers(10, 70),
                32 * rng.integers(1, 9),
                rng.integers(70, 1500),
            ]
        )
    )
    rows = int(rng.choice([1, 3, min(2500 // length, 150)]))
    share = rng.choice([0, 0.002, 0.02, 0.5, 0.97, 1], (rows, -(-length // 200)))
    masks = rng.random((rows, length)) < share.repeat(200, axis=1)[:, :length]
    size = int(rng.choice([masks.sum(1).max(), length, rng.integers(2 * length)])) or 1
    task_bytes = int(rng.choice([masks.size, 30 * masks.size, 1 << 30]))
    return masks, size, SimdTuning(cpu, task_bytes=task_bytes, least_shared_bytes=0)


def draw_long_case(rng, cpu):
    """Masks whose density changes from tile to tile, with a few dense words in thin tiles."""
    rows, length, tile = rng.choice([1, 2]), rng.integers(5000, 25_000), rng.choice(LONG_TILES)
    shares = rng.choice([0, 0.001, 0.006, 0.025, 0.1, 0.25, 0.6, 1], (rows, length // tile + 1))
    masks = rng.random((rows, length)) < shares.repeat(tile, axis=1)[:, :length]
    masks[:, (start := rng.integers(length)) : start + rng.choice([20, 64])] = True
    size = int(masks.sum(1).max() * rng.choice([0.7, 1, 1.2]))
    tuning = SimdTuning(
        cpu, task_bytes=int(rng.choice([20 * length, 1 << 30])), least_shared_bytes=0
    )
    return masks, size, tuning, int(tile)


def draw_any_case(rng, cpu):
    return draw_long_case(rng, cpu) if rng.random() < 0.25 else (*draw_case(rng, cpu), TILE)


def count(tuning, flags, dtype, tile=TILE):
    words, counts = compaction.tile_count(tuning, TileCount(Flags(flags), dtype, tile=tile))
    return Counted(words, *compaction.sum_counts(tuning, SumCounts(counts)))


def draw_columns(rng, rows, length):
    draw = lambda *shape: rng.integers(0, 256, shape, np.uint8)
    fill_rows = rng.choice([1, rows])
    return [Column(draw(rows, length, width), draw(fill_rows, width)) for width in WIDTHS]


def check_case(rng, cpu, count_dtype=COUNT):
    masks, size, tuning, tile = draw_any_case(rng, cpu)
    (rows, length), dtype = masks.shape, np.dtype(rng.choice(["int32", "int64"]))
    flags = masks * rng.integers(1, 256, masks.shape, np.uint8)
    counted = count(tuning, flags, count_dtype, tile)
    whole_words = np.pad(masks, [(0, 0), (0, -length % WORD)])
    assert (counted.words == np.packbits(whole_words, 1, "little").view(np.uint32)).all()
    tile_ends = np.minimum(np.arange(tile, length + tile, tile), length)
    assert (counted.ends == masks.cumsum(1)[:, tile_ends - 1]).all()

    def check(found, reference, values, fill):
        fills = np.broadcast_to(fill, (rows, *fill.shape[1:]))
        assert np.array_equal(found, rowwise(reference, masks, values, fills))

    keep = lambda mask, x, fill: compacted(mask, x, size, fill)
    columns = draw_columns(rng, rows, length)
    moved = compaction.scatter(tuning, Scatter(counted, columns, size, tile=tile))
    for found, column in zip(moved, columns, strict=True):
        check(found, keep, *column)

    fill = np.full(1, -7, dtype)
    of_flags = counted._replace(flags=Flags(flags) if rng.random() < 0.5 else None)
    (found,) = compaction.scatter(tuning, Scatter(of_flags, [Column(None, fill)], size, tile=tile))
    check(found, keep, np.indices(masks.shape, dtype)[1], fill)

    middle, last = map(int, rng.choice([1, 2, 7, 64, 1000], 2))
    axes = MaskAxis(middle * last, None), MaskAxis(last, middle), MaskAxis(1, last)
    call = Coordinates(of_flags, [Column(None, fill)] * 3, size, mask_axes=axes, tile=tile)
    coordinates = np.unravel_index(np.indices(masks.shape)[1], (length, middle, last))
    for found, expected in zip(compaction.scatter(tuning, call), coordinates, strict=True):
        check(found, keep, expected.astype(dtype), fill)

    uncounted = counted._replace(flags=Flags(flags))
    # With so high a threshold, a task has whole rows. With 0, tasks share them in chunks.
    tuning = dataclasses.replace(tuning, least_shared_bytes=int(rng.choice([0, 1 << 40])))
    in_one_pass = lambda call: compaction.scatter_in_one_pass(
        tuning, dataclasses.replace(call, tile=tile)
    )
    for column in (c for c in columns if c.values.shape[-1] in ONE_PASS_WIDTHS):
        check(*in_one_pass(Scatter(uncounted, [column], size)), keep, *column)
    (found,) = in_one_pass(Scatter(uncounted, [Column(None, fill)], size))
    check(found, keep, np.indices(masks.shape, dtype)[1], fill)
    found = in_one_pass(dataclasses.replace(call, counted=uncounted))
    assert np.array_equal(found, compaction.scatter(tuning, call))

    columns = draw_columns(rng, rows, size)
    moved = compaction.move_columns(tuning, Expand(counted, columns, length, tile=tile))
    for found, column in zip(moved, columns, strict=True):
        check(found, expanded, *column)


@pytest.mark.parametrize("cases", [60, pytest.param(2000, marks=SWEEP)])
@pytest.mark.parametrize("side", quick_first(["start", "end"], ["end"]))
@pytest.mark.parametrize("cpu", SIMD_CPUS)
def test_every_kernel_against_an_inaccessible_page(cpu, side, cases):
    rng = np.random.default_rng(cases + len(side))
    with running_guarded(cpu, side) as ran:
        for _ in range(cases):
            check_case(rng, cpu)
    assert ran == set(KERNELS)


@pytest.mark.slow
def test_counts_of_64_bits_against_an_inaccessible_page():
    rng = np.random.default_rng(0)
    with running_guarded(None, "end"):
        for _ in range(30):
            check_case(rng, None, np.dtype(np.int64))


@pytest.mark.slow
@pytest.mark.parametrize("cpu", SIMD_CPUS)
def test_coordinates_are_exact_at_the_end_of_the_longest_mask(cpu):
    length, tile, fill = 1 << 31, 1 << 13, np.zeros(1, np.int32)
    tail = np.random.default_rng(0).random(2 * tile) < np.repeat([0.002, 0.6], tile)
    words, ends = np.zeros((1, length // WORD), np.uint32), np.zeros((1, length // tile), np.int32)
    words[0, -tail.size // WORD :] = np.packbits(tail, bitorder="little").view(np.uint32)
    ends[0, -2:] = tail[:tile].sum(), tail.sum()
    axes = (
        MaskAxis(7, None),
        MaskAxis(1, 46_341),
        MaskAxis(3, (1 << 29) + 1),
        MaskAxis(length - 9, 2),
    )
    move = lambda *mask: compaction.scatter(
        SimdTuning(cpu),
        Coordinates(Counted(*mask), [Column(None, fill)] * 4, int(tail.sum()), mask_axes=axes),
    )
    positions = length - tail.size + np.flatnonzero(tail)
    for (found,), axis in zip(jax.jit(move)(words, ends), axes, strict=True):
        assert np.array_equal(found, positions // axis.stride % (axis.length or length))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("dtype", quick_first(["int8", "int16", "float32", "float64"], ["float32"]))
def test_predicates_against_an_inaccessible_page(side, dtype):
    rng = np.random.default_rng(0)
    with running_guarded(None, side), jax.enable_x64(True):
        test, _ = read_predicate(
            jax.make_jaxpr(lambda v: v < np.ones((), dtype))(np.ones(2, dtype))
        )
        for _ in range(20):
            masks, _, tuning = draw_case(rng, None)
            x = rng.integers(-99, 99, masks.shape).astype(dtype)
            limits = x[: rng.choice([1, len(x)]), 0]
            call = TileCount(Flags(x, (limits,), test), np.dtype("int32"), tile=TILE)
            words, counts = compaction.tile_count(tuning, call)
            expected = np.pad(x < limits[:, None], [(0, 0), (0, -x.shape[1] % WORD)])
            assert (words == np.packbits(expected, 1, "little").view(np.uint32)).all()
            assert (counts.sum(1) == expected.sum(1)).all()
            uncounted, fill = Counted(words, counts, call.flags), np.zeros(1, np.int32)
            (found,) = compaction.scatter_in_one_pass(
                tuning, Scatter(uncounted, [Column(None, fill)], 9)
            )
            assert np.array_equal(found, flat_indices(expected, 9))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("cpu", SIMD_CPUS)
@pytest.mark.slow
def test_words_and_ends_of_junk_do_no_harm(cpu, side):
    """A branch that `vmap` has made unconditional may be run on residuals that nothing wrote."""
    rng = np.random.default_rng(0)
    with running_guarded(cpu, side):
        for _ in range(30):
            masks, size, tuning, tile = draw_any_case(rng, cpu)
            (rows, length), dtype = masks.shape, np.dtype(np.int64 if cpu is None else COUNT)
            words, ends, _ = count(tuning, masks, dtype, tile)
            limit = rng.choice([9, length, np.iinfo(dtype).max])
            junk = Counted(
                rng.integers(0, 1 << WORD, words.shape, np.uint32)
                >> rng.choice(np.uint32([0, 31])),
                rng.integers(-limit, limit, ends.shape, dtype),
            )
            columns = [*draw_columns(rng, rows, length), Column(None, np.zeros(1, dtype))]
            axes = MaskAxis(7, None), MaskAxis(1, 7)
            compaction.scatter(
                tuning, Coordinates(junk, columns[-1:] * 2, size, mask_axes=axes, tile=tile)
            )
            moved = compaction.scatter(tuning, Scatter(junk, columns, size, tile=tile))
            assert all(x.shape[:2] == (rows, size) for x in moved)
            moved = compaction.move_columns(
                tuning, Expand(junk, draw_columns(rng, rows, size), length, tile=tile)
            )
            assert all(x.shape[:2] == masks.shape for x in moved)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault, outcome",
    [
        ("self.source_stop = self.source_stop + 8", "Segmentation fault"),
        (
            "self.result_stop = stop + select(stop == record.result_length, 8, 0)",
            "Segmentation fault",
        ),
        (
            "self.result_stop = stop + select(stop + 8 < record.result_length, 8, 0)",
            "AssertionError",
        ),
    ],
)
def test_a_planted_fault_is_caught(fault, outcome):
    code = f"""
from jaxcompact._backends.simd.compaction.columns import ColumnBuffers
from jaxcompact._backends.simd.lang import select
sound = ColumnBuffers.__init__
def faulty(self, size, record, rows, stop):
    sound(self, size, record, rows, stop)
    {fault}
ColumnBuffers.__init__ = faulty
import runpy
runpy.run_path({__file__!r})["test_every_kernel_against_an_inaccessible_page"](None, "end", 60)"""
    command = [sys.executable, "-X", "faulthandler", "-c", code]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert outcome in done.stderr, done.stderr
