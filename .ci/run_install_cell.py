"""Runs the notebook's install cell as if this machine had an NVIDIA GPU.

python .ci/run_install_cell.py 75
"""

import functools
import json
import os
import pathlib
import sys
import tempfile
import types

import numpy  # noqa: F401  Colab's kernel has NumPy loaded before the first cell runs.

clone, (major, minor) = pathlib.Path(__file__).parents[1], divmod(int(sys.argv[1]), 10)
notebook = json.loads((clone / "examples/quickstart.ipynb").read_text())
cell = types.ModuleType("install_cell")
exec("".join(notebook["cells"][1]["source"]), vars(cell))

with tempfile.TemporaryDirectory() as folder:
    root = pathlib.Path(folder)
    (root / "dev").mkdir()
    (root / "dev/nvidia0").touch()
    (root / "nvidia-smi").write_text(f"#!/bin/sh\necho {major}.{minor}\n")
    (root / "nvidia-smi").chmod(0o755)
    os.environ["PATH"] = folder + os.pathsep + os.environ["PATH"]
    os.environ.pop("TPU_ACCELERATOR_TYPE", None)
    cell.accelerator_extra = functools.partial(cell.accelerator_extra, root)
    cell.install(str(clone))
assert "jax" not in sys.modules
