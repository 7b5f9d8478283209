"""Real ranks for a notebook: ipyparallel engines on MPI."""

import shlex
import time
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from ...viz.progress import progress_stream
from ..comm.errors import RankError, blame, ipython_shell, name_cells, name_ranks, whereabouts
from ..comm.simulation import GRACE, check_size
from . import shipping
from .engine import HALT, identify, run_cell
from .launch import SILENCE, Launch, Settings
from .run import Run

T = TypeVar("T")

MAX_LOCAL_RANKS = 128  # each is a Python process of about 100 MB
MAX_RANKS = 4096
STATE_LOST = "The ranks were stopped, so comm.state is lost. The next run starts new ones."


class Cluster:
    """`size` MPI ranks, ready when this returns. Use it in a `with` block, or call `close()`.

    threads:        math threads for each rank; by default the ranks share the cores evenly.
    ip:             the address that the controller listens on. Loopback by default, and every interface
                    under Slurm. Traffic that may leave the machine is encrypted.
    mpiexec:        the launcher and its options, if not this environment's `mpiexec`.
    slurm:          sbatch's long options, such as `{"partition": "debug", "time": 30}`: run as a Slurm job.
    setup:          lines of shell for that job to run first, such as `"module load mpich"`.
    start_timeout:  seconds to wait for the ranks: about two minutes by default, and an hour under Slurm.
    """

    def __init__(
        self,
        size: int,
        *,
        threads: int | None = None,
        ip: str | None = None,
        mpiexec: str | Sequence[str] | None = None,
        slurm: Mapping[str, Any] | None = None,
        setup: str | Sequence[str] = (),
        start_timeout: float | None = None,
    ) -> None:
        check_size(size, MAX_LOCAL_RANKS if slurm is None and mpiexec is None else MAX_RANKS)
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer, got {threads!r}")
        if slurm is not None and (mpiexec is not None or not isinstance(slurm, Mapping)):
            raise ValueError(
                "slurm= takes a dict of sbatch options, and the job uses srun rather than mpiexec="
            )
        if setup and slurm is None:
            raise ValueError("setup= is for a Slurm job: pass slurm= too")
        mpiexec = shlex.split(mpiexec) if isinstance(mpiexec, str) else mpiexec
        setup = [setup] if isinstance(setup, str) else setup
        self._settings: Settings | None = Settings(
            int(size), threads, ip, mpiexec, slurm, setup, start_timeout
        )
        self.closed = False
        self._start(self._settings)
        self._take_px()

    @classmethod
    def attach(cls, client: Any = None, **options: Any) -> Self:
        """Use engines that are running already, all of one MPI world. Closing leaves them running.

        Give an `ipyparallel.Client`, or what one takes: a connection file, `profile=` or `cluster_id=`.
        """
        import ipyparallel

        self = cls.__new__(cls)
        self._settings, self._launch, self.closed = None, None, False
        if borrowed := isinstance(client, ipyparallel.Client):
            self._release = weakref.finalize(self, lambda: None)
        else:
            client = ipyparallel.Client(str(client) if isinstance(client, Path) else client, **options)
            self._release = weakref.finalize(self, client.close)
        if not client.ids:
            raise RuntimeError("that cluster has no engines yet")
        self._meet(client, lambda reply: reply.wait(60))
        if not borrowed:
            self._take_px()
        return self

    def _start(self, settings: Settings) -> None:
        launch = Launch(settings)
        self._launch: Launch | None = launch
        self._release = weakref.finalize(self, launch.stop)
        try:
            self._meet(launch.start(), lambda reply: launch.wait_for(reply.ready))
        except BaseException:
            self._release()
            raise

    def _take_px(self) -> None:
        if shell := ipython_shell():
            from . import magic

            magic.activate(self, shell)

    def _meet(self, client: Any, wait: Callable[[Any], object]) -> None:
        """Find out which engine is which rank."""
        engines = list(client.ids)
        for _ in range(20):  # what an engine prints is dropped until its output channel is up
            wait(reply := client[engines].apply_async(identify))
            answers = reply.get(0)
            if reply.wait_for_output(0.25):
                break
        places = [(rank, size) for rank, size, _ in answers]
        if sorted(places) != [(rank, len(engines)) for rank in range(len(engines))]:
            raise RuntimeError(
                f"the {len(engines)} engines are not one MPI world: their (rank, size) are {places}. "
                "Start them together, with ipyparallel's engines='mpi'."
            )
        self._client, self._epoch = client, 0
        self._hosts = [host for _, _, host in sorted(answers)]
        self._engines = [engine for _, engine in sorted(zip(places, engines))]

    @property
    def size(self) -> int:
        return len(self._engines)

    @property
    def client(self) -> Any:
        """The `ipyparallel.Client`. New ranks, after one has died, come with a new client."""
        if self.closed:
            raise RuntimeError("this cluster is closed")
        if self._broken() or not self._release.alive:
            if self._settings is None:
                raise RuntimeError(
                    "the attached cluster has lost a rank: restart its engines, and attach again"
                )
            note = "Starting new ranks, as the last ones are gone: comm.state was lost."
            print(note, file=progress_stream())
            self._release()
            self._start(self._settings)
        return self._client

    def _broken(self) -> bool:
        return bool(self._launch and self._launch.broken()) or not set(self._engines) <= set(self._client.ids)

    def run(
        self, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> list[T]:
        """Call `function(comm, *args, **kwargs)` on every rank, and return the results in rank order.

        Prints appear in rank order. If a rank raises or dies, or `timeout` seconds pass, the others are
        stopped and RankError is raised. There is no time limit unless one is given.
        """
        try:
            return self._run(shipping.pack_call(function, args, kwargs), timeout, function is run_cell)
        except BaseException as error:
            # A notebook keeps tracebacks. Their frames must not keep a cluster alive that it has dropped.
            traceback.clear_frames(error.__traceback__)
            del self, function, args, kwargs
            if isinstance(error, RankError | KeyboardInterrupt):
                raise error.with_traceback(None) from None
            raise

    def _run(self, parcel: bytes, timeout: float | None, labelled: bool) -> list[Any]:
        run = Run(self.client, self._engines, labelled)
        try:
            run.submit(parcel, self._epoch)
            run.wait(timeout, lambda: run.failures or run.lost or self._broken())
            timed_out = bool(run.running) and not (run.failures or run.lost or self._broken())
            if not timed_out:
                run.wait(GRACE, self._broken)
        except KeyboardInterrupt as interrupt:
            self._halt(run)
            interrupt.add_note(name_cells(str(self._conclude(run, "the run was interrupted") or "")))
            raise
        self._halt(run)
        if error := self._conclude(run, f"the run timed out after {timeout} s" if timed_out else ""):
            raise error
        return [shipping.unpack(run.outcomes[rank].result or b"") for rank in range(self.size)]

    def _halt(self, run: Run) -> None:
        """Interrupt the ranks that still run; repeatedly, as one that had not begun ignores it."""
        try:
            for _ in range(4):
                if not run.running or self._broken() or not run.signal(HALT):
                    break
                run.wait(0.5, self._broken)
        except KeyboardInterrupt:  # the user will not wait: `_conclude` stops what is left
            pass

    def _conclude(self, run: Run, reason: str) -> RankError | None:
        """Show the prints, stop the ranks if they cannot take another run, and say what went wrong."""
        run.show_output()
        self._epoch = max([self._epoch, *(outcome.next_epoch for outcome in run.outcomes.values())])
        stacks = {rank: failure.traceback for rank, failure in run.failures.items()}
        note = ""
        if run.running or run.lost:
            note = (
                STATE_LOST if self._launch else "Restart the attached cluster's engines: comm.state is lost."
            )
            if self._broken() or run.lost:
                death = self._post_mortem(run, note)
                self._release()
                if not any(not f.knock_on and not f.interrupted for f in run.failures.values()):
                    return death
                return blame(run.failures, str(death))
            if self._launch:
                run.signal("SIGUSR1")
                time.sleep(0.3)
                stacks |= {rank: self._launch.stack(rank) for rank in run.running}
            note = f"Interrupting had no effect on {name_ranks(run.running)}. {note}"
            self._release()
        if reason and (stacks or note):
            return RankError("\n\n".join(filter(None, [reason, whereabouts(stacks), note])), sorted(stacks))
        return blame(run.failures, note) if run.failures else None

    def _post_mortem(self, run: Run, note: str) -> RankError:
        deadline = time.monotonic() + 1  # ipyparallel may learn of a death before the rank's keeper does
        while self._launch and time.monotonic() < deadline:
            if self._launch.broken():
                return self._launch.post_mortem(note)
            time.sleep(0.05)
        gone = [rank for rank, engine in enumerate(self._engines) if engine not in self._client.ids]
        why = (
            f"no heartbeat for {SILENCE} s, so that host or its network is down"
            if self._launch
            else "it died"
        )
        lost = run.lost | dict.fromkeys(gone, why)
        lines = [f"rank {rank} on {self._hosts[rank]} was lost: {lost[rank]}" for rank in sorted(lost)]
        return RankError("\n".join([*lines, note]), sorted(lost))

    def stop(self) -> None:
        """Stop the ranks for now: `comm.state` is lost, and the next run starts new ones."""
        if self._launch is None:
            raise RuntimeError("attached engines are not this cluster's to stop: use close()")
        self._release()

    def close(self) -> None:
        """Stop the ranks. This also happens when the cluster is dropped, or this process ends in any way."""
        self.closed = True
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a rank function cannot use the cluster itself: it has `comm`")

    def __repr__(self) -> str:
        return f"<Cluster of {self.size} ranks{', closed' * self.closed}>"
