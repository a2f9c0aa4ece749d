"""`python -m jaxcompact` passes a sound device, and fails one with a planted fault."""

import sys

import jax
import numpy as np
import pytest

import jaxcompact
from devtools.processes import python
from jaxcompact import _selfcheck
from jaxcompact._backends.cpu import compaction as cpu_compaction
from jaxcompact._backends.simd.compaction import plans as compaction
from jaxcompact._compaction import scatter
from jaxcompact._core import jax_compat
from jaxcompact._core.choice import recording_choices
from jaxcompact._install import takeover
from jaxcompact._selfcheck import timings, try_vector_kernels
from tests.support.backends import forcing, has_gpu


@pytest.mark.sweep  # CI runs the command in each clean install.
def test_a_sound_device_passes():
    output = python("-m", "jaxcompact")
    assert output.startswith("All checks passed") and "speed-up" in output


def test_the_versions_start_with_the_packages_own():
    assert _selfcheck._versions()[0].startswith(f"jaxcompact {jaxcompact.__version__}, jax ")


def test_every_operation_is_checked():
    checked = {check.name.split()[0] for check in _selfcheck.checks()}
    others = {"Compacted", "Grouped", "Runs", "explain", "install", "options", "uninstall"}
    assert checked == set(jaxcompact.__all__) - others


@pytest.fixture
def only_nonzero(monkeypatch):
    first = _selfcheck.checks()[:1]
    monkeypatch.setattr(_selfcheck, "checks", lambda: first)
    monkeypatch.setattr(_selfcheck, "try_vector_kernels", lambda _: ["the vector kernels' trial"])
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.clear_caches()


@pytest.mark.parametrize("was_installed", [False, True])
def test_installed_calls_are_checked_and_the_process_stays_as_it_was(only_nonzero, was_installed):
    if was_installed:
        jaxcompact.install()
    try:
        with recording_choices() as choices:
            assert _selfcheck.installed_check().problem() is None
        assert takeover.is_installed == was_installed
    finally:
        jaxcompact.uninstall()
    assert len({choice.primitive for choice in choices if choice.form == "taken over"}) == 3


def off_by_one(scatter):
    return lambda *args, **kwargs: [x.at[8200].add(1) for x in scatter(*args, **kwargs)]


def refusing(_):
    def scatter(*_, **__):
        raise RuntimeError("no such instruction")

    return scatter


@pytest.mark.parametrize(
    "fault, line", [(off_by_one, "first at 8200"), (refusing, "ERROR RuntimeError: no such")]
)
@pytest.mark.slow
def test_a_fault_fails_with_the_options_that_avoid_it(
    only_nonzero, monkeypatch, capsys, fault, line
):
    monkeypatch.setattr(scatter, "_scatter_portably", fault(scatter._scatter_portably))
    with forcing("portable"):  # It stands in for the kernels, as a path that "xla" leaves.
        assert _selfcheck.main() == 1
    output = capsys.readouterr().out
    assert line in output and 'with jaxcompact.options(backend="xla"):' in output


@pytest.mark.cpu
@pytest.mark.slow
def test_a_fault_that_no_option_avoids(only_nonzero, monkeypatch, capsys):
    monkeypatch.setattr(cpu_compaction, "in_loops", off_by_one(cpu_compaction.in_loops))
    assert _selfcheck.main() == 1
    assert (
        "No option avoids it. Use JAX's own functions in place of nonzero"
        in capsys.readouterr().out
    )


@pytest.mark.simd
@pytest.mark.slow
def test_vector_kernels_that_are_off_are_checked_and_timed(only_nonzero, monkeypatch):
    def milliseconds(paths, _):
        return [1 if "jaxcompact_simd" in path.as_text() else 3 for path in paths]

    monkeypatch.setattr(timings, "milliseconds", milliseconds)
    monkeypatch.setattr(timings, "timed_length", lambda: 9000)
    with jaxcompact.options(simd=False):
        verdict, *times, advice = try_vector_kernels(_selfcheck.checks())
    assert "the 1 checks that they serve pass" in verdict and "JAXCOMPACT_SIMD=1" in advice
    assert len(times) == 4 and all(" 3.0x " in line for line in times)


