"""What the course's notebooks call: ``check`` judges an exercise, and ``source`` shows the library's code."""

from . import exercises
from .checking import EXERCISES, Verdict, check, with_peak_memory
from .claims import claim
from .halos import halo_explorer
from .listing import source
from .machine import has_onednn, seconds

__all__ = [
    "EXERCISES",
    "Verdict",
    "check",
    "claim",
    "exercises",
    "halo_explorer",
    "has_onednn",
    "seconds",
    "source",
    "with_peak_memory",
]
