"""Executes the notebook in this environment, and saves its pictures in the given folder."""

import base64
import os
import pathlib
import sys

import nbclient
import nbformat

examples, pictures = pathlib.Path(__file__).parents[1] / "examples", pathlib.Path(sys.argv[1])
notebook = nbformat.read(examples / "quickstart.ipynb", as_version=4)
# Colab's kernel has NumPy loaded before the first cell runs.
notebook.cells.insert(0, nbformat.v4.new_code_cell("import numpy"))
# The install cell must find out for itself that this is a CPU runtime.
for variable in "JAX_PLATFORMS", "TPU_ACCELERATOR_TYPE":
    os.environ.pop(variable, None)
nbclient.execute(notebook, cwd=str(examples), timeout=600)

outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
text = "".join(output.get("text", "") for output in outputs)
print(text)
assert "Traceback" not in text and "Warning" not in text  # as from a plugin left behind
assert "  simd  " in text  # a cell of explain's table
images = [
    output["data"]["image/png"] for output in outputs if "image/png" in output.get("data", {})
]
assert len(images) == 2
for k, image in enumerate(images):
    (pictures / f"notebook-{k}.png").write_bytes(base64.b64decode(image))
