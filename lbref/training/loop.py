"""Epochs, and scoring a data set."""

from collections import Counter
from collections.abc import Callable, Generator, Mapping
from math import prod
from typing import Any

import numpy as np

from ..layers import Accuracy, Layer, Network, SoftmaxCrossEntropy
from ..ops.base import require, require_count
from ..schedule import Engine, Execution, Request
from ..schedule.compile.request import sample_count
from ..viz.progress import progress_bar
from .base import Optimizer
from .batches import Batches, require_samples
from .step import train_step, training_request


class History(dict[str, list[float]]):
    """For "loss", each metric and their "validation_" twins: one value per epoch. It shows as a plot."""

    def add(self, record: dict[str, float]) -> dict[str, float]:
        for name, value in record.items():
            self.setdefault(name, []).append(value)
        return record

    def plot(self) -> Any:
        from ..viz.history import plot_history

        return plot_history(self)

    def _repr_png_(self) -> bytes | None:
        return self.plot()._repr_png_() if self else None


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
        self.sums.update(sums if samples else {})
        self.samples.update(dict.fromkeys(sums, samples))

    def result(self) -> dict[str, float]:
        require_samples(self.samples.total())
        return {name: self.sums[name] / count for name, count in self.samples.items() if count}


def evaluation(
    engine: Engine, data: Any, metrics: Mapping[str, Layer], batch_size: int, prefetch: bool = True
) -> Callable[[], dict[str, float]]:
    """Check a data set now, and return the function that scores the model on it."""
    network = engine.network
    require(metrics or network.terms, "there is nothing to evaluate: the model needs a loss or metrics")
    request = Request(tuple(metrics.values()), objective=bool(network.terms))
    batches = Batches(engine, [request], data, batch_size, prefetch)
    require_samples(batches.arrays is None or batches.steps())

    def evaluate() -> dict[str, float]:
        averages = Averages(network, metrics)
        batches.each(lambda batch: averages.add(engine.execute(request, batch), sample_count(batch)))
        return averages.result()

    return evaluate


def fit(
    engine: Engine,
    data: Any,
    optimizer: Optimizer,
    epochs: int,
    batch_size: int,
    history: History,
    *,
    validation: Any,
    metrics: Any,
    shuffle: bool,
    augment: Callable[..., Any] | None,
    prefetch: bool,
    on_epoch: Callable[[int, dict[str, float]], Any] | None,
    progress: bool,
) -> History:
    """``Model.fit``. It fills ``history`` as it goes, so that an error loses none of it."""
    network, metrics = engine.network, as_metrics(engine.network, metrics)
    results = tuple(metrics.values())
    if require_count("epochs", epochs, least=0) > 1:
        require_samples(not any(isinstance(each, Generator) for each in (data, validation)))
    turns = [training_request(engine, results, turn) for turn in optimizer.turns()]
    batches = Batches(engine, turns, data, batch_size, prefetch, shuffle, augment)
    require_samples(batches.arrays is None or batches.steps())
    scored = {network.name(x): x for turn in turns if turn.terms for x in turn.loss_layers(network)} | metrics
    validate = dict if validation is None else evaluation(engine, validation, scored, batch_size, prefetch)

    def step(batch: dict[str, Any]) -> None:
        request = training_request(engine, results, optimizer)
        own = {name: batch[name] for name in engine.inputs(request)}
        execution, loss = train_step(engine, request, own, optimizer)
        averages.add(execution, sample_count(own), loss)
        bar.update()

    hidden = not progress or engine.placement.rank > 0
    with progress_bar(total=epochs * batches.steps() or None, unit="step", disable=hidden) as bar:
        for epoch in range(epochs):
            # Of a shuffled batch a rank reads only its own part, so the data set is compared as a whole.
            call = f"fit with batch_size={batch_size} and shuffle={bool(shuffle)}"
            engine.placement.agree(call, batches.arrays or {}, engine.state)
            averages = Averages(network, metrics)
            batches.each(step)
            record = averages.result()
            engine.state.epoch_count += 1
            history.add(record)
            record |= history.add({f"validation_{name}": value for name, value in validate().items()})
            bar.set_postfix({k.replace("validation_", "val_"): v for k, v in record.items()}, refresh=False)
            verdict = on_epoch(epoch, record) if on_epoch else None
            if verdict is False or verdict is np.False_:
                break
    return history
