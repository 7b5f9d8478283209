"""Slurm jobs, against stand-ins for sbatch, srun and scancel that run the real script on this machine.

`tests/sites/slurm.py` has the tests on a real Slurm.
"""

import os
import subprocess
import sys
import time

import pytest

from lbref.parallel import Cluster
from lbref.ranks.cluster.slurm import environment, flags

HOSTILE = "a b'; touch pwned; $(touch pwned) {1/0} \"#"


@pytest.fixture
def commands(tmp_path, monkeypatch):
    def install(name, body):
        (tmp_path / name).write_text(f"#!/bin/bash\ncd {tmp_path}\n{body}\n")
        (tmp_path / name).chmod(0o700)

    run = 'bash "${!#}" >"$(dirname "${!#}")/output" 2>&1 & echo $!'
    install("sbatch", f'printf "%s\\n" "$@" > arguments; {run}')
    install("squeue", "echo RUNNING")
    install("scancel", 'echo "$1" > cancelled; test -f srun.pid && kill "$(cat srun.pid)"')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (home := tmp_path / "my home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    return install


def test_a_job_runs_encrypted_and_is_cancelled(commands, mpiexec, tmp_path):
    commands("srun", f'echo $$ > srun.pid; shift 2; exec {mpiexec[0].removesuffix(".gforker")} -n 2 "$@"')
    options = {"job_name": HOSTILE, "time": 30, "exclusive": True}
    with Cluster(2, slurm=options, setup="export SITE=loaded", ip="127.0.0.1") as cluster:
        assert cluster.client.curve_serverkey
        assert cluster.run(lambda comm: (comm.allreduce(1), os.environ["SITE"])) == [(2, "loaded")] * 2
    arguments = (tmp_path / "arguments").read_text().splitlines()
    assert arguments[:5] == [f"--job-name={HOSTILE}", "--time=30", "--exclusive", "--parsable", "--ntasks=2"]
    assert (tmp_path / "cancelled").exists() and not (tmp_path / "pwned").exists()


def test_a_refused_or_failed_job_says_why(commands):
    with pytest.raises(RuntimeError, match="no-such-module: command not found"):
        Cluster(2, slurm={}, setup="no-such-module", ip="127.0.0.1")
    commands("sbatch", "echo invalid partition >&2; exit 1")
    with pytest.raises(RuntimeError, match="sbatch refused the job: invalid partition"):
        Cluster(2, slurm={"partition": "nowhere"}, ip="127.0.0.1")


def test_a_queued_job_is_cancelled_when_the_kernel_is_killed(commands, tmp_path):
    commands("sbatch", "echo 42")
    program = """
import os, lbref.ranks.cluster.launch as launch
launch.Launch.wait_for = lambda *_: os.kill(os.getpid(), 9)
launch.Launch(launch.Settings(2, slurm={}, ip="127.0.0.1")).start()
"""
    subprocess.run([sys.executable, "-c", program], timeout=60)
    cancelled, deadline = tmp_path / "cancelled", time.monotonic() + 20
    while not (cancelled.exists() and cancelled.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert cancelled.read_text() == "42\n"


@pytest.mark.parametrize("options", [{"partition": "a\nrm x"}, {"wait": True}, {"a b": 1}, {"ntasks": 9}])
def test_options_that_would_break_the_job_are_refused(options):
    with pytest.raises(ValueError, match="slurm: "):
        flags(options)


def test_a_notebooks_own_job_stays_out_of_its_clusters(monkeypatch):
    def kept(same_allocation):
        return {name for name in environment(same_allocation) if name.startswith(("SLURM_", "SRUN_"))}

    variables = {"SLURM_CONF", "SLURM_CPU_BIND", "SLURM_MEM_PER_NODE", "SRUN_CPUS_PER_TASK"}
    monkeypatch.setattr(os, "environ", dict.fromkeys(variables, "1"))
    assert kept(False) == variables  # outside a job, they are the user's own choices
    os.environ["SLURM_JOB_ID"] = "7"
    assert kept(False) == {"SLURM_CONF"}
    assert kept(True) == variables - {"SLURM_CPU_BIND"} | {"SLURM_JOB_ID"}
