"""Runs the notebooks that are named, and stores their outputs as the book shows them."""

import base64
import io
import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

WIDGET = "application/vnd.jupyter.widget-view+json"


def with_palette(png: str) -> str:
    """A figure in 256 colours, which takes a third of the space."""
    image, smaller = Image.open(io.BytesIO(base64.b64decode(png))), io.BytesIO()
    image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(smaller, "png", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


for path in map(Path, sys.argv[1:]):
    notebook = nbformat.read(path, as_version=4)
    metadata = dict(notebook.metadata)  # running adds the versions and the widgets' state
    NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(cwd=path.parent)
    notebook.metadata = metadata
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # A stored widget has no kernel behind it, and the message about compiling is true of one run only.
        cell.outputs = [output for output in cell.outputs if WIDGET not in output.get("data", {})]
        for output in cell.outputs:
            if "text" in output:
                shown = re.sub(r"(?m)^.*\r(?!$)", "", output.text)  # a bar's last state
                output.text = re.sub(r"(?m)^lbref: compiling.*\n", "", shown)
        cell.outputs = [output for output in cell.outputs if output.get("text") != ""]
        for data in (output.data for output in cell.outputs if "data" in output):
            if "image/png" in data:
                data["image/png"] = with_palette(data["image/png"])
    nbformat.write(notebook, path)