@pytest.mark.simd
@pytest.mark.skipif(has_gpu(), reason="the check would look for the fault in the GPU's kernels")
def test_a_fault_in_the_vector_kernels(only_nonzero, monkeypatch, capsys):
    faulty = off_by_one(compaction.scatter_in_one_pass)
    monkeypatch.setattr(compaction, "scatter_in_one_pass", faulty)
    with jaxcompact.options(simd=False):
        problem, advice = try_vector_kernels(_selfcheck.checks())
    assert "first at 8200" in problem and advice.startswith("Leave them off")
    with jaxcompact.options(simd=True):
        assert try_vector_kernels(_selfcheck.checks())[0].startswith("They are on")
        assert _selfcheck.main() == 1
    assert "pass without the vector kernels" in capsys.readouterr().out


def test_without_llvmlite_it_names_the_extra(a_new_process, monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    assert 'extra "simd"' in try_vector_kernels([])[0]


@pytest.mark.slow
def test_an_untested_jax_is_named(untested_jax, only_nonzero, monkeypatch, capsys):
    monkeypatch.setattr(timings, "timing_table", list)
    assert _selfcheck.main() == 0
    output = capsys.readouterr().out
    assert f"JAX {jax.__version__} is newer than any tested, but XLA still compiles" in output
    assert "the vector kernels' trial" in output


def test_the_verdict_comes_first_and_the_paths_only_on_request(only_nonzero, monkeypatch, capsys):
    monkeypatch.setattr(timings, "timing_table", lambda: ["the times"])
    assert _selfcheck.main() == 0
    short = capsys.readouterr().out
    assert short.startswith("All checks passed") and short.splitlines()[2] == "  the times"
    assert "Unusual" not in short and "jaxcompact_scatter" not in short
    assert _selfcheck.main(verbose=True) == 0
    long, progress = capsys.readouterr()
    assert long.startswith(short) and "jaxcompact_scatter" in long and progress.endswith(" ok\n")
    assert progress.splitlines()[-1].startswith("install()")


def test_interpreted_loops_are_named(no_native_loops, only_nonzero):
    with forcing("xla"):
        (line,) = _selfcheck._unusual({c.name: _selfcheck._choices(c) for c in _selfcheck.checks()})
    assert "nonzero" in line and _selfcheck.why_loops_are_slow().reason in line


@pytest.mark.parametrize("newest, lines", [((0, 1), 1), (jax.__version_info__, 0)])
def test_an_accelerator_goes_by_the_newest_jax_of_the_kernels(monkeypatch, newest, lines):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax_compat, "NEWEST_TESTED_WITH_PALLAS", newest)
    assert len(_selfcheck._unusual({})) == lines


def test_a_call_that_is_slower_than_jaxs_own_is_flagged(monkeypatch):
    times = iter([[1, 9], [1, 9], [9, 1], [1, 1], [1, 9], [30, 1], [1, 9]])
    monkeypatch.setattr(timings, "milliseconds", lambda *_: next(times))
    *rows, summary = timings.timing_table()
    slower = ["nonzero, rows of 8", "associative_scan, pairs"]
    assert [row[:24].strip() for row in rows if row.endswith("SLOWER")] == slower
    assert summary.startswith(f"Slower than JAX's own: {'; '.join(slower)}.")


@pytest.mark.slow
def test_each_race_is_between_calls_that_agree():
    for ours, theirs, arguments in timings.races(2000).values():
        found, expected = (jax.jit(call)(*arguments) for call in (ours, theirs))
        np.testing.assert_allclose(found, expected, 1e-4, 1e-30)
