"""The cost report's figures, held as budgets."""

import re
import types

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
    "compact by a predicate, auto": (2, 1.8, {0.5: 35}),
    "compact by a predicate, lookback": (2, 1.05, {0.5: 38}),
    "expand": (2, 1.2, {0.5: 33}),
    "rows of 1,000": (1, 1.05, {0.5: 30}),
    "rows of 32": (1, 1.05, {0.5: 33}),
    "scan, auto": (3, 1.55, {None: 26}),
    "scan, lookback": (2, 1.05, {None: 19}),
    "scan, lookback, float32": (2, 1.05, {None: 20}),
    "scan, lookback, outer axis": (2, 1.05, {None: 22}),
    "scan, outer axis": (3, 1.55, {None: 18}),
    "scan, rows of 32": (1, 1.05, {None: 28}),
    "scan, rows of 1,024": (1, 1.05, {None: 20}),
    "scan, middle axis": (1, 1.05, {None: 9}),
    "group_by, 4 groups": (3, 1.7, {None: 135}),
    "group_by, 64 groups": (3, 1.9, {None: 220}),
    "group_by, 256 groups": (5, 2.5, {None: 340}),
    "partition": (4, 1.1, {0.5: 45}),
    "segment_reduce, auto": (8, 3.6, {None: 80}),
    "segment_reduce, lookback": (7, 2.35, {None: 54}),
}
BY_NAME = {
    f"{name}, {selectivity}" if selectivity else name: (launches, traffic, instructions)
    for name, (launches, traffic, by_selectivity) in BUDGETS.items()
    for selectivity, instructions in by_selectivity.items()
}
# The registers and the occupancy of the variants that need more than the others.
LARGER = {
    # Each lane of the first warp holds and polls several totals of 32 bytes.
    ("8 sums", "outer axis, look-back"): (80, 0.375),
    # Its tile of values in shared memory leaves room for 7 blocks. JAX 0.12.2's code leaves 6.
    ("compact by a predicate", "look-back"): (80, 0.375),
    # A thread holds 16 pairs in place of 8, so more loads are in flight though fewer threads are.
    ("linear_recurrence", "long row"): (72, 7 / 16),
    ("linear_recurrence", "long row in vectors"): (80, 0.375),
    ("linear_recurrence", "look-back"): (96, 5 / 16),
    ("linear_recurrence", "look-back in vectors"): (80, 0.375),
    # A thread holds three elements of 12 words.
    ("3 x 3 with a vector", "long row"): (72, 0.25),
    ("3 x 3 with a vector", "look-back"): (72, 0.25),
}


def stages_values(*names):
    """Whether the kernel keeps a tile of values in shared memory, to read them only once."""
    return bool(re.match(r"compact by a predicate, look-?back", ", ".join(names)))


def most_shared_bytes(*names):
    """A counting sort holds its tile twice."""
    return 1024 * (44 if "group_by" in names[0] else 30 if stages_values(*names) else 22)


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
        assert kernel["spilled bytes"] == 0 and kernel["registers"] <= 64
        assert kernel["occupancy"] >= (7 / 16 if stages_values(name) else 0.5)
        if kernel["loaded"] >= 0.2:  # It streams, so it must hide the latency of memory.
            # Beside a column of indices, 8 loads of values would take 96 registers.
            assert kernel["loads in flight"] >= (4 if name.startswith("values and") else 8)
        assert kernel["shared bytes"] <= most_shared_bytes(name)
        if name.startswith(("scan, auto", "scan, lookback", "scan, rows of 1,024")):  # in tiles
            assert kernel["shuffles per element"] <= 2
        assert kernel["barriers"] <= 6 and kernel["bank conflicts per request"] <= 1.2


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("call, form", variants.VARIANTS)
def test_a_variant_keeps_to_its_budget(emulate, call, form):
    """64 registers let a multiprocessor hold half of its threads, which hides memory's latency."""
    figures = costs.footprint(call, form)
    registers, occupancy = LARGER.get((call, form), (64, 0.5))
    assert figures["registers"] <= registers and figures["occupancy"] >= occupancy
    assert figures["spilled bytes"] == 0 and figures["shared bytes"] <= most_shared_bytes(
        call, form
    )


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("form", costs.RECURRENCES)
def test_exponents_at_most_double_the_instructions_of_a_recurrence(emulate, form):
    plain, with_exponents = costs.recurrence_instructions(form)
    assert with_exponents <= 2 * plain


@pytest.mark.gpu
@pytest.mark.slow
def test_the_report_lists_variants(emulate):
    assert "| indices | long row | " in costs.render_variants([("indices", "long row")])


@pytest.mark.gpu
@pytest.mark.slow
def test_the_report_follows_the_tile_size(emulate):
    table = costs.render(["mask, auto, 0.5"], costs.tuned("tile", 4096))
    assert "| scatter |" in table and "| 11264 |" in table  # half of the list of hits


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
