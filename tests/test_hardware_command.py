"""The hardware command's logic, on whatever device is here."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from benchmarks import hardware, stress
from benchmarks.peers import NUMPY
from tests.processes import python


@pytest.mark.slow
def test_it_checks_times_and_writes_json(tmp_path):
    small = ["--lengths", "20000", "--repeats", "1", "--rounds", "1", "--output", tmp_path]
    table = python("-m", "benchmarks.hardware", *small, "--tests", "cpu and test_prng_keys")
    summary = json.loads((tmp_path / "hardware.json").read_text())
    assert not summary["cut short"] and "1 passed" in table and "FAILED" not in table
    speedups = summary["speedups"]["wall_ms"]
    assert {"mask", "predicate", "values", "int32 cumsum", "LOOKBACK_TILE"} <= speedups.keys()
    assert {"jnp", "copy"} <= speedups["mask"].keys()


def test_checks_that_time_leaves_out_are_no_pass(tmp_path, capsys):
    assert hardware.main(["--seconds", "0", "--output", str(tmp_path)]) == 1
    assert "Time ran out during: conformance" in capsys.readouterr().out


def test_a_suite_that_overruns_fails():
    (entry,) = hardware.conformance(hardware.parse_arguments([]), deadline=0)
    assert not entry["passed"]


def test_a_result_that_differs_now_and_then_is_counted():
    calls = iter([lambda x: x.at[0, 0].min(2), lambda x: x])
    x = jnp.arange(5).reshape(1, 5)  # Two of its five rotations start above 2.
    assert stress._count_wrong(lambda x: next(calls)(x), x, 0) == 20


def test_a_misread_view_fails(monkeypatch):
    monkeypatch.setattr(jaxcompact, "findall", lambda x: np.flatnonzero(x)[1:])
    assert not any(entry["passed"] for entry in stress.unaligned_views([NUMPY]))
