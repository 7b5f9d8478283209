"""GRU and LSTM through time."""

from typing import Any

import numpy as np

from ... import ops
from ...verify import gradcheck
from ..checking import Rng, exercise, expect_each, expect_pass, expect_values, normal, sizes


@exercise(
    "np.hsplit(z, 4) gives the four blocks. The candidate takes a tanh, and the three gates a sigmoid.",
    "The hidden state is made from the new cell state.",
)
def lstm_step(answer: Any, rng: Rng) -> None:
    batch, size = sizes(rng, 2)
    z, cell = normal(rng, (batch, 4 * size), (batch, size))
    nothing = np.zeros((4 * size, size)), np.zeros(4 * size)
    (hidden, new_cell), _ = ops.LSTM().step(z, (np.zeros_like(cell), cell), nothing)
    expect_each(answer(z, cell), hidden=hidden, cell=new_cell)


@exercise(
    "du[t] needs h[t - 1], so run forward first and keep the states.",
    "Going back, the whole error signal of h[t] is dh[t] plus u[t + 1] times that of h[t + 1].",
    trials=3,
)
def leaky_backward(answer: Any, rng: Rng) -> None:
    def forward(u: Any, c: Any) -> Any:
        h = 0
        return np.array([h := keep * h + (1 - keep) * new for keep, new in zip(u, c)])

    u, c = rng.random((2, *sizes(rng, 2, least=3)))
    expect_values(answer(c, u, c), "du", "dc")
    expect_pass(gradcheck(forward, answer, u, c))


@exercise("It is one step's share of dW that is wrong. Which step is special?", "In Python, what is h[-1]?")
def rnn_backward(answer: Any, rng: Rng) -> None:
    (steps, size), op = sizes(rng, 2), ops.RNN()
    a, dh, matrix = normal(rng, (1, steps, size), (1, steps, size), (size, size))
    (h, _), saved = op.forward(a, np.eye(size), matrix, np.zeros(size), np.zeros(size))
    da, _, dmatrix, *_ = op.backward(saved, dh)
    expect_each(answer(dh[0], h[0], matrix), da=np.asarray(da)[0], dW=dmatrix)
