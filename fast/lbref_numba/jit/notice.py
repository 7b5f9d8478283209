"""Tells the user why a first step takes long, in a few lines that come ever more rarely."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lbref.viz.progress import progress_note


@dataclass
class Notice:
    loops: int = 0
    seconds: float = 0
    #: After so many seconds of compiling, the next line is due.
    due: float = 4

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Surrounds the compilation of one loop."""
        if not self.loops:
            _say("for this CPU; later runs load them from disk")
        elif self.seconds >= self.due:
            _say(f"({self.loops} so far, in {self.seconds:.0f} s)")
            self.due = 2 * self.seconds
        start = time.perf_counter()
        yield
        self.loops, self.seconds = self.loops + 1, self.seconds + time.perf_counter() - start


def _say(text: str) -> None:
    if not os.environ.get("LBREF_QUIET"):
        progress_note(f"lbref: compiling loops {text}")


compiling = Notice()
