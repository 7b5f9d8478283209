"""Sphinx settings. Notebooks are shown with their stored outputs: the tests are what run them."""

import shutil
from pathlib import Path

HERE = Path(__file__).parent

project = html_title = "lbref"
html_theme = "sphinx_book_theme"
html_show_copyright = False
html_theme_options = {"use_download_button": False, "secondary_sidebar_items": [], "navbar_persistent": []}
html_static_path, html_css_files = ["_static"], ["wide.css"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.viewcode", "sphinx-mathjax-offline"]
exclude_patterns = ["_build", "jupyter_execute"]
myst_enable_extensions = ["amsmath", "dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
autodoc_member_order = "bysource"
autodoc_typehints = "none"

# Sphinx reads only below this folder.
shutil.rmtree(HERE / "course", ignore_errors=True)
shutil.copytree(HERE.parent / "notebooks", HERE / "course", ignore=shutil.ignore_patterns(".*", "solutions"))


def as_written(app, what, name, value, options, lines):
    """After their first line, docstrings are laid out by hand, with equations and shapes."""
    if lines:
        summary, *body = lines
        lines[:] = [summary.replace("*", r"\*"), ""]
        if any(body):
            lines += [".. code-block:: text", "", *["   " + line.replace("``", "") for line in body], ""]


def setup(app):
    app.connect("autodoc-process-docstring", as_written)
