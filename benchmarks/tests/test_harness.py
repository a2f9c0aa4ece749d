"""The benchmark command runs, checks its contenders, and reports ratios."""

import importlib.util
import json
import platform
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks.harness import c_peer, race, report
from benchmarks.suites import sharding
from devtools.processes import python

# For each suite, the cases to keep if it can leave any out, and some groups with their peers.
EXPECTED = {
    "indices": ("", {"mask": {"jnp", "numpy", "portable", "floor"}, "vmap": {"jnp"}}),
    "values": ("", {"compress": {"jnp", "numpy"}, "gradient": {"jnp"}}),
    "scans": ("", {"add": {"jnp"}, "recurrence": {"jnp"}}),
    "training": ("", {"recurrence, with its gradient": {"lax.scan"}, "cumlogsumexp": {"jnp"}}),
    "grouping": ("", {"group_by": {"jnp"}, "repeat": {"jnp"}}),
    "segments": ("", {"segment_reduce": {"segment_sum", "reduceat"}}),
    "sorting": (
        "(sort|counts), float64, .9024., few",
        {"argsort, float64": {"XLA path", "jnp", "numpy", "polars"}},
    ),
    "selection": (
        "float32, normal, .9024., k=10$",
        {"top_k, float32, normal": {"lax", "argpartition"}},
    ),
    "wide": ("^(cumsum|nonzero), n=10$", {"nonzero": {"jnp"}, "cumsum": {"jnp"}}),
    "simd": ("", {"simd compress": {"XLA path", "numpy", "polars", "copy"}}),
    "simd-scans": ("", {"simd operators": {"XLA path", "numba"}}),
    "simd-wide": ("nonzero.*, n=1,000$", {"wide simd nonzero": {"XLA path"}}),
}


@pytest.mark.slow
@pytest.mark.parametrize("suite", command.SUITES)
def test_every_suite_runs_at_a_tiny_size(tmp_path, capsys, suite):
    only, groups = EXPECTED[suite]
    tiny = ["--lengths", "9024", "--rows", "5", "--scan-elements", "65536", "--rounds", "1"]
    command.main([*tiny, "--suites", suite, "--growth", "--only", only, "--output", str(tmp_path)])
    assert capsys.readouterr().out.strip() == (tmp_path / "results.md").read_text().strip()
    speedups = json.loads((tmp_path / "results.json").read_text())["speedups"]["wall_ms"]
    absent = {name for name in ("polars", "numba") if not importlib.util.find_spec(name)}
    for group, peers in groups.items():
        assert peers - absent <= speedups[group].keys()
    if suite == "simd" and (in_c := c_peer.load()):
        assert f"C, {in_c.instructions().decode()}" in speedups["simd compress"]


def test_benchmark_refuses_a_wrong_result():
    contenders = {"faulty": race.jitted(jnp.negative, np.ones(3, np.float32))}
    with pytest.raises(race.WrongResult, match="faulty gave a wrong result"):
        race.race(race.Case("group", "label", np.ones(3), contenders), rounds=1)


def test_report_gives_ratios_and_allows_for_absent_peers():
    times = [{"jaxcompact": 1, "jnp": 2, "torch": 3}, {"jaxcompact": 2, "jnp": 16}]
    results = [{"group": "mask", "label": "n", "kernel_ms": t} for t in times]
    speedups = {"kernel_ms": report.speedups(results, "kernel_ms")}
    table = report.render({"machine": {}, "speedups": speedups, "figures": {}, "results": results})
    assert "| mask | n | 2 | 16 (8.00) |  |" in table
    assert "**4.00** | **3.00** |" in table


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("cc"), reason="no x86 compiler"
)
@pytest.mark.parametrize("processor", ["native", "haswell", "x86-64"])
def test_the_c_peer_is_right(processor):
    rng = np.random.default_rng(0)
    mask, x = rng.random(6400) < np.linspace(0, 1.2, 6400), rng.integers(-99, 99, 6400, np.int32)
    floats = x.astype(np.float32)
    for name, arrays, expected in (
        ("flatnonzero", [mask], np.flatnonzero(mask).astype(np.int32)),
        ("compress", [mask, floats], floats[mask]),
        ("cumsum", [x], x.cumsum(dtype=np.int32)),
    ):
        (peer,) = c_peer.contenders(name, arrays, expected, processor).values()
        assert np.array_equal(peer.call(), expected)


@pytest.mark.sweep
def test_the_report_of_costs():
    table = python("-m", "benchmarks.suites.sharding", "costs", JAX_PLATFORMS="cpu")
    assert "| cumsum | 8 | 32 |" in table


@pytest.mark.slow
def test_the_races_on_meshes():
    assert "| argsort |" in sharding.batches(shapes=[(2, 64)], rounds=1)
    assert "all 2 are right" in sharding.random_calls(seed=0, cases=2, rounds=1)


@pytest.mark.simd
@pytest.mark.slow
@pytest.mark.linux
def test_the_costs_of_first_calls():
    small = "--rounds", "1", "--calls", "sort", "--operators", "2", "--interrupts", "1"
    output = python("-m", "benchmarks.first_calls", *small)
    assert "off: 2 operators keep" in output and "and then right': 1" in output


@pytest.mark.slow
@pytest.mark.simd
def test_unedited_code_is_raced():
    small = "--calls", "median", "--lengths", "20000", "--script-calls", "2", "--rounds", "1"
    output = python("-m", "benchmarks.installed", *small, "--examples", "advantages")
    assert "| geometric mean |" in output and "| advantages |" in output and "as long" in output


@pytest.mark.slow
def test_crafted_keys_are_raced():
    output = python("-m", "benchmarks.crafted_keys", "--lengths", "300", "--rounds", "1")
    assert output.count("x shuffled") == 4
