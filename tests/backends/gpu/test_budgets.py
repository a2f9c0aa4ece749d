"""The cost report's figures, held as budgets."""

import re
import types
from typing import NamedTuple

import pytest

from tests.support import costs, variants
from tests.support.emulator import sass

# For each call: launches, traffic over the minimum, and its kernels' instructions per element.
BUDGETS = {
    "mask, auto": (2, 1.2, {0.1: 13, 0.5: 27, 0.9: 38}),
    "mask, lookback": (2, 1.1, {0.1: 13, 0.5: 27, 0.9: 39}),
    "predicate, auto": (2, 1.15, {0.1: 21, 0.5: 34, 0.9: 45}),
    "predicate, lookback": (2, 1.1, {0.1: 21, 0.5: 34, 0.9: 46}),
    "values, auto": (2, 1.15, {0.1: 15, 0.5: 30, 0.9: 43}),
    "values, lookback": (2, 1.1, {0.1: 15, 0.5: 30, 0.9: 44}),
    "values and indices": (2, 1.1, {0.5: 32}),
    "compact by a predicate, 3 steps": (3, 1.8, {0.5: 35}),
    "compact by a predicate": (2, 1.2, {0.5: 35}),
    "expand": (2, 1.2, {0.5: 33}),
    "rows of 1,000": (1, 1.05, {0.5: 30}),
    "rows of 32": (1, 1.05, {0.5: 33}),
    "scan, 3 passes": (3, 1.55, {None: 26}),
    "scan, long row": (2, 1.05, {None: 22}),
    "scan, outer axis, 3 passes": (3, 1.55, {None: 13}),
    "scan, outer axis": (2, 1.1, {None: 30}),
    "scan, rows of 32": (1, 1.05, {None: 28}),
    "scan, rows of 1,024": (1, 1.05, {None: 30}),
    "scan, middle axis": (1, 1.05, {None: 8}),
    "group_by, 4 groups": (3, 1.7, {None: 95}),
    "group_by, 64 groups": (3, 1.9, {None: 115}),
    "group_by, 256 groups": (4, 2.5, {None: 135}),
    "partition": (4, 1.1, {0.5: 45}),
    "segment_reduce": (5, 1.3, {None: 37}),
}
BY_NAME = {
    f"{name}, {selectivity}" if selectivity else name: (launches, traffic, instructions)
    for name, (launches, traffic, by_selectivity) in BUDGETS.items()
    for selectivity, instructions in by_selectivity.items()
}


class Room(NamedTuple):
    registers: int
    occupancy: float
    shared_kib: int


# 64 registers let a multiprocessor hold half of its threads, which hides memory's latency.
USUAL = Room(64, 0.5, 22)
LARGE_TILES = Room(64, 0.5, 44)  # A counting sort holds its tile twice, and a row is held whole.
# A scan's tiles fill the shared memory with six or seven blocks, and registers must allow as many.
SCAN_TILES = Room(72, 6 / 16, 34)
# "auto" doesn't look back for such large elements, whose polls take many registers.
WIDE_LOOK_BACK = Room(128, 0.25, 34)


def room_for(call, form=""):
    if call.startswith("scan") or (call in variants.SCANS and form != "a block per row"):
        is_wide = "look-back" in form and call in ("8 sums", *variants.SMALL_ARRAYS)
        has_tiles = "look-back" in form or form == "3 passes" or not form
        return WIDE_LOOK_BACK if is_wide else SCAN_TILES if has_tiles else USUAL
    return LARGE_TILES if call in variants.SCANS or re.search("group_by|segment", call) else USUAL


def check_room(figures, room):
    assert figures["registers"] <= room.registers and figures["occupancy"] >= room.occupancy
    assert figures["spilled bytes"] == 0 and figures["shared bytes"] <= 1024 * room.shared_kib


def speed(name):
    """CI takes each call at the selectivity where its traffic is highest."""
    worst = "0.9" if name.startswith("values") else "0.1"
    if name.startswith(("mask,", "predicate,", "values,")) and not name.endswith(worst):
        return pytest.mark.sweep
    return () if name == "predicate, auto, 0.1" else pytest.mark.slow


def test_every_call_in_the_report_has_a_budget():
    assert BY_NAME.keys() == costs.WORKLOADS.keys()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [pytest.param(name, marks=speed(name)) for name in BY_NAME])
def test_a_call_keeps_to_its_budget(emulate, name):
    launches, traffic, instructions = BY_NAME[name]
    totals, kernels = costs.measure(name)
    assert totals["launches"] == launches and totals["traffic"] <= traffic
    assert sum(kernel["instructions per element"] for kernel in kernels) <= instructions
    for kernel in kernels:
        check_room(kernel, room_for(name))
        if kernel["loaded"] >= 0.2:  # It streams, so it must hide the latency of memory.
            # Beside a column of indices, 8 loads of values would take 96 registers.
            assert kernel["loads in flight"] >= (4 if name.startswith("values and") else 8)
        if name.startswith(("scan, 3 passes", "scan, long row", "scan, rows of 1,024")):  # in tiles
            assert kernel["shuffles per element"] <= 2
        assert kernel["barriers"] <= (9 if name == "segment_reduce" else 7)
        # A histogram's random keys meet in the banks.
        assert kernel["bank conflicts per request"] <= (2 if "256 groups" in name else 1.2)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("call, form", variants.VARIANTS)
def test_a_variant_keeps_to_its_budget(emulate, call, form):
    check_room(costs.footprint(call, form), room_for(call, form))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("form", costs.RECURRENCES)
def test_exponents_about_double_the_instructions_of_a_recurrence(emulate, form):
    plain, with_exponents = costs.recurrence_instructions(form)
    # Three passes, which are not the default, compute each tile's total with exponents twice.
    assert with_exponents <= (2.2 if form == "3 passes" else 2) * plain


@pytest.mark.gpu
@pytest.mark.slow
def test_the_report_lists_variants(emulate):
    assert "| indices | long row | " in costs.render_variants([("indices", "long row")])


@pytest.mark.gpu
@pytest.mark.slow
def test_the_report_follows_the_tile_size(emulate):
    table = costs.render(["mask, auto, 0.5"], costs.tuned("tile", 4096))
    assert "| scatter |" in table and "| 9216 |" in table  # half of the list of hits


@pytest.mark.parametrize(
    "threads, registers, shared_bytes, share",
    [(128, 32, 0, 1), (128, 72, 0, 7 / 16), (128, 32, 19456, 11 / 16), (1024, 33, 0, 0.5)],
)
def test_occupancy(threads, registers, shared_bytes, share):
    kernel = types.SimpleNamespace(threads=threads, registers=registers, shared_bytes=shared_bytes)
    assert costs.occupancy(kernel) == share


def test_a_load_is_in_flight_until_its_result_is_read():
    first, second = "@P0 LDG.E R2, desc[UR4][R8.64]", "LDG.E.128 R4, desc[UR4][R8.64+0x80]"
    assert sass.loads_in_flight([first, second, "IADD3 R0, R2, R5, RZ"]) == 5
    assert sass.loads_in_flight([first, "STS [R1], R2", second]) == 4
