"""Processes that hold one contender, so that no library shares threads or a heap with another."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

import lbref as lb

#: What the functions that a worker runs keep between calls.
STATE: dict[str, Any] = {}


class WorkerFailed(RuntimeError):
    pass


def environment(threads: int, **variables: str) -> dict[str, str]:
    """This process's variables, without those that would hold OpenBLAS back."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    counts = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
    return kept | counts | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables


class Worker:
    """One process. If it dies, the next call starts another."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.process: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """``function(*arguments)``, over there."""
        command, pipe = [sys.executable, "-c", f"from {__name__} import serve; serve()"], subprocess.PIPE
        if self.process is None:
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment(self.threads))
        try:
            self.process.stdin.write(cloudpickle.dumps((function, arguments)))
            self.process.stdin.flush()
            succeeded, result = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            status = self.process.wait()
            self.close()
            raise WorkerFailed(f"its process ended with status {status}") from None
        if not succeeded:
            raise WorkerFailed(result)
        return result

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the replies
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            function, arguments = pickle.load(sys.stdin.buffer)
            reply = True, function(*arguments)
        except Exception as error:
            reply = False, summary(error)
        replies.write(cloudpickle.dumps(reply))
        replies.flush()


class Ranks:
    """MPI ranks as one worker. All make each call, with ``STATE["comm"]`` set, and rank 0 answers."""

    def __init__(self, size: int, threads: int) -> None:
        self.size, self.threads, self.folder = size, threads, tempfile.TemporaryDirectory()
        self.cluster: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self.cluster = self.cluster or lb.Cluster(self.size, threads=self.threads)
            return self.cluster.run(_on_rank, self.folder.name, function, arguments)[0]
        except Exception as error:
            raise WorkerFailed(summary(error)) from None

    def close(self) -> None:
        if self.cluster:
            self.cluster.close()
        self.folder.cleanup()


def _on_rank(comm: Any, folder: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    STATE.update(comm=comm, folder=folder)
    comm.barrier()
    return function(*arguments)


def summary(error: Exception) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
