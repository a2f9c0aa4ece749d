"""The hunt draws repeatable cases, notices wrong values, and says how to rerun a loss."""

import dataclasses

import jax
import numpy as np
import pytest

from benchmarks.harness.race import OURS
from benchmarks.hunt import __main__ as hunt
from benchmarks.hunt.hazards import is_no_worse

SMALL = ["--elements", "3000"]


@pytest.fixture(autouse=True)
def with_jaxs_usual_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def test_a_case_is_the_same_when_drawn_alone():
    labels = lambda seed, numbers: [hunt.draw(seed, k, 3000).label for k in numbers]
    first = labels(0, range(6))
    assert labels(0, [4]) == [first[4]] and len(set(first + labels(1, range(6)))) == 12


@pytest.mark.parametrize(
    "cases, flags",
    [
        pytest.param(6, [], marks=pytest.mark.slow),
        pytest.param(4, ["--against-off"], marks=[pytest.mark.slow, pytest.mark.simd]),
        pytest.param(6, ["--installed", "--elements", "99999"], marks=pytest.mark.slow),
        pytest.param(150, ["--seed", "77"], marks=pytest.mark.sweep),
        pytest.param(24, ["--known"], marks=pytest.mark.sweep),
        pytest.param(4, ["--half-gradients"], marks=pytest.mark.slow),
    ],
)
def test_every_value_is_right(cases, flags, capsys):
    assert hunt.main([*SMALL, "--cases", str(cases), *flags]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"{cases} cases on JAX")


@pytest.mark.slow
def test_reductions_are_right(monkeypatch):
    for family in "draw_scan", "draw_compaction":
        monkeypatch.setattr(hunt, family, hunt.draw_reduction)
    assert hunt.main([*SMALL, "--cases", "3"]) == 0


@pytest.mark.slow
def test_a_wrong_value_fails_the_command(monkeypatch, capsys):
    job = hunt.draw(0, 0, 3000)
    right = job.spellings[OURS]
    wrong = lambda *xs: jax.tree.map(lambda y: y + 1, right(*xs))
    faulty = dataclasses.replace(job, spellings={**job.spellings, OURS: wrong})
    monkeypatch.setattr(hunt, "draw", lambda *_: faulty)
    assert hunt.main([*SMALL, "--cases", "1"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("ours_ms, losses", [(1.0, 1), (0.04, 0)], ids=["a loss", "noise"])
def test_a_loss_is_printed_with_its_command(monkeypatch, capsys, ours_ms, losses):
    outcome = hunt.Outcome(ours_ms, "tree", 0.6 * ours_ms, {OURS: 0.1})
    monkeypatch.setattr(hunt, "run", lambda *_: outcome)
    hunt.main([*SMALL, "--seed", "5", "--only", "3", "--no-simd"])
    printed = capsys.readouterr().out
    assert printed.count("benchmarks.hunt --seed 5 --elements 3000 --no-simd --only 3") == losses
    assert f"{losses} under 0.8x, 0 under 0.5x" in printed


@pytest.mark.parametrize(
    "on, off, is_fine",
    [(np.nan, 1, False), (0, 1, False), (np.nan, np.nan, True), (1, np.nan, True), (1, 1, True)],
)
def test_only_a_result_that_is_worse_than_off_counts(on, off, is_fine):
    results = (np.float32([x, 2, np.inf]) for x in (on, off))
    assert is_no_worse(*results, np.float64([1, 2, 1e99]), tolerance=1e-3) == is_fine


def test_scratch_of_over_twice_as_much_is_printed():
    outcome = lambda scratch: hunt.Outcome(1, hunt.OFF, 1, {OURS: 0.1}, scratch, 10**6)
    assert "SCRATCH" in hunt.describe(outcome(3_000_001))
    assert "SCRATCH" not in hunt.describe(outcome(3_000_000))
