"""The notebook's install cell picks the right install. CI also executes the whole notebook."""

import json
import sys
import tomllib
import types

import numpy as np
import pytest

from devtools.processes import ROOT


@pytest.fixture
def cell(monkeypatch, tmp_path):
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
    monkeypatch.chdir(tmp_path)
    notebook = json.loads((ROOT / "examples/quickstart.ipynb").read_text())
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


@pytest.mark.parametrize("extra", ["cuda12", "cuda13", "tpu"])
def test_each_extra_forwards_to_jax(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"][extra] == [f"jax[{extra}]>=0.10.2"]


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
