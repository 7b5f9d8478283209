"""The rules that make a notebook safe to play with, as far as a program can check them."""

import ast
import builtins
import re
import symtable
from collections import defaultdict
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from lbref.course.claims import PREFIX

FOLDER = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(params=sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def path(request):
    return request.param


@pytest.fixture
def notebook(path):
    return nbformat.read(path, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def parsed(cell):
    """A cell's Python, without its magics."""
    return ast.parse(re.sub(r"(?m)^[%!].*", "", cell.source))


def complaints(cell):
    """Errors, warnings, and claims of the text that did not hold."""
    failed = [out for out in cell.outputs if out.get("data", {}).get("text/plain", "").startswith(PREFIX)]
    return failed + [out for out in cell.outputs if out.output_type == "error" or out.get("name") == "stderr"]


def test_it_opens_with_its_week_its_aims_and_its_run_time(notebook):
    opening = notebook.cells[0].source
    assert re.match(r"# Week \d · ", opening) and "**Aims.**" in opening and "**Run time.**" in opening


def test_it_is_stored_run_and_small(notebook, path):
    code = code_cells(notebook)
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert not [out for cell in code for out in complaints(cell)]
    assert "vnd.jupyter.widget" not in path.read_text(encoding="utf-8")  # it has no kernel behind it
    assert path.stat().st_size < 250_000


def test_every_assert_has_a_message(notebook):
    nodes = [node for cell in code_cells(notebook) for node in ast.walk(parsed(cell))]
    assert not [ast.unparse(node) for node in nodes if isinstance(node, ast.Assert) and node.msg is None]


def globals_read(table):
    own = {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    return own.union(*map(globals_read, table.get_children()))


def taken_and_bound(tree):
    """The names that a cell takes from other cells, and those that it binds other than by importing."""
    taken, bound, later = set(), set(), set()
    for statement in tree.body:
        table = symtable.symtable(ast.unparse(statement), "cell", "exec")
        read, new = globals_read(table), {s.get_name() for s in table.get_symbols() if s.is_assigned()}
        # From Python 3.12 a comprehension's variables are listed with the module's.
        loops = [node.target for node in ast.walk(statement) if isinstance(node, ast.comprehension)]
        inner = {node.id for target in loops for node in ast.walk(target) if isinstance(node, ast.Name)}
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            later |= read
        else:
            compound = isinstance(statement, ast.For | ast.While | ast.With | ast.If | ast.Try)
            taken |= read - bound - inner - (new if compound else set())
        bound |= new - inner
    return (taken | later - bound) - set(dir(builtins)), bound


def test_a_name_that_cells_share_is_bound_in_one_of_them(notebook):
    """Otherwise what a cell sees depends on which cells ran last. Ranks have names of their own."""
    shared, binders = set(), defaultdict(list)
    for number, cell in enumerate(code_cells(notebook), 1):
        place = "ranks" if cell.source.startswith("%%px") else "notebook"
        taken, bound = taken_and_bound(parsed(cell))
        shared |= {(place, name) for name in taken}
        for name in bound:
            binders[place, name].append(number)
    assert not {key: binders[key] for key in shared if len(binders[key]) > 1}


@pytest.mark.slow
def test_it_runs_and_then_every_cell_runs_again(notebook, path):
    """Last to first, so that each cell meets whatever the later ones have left behind."""
    code = code_cells(notebook)
    notebook.cells = code + [nbformat.v4.new_code_cell(cell.source) for cell in reversed(code)]
    NotebookClient(notebook, timeout=600).execute(cwd=path.parent)
    assert not [out for cell in notebook.cells for out in complaints(cell)]


def test_the_glossary_is_alphabetical():
    text = (FOLDER.parent / "book" / "glossary.md").read_text(encoding="utf-8")
    terms = [term.lower() for term in re.findall(r"(?m)^- \*\*(.+?)\*\*", text)]
    assert terms and terms == sorted(set(terms))
