"""One rank's end of all its communication: the operations in flight, and the only loop that waits."""

import inspect
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from .deadlock import Entry, Need, Report, find_deadlock
from .errors import DeadlockError, PeerFailed
from .traffic import Traffic
from .transport import Transport

REPORT_AFTER = 0.2  # seconds; spares short waits the cost of a report, and decides nothing


class Request:
    """An operation that has been started. `wait()` returns its result, if it has one."""

    def __init__(self, endpoint: "Endpoint", description: str) -> None:
        self.endpoint, self.description = endpoint, description
        self.finished = True
        self.result: Any = None

    def wait(self) -> Any:
        if not self.finished:
            self.endpoint.wait([self], f"in {self.description}")
        return self.result

    def test(self) -> bool:
        """Whether the operation has finished. Moves everything in flight along, and never blocks."""
        self.endpoint.progress()
        if not self.finished:
            self.endpoint.check_peers([self])
        return self.finished

    def advance(self) -> bool:
        """Do what can be done without waiting; true if that was everything."""
        raise NotImplementedError

    def needs(self) -> list[Need]:
        raise NotImplementedError


class Send(Request):
    """A value on its way. If synchronous, it is finished only by the receiver's receipt."""

    def __init__(
        self,
        endpoint: "Endpoint",
        description: str,
        value: Any,
        peer: int,
        channel: Hashable,
        synchronous: bool,
    ) -> None:
        super().__init__(endpoint, description)
        endpoint.enlist(self)
        self.peer, self.channel, self.synchronous = peer, channel, synchronous
        self.number = endpoint.count(("send", peer, channel))
        self.handles = [endpoint.post(peer, ("value", channel, self.number), (value, synchronous))]

    def advance(self) -> bool:
        if self.synchronous:
            return self.endpoint.inbox.pop((self.peer, ("receipt", self.channel, self.number)), False)
        return self.endpoint.transport.done(self.handles)

    def needs(self) -> list[Need]:
        number = self.number if self.synchronous else 0
        return [Need((self.peer,), ("receive", self.endpoint.rank, self.channel), number)]


class Receive(Request):
    def __init__(self, endpoint: "Endpoint", description: str, peer: int, channel: Hashable) -> None:
        super().__init__(endpoint, description)
        endpoint.enlist(self)
        self.peer, self.channel = peer, channel
        self.number = endpoint.count(("receive", peer, channel))

    def advance(self) -> bool:
        letter = self.endpoint.inbox.pop((self.peer, ("value", self.channel, self.number)), None)
        if letter is None:
            return False
        self.result, synchronous = letter
        if synchronous:
            self.endpoint.post(self.peer, ("receipt", self.channel, self.number), True)
        return True

    def needs(self) -> list[Need]:
        return [Need((self.peer,), ("send", self.endpoint.rank, self.channel), self.number)]


@dataclass
class Link:
    """A group's context for native collectives, their entry in the ledger, and how many are launched."""

    context: Any
    entry: Entry
    launched: int = 0


