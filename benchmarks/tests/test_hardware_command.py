"""The hardware command's logic, on a CPU."""

import concurrent.futures
import itertools
import json
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import jaxcompact
from benchmarks.hardware import __main__ as command
from benchmarks.hardware import checks, programs, races, stress, supervisor, worker
from benchmarks.hardware.stages import STAGES, Stage
from benchmarks.hardware.turns import turn
from benchmarks.harness import race
from benchmarks.harness.peers import on_gpu
from devtools.device_checks import gradients, in_loops, on_slices
from devtools.processes import put_on_path, python
from devtools.tunings import SWEEP
from jaxcompact._selfcheck.operations import Check

pytestmark = [pytest.mark.posix, pytest.mark.skipif(on_gpu(), reason="run the command itself")]
SETTINGS = types.SimpleNamespace(lengths=[20_000], rounds=1, output="nowhere")


@pytest.mark.slow
def test_it_checks_times_and_writes_json(tmp_path):
    small = ["--lengths", "20000", "9000", "--repeats", "1", "--rounds", "1", "--output", tmp_path]
    small += [
        "--stages",
        "defaults",
        "headline",
        "repeats",
        "algorithms",
        "views",
        "suite",
        "tiles",
    ]
    small += ["--only", r"machine|cumsum of|^mask.*0\.5|suite|bool.*numpy|scan, \(1|back_tile$"]
    table = python("-m", "benchmarks.hardware", *small, "--tests", "test_prng_keys")
    summary = json.loads((tmp_path / "hardware.json").read_text())
    assert "1 passed" in table and "FAILED" not in table and summary["machine"]["jax"]
    passed = [check["check"] for check in summary["checks"] if check["passed"]]
    assert passed[0].startswith("cumsum of") and any("DLPack" in name for name in passed)
    speedups = summary["speedups"]["wall_ms"]
    assert {"mask", "mask, by algorithm", "lookback_tile"} == speedups.keys()
    assert {"jnp", "copy"} <= speedups["mask"].keys()


def test_three_runs_fit_half_an_hour_and_the_first_decides_the_defaults():
    runs = [command.parse_arguments(["--run", number]) for number in "123"]
    assert runs[0].stages == ["defaults", "headline", "repeats", "algorithms"]
    assert [stage for run in runs for stage in run.stages] == list(STAGES)
    assert max(run.seconds for run in runs) < 570 and sum(run.seconds for run in runs) <= 24 * 60
    assert len({run.report for run in runs}) == 3
    assert not any(STAGES[run.stages[0]].races_cub for run in runs)  # It would wait for nvcc.


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["headline", "shapes", "grouping"])
def test_every_contender_of_every_workload_is_right(stage):
    for name, job in STAGES[stage].jobs(SETTINGS).items():
        (result,) = job()
        assert list(result["wall_ms"]) == [race.OURS, "jnp", "copy"], name


@pytest.mark.sweep
def test_the_stages_of_algorithms_and_of_tunings():
    for name, job in (races.algorithms(SETTINGS) | races.tunings(SETTINGS)).items():
        (result,) = job()
        assert race.OURS in result["wall_ms"], name
    for job in stress.repeat_jobs(types.SimpleNamespace(lengths=[80_000], repeats=2)).values():
        assert all(check["passed"] for check in job())


def test_every_tuning_has_a_workload():
    assert {steered for steered, _ in SWEEP.values()} == races._STEERED.keys()


# Follows the worker's protocol without loading JAX. The second of its three jobs goes wrong.
FAULTY_WORKER = """
import json, os, sys, time
say = lambda **entry: print(json.dumps(entry), flush=True)
for number in range(3)[int(sys.argv[1]) :: int(sys.argv[2])]:
    say(starting=f"job {number}", number=number)
    if number == 1: %s
    say(check=f"job {number}", passed=True)
    say(finished=f"job {number}")
"""


def verdicts(code, seconds=60, **stage):
    entries, program = [], [sys.executable, "-c", code]
    stage = Stage(None, 1, seconds, **stage)
    supervisor.run_stage("stage", stage, program, time.monotonic() + seconds, entries.append)
    return sorted((entry["check"], entry["passed"]) for entry in entries)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("fault", ["os._exit(134)", "time.sleep(99)"])
