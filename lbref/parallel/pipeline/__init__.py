"""Pipelines: each group of ranks has a stage of the layers, and micro-batches flow through them.

``stages`` says which layers a stage has, and a function from ``schedules`` in which order it works. The
``timetable`` puts all stages' work on one clock, and ``passes`` arranges a rank's steps by it.
"""

from .passes import Pipeline
from .schedules import gpipe, interleaved, one_f_one_b
from .timetable import Timetable

__all__ = ["Pipeline", "Timetable", "gpipe", "interleaved", "one_f_one_b"]
