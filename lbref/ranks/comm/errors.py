"""What goes wrong between ranks, and how one error is made from many."""

import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent


class MismatchError(ValueError):
    """Ranks disagree about a collective. All of them raise it before any data moves, and may carry on."""


class DeadlockError(RuntimeError):
    """Some ranks wait for each other, so none of them can ever go on."""


class PeerFailed(RuntimeError):
    """This rank waited for one that has failed. The other rank's error is the one to read."""


class RankError(RuntimeError):
    """A run failed. `ranks` are those at fault, and the message holds their tracebacks."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(name_cells(message))
        self.ranks = tuple(ranks)


def wrong_size(dest: int, expected: int, source: int, sent: int) -> MismatchError:
    return MismatchError(f"rank {dest} expected {expected} bytes from rank {source}, which sent {sent}")


def ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def name_cells(text: str) -> str:
    """Call a notebook's cells what the notebook calls them, rather than by their temporary files."""

    def rename(match: re.Match[str]) -> str:
        return " ".join(shell.compile.format_code_name(match[1]) or [match[0]])

    shell = ipython_shell()
    return re.sub(r'File "(.*?)"', rename, text) if shell else text


def readable(frames: Iterable[Any]) -> str:
    """A stack, without the frames that only show how lbref runs ranks and waits."""
    own = (str(HERE), str(HERE.with_name("cluster")))
    stack = [
        frame for frame in traceback.StackSummary.from_list(frames) if not frame.filename.startswith(own)
    ]
    return "".join(traceback.format_list(stack)).replace(str(HERE.parents[1]), "lbref").rstrip()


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
        summary = "".join(traceback.format_exception_only(error)).strip().removeprefix(f"{__name__}.")
        stack = readable(traceback.extract_tb(error.__traceback__))
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause and not isinstance(cause, PeerFailed):  # which says only who was interrupted first
            stack += f"\nwhile handling {type(cause).__name__}: {cause}\n"
            stack += readable(traceback.extract_tb(cause.__traceback__))
        return cls(
            summary,
            stack,
            isinstance(error, PeerFailed),
            isinstance(error, KeyboardInterrupt),
        )


def blame(failures: Mapping[int, Failure], note: str = "") -> RankError:
    """One error for a run: the first causes with their tracebacks, without the failures that they led to."""
    causes = {r: f for r, f in failures.items() if not (f.knock_on or f.interrupted)}
    causes = causes or {r: f for r, f in failures.items() if not f.knock_on} or dict(failures)
    groups = ranks_by_text({rank: failure.summary for rank, failure in causes.items()})
    headlines = [f"{name_ranks(ranks)} raised {summary}" for summary, ranks in groups.items()]
    stacks = whereabouts({rank: failure.traceback for rank, failure in causes.items()})
    return RankError("\n\n".join(filter(None, ["\n".join(headlines), stacks, note])), sorted(causes))


def whereabouts(stacks: Mapping[int, str]) -> str:
    groups = ranks_by_text({rank: stack for rank, stack in stacks.items() if stack})
    return "\n\n".join(f"Traceback of {name_ranks(ranks)}:\n{stack}" for stack, ranks in groups.items())
