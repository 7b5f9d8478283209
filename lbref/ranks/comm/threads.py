"""Ranks as threads of one process."""

import itertools
import pickle
import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import MismatchError, wrong_size
from .transport import REDUCTIONS, Buffer, Signature, on_host, spread


@dataclass
class Transfer:
    """One rank's side of a message or a collective. Whichever side comes last does the work."""

    inputs: Sequence[Buffer] = ()
    outputs: Sequence[Buffer] = ()
    finished: bool = False
    problem: MismatchError | None = None


class Switchboard:
    """What the threads share."""

    def __init__(self, size: int) -> None:
        self.letters: list[deque[tuple[int, Any]]] = [deque() for _ in range(size)]
        self.bells = [threading.Event() for _ in range(size)]
        self.unmatched: dict[Hashable, dict[int, Transfer]] = defaultdict(dict)
        self.lock = threading.Lock()


class ThreadTransport:
    """See `Transport`."""

    def __init__(self, board: Switchboard, rank: int) -> None:
        self.board, self.rank, self.size = board, rank, len(board.bells)

    def post(self, letter: object, peer: int) -> Transfer:
        copy = pickle.loads(pickle.dumps(letter, pickle.HIGHEST_PROTOCOL))
        self.board.letters[peer].append((self.rank, copy))
        self.board.bells[peer].set()
        return Transfer(finished=True)

    def announce(self, letter: object, urgent: bool) -> None:
        for peer in range(self.size):
            if peer != self.rank:
                self.board.letters[peer].append((self.rank, letter))
                if urgent:
                    self.board.bells[peer].set()

    def collect(self) -> list[tuple[int, Any]]:
        box = self.board.letters[self.rank]
        return [box.popleft() for _ in range(len(box))]

    def send(self, buffer: Buffer, peer: int, tag: int) -> Transfer:
        return self._message(Transfer(inputs=[buffer]), self.rank, peer, tag)

    def receive(self, buffer: Buffer, peer: int, tag: int) -> Transfer:
        return self._message(Transfer(outputs=[buffer]), peer, self.rank, tag)

    def _message(self, mine: Transfer, source: int, dest: int, tag: int) -> Transfer:
        if sides := self._meet(mine, (source, dest, tag), 2):
            (sent,), (received,) = sides[source].inputs, sides[dest].outputs
            if sent.nbytes == received.nbytes:
                received[...] = sent.view(received.dtype)
            else:
                sides[dest].problem = wrong_size(dest, received.nbytes, source, sent.nbytes)
            self._finish(sides)
        return mine

    def connect(self, members: tuple[int, ...]) -> tuple[tuple[int, ...], Iterator[int]]:
        return members, itertools.count()

    def offers(self, signature: Signature, buffer: Buffer) -> bool:
        return True

    def collective(
        self, context: Any, signature: Signature, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
    ) -> Transfer:
        (members, numbers), mine = context, Transfer(inputs, outputs)
        if sides := self._meet(mine, (members, next(numbers)), len(members)):
            terms = (np.concatenate([on_host(piece) for piece in sides[rank].inputs]) for rank in members)
            if signature.op:
                whole, combine = next(terms), getattr(np, REDUCTIONS[signature.op])
                for term in terms:
                    combine(whole, term, out=whole)
            else:
                whole = np.concatenate(list(terms))
            scattered = signature.kind == "reduce_scatter"
            starts = itertools.accumulate(signature.counts, initial=0) if scattered else itertools.repeat(0)
            for rank, start in zip(members, starts):
                spread(whole[start:], sides[rank].outputs)
            self._finish(sides)
        return mine

    def _meet(self, mine: Transfer, key: Hashable, count: int) -> dict[int, Transfer] | None:
        """All sides, by rank, if this one is the last of `count`."""
        with self.board.lock:
            (sides := self.board.unmatched[key])[self.rank] = mine
            return self.board.unmatched.pop(key) if len(sides) == count else None

    def _finish(self, sides: dict[int, Transfer]) -> None:
        for side in sides.values():  # before any rank wakes, so that none fails while others seem to need it
            side.finished = True
        for rank in sides:
            self.board.bells[rank].set()

    def done(self, handles: list[Transfer]) -> bool:
        finished = all(handle.finished for handle in handles)
        for handle in handles:
            if handle.problem:
                raise handle.problem
        return finished

    def abandon(self) -> None:
        """Nothing to do: letters arrive at once."""

    def idle(self, waited: float) -> None:
        bell = self.board.bells[self.rank]
        bell.wait(max(0.1, self.size / 250))  # or hundreds of waiting ranks would starve those with work
        bell.clear()  # the caller looks at everything after this, so no ring is lost
