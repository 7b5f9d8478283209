"""What a step costs: a ``trace`` of it, which is either ``record``ed or ``estimate``d, and how to ``choose``.

Both start from a ``workload``'s schedules, the very ones that the ranks run. ``machine`` prices their steps.
"""

from ..machine import CostModel, calibrate
from .choose import Choice, choose
from .estimate import estimate, rank_count
from .record import record
from .trace import Event, Memory, Trace
from .workload import Workload

__all__ = [
    "Choice",
    "CostModel",
    "Event",
    "Memory",
    "Trace",
    "Workload",
    "calibrate",
    "choose",
    "estimate",
    "rank_count",
    "record",
]
