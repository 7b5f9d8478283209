"""Engines as a Slurm job."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

RESERVED = {"ntasks", "output", "error", "array", "wrap", "wait", "quiet", "test-only"}
RESERVED_VARIABLES = {"SBATCH_ERROR", "SBATCH_ARRAY_INX", "SBATCH_WAIT"}
#: These say how to reach and use the site's Slurm. In a job, the other SLURM_ variables describe that job.
SITE_VARIABLES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE"}
ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"


def environment(same_allocation: bool) -> dict[str, str]:
    """This process's variables, without those that would give new ranks its place or its cores.

    It may itself be a rank, an engine, or a task of a Slurm job, as a notebook is under JupyterHub.
    """
    own = ["PMI_", "PMIX_", "IPP_", "OMPI_COMM_WORLD_"]
    if "SLURM_JOB_ID" in os.environ:
        own += ["SLURM_CPU_BIND", "SLURM_STEP"] if same_allocation else ["SLURM_", "SRUN_"]
    return {k: v for k, v in os.environ.items() if k in SITE_VARIABLES or not k.startswith(tuple(own))}


def flags(options: Mapping[str, Any]) -> dict[str, str]:
    """sbatch's arguments, by name. On its command line they outrank any SBATCH_ variables."""
    given = {name.replace("_", "-"): v for name, v in options.items() if v is not None and v is not False}
    for name, value in given.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise ValueError(f"slurm: {name!r} is not the long name of an sbatch option, such as 'partition'")
        if name in RESERVED:
            raise ValueError(f"slurm: {name} cannot be set: the cluster makes and follows one job of its own")
        if not str(value).isprintable():
            raise ValueError(f"slurm: {name}={value!r} must be one line")
    return {name: f"--{name}" + ("" if value is True else f"={value}") for name, value in given.items()}


def batch_script(setup: Sequence[str], variables: Mapping[str, str], task: Sequence[str], mark: Path) -> str:
    """The job, which leaves the file `mark` when it ends. `setup` is shell code, and the rest stays text."""
    lines = [
        "#!/bin/bash",
        f"trap {shlex.quote('touch ' + shlex.quote(str(mark)))} EXIT",
        "set -e",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        *setup,
        # srun does not inherit --cpus-per-task from sbatch.
        "srun --kill-on-bad-exit --export=ALL ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} "
        + shlex.join(task),
    ]
    return "\n".join(lines) + "\n"


class Job:
    """A submitted job of `size` tasks, whose output goes to `log`."""

    def __init__(self, size: int, options: Mapping[str, Any], script: str, log: Path) -> None:
        (path := log.with_name("job.sh")).write_text(script)
        arguments = flags({"job-name": "lbref", **options, "parsable": True}).values()
        output = str(log).replace("%", "%%")
        try:
            done = _call("sbatch", *arguments, f"--ntasks={size}", f"--output={output}", str(path))
        except FileNotFoundError:
            raise RuntimeError(
                "sbatch was not found: start this cluster where jobs can be submitted"
            ) from None
        if done.returncode or not (found := re.search(r"(\d+)(?:;(\S+))?\s*$", done.stdout)):
            raise RuntimeError(f"sbatch refused the job: {(done.stderr + done.stdout).strip()}")
        self.number, self.site = found[1], [f"--clusters={found[2]}"] if found[2] else []
        self.scancel = ["scancel", *self.site, self.number]
        self.submitted = self.asked = time.monotonic()

    def fate(self) -> str | None:
        """How the job ended, if it has. Slurm is asked less often as time goes by, since a site shares it."""
        now = time.monotonic()
        if now - self.asked < min(1 + (now - self.submitted) / 10, 20):
            return None
        self.asked = now
        with suppress(OSError, subprocess.TimeoutExpired):  # no answer is no news
            query = ["--noheader", "--states=all", "--format=%T", f"--jobs={self.number}"]
            done = _call("squeue", *self.site, *query, timeout=20)
            if "Invalid job id" in done.stderr:
                return f"job {self.number} has left the queue"
            if states := set(done.stdout.split()) & set(ENDED.split()):
                return f"job {self.number} ended as {states.pop()}"
        return None

    def cancel(self) -> None:
        _call(*self.scancel)


def _call(*command: str, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    variables = {
        name: value
        for name, value in environment(same_allocation=False).items()
        if name not in RESERVED_VARIABLES and not name.startswith(("SQUEUE_", "SCANCEL_"))
    }
    return subprocess.run(
        command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
    )
