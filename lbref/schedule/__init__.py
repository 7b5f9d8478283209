"""From ops to a flat list of steps: kernels, fusion, backward and the memory plan; running and stepping."""

from .compile.memory import MemoryPlan
from .compile.placement import Placement
from .compile.request import Request
from .compile.schedule import MemoryOptions, Schedule
from .compile.steps import Slot, Step, Task
from .inspect.frames import Frame
from .inspect.run import Gradients, Run
from .runtime.engine import Engine
from .runtime.execution import Execution
from .runtime.state import TrainingState
from .runtime.store import Block, WeightStore
from .runtime.weights import Weights

__all__ = [
    "Block",
    "Engine",
    "Execution",
    "Frame",
    "Gradients",
    "MemoryOptions",
    "MemoryPlan",
    "Placement",
    "Request",
    "Run",
    "Schedule",
    "Slot",
    "Step",
    "Task",
    "TrainingState",
    "WeightStore",
    "Weights",
]
