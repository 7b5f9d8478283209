"""Steps and seconds until the digits are learned, for K-FAC's defaults and for the best SGD of a grid.

Run it with ``python -m lbref.bench.kfac``.
"""

import itertools
import time
import timeit
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import zoo
from ..training import SGD, Optimizer
from ..training.kfac import KFAC
from ..viz.style import Table
from ..zoo.blueprint import Data

TARGET_LOSS, BATCH_SIZE, SEEDS, MOST_STEPS = 0.05, 64, range(5), 400
LEARN_RATES, MOMENTA = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.8, 1.2), (0.7, 0.8, 0.9)


class Trial(NamedTuple):
    """``steps`` is infinite if the target was missed. ``seconds`` counts only the time in ``train_step``."""

    steps: float
    seconds: float


def trial(
    net: zoo.Blueprint, data: Data, optimizer: Optimizer, seed: int, most_steps: float = MOST_STEPS
) -> Trial:
    """Train until the loss over all of ``data`` is below the target."""
    model, rng, count = net.model(seed=seed), np.random.default_rng(seed), len(data["label"])
    epochs = (rng.permutation(count)[: count - count % BATCH_SIZE] for _ in itertools.count())
    batches = (samples for order in epochs for samples in order.reshape(-1, BATCH_SIZE))
    steps, seconds, loss = 0, 0.0, 1.0
    while steps < most_steps and TARGET_LOSS <= loss < np.inf:
        samples = next(batches)
        batch, start = {name: x[samples] for name, x in data.items()}, time.perf_counter()
        model.train_step(batch, optimizer)
        steps, seconds = steps + 1, seconds + time.perf_counter() - start
        loss = model.evaluate(data)["loss"]
    return Trial(steps if loss < TARGET_LOSS else np.inf, seconds)


def tune(net: zoo.Blueprint, data: Data, candidates: Sequence[SGD]) -> SGD:
    """The candidate that needs the fewest steps over all seeds. One that has fallen behind is dropped."""
    best, fewest = candidates[0], float(MOST_STEPS * len(SEEDS))
    for optimizer in candidates:
        total = 0.0
        for seed in SEEDS:
            if total < fewest:
                total += trial(net, data, optimizer, seed, min(fewest - total, MOST_STEPS)).steps
        if total < fewest:
            best, fewest = optimizer, total
    return best


def milliseconds(net: zoo.Blueprint, data: Data, optimizer: Optimizer) -> float:
    """The mean over a run's first steps. Another run has compiled the kernels."""
    model, batch = net.model(), {name: x[:BATCH_SIZE] for name, x in data.items()}
    return 1e3 * timeit.timeit(lambda: model.train_step(batch, optimizer), number=MOST_STEPS) / MOST_STEPS


def measure() -> Table:
    data, _ = zoo.digits()
    rows = []
    for name, net in {"digits_cnn": zoo.digits_cnn(), "digits_gru": zoo.digits_gru()}.items():
        sgd = tune(net, data, [SGD(rate, momentum) for rate in LEARN_RATES for momentum in MOMENTA])
        labels = f"SGD({sgd.learn_rate}, {sgd.momentum})", "KFAC(SGD(0.05, 0.9))"
        for label, optimizer in zip(labels, [sgd, KFAC(SGD(0.05, 0.9))]):
            steps, seconds = zip(*[trial(net, data, optimizer, seed) for seed in SEEDS])
            means = float(np.mean(steps)), float(np.median(seconds)), milliseconds(net, data, optimizer)
            rows.append((name, label, " ".join(map(str, steps)), *means))
    caption = f"To a training loss of {TARGET_LOSS}, in batches of {BATCH_SIZE}."
    header = "network", "optimizer", "steps by seed", "mean steps", "median seconds", "ms a step"
    return Table(header, rows, f"{caption} The last column is over {MOST_STEPS} steps.")


if __name__ == "__main__":
    print(measure())
