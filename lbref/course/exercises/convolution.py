"""Convolution, and deconvolution as its adjoint."""

from typing import Any

import numpy as np

from ... import ops
from ...ops.window import slide
from ..checking import Rng, exercise, expect, expect_close, normal, sizes


@exercise(
    "Work out the number of outputs first, from the formula above.",
    "Tap u of all windows is one slice of x. It starts at u * dilation, and its step is the stride.",
)
def im2col(answer: Any, rng: Rng) -> None:
    channels, k, stride, dilation = sizes(rng, 4, 1, 3)
    (x,) = normal(rng, (channels, *sizes(rng, 1, 8, 15)))
    expected = slide(x.shape[1:], k, stride, 0, dilation).unfold(x[None]).reshape(channels * k, -1)
    expect_close(f"X for {k=}, {stride=}, {dilation=}", answer(x, k, stride, dilation), expected)


@exercise(
    "Start from one output of the last layer, and walk back.",
    "m neighbouring outputs need (m - 1) * stride inputs more than one window spans.",
)
def receptive_field(answer: Any, rng: Rng) -> None:
    layers = [tuple(sizes(rng, 3, 1, 3)) for _ in range(rng.integers(2, 5))]
    reached = np.ones((1, 1, 1))  # the error signal of one output, sent back through every layer
    for k, stride, dilation in layers[::-1]:
        reached, _ = ops.Deconvolution(stride, dilation=dilation).forward(reached, np.ones((1, 1, k)))
    expect_close(f"the field of {layers}", answer(layers), reached.size)


@exercise(
    "Print positions. What does NumPy's += do when an index comes twice?",
    "np.add.at adds every time. So does a loop over the taps, as in fold.",
    trials=50,  # most draws have no overlap
)
def input_gradient(answer: Any, rng: Rng) -> None:
    (stride, k), n = sizes(rng, 2, 1, 4), int(rng.integers(8, 16))
    op, (x, kernel) = ops.Convolution(stride), normal(rng, (1, 1, n), (1, 1, k))
    y, saved = op.forward(x, kernel)
    (dy,) = normal(rng, y.shape)
    expect_close(
        f"dx for {k=}, {stride=}", answer(dy[0, 0], kernel[0, 0], stride, n), op.backward(saved, dy)[0][0, 0]
    )


@exercise(
    "Before cropping there are (len(x) - 1) * stride + len(kernel) outputs. Input i stamps at i * stride.",
    "y[padding:-padding] is empty if the padding is 0.",
)
def deconvolve(answer: Any, rng: Rng) -> None:
    stride, padding, (x, kernel) = int(rng.integers(1, 4)), int(rng.integers(3)), _signal_and_kernel(rng)
    expected, _ = ops.Deconvolution(stride, padding).forward(x[None, None], kernel[None, None])
    expect_close(f"y for {stride=}, {padding=}", answer(x, kernel, stride, padding), expected[0, 0])


@exercise("What forward copies, the adjoint adds up.", "x[0] appears width + 1 times in the padded vector.")
def edge_padding_adjoint(answer: Any, rng: Rng) -> None:
    n, width = sizes(rng, 2)
    x, y = normal(rng, (n,), (n + 2 * width,))
    back = answer(y, width)
    expect(np.shape(back) == x.shape, f"the result must have shape {x.shape}, got {np.shape(back)}")
    expect_close("<x, adjoint(y)>", np.vdot(x, back), np.vdot(np.pad(x, width, mode="edge"), y))


@exercise(
    "Try x = [1] and kernel = [1, 2, 3]. What should one stamp look like?",
    "Read a row of the transposed matrix from left to right. In which order do the taps come?",
)
def deconvolve_by_zeros(answer: Any, rng: Rng) -> None:
    stride, (x, kernel) = int(rng.integers(1, 4)), _signal_and_kernel(rng)
    expected, _ = ops.Deconvolution(stride).forward(x[None, None], kernel[None, None])
    expect_close("y", answer(x, kernel, stride), expected[0, 0])


def _signal_and_kernel(rng: Rng) -> list[Any]:
    return normal(rng, tuple(sizes(rng, 1, 5, 9)), tuple(sizes(rng, 1, 2, 5)))
