"""The hardware command's logic, on whatever device is here."""

import json
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from benchmarks import hardware, race, stages, stress
from benchmarks.peers import NUMPY
from tests.processes import python


@pytest.mark.slow
def test_it_checks_times_and_writes_json(tmp_path):
    small = ["--lengths", "20000", "--repeats", "1", "--rounds", "1", "--output", tmp_path]
    table = python("-m", "benchmarks.hardware", *small, "--tests", "portable and test_prng_keys")
    summary = json.loads((tmp_path / "hardware.json").read_text())
    assert "1 passed" in table and all(check["passed"] for check in summary["checks"])
    speedups = summary["speedups"]["wall_ms"]
    assert {"mask", "predicate", "values", "int32 cumsum", "LOOKBACK_TILE"} <= speedups.keys()
    assert {"jnp", "copy"} <= speedups["mask"].keys()


@pytest.mark.parametrize(
    "stage, ending, passed",
    [
        ("races", "time.sleep(99)", False),
        ("timings", "time.sleep(99)", None),
        ("timings", "1 / 0", False),
    ],
)
def test_a_stage_that_hangs_or_crashes_keeps_what_it_found(stage, ending, passed):
    command = [sys.executable, "-c", f"import time; print('{{}}', flush=True); {ending}"]
    found, last = hardware.run_stage(stage, command, seconds=1)
    assert found == {} and last["passed"] is passed


def test_checks_that_time_leaves_out_are_no_pass(tmp_path, capsys):
    assert hardware.main(["--seconds", "0", "--output", str(tmp_path)]) == 1
    assert "| conformance | FAILED | ran out of time |" in capsys.readouterr().out


def test_a_wrong_result_fails_its_case_and_no_other():
    negate = {race.OURS: race.jitted(jnp.negative, np.ones(3, np.float32))}
    cases = [race.Case("group", "label", sign * np.ones(3), negate) for sign in (1, -1)]
    wrong, right = stages.timed(cases, rounds=1)
    assert wrong["passed"] is False and "wall_ms" in right


def test_a_result_that_differs_now_and_then_is_counted():
    calls = iter([lambda x: x.at[0, 0].min(2), lambda x: x])
    x = jnp.arange(5).reshape(1, 5)  # Two of its five rotations start above 2.
    assert stress._count_wrong(lambda x: next(calls)(x), x, 0) == 20


def test_a_misread_view_fails(monkeypatch):
    monkeypatch.setattr(jaxcompact, "findall", lambda x: np.flatnonzero(x)[1:])
    assert not any(entry["passed"] for entry in stress.unaligned_views([NUMPY]))
