"""The cost report's figures, held as budgets."""

import types

import pytest

from benchmarks import costs

# For each call: launches, traffic over the minimum, and its kernels' instructions per element.
BUDGETS = {
    "mask, auto": (3, 1.2, {0.1: 13, 0.5: 27, 0.9: 38}),
    "mask, lookback": (2, 1.1, {0.1: 13, 0.5: 27, 0.9: 39}),
    "predicate, auto": (3, 1.15, {0.1: 21, 0.5: 34, 0.9: 45}),
    "predicate, lookback": (2, 1.1, {0.1: 21, 0.5: 34, 0.9: 46}),
    "values, auto": (3, 1.15, {0.1: 15, 0.5: 30, 0.9: 43}),
    "values, lookback": (2, 1.1, {0.1: 15, 0.5: 30, 0.9: 44}),
    "expand": (3, 1.2, {0.5: 33}),
    "rows of 1,000": (1, 1.05, {0.5: 39}),
    "rows of 32": (1, 1.05, {0.5: 44}),
    "scan, auto": (3, 1.55, {None: 67}),
    "scan, lookback": (2, 1.05, {None: 39}),
    "scan, rows of 32": (1, 1.05, {None: 28}),
    "scan, rows of 1,024": (1, 1.05, {None: 34}),
    "scan, middle axis": (1, 1.05, {None: 9}),
}
BY_NAME = {
    f"{name}, {selectivity}" if selectivity else name: (launches, traffic, instructions)
    for name, (launches, traffic, by_selectivity) in BUDGETS.items()
    for selectivity, instructions in by_selectivity.items()
}


def speed(name):
    """CI takes each call at the selectivity where its traffic is highest."""
    worst = "0.9" if name.startswith("values") else "0.1"
    if name.startswith(("mask", "predicate", "values")) and not name.endswith(worst):
        return pytest.mark.sweep
    return () if name == "predicate, auto, 0.1" else pytest.mark.slow


def test_every_call_in_the_report_has_a_budget():
    assert BY_NAME.keys() == costs.WORKLOADS.keys()


@pytest.mark.kernel
@pytest.mark.parametrize("name", [pytest.param(name, marks=speed(name)) for name in BY_NAME])
def test_a_call_keeps_to_its_budget(emulate, name):
    launches, traffic, instructions = BY_NAME[name]
    totals, kernels = costs.measure(name)
    assert totals["launches"] == launches and totals["traffic"] <= traffic
    assert sum(kernel["instructions per element"] for kernel in kernels) <= instructions
    for kernel in kernels:
        assert kernel["spilled bytes"] == 0 and kernel["registers"] <= 64
        assert kernel["occupancy"] >= 0.5 and kernel["shared bytes"] <= 22 * 1024
        assert kernel["barriers"] <= 6 and kernel["bank conflicts per request"] <= 1.2


@pytest.mark.kernel
@pytest.mark.slow
def test_the_report_follows_the_tile_size(emulate):
    with costs.tuned("TILE", 4096):
        table = costs.render(["mask, auto, 0.5"])
    assert "| scatter |" in table and "| 11264 |" in table  # half of the list of hits


@pytest.mark.parametrize(
    "threads, registers, shared_bytes, share",
    [(128, 32, 0, 1), (128, 72, 0, 7 / 16), (128, 32, 19456, 11 / 16), (1024, 33, 0, 0.5)],
)
def test_occupancy(threads, registers, shared_bytes, share):
    kernel = types.SimpleNamespace(threads=threads, registers=registers, shared_bytes=shared_bytes)
    assert costs.occupancy(kernel) == share
