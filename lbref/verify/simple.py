"""The idea of a gradient check, on one screen.

``lb.gradcheck`` adds a choice of step size, kinks, large tensors and a report. On small, smooth functions the
two give the same verdicts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np


def simple_gradcheck(
    forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any, h: float = 1e-5
) -> list[float]:
    """Each gradient's largest error, as a share of its largest entry. A right one is below 1e-6.

    ``forward(*inputs)`` gives y, and ``backward(dy, *inputs)`` a tuple with one gradient for each input.
    """
    arrays = [np.array(x, dtype=np.float64) for x in inputs]
    # With any dy, backward should give the gradient of this one number.
    dy = np.random.default_rng(271828).normal(size=np.shape(forward(*arrays)))

    def loss() -> float:
        return np.sum(dy * forward(*arrays))

    errors = []
    for x, claimed in zip(arrays, backward(dy.copy(), *arrays), strict=True):
        measured = np.zeros_like(x)
        for i in np.ndindex(x.shape):
            start = x[i]
            x[i] = start + h
            above = loss()
            x[i] = start - h
            below = loss()
            x[i] = start
            measured[i] = (above - below) / (2 * h)
        errors.append(float(np.abs(claimed - measured).max() / (np.abs(measured).max() or 1)))
    return errors