def test_a_crash_or_a_hang_loses_one_job(fault, processes):
    found = verdicts(FAULTY_WORKER % fault, job_seconds=2, processes=processes)
    assert found == [("job 0", True), ("job 1", False), ("job 2", True)]


@pytest.mark.slow
def test_waiting_for_a_turn_is_no_hang():
    waits = "say(waiting=True); time.sleep(3); say(waiting=False)"
    assert all(passed for _, passed in verdicts(FAULTY_WORKER % waits, job_seconds=2))


def test_workers_prepare_together_and_are_timed_alone():
    def has_a_turn(alone):
        with turn(alone):
            return True

    with concurrent.futures.ThreadPoolExecutor(1) as other:
        for first, second in (False, False), (False, True), (True, False):
            with turn(first):
                waiting = other.submit(has_a_turn, second)
                concurrent.futures.wait([waiting], timeout=0.1 if first or second else 60)
                assert waiting.done() == (not first and not second)
            assert waiting.result(timeout=60)


def test_a_worker_that_stops_between_jobs_loses_none():
    found = verdicts(FAULTY_WORKER % "say(finished='job 1'); sys.exit(1)")
    assert found == [("job 0", True), ("job 2", True)]


def test_a_worker_that_cannot_start_fails_its_stage():
    assert verdicts("raise SystemExit(1)") == [("stage", False)]


@pytest.mark.slow
@pytest.mark.parametrize("times, passed", [(False, False), (True, None)])
def test_only_timings_may_be_left_incomplete(times, passed):
    found = verdicts(FAULTY_WORKER % "time.sleep(99)", seconds=2, times=times)
    assert found == [("job 0", True), ("stage, from 'job 1' on", passed)]


def test_checks_that_time_leaves_out_are_no_pass(tmp_path, capsys):
    assert command.main(["--seconds", "0", "--output", str(tmp_path)]) == 1
    assert "| defaults | FAILED | ran out of time |" in capsys.readouterr().out


def test_an_exception_loses_one_job(capsys):
    worker.run_jobs({"bad": lambda: 1 / 0, "good": lambda: [{"check": "good"}]}, first=0, step=1)
    entries = map(json.loads, capsys.readouterr().out.splitlines())
    bad, good = (entry for entry in entries if "check" in entry)
    assert bad["passed"] is False and "ZeroDivisionError" in bad["detail"]
    assert good == {"check": "good"}


def entered(**functions):
    x = np.ones(3, np.float32)
    builders = {name: lambda fn=fn: race.jitted(fn, x) for name, fn in functions.items()}
    return list(races.timed(race.Case("group", "label", -x, {}), builders, rounds=1))


def test_a_peer_that_is_wrong_or_raises_loses_only_its_own_time():
    wrong, broken, result = entered(jaxcompact=jnp.negative, a=jnp.abs, b=int, c=jnp.negative)
    assert wrong["passed"] is broken["passed"] is False and "wrong result" in wrong["detail"]
    assert list(result["wall_ms"]) == [race.OURS, "c"]


def test_a_wrong_result_of_ours_is_not_timed():
    (wrong,) = entered(jaxcompact=jnp.abs, peer=jnp.negative)
    assert wrong["passed"] is False


def entered_with_a_peer(name, results):
    """The peer returns `results` in turn, and then the last of them again and again."""
    remaining = itertools.chain(results, itertools.repeat(results[-1]))
    builders = {
        race.OURS: lambda: race.jitted(jnp.negative, np.ones(())),
        name: lambda: race.Contender(lambda: next(remaining), fetch=np.asarray),
    }
    return list(races.timed(race.Case("group", "label", -1, {}), builders, rounds=1))


def test_a_contender_whose_later_calls_are_wrong_loses_its_time():
    wrong, result = entered_with_a_peer("peer", [-1, 0])
    assert wrong["passed"] is False and "last call" in wrong["check"]
    assert list(result["wall_ms"]) == [race.OURS]


def test_a_contender_that_stops_writing_loses_its_time():
    memory = [-1]
    stale = race.Contender(lambda: memory[0], np.asarray, erase=lambda: memory.insert(0, 0))
    builders = {race.OURS: lambda: stale}
    (wrong,) = races.timed(race.Case("group", "label", -1, {}), builders, rounds=1)
    assert wrong["passed"] is False and "last call" in wrong["check"]


