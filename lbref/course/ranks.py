"""What the judges of rank functions are written with. They run an answer on simulated ranks, and count."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..parallel import Communicator, RankError, simulate
from ..ranks.comm.traffic import Traffic
from .checking import Wrong, expect_close, expect_within

PATIENCE = 30  # seconds, after which an answer is taken to be in an endless loop


class PointToPoint:
    """A communicator without its collectives."""

    ALLOWED = ("rank", "size", "send", "recv", "isend", "irecv", "sendrecv")

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def __getattr__(self, name: str) -> Any:
        if name not in self.ALLOWED:
            raise AttributeError(f"in this exercise comm has no {name}, only {', '.join(self.ALLOWED)}")
        return getattr(self._comm, name)


@dataclass(frozen=True)
class Outcome:
    """What each rank returned, and what it sent."""

    results: Sequence[Any]
    traffic: Sequence[Traffic]

    def expect(self, expected: Sequence[Any], tolerance: float = 1e-9) -> "Outcome":
        """One value for each rank, from rank 0 on. A list or a tuple stands for several arrays."""
        for rank, (got, wanted) in enumerate(zip(self.results, expected)):
            what = f"On rank {rank} of {len(self.results)}, the result"
            if not isinstance(wanted, list | tuple):
                expect_close(what, got, wanted, tolerance)
            elif not isinstance(got, list | tuple) or len(got) != len(wanted):
                advice = ", but is None: is a return missing?" * (got is None)
                raise Wrong(f"{what} must be a list or tuple of {len(wanted)} arrays{advice}")
            else:
                for i, pair in enumerate(zip(got, wanted)):
                    expect_close(f"{what}'s item {i}", *pair, tolerance)
        return self

    def within(self, **budgets: int) -> str:
        """Budgets of ``bytes`` and ``messages``, for the rank that sends most."""
        return "\n".join(
            expect_within(f"Most {what} from one rank", max(getattr(t, what) for t in self.traffic), budget)
            for what, budget in budgets.items()
        )


def run(answer: Callable[..., Any], *arguments: Sequence[Any], collectives: bool = True) -> Outcome:
    """Call ``answer(comm, ...)`` on as many ranks as each argument has values, and give each rank its own."""

    def rank(comm: Communicator) -> tuple[Any, Traffic]:
        mine = [values[comm.rank] for values in arguments]
        return answer(comm if collectives else PointToPoint(comm), *mine), comm.traffic

    return Outcome(*zip(*on_ranks(len(arguments[0]), rank)))


def on_ranks(size: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """``simulate``, whose failure is the answer's. Of the tracebacks, only the student's lines are kept."""
    try:
        return simulate(size, function, *arguments, timeout=PATIENCE)
    except RankError as error:
        text = re.sub(r'\n  File "(lbref|[^"]*numpy)/.*(\n    .*)*', "", str(error))
        text = re.sub(r"\s*Traceback of .*:(?=\n\n|$)", "", text)
        raise Wrong(f"On {size} ranks: {text}") from error
