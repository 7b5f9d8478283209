"""Proving a deadlock from what waiting ranks say about themselves.

Every rank keeps a ledger of how many sends and receives it has started with each peer on each
channel. Its n-th receive cannot end before the peer starts its n-th send, and the reverse. Likewise a
group's n-th collective needs every member. A rank that has waited for a while reports its ledger and what it
needs. If A needs something that is missing from B's ledger, then A's wait cannot end before B's does. A
cycle of such waits can never end, however old the reports are. No clock enters the argument, so a slow rank
is never taken for a stuck one.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .errors import name_ranks

Entry = tuple[Hashable, ...]  # ("send" or "receive", the peer, the channel), or ("collective", the group)


class Need(NamedTuple):
    """Each of `peers` must have started at least `number` operations of the kind `entry`."""

    peers: tuple[int, ...]
    entry: Entry
    number: int


@dataclass(frozen=True)
class Report:
    doing: str
    needs: list[Need]
    ledger: dict[Entry, int]


def find_deadlock(reports: Mapping[int, Report], waiter: int) -> str | None:
    """Who waits for what, if the wait of `waiter` can never end."""
    unmet: dict[tuple[Entry, int, int], set[int]] = {}  # a whole group may have the same need

    def behind(need: Need) -> set[int]:
        peers, entry, number = need
        if (key := (entry, number, peers[0])) not in unmet:
            unmet[key] = {p for p in peers if p in reports and reports[p].ledger.get(entry, 0) < number}
        return unmet[key]

    def awaited_by(rank: int) -> set[int]:
        return set().union(*map(behind, reports[rank].needs))

    # Most long waits lead only to ranks that are busy, and then no other report needs reading.
    awaited, frontier = dict[int, set[int]](), {waiter}
    while frontier:
        awaited |= {rank: awaited_by(rank) for rank in frontier}
        frontier = set().union(*(awaited[rank] for rank in frontier)).difference(awaited)
    if not _stuck(awaited):
        return None
    stuck = _stuck(awaited := {rank: awaited_by(rank) for rank in reports})
    lines = [
        f"  rank {rank} waits for {name_ranks(sorted(awaited[rank] & stuck))} {reports[rank].doing}"
        for rank in sorted(stuck)
    ]
    return "\n".join(["deadlock: none of these waits can ever end", *lines])


def _stuck(awaited: Mapping[int, set[int]]) -> set[int]:
    """The ranks that are in a cycle, or wait for one."""
    stuck = set(awaited)
    while free := {rank for rank in stuck if awaited[rank].isdisjoint(stuck)}:
        stuck -= free
    return stuck
