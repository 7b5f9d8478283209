"""Sphinx settings. Notebooks are shown with their stored outputs: the tests are what run them."""

import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "_ext"))

project = html_title = "lbref"
html_theme = "sphinx_book_theme"
html_show_copyright = html_show_search_summary = False
html_theme_options = {"use_download_button": False, "secondary_sidebar_items": [], "navbar_persistent": []}
html_static_path, html_css_files = ["_static"], ["wide.css"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.viewcode", "sphinx-mathjax-offline", "reference"]
exclude_patterns = ["_build", "jupyter_execute"]
myst_enable_extensions = ["amsmath", "dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
autodoc_member_order = "bysource"
autodoc_typehints = "none"

# Sphinx reads only below this folder.
shutil.rmtree(HERE / "course", ignore_errors=True)
shutil.copytree(HERE.parent / "notebooks", HERE / "course", ignore=shutil.ignore_patterns(".*", "solutions"))
