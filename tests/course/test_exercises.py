"""Every exercise, as students get it and as it is solved."""

import inspect
import json
import re
import runpy
from functools import cache, wraps
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import lbref as lb
from lbref import course
from lbref.cli import app

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


#: An exercise is a cell that ends by checking what it defines.
BLANKS = {
    found[1]: (path, found.string)
    for path in NOTEBOOKS
    for cell in cells(path)
    if cell["cell_type"] == "code"
    and (found := re.search(r"course\.check\((\w+)\)$", "".join(cell["source"])))
}


def blank(name):
    namespace = {"np": np, "lb": lb, "course": course, "__name__": "__main__"}
    exec(BLANKS[name][1].rpartition("course.check")[0], namespace)
    return namespace[name]


@cache
def solutions(notebook):
    return runpy.run_path(str(FOLDER / "solutions" / f"{notebook.stem}.py"))


def test_every_judge_is_in_a_notebook_and_has_hints():
    ours = {name: task for name, task in course.EXERCISES.items() if "lbref" in str(task.judge.__module__)}
    assert BLANKS.keys() == ours.keys()
    assert all(task.hints for task in ours.values())


@pytest.mark.parametrize("name", BLANKS)
def test_the_solution_passes(name):
    solution = solutions(BLANKS[name][0])[name]
    assert inspect.signature(solution) == inspect.signature(blank(name))
    assert course.check(solution, seed=0)


@pytest.mark.parametrize("name", BLANKS)
def test_the_blank_fails(name):
    unwritten = "raise NotImplementedError" in BLANKS[name][1]
    assert course.check(blank(name), seed=0).status == ("not attempted" if unwritten else "not yet")


@pytest.mark.parametrize("name", [name for name in BLANKS if name.islower()])
@pytest.mark.parametrize("result", [None, (np.zeros(1),)], ids=["nothing", "too few"])
def test_a_judge_never_shows_its_own_error(name, result):
    answer = wraps(blank(name))(lambda *_: result)
    verdict = course.check(answer, seed=0)
    assert verdict.status == "not yet" and "Error" not in verdict.message


def test_every_notebook_has_exercises():
    assert {notebook for notebook, _ in BLANKS.values()} == set(NOTEBOOKS)


@pytest.mark.parametrize("options", [[], ["--solutions"]])
def test_students_get_solutions_only_if_they_ask(options, tmp_path):
    assert CliRunner().invoke(app, ["notebooks", str(tmp_path), *options]).exit_code == 0
    assert len(list(tmp_path.glob("*.ipynb"))) == len(NOTEBOOKS)
    assert len(list(tmp_path.rglob("*.py"))) == len(options) * len(NOTEBOOKS)
