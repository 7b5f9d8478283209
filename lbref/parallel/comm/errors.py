"""What goes wrong between ranks, and how one error is made from many."""

import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


class MismatchError(ValueError):
    """Ranks disagree about a collective. All of them raise it before any data moves, and may carry on."""


class DeadlockError(RuntimeError):
    """Some ranks wait for each other, so none of them can ever go on."""


class PeerFailed(RuntimeError):
    """This rank waited for one that has failed. The other rank's error is the one to read."""


class RankError(RuntimeError):
    """A run failed. `ranks` are those at fault, and the message holds their tracebacks."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def ranks_by_text(texts: Mapping[int, str]) -> dict[str, list[int]]:
    """Who said what, so that a thing that many ranks say is printed once."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(texts):
        groups.setdefault(texts[rank], []).append(rank)
    return groups


@dataclass(frozen=True)
class Failure:
    """An exception as text, which can leave its process whatever the exception held."""

    summary: str
    traceback: str
    knock_on: bool  # caused by another rank's failure
    interrupted: bool

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        below_runner = error.__traceback__ and error.__traceback__.tb_next
        return cls(
            f"{type(error).__name__}: {error}".removesuffix(": "),
            "".join(traceback.format_exception(type(error), error, below_runner)),
            isinstance(error, PeerFailed),
            isinstance(error, KeyboardInterrupt),
        )


def blame(failures: Mapping[int, Failure], note: str = "") -> RankError:
    """One error for a run: the first causes with their tracebacks, without the failures that they led to."""
    causes = {r: f for r, f in failures.items() if not (f.knock_on or f.interrupted)}
    causes = causes or {r: f for r, f in failures.items() if not f.knock_on} or dict(failures)
    groups = ranks_by_text({rank: failure.summary for rank, failure in causes.items()})
    headlines = [f"{name_ranks(ranks)} raised {summary}" for summary, ranks in groups.items()]
    details = [f"On rank {ranks[0]}:\n{causes[ranks[0]].traceback.rstrip()}" for ranks in groups.values()]
    return RankError("\n\n".join(["\n".join(headlines), *details, note]).rstrip(), sorted(causes))


def whereabouts(stacks: Mapping[int, str]) -> str:
    """Where each rank was when its run was stopped from outside."""
    groups = ranks_by_text(stacks)
    return "\n\n".join(f"On {name_ranks(ranks)}:\n{stack.rstrip()}" for stack, ranks in groups.items())
