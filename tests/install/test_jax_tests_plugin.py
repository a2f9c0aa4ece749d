"""The plugin for JAX's own tests selects them, and brings their tiny arrays to the kernels."""

import os
import re
import subprocess
import sys

import pytest

from devtools import jax_tests
from devtools.processes import ROOT

LIKE_JAXS = """
import jax.numpy as jnp

def testSort(): assert jnp.sort(jnp.array([3.0, 1.0, 2.0])).tolist() == [1, 2, 3]
def testSearchsorted(): pass
def testSine(): assert False
"""


@pytest.mark.slow
@pytest.mark.simd
@pytest.mark.parametrize("options", [[], ["--stock"]], ids=["installed", "stock"])
def test_it_selects_the_sorts_and_counts_those_taken_over(tmp_path, options):
    (tmp_path / "tests").mkdir()
    for name in jax_tests.FILES.split():
        (tmp_path / "tests" / f"{name}_test.py").write_text(LIKE_JAXS if name == "lax" else "")
    command = [sys.executable, "-m", "pytest", "-p", "devtools.jax_tests", "--sorts-and-scans"]
    variables = {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "PYTEST_ADDOPTS": ""}
    output = subprocess.check_output(
        [*command, *options], cwd=tmp_path, env=os.environ | variables, text=True
    )
    assert "2 passed, 1 deselected" in output
    assert ("1 calls were taken over, in 1 tests." in output) == (not options)
    assert bool(re.search(r"jaxcompact_sort +simd", output)) == (not options)