def test_a_check_fails_if_only_its_later_calls_are_wrong():
    results = itertools.chain([np.float32(1)], itertools.repeat(np.float32(0)))
    run = lambda x: io_callback(lambda: next(results), jax.ShapeDtypeStruct((), np.float32))
    assert "MISMATCH" in Check("name", run, (np.ones(3),), 1).problem()


def test_the_wall_clock_outlasts_a_failure_of_the_gpus(monkeypatch):
    monkeypatch.setattr(races, "on_gpu", lambda: True)
    monkeypatch.setattr(race, "time_on_gpu", lambda _: 1 / 0)
    clock, result = entered(jaxcompact=jnp.negative)
    assert clock["passed"] is False and "wall_ms" in result and "kernel_ms" not in result


def test_on_a_gpu_a_check_that_ran_no_kernel_fails(monkeypatch):
    monkeypatch.setattr(checks, "on_gpu", lambda: True)
    (entry,) = checks.run_check("name", Check("name", jnp.negative, (np.ones(3),), -np.ones(3)))
    assert entry["passed"] is False


@pytest.mark.slow
def test_the_added_default_checks_are_right():
    for check in *on_slices(), *in_loops(), *gradients():
        assert check.problem() is None, check.name


def test_a_result_that_differs_now_and_then_is_counted():
    calls = iter([lambda x: x.at[0, 0].min(2), lambda x: x])
    x = jnp.arange(5).reshape(1, 5)  # Two of its five rotations start above 2.
    assert stress._count_wrong(lambda x: next(calls)(x), x, 0) == 20


@pytest.mark.parametrize("fault", [lambda x: np.flatnonzero(x)[1:], lambda x: 1 / 0])
def test_a_view_that_is_misread_or_raises_fails_alone(monkeypatch, fault):
    calls = iter([fault])
    monkeypatch.setattr(jaxcompact, "findall", lambda x: next(calls, np.flatnonzero)(x))
    entries = stress.view_jobs(None)["DLPack views of float32 from numpy"]()
    assert [entry["passed"] for entry in entries] == [False] + [True] * 5


@pytest.mark.parametrize(
    "script, passed",
    [
        pytest.param(
            'while [ "$1" != "$PYTHON" ]; do shift; done; "$@"', True, marks=pytest.mark.slow
        ),
        ("echo '===== Invalid __global__ write'; exit 1", False),
        ("echo '===== Error: Device not supported'; exit 1", None),
    ],
)
def test_the_sanitizers_verdict(monkeypatch, tmp_path, script, passed):
    put_on_path(monkeypatch, tmp_path, {"compute-sanitizer": script})
    monkeypatch.setenv("PYTHON", sys.executable)
    jobs = programs.sanitizer_jobs(types.SimpleNamespace(output=tmp_path))
    (entry,) = jobs["compute-sanitizer's memcheck"]()
    assert entry["passed"] is passed and (tmp_path / "memcheck.log").read_text()


def test_only_an_unaligned_view_may_be_refused(monkeypatch):
    monkeypatch.setattr(jnp, "from_dlpack", lambda _: 1 / 0)
    entries = list(stress.view_jobs(None)["DLPack views of bool from numpy"]())
    assert [entry["passed"] for entry in entries] == [False] + [None] * 5
    assert "division by zero" in entries[1]["detail"]


@pytest.mark.slow
def test_a_failing_test_is_named_at_once_and_logged(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n@pytest.mark.portable\n@pytest.mark.gpu\ndef test_sum(): assert 1 + 1 == 3"
    )
    settings = types.SimpleNamespace(output=tmp_path)
    named, verdict = programs._pytest(settings, "suite", "", [tmp_path / "test_it.py"], 1)
    assert "test_sum" in named["detail"] and named["passed"] is verdict["passed"] is False
    assert "assert (1 + 1) == 3" in (tmp_path / "suite.log").read_text()


def test_a_missing_sanitizer_is_no_pass(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert [job()[0]["passed"] for job in programs.sanitizer_jobs(None).values()] == [None, None]
