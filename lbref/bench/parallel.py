"""Predicted step times beside measured ones, on 2 ranks: `python -m lbref.bench.parallel [GPT]`."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from .. import layers as L
from .. import zoo
from ..layers.strategy import Strategies
from ..parallel import Cluster, Communicator, Grid, calibrate
from ..parallel.cost.candidates import candidates
from ..training import SGD
from ..viz.style import Table

ROUNDS, STEPS = 5, 3


def wide_mlp(width: int = 2048) -> zoo.Blueprint:
    x: L.Layer = L.Input((1024,), name="features")
    for i in (1, 2, 3):
        x = L.Relu(L.FullyConnected(x, width, name=f"fc{i}"))
    return zoo.classifier(L.FullyConnected(x, 10, name="scores"))


#: A network and a batch size.
CASES: dict[str, tuple[Callable[[], zoo.Blueprint], int]] = {
    "CNN (VGG)": (lambda: zoo.vgg(widths=(32, 64, 128)), 32),
    "3-d (CosmoFlow)": (lambda: zoo.cosmoflow(size=64), 1),
    "wide MLP": (wide_mlp, 64),
    "GPT": (zoo.gpt, 16),
}
#: What is tried on the GPT, in place of the search's candidates.
FOR_TRANSFORMERS: dict[str, Any] = {
    "sample 2": L.ParallelStrategy(),
    **{f"ZeRO-{stage}": L.ParallelStrategy(zero_stage=stage) for stage in (1, 2, 3)},
    "tensor 2": L.ParallelStrategy(tensor_groups=2),
    "sequence 2": L.ParallelStrategy(sequence_groups=2),
    "1F1B, 8 micro-batches": Strategies(default=L.ParallelStrategy(pipeline_groups=2), micro_batches=8),
}


def compare(comm: Communicator, name: str, net: zoo.Blueprint, samples: int) -> Table:
    """Everything is predicted first. Then the strategies take turns at ``train_step``, to share any drift."""
    costs, batch, optimizer = calibrate(comm), net.random_batch(samples), SGD(1e-3, momentum=0.9)
    serial = net.model()
    choice = serial.choose_strategy(batch, costs, optimizer=optimizer)
    plain = [L.ParallelStrategy(), *candidates(serial.network, comm.size, samples)]
    strategies = FOR_TRANSFORMERS if name == "GPT" else {str(Grid.of(x, comm.size)): x for x in plain}
    predictions = [serial.estimate(batch, costs, x, optimizer=optimizer) for x in strategies.values()]
    strategies = strategies | {"chosen": choice.strategies}
    models = [serial.copy(comm=comm, parallel_strategy=strategy) for strategy in strategies.values()]

    times: list[list[float]] = [[] for _ in models]
    sent = [0] * len(models)
    for _ in range(ROUNDS):
        for i, model in enumerate(models):
            model.train_step(batch, optimizer)  # to warm the caches
            for _ in range(STEPS):
                before, start = comm.traffic.bytes, time.perf_counter()
                model.train_step(batch, optimizer)
                times[i].append(time.perf_counter() - start)
                sent[i] = comm.traffic.bytes - before
    measured = list(map(statistics.median, times))

    rows = [
        (
            label,
            1e3 * p.seconds,
            1e3 * t,
            f"{p.seconds / t - 1:+.0%}",
            int(p.traffic[comm.rank].sum()),
            counted,
        )
        for label, p, t, counted in zip(strategies, [*predictions, choice.prediction], measured, sent)
    ]
    header = (
        f"{name}, batch {samples}",
        "predicted ms",
        "measured ms",
        "error",
        "predicted bytes",
        "counted bytes",
    )
    ratio = measured[-1] / min(measured)
    return Table(header, rows, f"The choice takes {ratio:.2f} times the best. It is: {choice.summary}.")


if __name__ == "__main__":
    with Cluster(2, threads=1) as cluster:
        print(calibrate(cluster))
        for name, (build, samples) in CASES.items():
            if not sys.argv[1:] or name in sys.argv[1:]:
                print(f"\n{cluster.run(compare, name, build(), samples)[0]}")
