"""Running on several ranks. Importing this loads neither MPI nor ipyparallel."""

from .cluster import Cluster
from .comm import Communicator, DeadlockError, MismatchError, RankError, simulate, world

__all__ = ["Cluster", "Communicator", "DeadlockError", "MismatchError", "RankError", "simulate", "world"]
