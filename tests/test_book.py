"""The ```python blocks of each page run as one script."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import lbref as lb
from tests.conftest import available, optional

ROOT = Path(__file__).parent.parent


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("book/*.md"))) if code(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    available("onednn")
    for library in re.findall(r"(?m)^import (torch|jax)$", code(page)):
        optional(library)
    script = tmp_path / "page.py"
    script.write_text(code(page), encoding="utf-8")
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr


def test_every_layer_has_an_example_in_the_reference():
    examples = runpy.run_path(ROOT / "book/_ext/layer_examples.py")
    layers = {
        name for name, kind in vars(lb).items() if isinstance(kind, type) and issubclass(kind, lb.Layer)
    }
    assert examples["CALLS"].keys() == layers - {"Layer"}
    for name in examples["CALLS"]:
        assert f"y = lb.{name}(" in "".join(examples["session"](name))
