"""Starting and stopping the processes of a cluster: a controller, and engines under mpiexec or Slurm."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..comm.errors import RankError, readable
from ..comm.process import THREAD_VARIABLES
from . import keeper, slurm

T = TypeVar("T")

SILENCE = 30  # seconds without a heartbeat, after which a host counts as lost

# On one machine. MPI libraries ignore each other's variables, and the user's own values come first.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
NO_MPI_NETWORK = {"OMPI_MCA_btl": "^tcp", "UCX_TLS": "^tcp", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}


@dataclass(frozen=True)
class Settings:
    """`Cluster`'s arguments, kept for when the ranks must be started again."""

    size: int
    threads: int | None = None
    ip: str | None = None
    mpiexec: Sequence[str] | None = None
    slurm: Mapping[str, Any] | None = None
    setup: Sequence[str] = ()
    start_timeout: float | None = None

    @property
    def address(self) -> str:
        default = "127.0.0.1" if self.slurm is None else "0.0.0.0"
        return str(
            ipaddress.IPv4Address(
                {"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(self.ip or "", self.ip or default)
            )
        )

    @property
    def loopback(self) -> bool:
        return ipaddress.IPv4Address(self.address).is_loopback

    @property
    def local(self) -> bool:
        return self.slurm is None and self.loopback

    def controller_options(self) -> list[str]:
        # An engine joins on its first heartbeat, so a quick one is a quick start. Keepers report deaths;
        # missed beats matter only across hosts, where a whole one can vanish.
        period, misses = (100, 10**9) if self.local else (500, 2 * SILENCE)
        return [
            f"--ip={self.address}",
            *([f"--location={self.address}"] if self.address != "0.0.0.0" else []),
            f"--IPController.enable_curve={not self.local}",
            f"--HeartMonitor.period={period}",
            f"--HeartMonitor.max_heartmonitor_misses={misses}",
            "--IPController.registration_timeout=600",
            "--nodb",  # or the controller would keep every array that passes through it
            "--log-level=ERROR",
        ]


def find_mpiexec() -> list[str]:
    """This environment's launcher if it has one. MPICH's `gforker` is its launcher that opens no port."""
    path = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if path is None:
        raise RuntimeError("mpiexec was not found: load your site's MPI, or install lbref[mpi]")
    hydra, gforker = Path(f"{path}.hydra"), Path(f"{path}.gforker")
    return [str(gforker) if gforker.exists() and hydra.exists() else path]


def usable_cpus() -> int:
    import joblib

    return joblib.cpu_count()  # which knows of affinity masks and of a container's quota


class Launch:
    """The processes and the private folder of one start."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keepers: dict[str, subprocess.Popen[bytes]] = {}
        self.job: slurm.Job | None = None
        self.client: Any = None
        self.launcher = "sbatch"
        parent = None
        if settings.slurm is not None:  # the nodes must see the folder
            (parent := Path.home() / ".cache" / "lbref").mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="lbref-cluster-", dir=parent))
        self.log = self.folder / "output"

    def start(self) -> Any:
        """Start everything at once, and return a client that sees all the engines."""
        settings = self.settings
        timeout = settings.start_timeout or (120 + 2 * settings.size if settings.slurm is None else 3600)
        self.deadline = time.monotonic() + timeout
        controller = [sys.executable, "-P", "-m", "ipyparallel.controller", f"--profile-dir={self.folder}"]
        self._keep("controller", {}, command=controller + settings.controller_options(), folder=self.folder)
        self._start_engines()

        import ipyparallel  # only now, while the other processes are importing it too

        keeper.write_atomically(
            self.folder / "engine.json", self.wait_for(lambda: self._connection("engine"))
        )
        self.client = ipyparallel.Client(self.wait_for(lambda: self._connection("client")), timeout=60)
        self.wait_for(lambda: len(self.client.ids) == settings.size)
        return self.client

    def _start_engines(self) -> None:
        settings = self.settings
        engine = [sys.executable, "-P", "-c", "from lbref.ranks.cluster.engine import main; main()"]
        engine += [str(self.folder), str(settings.size), "--log-level=ERROR", "--IPEngine.timeout=60"]
        engine += ["--IPEngine.wait_for_url_file=600"]  # the controller starts meanwhile
        engine += [f"--IPEngine.max_heartbeat_misses={0 if settings.local else 2 * SILENCE}"]
        threads = settings.threads
        if settings.slurm is None:
            threads = threads or max(1, usable_cpus() // settings.size)
        variables = dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else {}
        # Engines import what this process can, lbref first of all.
        variables["PYTHONPATH"] = os.pathsep.join(search_path())
        rank = keeper.command_line(command=engine, status=self.folder / "exit")
        if settings.slurm is not None:
            script = slurm.batch_script(settings.setup, variables, rank, self.folder / "exit-job")
            self.job = slurm.Job(settings.size, settings.slurm, script, self.log)
            self._keep("job", {}, farewell=self.job.scancel)
            return
        mpiexec = list(settings.mpiexec or find_mpiexec())
        self.launcher = mpiexec[0]
        gently = not self.launcher.endswith(".gforker")  # which ignores SIGTERM, and has nothing to tidy
        defaults = LOCAL_MPI | (NO_MPI_NETWORK if settings.loopback else {})
        variables |= {name: value for name, value in defaults.items() if name not in os.environ}
        self._keep("launcher", variables, command=[*mpiexec, "-n", str(settings.size), *rank], gently=gently)

    def _keep(self, name: str, variables: dict[str, str], **orders: Any) -> None:
        inherited = slurm.environment(same_allocation=self.settings.mpiexec is not None)
        with self.log.open("ab") as log:
            self.keepers[name] = subprocess.Popen(
                keeper.command_line(owner=os.getpid(), **orders),
                env=inherited | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # out of reach of the notebook's interrupt
            )

    def _connection(self, side: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, json.JSONDecodeError):  # not written yet, or half written
            return json.loads((self.folder / "security" / f"ipcontroller-{side}.json").read_text())
        return None

    def wait_for(self, ready: Callable[[], T | None]) -> T:
        while not (result := ready()):
            fate = self.job and self.job.fate()
            if fate or self.broken() or time.monotonic() > self.deadline:
                late = "was not ready in time (see start_timeout)"
                what = fate or f"{self.launcher} {'stopped' if self.broken() else late}"
                time.sleep(0.2)  # for the launcher's last words
                output = self.output() or "(none)"
                if "MPI_Init" in output:
                    output += "\nDoes this launcher belong to the MPI library that mpi4py loads?"
                raise RuntimeError(f"the cluster did not start: {what}. Its output:\n{output}")
            time.sleep(0.01)
        return result

    def output(self) -> str:
        with suppress(FileNotFoundError):
            lines = self.log.read_text(errors="replace").splitlines()
            return "\n".join(list(dict.fromkeys(lines))[-30:])  # every rank tends to say the same
        return ""

    def broken(self) -> bool:
        return any(self.folder.glob("exit-*")) or any(k.poll() is not None for k in self.keepers.values())

    def stack(self, rank: int) -> str:
        """The Python stack that a rank wrote when it crashed, or was sent SIGUSR1."""
        with suppress(FileNotFoundError):
            text = (self.folder / f"stack-{rank}").read_text().partition(" in run_rank\n")[0]
            frames = re.findall(r'  File "(.*)", line (\d+) in (.*)\n', text)
            return readable([(file, int(line), name, None) for file, line, name in reversed(frames)])
        return ""

    def post_mortem(self, note: str) -> RankError:
        """Say which ranks died, and how. The code is None for one that the launcher stopped."""
        codes = {path.name[5:]: path.read_text() for path in sorted(self.folder.glob("exit-[0-9]*"))}
        deaths = {int(rank): int(code) for rank, code in codes.items() if code != "null"}
        parts = []
        for rank, code in deaths.items():
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = " (is it out of memory?)" if code == -signal.SIGKILL else ""
            stack = self.stack(rank)
            parts.append(f"rank {rank} died: it {how}{hint}" + (f", in\n{stack}" if stack else ""))
        parts = parts or [
            f"the ranks or their controller were stopped from outside.\n{self.output()}".rstrip()
        ]
        return RankError("\n\n".join([*parts, note]), deaths)

    def stop(self) -> None:
        try:
            if self.client is not None:
                self.client.close(linger=0)
            if self.job:
                self.job.cancel()
        finally:
            self._end_processes()
            keeper.remove(self.folder)

    def _end_processes(self) -> None:
        """Keepers would do this alone, but one after another: here the caller waits for them all."""
        import psutil

        tree: list[psutil.Process] = []
        for root in self.keepers.values():
            with suppress(psutil.NoSuchProcess):
                tree += psutil.Process(root.pid).children(recursive=True) if root.poll() is None else []
            root.terminate()
        for root in self.keepers.values():
            root.wait()
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + 5
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.01)


def search_path() -> list[str]:
    return [str(Path(path).absolute()) for path in sys.path if path]
