"""One layer, from equations to a checked fast twin."""

from typing import Any

import numpy as np

from ... import ops
from ...verify import gradcheck
from ..checking import Rng, exercise, expect_close, expect_each, expect_pass, expect_values, normal, sizes


@exercise(
    "np.ndindex(x.shape) visits every entry. Nudge one up, then down, and put it back.",
    "A one-sided difference cannot reach nine digits. Read the best step for a central one off the plot.",
)
def numerical_gradient(answer: Any, rng: Rng) -> None:
    x, w = normal(rng, *[tuple(sizes(rng, int(rng.integers(1, 4)), most=4))] * 2)
    expect_close("the gradient", answer(lambda x: np.vdot(w, np.sin(x)), x), w * np.cos(x), 5e-9)


@exercise(
    "Which outputs does scale[c] reach? Sum over all of their axes.",
    "scale[:, None, None] broadcasts along the channels, and sum takes a tuple of axes.",
)
def channelwise_backward(answer: Any, rng: Rng) -> None:
    shape, op = tuple(sizes(rng, 4)), ops.ChannelwiseScaleBias()
    x, dy, scale, bias = normal(rng, shape, shape, shape[1:2], shape[1:2])
    dx, dscale, dbias = op.backward(op.forward(x, scale, bias)[1], dy)
    expect_each(answer(dy, x, scale), dx=dx, dscale=dscale, dbias=dbias)


@exercise(
    "x[n, i] reaches more than one output. Which others, and through what?",
    "Subtracting the mean is a symmetric linear map, so backward applies the same map to its error signal.",
    trials=3,
)
def centring_backward(answer: Any, rng: Rng) -> None:
    def forward(x: Any, scale: Any) -> Any:
        return scale * (x - x.mean(axis=0))

    batch, size = sizes(rng, 2, least=3)
    x, scale = normal(rng, (batch, size), (size,))
    expect_values(answer(x, x, scale), "dx", "dscale")
    expect_pass(gradcheck(forward, answer, x, scale))
