import gc
import itertools
import os
import subprocess
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

pytest.importorskip("numba")
from lbref_numba.jit import notice
from lbref_numba.jit.loop import PARALLEL_WORK, loop


@loop
def sign(start, stop, visits, firsts):
    for i in range(start, stop):
        visits[i] += 1
        firsts[i] = start


def shares(tasks, **work):
    """Into how many runs a range is cut, after checking that every task ran once."""
    visits, firsts = np.zeros((2, tasks), np.int64)
    sign.bind(tasks, visits, firsts, **work)()
    assert (visits == 1).all()
    return len(set(firsts))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_threadpoolctl_sets_the_number_of_threads(threads):
    with threadpool_limits(threads, "openmp"):
        assert [shares(tasks) for tasks in (1, 2, 100)] == [1, min(threads, 2), threads]
        assert shares(100, work=PARALLEL_WORK - 1) == 1


class Pair(NamedTuple):
    low: float
    high: float


def test_every_kind_of_argument_arrives():
    @loop
    def echo(start, stop, out, count, flag, single, double, nothing, pair, nested):
        out[0], out[1], out[2], out[3] = count, flag, single, double
        out[4], out[5], out[6] = nothing is None, pair.high, nested[1][0][1, 2]

    out, strided = np.zeros(7), np.arange(24, dtype=np.int16).reshape(4, 6)[::2, ::2]
    echo.bind(1, out, -(2**40), True, 0.1, np.float64(0.1), None, Pair(1.0, 2.0), (0, (strided,)))()
    assert out.tolist() == [-(2**40), 1, float(np.float32(0.1)), 0.1, 1, 2, 16]


def test_a_call_keeps_its_arrays_alive():
    firsts = np.ones(10**6, np.int64)
    call = sign.bind(len(firsts), np.zeros(10**6, np.int64), firsts, work=0)
    gc.collect()
    call()
    assert not firsts.any()


def test_a_loop_that_needs_numbas_runtime_is_an_error_and_no_crash():
    @loop
    def prints(start, stop):
        print(start)

    with pytest.raises(TypeError, match="cannot allocate, raise or call Numba's runtime"):
        prints.bind(1)


PROGRAM = """
import numpy as np
from formula import formula
from lbref_numba.jit.loop import loop

@loop
def fill(start, stop, out):
    for i in range(start, stop):
        out[i] = formula(start)

fill.bind(4, out := np.zeros(4, np.int64))()
print(*out)
"""
FORMULA = """
from lbref_numba.jit.loop import helper

@helper
def formula(x):
    return x + {}
"""


class Project:
    """A program with one loop, whose helper is in another file, and a cache of its own."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        (folder / "program.py").write_text(PROGRAM)
        self.edit(1)

    def edit(self, number):
        (self.folder / "formula.py").write_text(FORMULA.format(number))

    def start(self, **variables):
        own = {"LBREF_CACHE": str(self.cache), "LBREF_QUIET": "", "OMP_NUM_THREADS": "1"} | variables
        command, pipe = [sys.executable, "-B", self.folder / "program.py"], subprocess.PIPE
        return subprocess.Popen(command, env=os.environ | own, stdout=pipe, stderr=pipe, text=True)

    def run(self, **variables):
        """What it printed, and whether it said that it was compiling."""
        out, err = (process := self.start(**variables)).communicate(timeout=120)
        assert process.returncode == 0, err
        return out.strip(), "compiling" in err

    def files(self):
        return sorted(self.cache.glob("loops/fill_*"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_long_compilation_reports_its_progress_ever_more_rarely(monkeypatch, capsys):
    monkeypatch.delenv("LBREF_QUIET", raising=False)
    monkeypatch.setattr(notice, "time", SimpleNamespace(perf_counter=itertools.count(0, 0.5).__next__))
    compiling = notice.Notice()
    for _ in range(50):
        with compiling():
            pass
    assert capsys.readouterr().err.splitlines() == [
        "lbref: compiling loops for this CPU; later runs load them from disk",
        *[f"lbref: compiling loops ({2 * seconds} so far, in {seconds} s)" for seconds in (4, 8, 16)],
    ]


@pytest.mark.slow
def test_processes_that_compile_at_once_leave_one_good_file(project):
    processes = [project.start(OMP_NUM_THREADS="2") for _ in range(3)]
    assert [process.communicate(timeout=120)[0] for process in processes] == ["1 1 3 3\n"] * 3
    assert len(project.files()) == 1
    assert project.run() == ("1 1 1 1", False)


@pytest.mark.slow
def test_a_damaged_file_a_changed_helper_and_another_cpu_all_compile_again(project):
    assert project.run() == ("1 1 1 1", True)
    (file,) = project.files()
    good = file.read_bytes()
    file.write_bytes(good[:200] + bytes(100) + good[300:-8])
    assert project.run() == ("1 1 1 1", True)
    assert len(file.read_bytes()) == len(good)
    project.edit(7)
    assert project.run() == ("7 7 7 7", True)
    assert project.run(NUMBA_CPU_NAME="generic") == ("7 7 7 7", True)
    assert len(project.files()) == 3


def test_a_cache_that_cannot_be_written_only_costs_time(project):
    project.cache.write_text("a file where the folder should be")
    assert project.run() == ("1 1 1 1", True)


def test_a_routine_keeps_its_name_whatever_was_compiled_before_it(project):
    (project.folder / "program.py").write_text(
        "from lbref_numba.jit.unrolled import Int, routine, span\n"
        "@routine\n"
        "def idle(count: Int, *, version): list(span(count))\n"
        "idle(version=1), idle(version=2)"
    )
    assert [project.run(), project.run()] == [("", True), ("", False)]
