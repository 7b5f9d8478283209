"""A real Slurm of one node with 2 CPUs, which `.ci/clusters` starts."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import lbref as lb
from lbref.parallel import RankError

ROOT = Path(__file__).parents[2]
SITE = {"ip": "127.0.0.1", "setup": "export SLURM_MPI_TYPE=pmi2 FROM_SETUP=1", "start_timeout": 90}


def shell(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@pytest.fixture(autouse=True)
def no_job_is_left():
    yield
    deadline = time.monotonic() + 20
    while queue := shell("squeue", "--noheader", check=True).stdout:
        assert time.monotonic() < deadline, queue
        time.sleep(0.2)


def test_the_courses_batch_script(tmp_path):
    cells = json.loads(next(ROOT.glob("notebooks/*_scaling.ipynb")).read_text())["cells"]
    text = "\n\n\n".join("".join(cell["source"]) for cell in cells)
    names = "step_seconds|network|by_depth"
    functions = re.findall(rf"^def (?:{names})\(.*?(?=\n\n\n)", text, re.DOTALL | re.MULTILINE)
    (ending,), (script,) = (
        re.findall(f"```{kind}\n(.*?)```", text, re.DOTALL) for kind in ("python", "bash")
    )
    imports = "import time\nimport numpy as np\nimport lbref as lb"
    (tmp_path / "scaling.py").write_text("\n".join([imports, *functions, ending.replace("128, 64", "8, 8")]))
    (tmp_path / "job.sh").write_text(script)
    (tmp_path / "module").write_text("#!/bin/sh\n")  # this site has one MPI, and no modules
    (tmp_path / "module").chmod(0o700)

    site = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = shell(
        "sbatch", "--wait", "--nodes=1", "--ntasks=2", "--output=out", "job.sh", cwd=tmp_path, env=site
    )
    output = (tmp_path / "out").read_text()
    expected = r"(lbref: compiling.*\n)*2 ranks: [\d.]+ ms a step\n"
    assert done.returncode == 0 and re.fullmatch(expected, output), output


def test_tasks_that_are_not_one_world_say_so():
    done = shell("srun", "--mpi=none", "-n2", sys.executable, "-c", "import lbref; print(lbref.world())")
    assert done.returncode and not done.stdout
    assert "2 ranks were launched" in done.stderr and "--mpi=pmi2" in done.stderr


def test_options_beat_variables_and_a_cancelled_job_is_replaced(monkeypatch):
    defaults = {"PARTITION": "nowhere", "TIMELIMIT": "1", "EXPORT": "NONE", "WAIT": "1", "WCKEY": "kept"}
    for name, value in defaults.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    name = "a b'; $(false) \\ \"#"
    options = {"partition": "debug", "time": 7, "parsable": True, "job_name": name}
    setup = [SITE["setup"], f"export SLURM_CONF={os.environ['SLURM_CONF']}"]
    with lb.Cluster(2, slurm=options, **SITE | {"setup": setup}) as cluster:
        assert shell("squeue", "--noheader", "--format=%P %l %j").stdout == f"debug 7:00 {name}\n"
        with pytest.raises(RankError, match="(?s)stopped from outside.*CANCELLED"):
            cluster.run(
                lambda comm: comm.rank or (shell("scancel", os.environ["SLURM_JOB_ID"]) and time.sleep(60))
            )
        assert cluster.run(lambda comm: (comm.allreduce(1), os.environ["FROM_SETUP"])) == [(2, "1")] * 2


def test_a_job_that_is_cancelled_in_the_queue_is_noticed():
    threading.Timer(3, shell, ["scancel", "--name=lbref"]).start()
    with pytest.raises(RuntimeError, match=r"job \d+ ended as CANCELLED"):
        lb.Cluster(2, slurm={"begin": "now+600"}, **SITE | {"start_timeout": 20})


def test_slurms_refusal_is_shown():
    with pytest.raises(RuntimeError, match="(?i)sbatch refused the job.*invalid partition"):
        lb.Cluster(2, slurm={"partition": "nowhere"}, **SITE)


def notebook(arguments):
    """A program that makes a cluster with these arguments, and sees that its ranks have a core each."""
    program = f"""
import os, lbref as lb
with lb.Cluster(2, **{arguments}) as cluster:
    cores = cluster.run(lambda comm: sorted(os.sched_getaffinity(0)))
assert len(set(sum(cores, []))) == 2, cores
"""
    return [sys.executable, "-c", program]


def test_from_a_notebook_that_is_a_job_with_one_core():
    hub = ["srun", "-n1", "-c1", "--mem=3G", "--export=PATH,HOME,SLURM_CONF,PYTHONPATH"]
    done = shell(*hub, *notebook({"slurm": {"time": 5}, **SITE}))
    assert done.returncode == 0, done.stderr


def test_the_books_advice_for_an_allocation():
    (launcher,) = re.findall(r'mpiexec="(srun.*?)"', (ROOT / "book/slurm.md").read_text())
    program = notebook({"mpiexec": launcher, "start_timeout": 60})
    done = shell("salloc", "-n2", "srun", "-n1", "--cpu-bind=map_cpu:0", *program)
    assert done.returncode == 0, done.stderr
