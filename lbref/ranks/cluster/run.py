"""One call of a function on all the engines, seen from the notebook."""

import sys
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

from ..comm.endpoint import interrupts_deferred
from ..comm.errors import Failure, ipython_shell
from .engine import Outcome, run_rank
from .launch import search_path


class Run:
    """The replies and the output of each rank, as they come. If `labelled`, prints name their rank too."""

    def __init__(self, client: Any, engines: list[int], labelled: bool) -> None:
        self.client, self.engines, self.labelled = client, engines, labelled
        self.replies: list[Any] = []
        self.outcomes: dict[int, Outcome] = {}
        self.lost: dict[int, str] = {}  # ranks for which ipyparallel answered with an error of its own
        self.printed: dict[tuple[int, str], str] = {}
        self.displayed = [0] * len(engines)
        self.named: set[int] = set()

    def submit(self, parcel: bytes, epoch: int) -> None:
        arguments = parcel, uuid.uuid4().hex, epoch, search_path(), str(Path.cwd())
        with interrupts_deferred():  # all ranks get the work or none does, so that they stay in step
            self.replies = [self.client[engine].apply_async(run_rank, *arguments) for engine in self.engines]

    @property
    def running(self) -> list[int]:
        return [
            rank for rank in range(len(self.replies)) if rank not in self.outcomes and rank not in self.lost
        ]

    @property
    def failures(self) -> dict[int, Failure]:
        return {rank: outcome.failure for rank, outcome in self.outcomes.items() if outcome.failure}

    def wait(self, seconds: float | None, give_up: Callable[[], object]) -> None:
        """Until all ranks have replied, the time is over, or `give_up()`."""
        deadline = float("inf") if seconds is None else time.monotonic() + seconds
        while self.running and time.monotonic() < deadline and not give_up():
            self.replies[self.running[0]].wait(0.05)
            for rank in self.running:
                if self.replies[rank].ready():
                    reply = self.replies[rank].get(return_exceptions=True)
                    if isinstance(reply, Outcome):
                        self.outcomes[rank] = reply
                    else:
                        self.lost[rank] = str(reply)
            self._show(0)  # being first, rank 0 can be shown live

    def signal(self, name: str) -> bool:
        """Signal the ranks that still run; true if it arrived. One left under way might hit the next run."""
        targets = [self.engines[rank] for rank in self.running if self.engines[rank] in self.client.ids]
        sent = [self.client.send_signal(name, targets=targets, block=False)] if targets else []
        return bool(futures.wait(sent, timeout=5).done)

    def show_output(self) -> None:
        deadline = time.monotonic() + 2
        for rank, reply in enumerate(self.replies):
            if rank in self.outcomes:  # prints travel apart from replies, and may come later
                reply.wait_for_output(max(deadline - time.monotonic(), 0))
            self._show(rank)

    def _show(self, rank: int) -> None:
        output = self.replies[rank].metadata
        for name in ("stdout", "stderr"):
            text, old = output[name], self.printed.get((rank, name), "")
            if text != old:
                if self.labelled:
                    self._name(rank)
                # ipyparallel drops a line that a carriage return overwrites, as a progress bar does.
                new = text[len(old) :] if text.startswith(old) else "\r" + text[old.rfind("\n") + 1 :]
                print(new, end="", file=getattr(sys, name), flush=True)
                self.printed[rank, name] = text
        if shell := ipython_shell():
            for display in output["outputs"][self.displayed[rank] :]:
                self._name(rank)
                shell.display_pub.publish(display["data"], display["metadata"])
                self.displayed[rank] += 1

    def _name(self, rank: int) -> None:
        if rank not in self.named:
            self.named.add(rank)
            print(f"[rank {rank}]", flush=True)
