"""Ranks talking to each other.

`Communicator` is what a rank function uses; `simulate` and `world` provide one. Beneath it, `plans`
replay messages between ready buffers, `algorithms` builds collectives from those, and `native` runs the
transport's own. `endpoint` does all the waiting, `deadlock` proves when a wait cannot end, and the two
transports, `threads` and `mpi`, move the bytes.
"""

from .communicator import Communicator
from .endpoint import Request
from .errors import DeadlockError, MismatchError, PeerFailed, RankError
from .plans import Plan
from .process import world
from .simulation import simulate
from .traffic import Traffic

__all__ = [
    "Communicator",
    "DeadlockError",
    "MismatchError",
    "PeerFailed",
    "Plan",
    "RankError",
    "Request",
    "Traffic",
    "simulate",
    "world",
]
