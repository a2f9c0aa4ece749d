"""The cost report's figures, held as budgets."""

import types

import pytest

from tests.support import costs, variants

# For each call: launches, traffic over the minimum, and its kernels' instructions per element.
BUDGETS = {
    "mask, auto": (2, 1.2, {0.1: 13, 0.5: 27, 0.9: 38}),
    "mask, lookback": (2, 1.1, {0.1: 13, 0.5: 27, 0.9: 39}),
    "predicate, auto": (2, 1.15, {0.1: 21, 0.5: 34, 0.9: 45}),
    "predicate, lookback": (2, 1.1, {0.1: 21, 0.5: 34, 0.9: 46}),
    "values, auto": (2, 1.15, {0.1: 15, 0.5: 30, 0.9: 43}),
    "values, lookback": (2, 1.1, {0.1: 15, 0.5: 30, 0.9: 44}),
    "values and indices": (2, 1.1, {0.5: 32}),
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
}
BY_NAME = {
    f"{name}, {selectivity}" if selectivity else name: (launches, traffic, instructions)
    for name, (launches, traffic, by_selectivity) in BUDGETS.items()
    for selectivity, instructions in by_selectivity.items()
}


def most_shared_bytes(call):
    """A counting sort holds its tile twice."""
    return 1024 * (44 if "group_by" in call else 22)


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
        assert kernel["occupancy"] >= 0.5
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
    # Each lane of this variant's first warp holds and polls several totals of 32 bytes.
    is_the_widest = (call, form) == ("8 sums", "outer axis, look-back")
    registers, occupancy = (80, 0.375) if is_the_widest else (64, 0.5)
    assert figures["registers"] <= registers and figures["occupancy"] >= occupancy
    assert figures["spilled bytes"] == 0 and figures["shared bytes"] <= most_shared_bytes(call)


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
