"""The example, the benchmark and the documentation's code all run."""

import doctest
import json
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from benchmarks import race, report

ROOT = pathlib.Path(__file__).parents[1]


def python(*args):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_primes_example():
    output = python(ROOT / "examples/primes.py")
    assert "664,579 primes below 10,000,000; the last is 9,999,991" in output


def test_import_loads_no_kernels_and_prints_nothing():
    code = "import sys, jaxcompact; print([m for m in sys.modules if 'mosaic.gpu' in m], end='')"
    assert python("-c", code) == "[]"


@pytest.mark.slow
def test_benchmark_writes_a_table_and_json(tmp_path):
    small = ["--lengths", "9000", "--rows", "5", "--scan-elements", "65536", "--rounds", "1"]
    table = python("-m", "benchmarks", *small, "--output", tmp_path)
    assert table.strip() == (tmp_path / "results.md").read_text().strip()
    speedups = json.loads((tmp_path / "results.json").read_text())["speedups"]["wall_ms"]
    assert {
        "mask",
        "predicate",
        "vmap",
        "compress",
        "gradient",
        "add",
        "recurrence",
    } <= speedups.keys()
    assert {"jnp", "numpy", "portable"} <= speedups["mask"].keys()


def test_benchmark_refuses_a_wrong_result():
    contenders = {"faulty": race.jitted(jnp.negative, np.ones(3, np.float32))}
    with pytest.raises(SystemExit, match="faulty gave a wrong result"):
        race.race(race.Case("group", "label", np.ones(3), contenders), rounds=1)


def test_report_gives_ratios_and_allows_for_absent_peers():
    times = [{"jaxcompact": 1, "jnp": 2, "torch": 3}, {"jaxcompact": 2, "jnp": 16}]
    results = [{"group": "mask", "label": "n", "kernel_ms": t} for t in times]
    speedups = {"kernel_ms": report.speedups(results, "kernel_ms")}
    table = report.render({"machine": {}, "speedups": speedups, "figures": {}, "results": results})
    assert "| mask | n | 2 | 16 (8.00) |  |" in table
    assert "**4.00** | **3.00** |" in table


def check_examples(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("name", jaxcompact.__all__)
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, "jaxcompact": jaxcompact}
    check_examples(getattr(jaxcompact, name).__doc__, name, names)


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md"])
def test_manual_examples(page):
    with jax.default_device(jax.devices("cpu")[0]):
        check_examples((ROOT / page).read_text().replace("```", ""), page, {})
