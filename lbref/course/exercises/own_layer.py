"""Write and verify your own layer."""

from typing import Any

import numpy as np

from ...ops.special import sigmoid
from ...verify import gradcheck
from ..checking import Rng, exercise, expect_close, expect_pass, expect_values, normal, sizes


def _judge(op: Any, expected: Any, *inputs: Any) -> None:
    """Forward must be the function that was asked for, and backward its derivative."""
    y, saved = expect_values(op.forward(*[x.copy() for x in inputs]), "y", "saved")
    expect_close("y", y, expected)
    expect_values(op.backward(saved, np.ones_like(y)), *["dx", "dgain"][: len(inputs)])
    expect_pass(gradcheck(op, *inputs))


@exercise(
    "np.hsplit(x, 2) gives a and b. Save a and the gate.",
    "There is one input, so backward returns a tuple of one array, with da and db side by side.",
    trials=3,
)
def Glu(answer: Any, rng: Rng) -> None:
    a, b = normal(rng, *[tuple(sizes(rng, 2))] * 2)
    _judge(answer(), a * sigmoid(b), np.hstack([a, b]))


@exercise(
    "It is two steps, so backward is MyNorm's backward followed by that of subtracting the mean.",
    "Subtracting the mean is its own adjoint.",
    trials=3,
)
def LayerNorm(answer: Any, rng: Rng) -> None:
    batch, size = sizes(rng, 2, least=3)
    x, gain = normal(rng, (batch, size), (size,))
    _judge(answer(), gain * (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6), x, gain)


@exercise(
    "A Sum hands the very same error signal to both of its parents.",
    "Which line changes an array in place?",
    trials=3,
)
def Swish(answer: Any, rng: Rng) -> None:
    (x,) = normal(rng, tuple(sizes(rng, 2)))
    _judge(answer(), x * sigmoid(x), x)