class Endpoint:
    """What all the communicators of a rank share. Peers are numbered as in the world.

    A failure leaves messages half delivered. Ranks recover by moving to the next epoch, in which
    the messages of earlier ones are ignored.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport, self.rank = transport, transport.rank
        self.everyone = tuple(range(transport.size))
        self.traffic = Traffic([0] * transport.size, [0] * transport.size)
        self.state: dict[Any, Any] = {}
        self.groups: dict[Hashable, Any] = {}
        self.active: list[Request] = []
        self.in_flight: dict[Hashable, Request] = {}  # plans that one kernel starts and another waits for
        self.early: list[tuple[int, Any]] = []  # letters from ranks that are an epoch ahead
        self.run: Hashable = None
        # While a model takes steps, a first interrupt only asks for all ranks to stop after the same one.
        self.stepping = self.asked_to_stop = False
        self.ended = False  # a simulated rank's thread has gone, and its peers' too
        self.enter(0)
        self._connect(self.everyone)

    def enter(self, epoch: int) -> None:
        """Start afresh, keeping `state` and the plans that it holds."""
        if self.active:
            self.transport.abandon()
        for request in self.active:
            request.finished = True
        self.epoch, self.active = epoch, []
        self.ledger: dict[Entry, int] = defaultdict(int)
        self.inbox: dict[tuple[int, Hashable], Any] = {}
        self.links: dict[tuple[int, ...], Link] = {}
        self.reports: dict[int, Report] = {}
        self.failures: dict[int, Exception] = {}  # what to raise instead of waiting for each failed rank
        self.failed_runs: set[Hashable] = set()
        early, self.early = self.early, []
        self._sort(early)

    def begin(self, run: Hashable, epoch: int = 0) -> None:
        """Start a run, under a name that all ranks give it. If an earlier one failed, leave its epoch.

        The name matters because a quick rank may have failed in this very run already.
        """
        self.run, self.stepping, self.asked_to_stop = run, False, False
        if self.epoch < epoch:
            self.enter(epoch)
        for _ in range(3):  # MPI may show a letter only on a later look than the one that fetched it
            self._sort(self.transport.collect())
        while self.failed_runs - {run}:
            self.enter(self.epoch + 1)

    def enlist(self, request: Request) -> None:
        if self.ended:
            raise RuntimeError("this communicator's simulation has ended")
        if self.rank in self.failures:
            raise PeerFailed(f"communication has stopped for this run: {self.failures[self.rank]}")
        if not request.finished:
            raise RuntimeError(f"{request.description} was started again before it was waited for")
        request.finished = False
        self.active.append(request)

    def count(self, entry: Entry) -> int:
        self.ledger[entry] += 1
        return self.ledger[entry]

    def post(self, peer: int, subject: Hashable, body: Any) -> Any:
        return self.transport.post((self.epoch, subject, body), peer)

    def _sort(self, letters: list[tuple[int, Any]]) -> None:
        for sender, letter in letters:
            epoch, subject, body = letter
            if epoch > self.epoch:
                self.early.append((sender, letter))
            elif epoch < self.epoch:
                continue
            elif subject == "waiting":
                self.reports[sender] = body
            elif subject == "failed":
                run, kind, text = body
                self.failures[sender] = kind(text)
                self.failed_runs.add(run)
            else:
                self.inbox[sender, subject] = body

    def progress(self) -> bool:
        """Move every operation along, since a peer may be waiting for any of them. True if letters came."""
        if self.rank in self.failures:
            raise self.failures[self.rank]
        try:
            if letters := self.transport.collect():
                self._sort(letters)
            for request in self.active:
                request.finished = request.advance()
            self.active = [request for request in self.active if not request.finished]
        except BaseException as error:
            self.fail(error)
            raise
        return bool(letters)

    def wait(self, requests: Sequence[Request], doing: str) -> None:
        """Block until all have finished. Raises instead if they never can."""
        began, reported = time.monotonic(), False
        try:
            while True:
                news = self.progress()
                requests = [request for request in requests if not request.finished]
                if not requests:
                    return
                self.check_peers(requests)
                waited = time.monotonic() - began
                if waited > REPORT_AFTER and not reported:
                    self._report(requests, doing)
                    news = reported = True
                if news and reported and (deadlock := find_deadlock(self.reports, self.rank)):
                    raise DeadlockError(deadlock)
                self.transport.idle(waited)
        except BaseException as error:
            self.fail(error)
            raise

    def check_peers(self, requests: Sequence[Request]) -> None:
        if self.failures:
            for peer in (peer for request in requests for need in request.needs() for peer in need.peers):
                if peer in self.failures:
                    raise self.failures[peer]

    def _report(self, requests: Sequence[Request], doing: str) -> None:
        needs = [need for request in requests for need in request.needs()]
        self.reports[self.rank] = report = Report(doing + _call_site(), needs, dict(self.ledger))
        self.transport.announce((self.epoch, "waiting", report), urgent=False)

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks to stop waiting for this one."""
        if self.rank in self.failures:
            return
        if isinstance(error, DeadlockError | PeerFailed):
            notice: Exception = type(error)(str(error))
        else:
            notice = PeerFailed(f"rank {self.rank} raised {type(error).__name__}: {str(error)[:500]}")
        self.failures[self.rank] = notice
        self.failed_runs.add(self.run)
        self.transport.announce((self.epoch, "failed", (self.run, type(notice), str(notice))), urgent=True)
        self.transport.abandon()

    def swap(
        self, values: dict[int, Any], sources: Sequence[int], channel: Hashable, doing: str
    ) -> list[Any]:
        """Send a value to each peer in `values`, and return one from each of `sources`."""
        sends = [Send(self, doing, value, peer, channel, False) for peer, value in values.items()]
        receives = [Receive(self, doing, peer, channel) for peer in sources]
        self.wait([*sends, *receives], doing)
        return [receive.result for receive in receives]

    def _assemble(self, members: tuple[int, ...], channel: Hashable, doing: str) -> None:
        """A barrier that needs no link: all write to the first member, which then answers."""
        first, *rest = members
        if self.rank == first:
            self.swap({}, rest, channel, doing)
            self.swap(dict.fromkeys(rest), [], channel, doing)
        else:
            self.swap({first: None}, [first], channel, doing)

    def link(self, members: tuple[int, ...], doing: str) -> Link:
        """A group's link. Its first use in an epoch waits for all members.

        Making it is a blocking call, so either all make it or none does: a two-phase commit. Once all have
        assembled, each promises to follow the first member's decision, which cannot then be long in coming.
        """
        if members in self.links:
            return self.links[members]
        first, *rest = members
        self._assemble(members, (members, "assemble"), doing)
        if self.rank == first:
            self.swap({}, rest, (members, "promise"), doing)
        with interrupts_deferred():
            if self.rank == first:
                for handle in [self.post(peer, (members, "go"), None) for peer in rest]:
                    while not self.transport.done([handle]):
                        self.transport.idle(0)
            else:
                Send(self, doing, None, first, (members, "promise"), False)
                began = time.monotonic()
                while self.inbox.pop((first, (members, "go")), False) is False:
                    if first in self.failures:
                        self.fail(self.failures[first])
                        raise self.failures[first]
                    if not (letters := self.transport.collect()):
                        self.transport.idle(time.monotonic() - began)
                    self._sort(letters)
            return self._connect(members)

    def _connect(self, members: tuple[int, ...]) -> Link:
        self.links[members] = Link(self.transport.connect(members), ("collective", str(members)))
        return self.links[members]

    def finish(self, requests_too: bool = True) -> None:
        """End a run. Waiting here for the others is what lets them see that this rank will send no more."""
        if self.rank in self.failures:
            return
        for request in list(self.active) if requests_too else []:
            self.wait([request], f"after returning, with {request.description} unfinished")
        with suppress(DeadlockError, PeerFailed):  # the rank that is stuck raises it, from the line at fault
            self._assemble(self.everyone, "finish", "to finish, having returned")


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)


def _call_site() -> str:
    """The user's innermost line on the stack."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("lbref."):
        if frame.f_code is Endpoint.finish.__code__:
            return ""
        frame = frame.f_back
    return f" ({frame.f_code.co_name}, line {frame.f_lineno})" if frame else ""
