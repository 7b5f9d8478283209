"""From ops to a flat list of steps: kernels, fusion, backward and the memory plan; running and stepping."""

from .engine import Engine
from .execution import Execution
from .memory import MemoryPlan
from .placement import Placement
from .request import Request
from .run import Gradients, Run
from .schedule import Schedule
from .stepping import Frame
from .steps import Slot, Step, Task
from .store import Block, WeightStore
from .weights import Weights

__all__ = [
    "Block",
    "Engine",
    "Execution",
    "Frame",
    "Gradients",
    "MemoryPlan",
    "Placement",
    "Request",
    "Run",
    "Schedule",
    "Slot",
    "Step",
    "Task",
    "WeightStore",
    "Weights",
]
