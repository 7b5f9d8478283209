"""lbref beside its peers: ``print(run_bench("gru", vs=["torch"]))``, or ``lbref bench gru --vs torch``."""

from .api import run_bench, workload_names
from .results import Results, Row
from .workload import Workload

__all__ = ["Results", "Row", "Workload", "run_bench", "workload_names"]
