"""Optimizers, learn rates and the training loop."""

from .base import Optimizer
from .callbacks import CallbackSchedule, Freezing, ReplaceWeights
from .composite import Alternate, Groups, Minimize
from .first_order import CustomOptimizer
from .forms import local_batch
from .learn_rates import CosineDecay, StepDecay
from .loop import History
from .optimizers import SGD, AdaGrad, Adam, RMSprop

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "Alternate",
    "CallbackSchedule",
    "CosineDecay",
    "CustomOptimizer",
    "Freezing",
    "Groups",
    "History",
    "Minimize",
    "Optimizer",
    "RMSprop",
    "ReplaceWeights",
    "StepDecay",
    "local_batch",
]
