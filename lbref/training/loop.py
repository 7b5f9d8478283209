"""Epochs, and scoring a data set."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from ..layers import Accuracy, Layer, Network, SoftmaxCrossEntropy
from ..ops import Array
from ..ops.base import require, require_count
from ..schedule import Engine, Execution, Request
from ..schedule.compile.request import sample_count
from .base import Optimizer
from .step import train_step, training_request


class History(dict[str, list[float]]):
    """For "loss", each metric and their "validation_" twins: one value per epoch. It shows as a plot."""

    def plot(self) -> Any:
        from ..viz.history import plot_history

        return plot_history(self)

    def _repr_png_(self) -> bytes | None:
        return self.plot()._repr_png_() if self else None


def batches(
    engine: Engine, arrays: Mapping[str, Any], size: int, order: Array | None = None
) -> Iterator[Mapping[str, Any]]:
    """``size`` samples at a time, and fewer in the last batch."""
    count, size = sample_count(arrays), require_count("batch_size", size)
    if count <= size and order is None:
        yield arrays
        return
    for start in range(0, count, size):
        samples = slice(start, start + size) if order is None else order[start : start + size]
        yield {name: engine.placement.rows(x, samples) for name, x in arrays.items()}


def as_metrics(network: Network, given: Any) -> dict[str, Layer]:
    """Metrics by name, from a layer, a layer's name, "accuracy", a list of those, or {name: one of those}."""

    def find(metric: Any) -> Layer:
        if metric == "accuracy" and metric not in network.layers:
            losses = [layer for layer in network.loss_layers if isinstance(layer, SoftmaxCrossEntropy)]
            require(len(losses) == 1, 'the metric "accuracy" needs one SoftmaxCrossEntropy as the loss')
            scores, labels, lengths = losses[0].operands
            return Accuracy(
                scores, labels, losses[0].op.axis, lengths, ignore_index=losses[0].op.ignore_index
            )
        if not isinstance(metric, Layer | str):
            raise TypeError(f'a metric must be a layer, a layer\'s name or "accuracy", got {metric!r}')
        return metric if isinstance(metric, Layer) else network.layer(metric)

    if isinstance(given, Mapping):
        metrics = {name: find(metric) for name, metric in given.items()}
    else:
        layers = [find(metric) for metric in ([given] if isinstance(given, Layer | str) else given or ())]
        metrics = {network.name(layer): layer for layer in layers}
        require(len(metrics) == len(set(layers)), "two metrics have one name: give them as {name: layer}")
    clash = "loss" in metrics and network.loss_layers not in ((), (metrics["loss"],))
    require(not clash, 'a metric cannot be called "loss": give it another name with {name: layer}')
    return metrics


class Averages:
    """The loss and the metrics, averaged over samples rather than over batches of unequal size."""

    def __init__(self, network: Network, metrics: Mapping[str, Layer]) -> None:
        self.network, self.metrics = network, metrics
        self.sums: Counter[str] = Counter()
        self.samples: Counter[str] = Counter()

    def add(self, execution: Execution, samples: int, loss: float | None = None) -> None:
        """``loss`` is given if the ranks have added it up already."""
        whole, request = execution.schedule.lowered, execution.schedule.request
        own = " + ".join(map(self.network.name, request.loss_layers(self.network))) if request.terms else ""
        sums = {} if loss is None else {own or "loss": loss * samples}
        terms = {"loss": execution.total() * samples} if request.objective and not sums else {}
        for name, layer in self.metrics.items():
            if name not in sums | terms:
                terms[name] = execution.total(layer) / prod(whole.results[layer].shape[1:])
        sums |= zip(terms, execution.placement.totals(list(terms.values())) if terms else ())
        self.sums.update(sums)
        self.samples.update(dict.fromkeys(sums, samples))

    def result(self) -> dict[str, float]:
        return {name: value / self.samples[name] for name, value in self.sums.items()}


def read_data_set(engine: Engine, request: Request, data: Any) -> dict[str, Any]:
    arrays = engine.read(request, data)
    engine.check(request, arrays)
    require(sample_count(arrays), "the data set has no samples")
    return arrays


def evaluation(
    engine: Engine, data: Any, metrics: Mapping[str, Layer], batch_size: int
) -> Callable[[], dict[str, float]]:
    """Check a data set now, and return the function that scores the model on it."""
    require(
        metrics or engine.network.terms, "there is nothing to evaluate: the model needs a loss or metrics"
    )
    request = Request(tuple(metrics.values()), objective=bool(engine.network.terms))
    arrays = read_data_set(engine, request, data)

    def evaluate() -> dict[str, float]:
        averages = Averages(engine.network, metrics)
        for batch in batches(engine, arrays, batch_size):
            with engine.state.lock:
                averages.add(engine.execute(request, batch), sample_count(batch))
        return averages.result()

    return evaluate


def fit(
    engine: Engine,
    data: Any,
    optimizer: Optimizer,
    epochs: int,
    batch_size: int,
    validation: Any,
    metrics: Mapping[str, Layer],
    shuffle: bool,
    on_epoch: Callable[[int, dict[str, float]], Any] | None,
    progress: bool,
) -> History:
    from tqdm.auto import tqdm

    results = tuple(metrics.values())
    turns = [training_request(engine, results, turn) for turn in optimizer.turns()]
    arrays = {name: x for turn in turns for name, x in read_data_set(engine, turn, data).items()}
    own = {
        engine.network.name(x): x for turn in turns if turn.terms for x in turn.loss_layers(engine.network)
    }
    validate = dict if validation is None else evaluation(engine, validation, own | dict(metrics), batch_size)
    count, history = sample_count(arrays), History()
    steps = require_count("epochs", epochs, least=0) * -(-count // require_count("batch_size", batch_size))
    with tqdm(total=steps, unit="step", disable=not progress or engine.placement.rank > 0) as bar:
        for epoch in range(epochs):
            # The order depends on how long the model has trained, so a resumed fit equals an unbroken one.
            order = (
                np.random.default_rng([engine.state.seed, engine.state.epoch_count]).permutation(count)
                if shuffle
                else None
            )
            # Of a shuffled batch a rank reads only its own part, so the data set is compared as a whole.
            engine.placement.agree(
                f"fit with batch_size={batch_size} and shuffle={bool(shuffle)}", arrays, engine.state
            )
            averages = Averages(engine.network, metrics)
            for batch in batches(engine, arrays, batch_size, order):
                with engine.state.lock:
                    request = training_request(engine, results, optimizer)
                    execution, loss = train_step(
                        engine,
                        request,
                        batch if not turns[1:] else {k: batch[k] for k in request.inputs(engine.network)},
                        optimizer,
                    )
                    averages.add(execution, sample_count(batch), loss)
                bar.update()
            engine.state.epoch_count += 1
            record = averages.result() | {f"validation_{name}": value for name, value in validate().items()}
            for name, value in record.items():
                history.setdefault(name, []).append(value)
            bar.set_postfix(record, refresh=False)
            verdict = on_epoch(epoch, record) if on_epoch else None
            if verdict is False or verdict is np.False_:
                break
    return history
