"""The notebook's install cell picks the right install. .ci/colab executes the whole notebook."""

import json
import sys
import tomllib
import types

import numpy as np
import pytest

from devtools.processes import ROOT, put_on_path
from jaxcompact._core.jax_compat import NEWEST_TESTED_WITH_PALLAS, OLDEST_FOR_TURING, dotted


@pytest.fixture
def cell(monkeypatch, tmp_path):
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
    monkeypatch.chdir(tmp_path)
    notebook = json.loads((ROOT / "examples/quickstart.ipynb").read_text("utf-8"))
    module = types.ModuleType("install_cell")
    exec("".join(notebook["cells"][1]["source"]), vars(module))
    module.installed = lambda: {"jax", "jax-cuda12-plugin"}
    return module


def pci_device(vendor, chip):
    return {"sys/bus/pci/devices/0/vendor": vendor, "sys/bus/pci/devices/0/device": chip}


@pytest.mark.parametrize(
    "files, extra",
    [
        ({}, None),
        ({"dev/nvidia0": ""}, "cuda12"),
        (pci_device("0x1ae0\n", "0x0063\n"), "tpu"),
        (pci_device("0x1ae0\n", "0x0042\n"), None),  # the same vendor's network card
    ],
)
def test_the_accelerator_is_found_from_files(cell, tmp_path, files, extra):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cell.accelerator_extra(tmp_path) == extra


def test_a_tpu_is_found_from_the_environment(cell, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5e-1")
    assert cell.accelerator_extra(tmp_path) == "tpu"


@pytest.mark.parametrize(
    "extra, others", [("cuda12", ["absl-py"]), ("cuda13", ["absl-py"]), ("tpu", [])]
)
def test_each_extra_forwards_to_jax(extra, others):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"][extra] == [f"jax[{extra}]>=0.10.2", *others]


def test_a_t4_is_given_the_versions_of_jax_on_which_it_gets_the_kernels(cell):
    oldest, newest = map(dotted, (OLDEST_FOR_TURING, NEWEST_TESTED_WITH_PALLAS))
    versions = cell.JAX_FOR_A_T4
    assert versions == f"jax>={oldest},<={newest}"


def installs_on(cell, can_install):
    """The requirements of each call of pip. It succeeds if `can_install` accepts them."""
    calls = []

    def pip_install(wanted):
        calls.append(wanted)
        return types.SimpleNamespace(returncode=int(not can_install(wanted)), stderr="a conflict")

    cell.pip_install, cell.accelerator_extra = pip_install, lambda: "cuda12"
    cell.install(str(ROOT))
    return calls


@pytest.mark.posix
@pytest.mark.parametrize(
    "nvidia_smi, is_a_t4", [("echo 7.5", True), ("echo 8.9", False), ("echo failed; exit 9", False)]
)
def test_only_a_t4_has_its_jax_replaced(cell, monkeypatch, tmp_path, nvidia_smi, is_a_t4):
    put_on_path(monkeypatch, tmp_path, {"nvidia-smi": nvidia_smi})
    (wanted,) = installs_on(cell, lambda _: True)
    assert (cell.JAX_FOR_A_T4 in wanted) == is_a_t4 and wanted[0].startswith("jaxcompact[cuda12]")


def test_there_is_no_t4_without_nvidia_smi(cell, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not cell.has_a_t4()


def test_a_t4_whose_jax_cannot_be_replaced_still_gets_jaxcompact(cell, capsys):
    cell.has_a_t4 = lambda: True
    first, second = installs_on(cell, lambda wanted: cell.JAX_FOR_A_T4 not in wanted)
    assert first == [*second, cell.JAX_FOR_A_T4] and "slower path" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="a conflict"):
        installs_on(cell, lambda _: False)


def test_the_install_names_the_extra_and_keeps_a_loaded_numpy(cell):
    wanted = cell.requirements(f" {ROOT} ", "cuda12")
    assert wanted[0] == f"jaxcompact[cuda12] @ {ROOT.as_uri()}"
    assert f"numpy=={np.__version__}" in wanted


def test_sources(cell, tmp_path):
    assert cell.source_url("file:///clone.git") == "git+file:///clone.git"
    assert cell.source_url("git@localhost:clone.git") == "git+ssh://git@localhost/clone.git"
    for missing in "", "nowhere":
        with pytest.raises(RuntimeError, match="Give a git URL or a path"):
            cell.source_url(missing)
    wheel = tmp_path / "jaxcompact-0.1.0-py3-none-any.whl"
    wheel.touch()
    assert cell.source_url("") == cell.source_url(wheel.name) == wheel.as_uri()


def test_an_imported_jax_asks_for_a_restart(cell, monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxcompact")
    with pytest.raises(RuntimeError, match="Restart the session"):
        cell.install("")
