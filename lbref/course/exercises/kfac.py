"""K-FAC: fewer, better steps."""

from functools import partial
from typing import Any

import numpy as np

from ... import ops
from ...training.kfac import blocks
from ..checking import Rng, exercise, expect_close, expect_within, normal, sizes, with_peak_memory


@exercise(
    "np.linalg.eigh diagonalises each factor. A Kronecker product's eigenvalues are all the products.",
    "Turn the gradient into both eigenbases, divide entry by entry, and turn it back.",
    trials=3,
)
def damped_solve(answer: Any, rng: Rng) -> str:
    (rows, columns), damping = sizes(rng, 2, 24, 32), rng.uniform(0.1, 1)
    e, a, gradient = normal(rng, (20, rows), (20, columns), (rows, columns))
    G, A = e.T @ e / 20, a.T @ a / 20
    X, peak = with_peak_memory(partial(answer, G, A, gradient, damping))
    exact = np.linalg.solve(np.kron(G, A) + damping * np.eye(gradient.size), gradient.ravel())
    expect_close("X", X, exact.reshape(gradient.shape))
    return expect_within("bytes of memory", peak, 40 * (G.nbytes + A.nbytes))


@exercise(
    "np.lib.stride_tricks.sliding_window_view(x, k, axis=2) has shape (N, C, positions, k).",
    "Put C next to k before you flatten, so that each row is one window.",
)
def convolution_factor(answer: Any, rng: Rng) -> None:
    batch, channels, k, positions = sizes(rng, 4, most=4)
    x, kernel, dy = normal(rng, (batch, channels, positions + k - 1), (1, channels, k), (batch, 1, positions))
    (a,), _ = next(blocks.convolution(ops.Convolution(), [x, kernel, None], dy))
    expect_close("A", answer(x, k), a.T @ a / len(a))


@exercise("The ranks do not always have equally many samples.", "Add up sums and counts, and divide once.")
def shared_factor(answer: Any, rng: Rng) -> None:
    shards = normal(rng, *[(count, 3) for count in sizes(rng, 4, 1, 6)])
    a = np.vstack(shards)
    expect_close("A", answer(shards), a.T @ a / len(a))
