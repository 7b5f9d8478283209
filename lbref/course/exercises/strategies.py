"""Week 6: hybrids, choosing a strategy, and scaling."""

import itertools
from typing import Any

import numpy as np

from ... import layers as L
from ...model import Model
from ...parallel import Communicator
from ..checking import Rng, exercise, expect, expect_close, expect_within, normal, sizes
from ..ranks import on_ranks, run


@exercise(
    "Cut your samples by rows, one piece for each rank. Which collective delivers piece i to rank i?",
    "The pieces that arrive are in rank order, and so in the order of the samples.",
)
def rows_from_samples(answer: Any, rng: Rng) -> str:
    ranks, samples, rows, columns = sizes(rng, 4)
    (x,) = normal(rng, (ranks * samples, ranks * rows, columns))
    outcome = run(answer, np.split(x, ranks)).expect(np.split(x, ranks, axis=1))
    return outcome.within(bytes=8 * samples * rows * columns * (ranks - 1), messages=ranks - 1)


@exercise(
    "Draw the grid. Which ranks hold the same shard of the weights, and which hold the same samples?",
    "The ranks with this rank's shard are every filter_groups-th, from comm.rank % filter_groups on.",
)
def hybrid_gradient(answer: Any, rng: Rng) -> str:
    (sample_groups, filter_groups), n = sizes(rng, 2, 2, 3), 6
    x, dy = normal(rng, (2 * sample_groups, n), (2 * sample_groups, 2 * filter_groups))
    xs = [part for part in np.split(x, sample_groups) for _ in range(filter_groups)]
    dys = [part for rows in np.split(dy, sample_groups) for part in np.split(rows, filter_groups, axis=1)]
    outcome = run(answer, xs, dys, [filter_groups] * len(xs))
    outcome.expect(np.split(dy.T @ x, filter_groups) * sample_groups)
    return outcome.within(
        bytes=32 * n * (sample_groups - 1) // sample_groups, messages=2 * (sample_groups - 1)
    )


@exercise(
    "Keep, for each strategy, the least time of the layers so far, given that the last of them uses it.",
    "best = (best[:, None] + shuffle).min(axis=0) + the next layer's row.",
)
def cheapest_chain(answer: Any, rng: Rng) -> None:
    layers, count = sizes(rng, 2, 2, 4)
    seconds, shuffle = rng.random((layers, count)), rng.random((count, count)) * (1 - np.eye(count)) / 3
    paths = itertools.product(range(count), repeat=layers)
    best = min(seconds[range(layers), path].sum() + shuffle[path[:-1], path[1:]].sum() for path in paths)
    expect_close("the least time", answer(seconds, shuffle), best)


def _step(comm: Communicator, strategy: Any, samples: int, channels: int, side: int) -> tuple[int, int]:
    """The bytes that a rank sends and holds in a step of two convolutions."""
    x = L.Input((channels, side, side), name="x")
    h: L.Layer = x
    for _ in range(2):
        h = L.Convolution(h, channels, 3, padding=1, has_bias=False)
    model = Model(h, L.MeanSquaredError(h, x), backend="reference", comm=comm, parallel_strategy=strategy)
    trace = model.trace(np.zeros((samples, channels, side, side)), repeats=1)
    return trace.traffic[comm.rank].sum(), trace.memory[comm.rank].total


@exercise(
    "Estimate the entries that a rank sends for a layer: its 9 C² weights by sample, those and a "
    "halo by height, and its activations by filter.",
    "With fewer samples than ranks, a split by sample leaves some idle and the others with too much to hold.",
    trials=1,
)
def frugal_strategy(answer: Any, rng: Rng) -> str:
    more, remarks = int(rng.integers(3)), []
    cases = [
        ((8 + 4 * more, 4, 8), L.ParallelStrategy()),
        ((1, 4, 32 + 8 * more), L.ParallelStrategy(height_groups=4)),
        ((4, 48 + 8 * more, 4), L.ParallelStrategy(filter_groups=4)),
    ]
    for case, good in cases:
        strategy = answer(*case)
        expect(isinstance(strategy, L.ParallelStrategy), f"expected a ParallelStrategy, got {strategy!r}")
        spent, budget = (np.max(on_ranks(4, _step, s, *case), axis=0) for s in (strategy, good))
        for what, used, enough in zip(("sent", "held"), spent.tolist(), budget.tolist()):
            remarks.append(expect_within(f"For {case}, bytes {what} by a rank", used, enough * 5 // 4))
    return "\n".join(remarks)


@exercise(
    "Amdahl's law says that T(P) / T(1) = f + (1 - f) / P. Solve it for f.",
    "Check the ends: a speed-up of P must give 0, and a speed-up of 1 must give 1.",
)
def serial_fraction(answer: Any, rng: Rng) -> None:
    ranks, fraction, alone = int(rng.integers(2, 65)), rng.uniform(0.01, 0.5), rng.uniform(1, 9)
    expect_close("f", answer(alone, alone * (fraction + (1 - fraction) / ranks), ranks), fraction)


@exercise(
    "Efficiency is work / (P * T(P)), and it only falls as P grows.",
    "Count up from P = 1 while the next P is still efficient enough.",
)
def most_ranks(answer: Any, rng: Rng) -> None:
    work, nbytes, alpha, beta = rng.uniform(0.5, 2, 4) * [1, 1e7, 1e-5, 1e-10]
    efficiency, ranks = rng.uniform(0.5, 0.9), np.arange(1, 10_000)
    seconds = work / ranks + 2 * (ranks - 1) * (alpha + beta * nbytes / ranks)
    expected = ranks[work / (ranks * seconds) >= efficiency].max()
    expect_close("the number of ranks", answer(work, nbytes, alpha, beta, efficiency), expected)


@exercise(
    "Suppose that in every step one rank is slow, and each time another. What does each rank's median say?",
    "A step lasts as long as its slowest rank. Take the maximum over ranks "
    "first, for all steps in one allreduce.",
)
def typical_step(answer: Any, rng: Rng) -> str:
    ranks, steps = *sizes(rng, 1, 3, 6), 15
    seconds = 1 + rng.exponential(size=(ranks, steps))
    outcome = run(answer, list(seconds)).expect([np.median(seconds.max(axis=0))] * ranks)
    return outcome.within(bytes=16 * (steps + ranks), messages=2 * (ranks - 1))
