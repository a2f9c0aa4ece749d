"""The CUB peer's glue, run on a CPU against a stand-in for CUB. `.ci/cub` builds the real one."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from benchmarks.hardware import cub, races, workloads
from benchmarks.harness import race
from benchmarks.harness.peers import on_gpu
from devtools.processes import ROOT, put_on_path

pytestmark = [
    pytest.mark.slow,
    pytest.mark.posix,
    pytest.mark.skipif(on_gpu() or not shutil.which("c++"), reason="needs c++, and no GPU"),
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("cub") / cub.LIBRARY
    source = re.sub(r"#include <.*>", "", cub.SOURCE.read_text())
    command = [
        "c++",
        "-shared",
        "-fPIC",
        "-include",
        ROOT / "benchmarks/tests/cub_on_host.h",
        "-o",
        path,
    ]
    subprocess.run([*command, "-x", "c++", "-"], input=source, text=True, check=True)
    return path


GROUPINGS = [
    (workloads.group_by, 64),
    (workloads.partition, 0.5),
    (workloads.run_lengths, 0.1),
    (workloads.segment_sums, "short"),
]


@pytest.mark.parametrize("make, argument", [*races.ONE_OF_EACH, *GROUPINGS])
def test_each_workload_with_a_peer_gets_numpys_result(library, make, argument):
    workload = make(9001, argument)
    contender = cub.contender(library, workload)
    np.testing.assert_array_equal(contender.fetch(contender.call()), workload.expected, strict=True)


def test_cub_joins_the_race_on_a_gpu(library, monkeypatch):
    monkeypatch.setattr(races, "on_gpu", lambda: True)
    monkeypatch.setattr(
        race, "device_times", lambda case, _: {"kernel_ms": dict.fromkeys(case.contenders, 1)}
    )
    settings = type("Settings", (), {"lengths": [9001], "rounds": 1, "output": library.parent})
    (result,) = next(iter(races.headline(settings).values()))()
    assert list(result["kernel_ms"]) == [race.OURS, "jnp", "CUB", "copy"]
    assert "CUB" not in result["wall_ms"]


def test_an_earlier_result_can_be_erased(library):
    workload = workloads.mask(9001, 0.5)
    contender = cub.contender(library, workload)
    buffers = contender.call()
    contender.erase()
    assert not np.array_equal(contender.fetch(buffers), workload.expected)
    assert np.array_equal(contender.fetch(contender.call()), workload.expected)


def test_an_error_code_is_raised(library):
    with pytest.raises(RuntimeError, match="invalid argument"):
        cub.contender(library, workloads.mask(0, 0.5)).call()


@pytest.mark.parametrize("status, passed, detail", [(0, True, "CUB 3.2.1"), (2, False, "status 2")])
def test_a_build_is_reported(library, monkeypatch, tmp_path, status, passed, detail):
    nvcc = f"cp {library} {tmp_path}; exit {status}"
    put_on_path(monkeypatch, tmp_path, {"nvcc": nvcc, "nvidia-smi": ""})
    entry = cub.build_check(tmp_path, seconds=60)
    assert entry["passed"] is passed and detail in entry["detail"]
