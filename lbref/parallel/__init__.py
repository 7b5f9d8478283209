"""Running on several ranks. Importing this loads neither MPI nor ipyparallel.

``layout`` gives each layer a ``grid``, a ``mesh`` of ranks, which makes a ``split`` of each op's axes and
so a ``partition`` of each tensor. ``distribute`` rewrites a graph into one rank's own, whose only
communication is ``redistribute``; ``gradients`` buckets the allreduces. ``cost`` traces a step, predicts one,
and chooses strategies. ``lbref.ranks`` moves the bytes.
"""

from ..ranks.cluster import Cluster
from ..ranks.comm import Communicator, DeadlockError, MismatchError, RankError, simulate, world
from .cost import Choice, CostModel, Trace, calibrate
from .data import Local
from .distribute import distribute
from .grid import Grid
from .layout import Layout
from .mesh import Mesh
from .partition import Partition
from .pipeline import Timetable, gpipe, interleaved, one_f_one_b
from .placement import Distributed, place
from .redistribute import Redistribute

__all__ = [
    "Choice",
    "Cluster",
    "Communicator",
    "CostModel",
    "DeadlockError",
    "Distributed",
    "Grid",
    "Layout",
    "Local",
    "Mesh",
    "MismatchError",
    "Partition",
    "RankError",
    "Redistribute",
    "Timetable",
    "Trace",
    "calibrate",
    "distribute",
    "gpipe",
    "interleaved",
    "one_f_one_b",
    "place",
    "simulate",
    "world",
]
