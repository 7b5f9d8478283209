"""Optimizers, learn rates and the training loop."""

from .learn_rates import CosineDecay, StepDecay
from .loop import History
from .optimizers import SGD, Adam, Optimizer

__all__ = ["SGD", "Adam", "CosineDecay", "History", "Optimizer", "StepDecay"]
