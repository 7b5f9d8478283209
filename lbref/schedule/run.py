"""A run for study: it keeps every layer's output and error signal, and changes nothing in the model."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..layers import Layer
from ..ops import Array
from ..ops.base import require
from ..viz.style import Table
from .checks import evaluate
from .engine import Engine
from .execution import Execution, outward
from .request import Request, as_array
from .stepping import Culprit, Frame, first_nan, frames, statistics
from .steps import BACKWARD, FORWARD
from .weights import Weights


@dataclass
class Gradients:
    """Whole arrays: for each trainable weight by its key, and for each real-valued input by its name."""

    weights: dict[str, Array]
    inputs: dict[str, Array] = field(default_factory=dict)
    #: The running statistics that the batch leads to. ``apply_gradients`` sets them.
    running: dict[str, Array] = field(default_factory=dict)


class Run:
    """One batch in training mode, on a copy of the weights. Under several ranks, all call each method."""

    #: The model's outputs by name, and its objective if it has one.
    outputs: dict[str, Array]
    loss: float | None

    def __init__(self, engine: Engine, batch: Any) -> None:
        """Load the batch. ``forward`` or ``steps`` then runs it."""
        self.engine, self.network, self._counter = engine, engine.network, engine.counter
        seeds = (None,) if self.network.terms else self.network.outputs
        request = Request(
            tuple(self.network.names), bool(self.network.terms), True, seeds, engine.frozen, True
        )
        arrays = engine.read(request, batch)
        with engine.lock:
            self._first = engine.borrow(engine.checked_schedule(request, arrays), engine.store)
        self._first.load(arrays, self._counter)
        #: Kernels are planned for the gradients that they will be given, so other seeds need their own.
        self._executions: dict[tuple[Layer | None, ...], Execution] = {seeds: self._first}
        #: The execution that is ready for backward, which may ruin what forward saved.
        self._fresh: Execution | None = None
        self._last_backward: Execution | None = None
        weakref.finalize(self, _hand_back, engine, self._executions)

    def forward(self) -> "Run":
        self._first.replay(FORWARD)()
        self._fresh = self._first
        self.collect()
        return self

    def collect(self) -> None:
        first = self._first
        self.outputs = {self.network.name(layer): first.result(layer) for layer in self.network.outputs}
        self.loss = first.total(first.graph.objective) if first.graph.objective else None

    def backward(self, error_signals: Any = None) -> Gradients:
        """The gradients of the loss, or those that follow from error signals: ``{"scores": dy}``."""
        seeds = self._seeds(error_signals)
        execution = self._execution(seeds)
        if self._fresh is not execution:
            execution.replay(FORWARD)()
        self._fresh = None
        self._upload(execution, seeds)
        execution.replay(BACKWARD)()
        self._last_backward = execution
        weights, graph = Weights(self.engine), execution.graph
        real = [name for name, layer in self.network.inputs.items() if not layer.integer]
        running = {
            key: execution.placement.gather_weight(key, execution.part(y)) for key, y in graph.updates.items()
        }
        return Gradients(
            weights.gather(execution.store.gradients, execution.schedule.trainable),
            {name: self.error_signal(name) for name in real},
            running,
        )

    def steps(self, error_signals: Any = None) -> Iterator[Frame]:
        """Run again, pausing after each layer's forward pass and then after each one's backward pass."""
        seeds = self._seeds(error_signals) if self.network.terms or error_signals is not None else {}
        execution = self._execution(seeds) if seeds else self._first
        self._fresh = None
        yield from frames(self, execution, FORWARD)
        self.collect()
        if seeds:
            self._upload(execution, seeds)
            self._last_backward = execution
            yield from frames(self, execution, BACKWARD)

    def activation(self, layer: str | Layer) -> Array:
        """A layer's output."""
        return self._first.result(self.network.layer(layer))

    def error_signal(self, layer: str | Layer) -> Array:
        """The gradient with respect to a layer's output, from the latest ``backward``."""
        if self._last_backward is None:
            raise RuntimeError("there are no error signals before backward() has run")
        layer, execution = self.network.layer(layer), self._last_backward
        y = execution.graph.results[layer]
        return outward(layer, execution.placement.gather(y, execution.gradient_part(y)))

    def saved(self, layer: str | Layer) -> list[tuple[Any, Any]]:
        """Each op of a layer that saves something for backward, with what it saves: ``(op, saved)``.

        Fast kernels keep these in forms of their own, so the reference ops compute them again.
        """
        layer, first = self.network.layer(layer), self._first
        graph, name = first.schedule.lowered, self.network.name(layer)
        nodes = [node for node in graph.nodes if node.layer == name]
        values = {graph.results[p]: np.moveaxis(first.result(p), p.batch_axis, 0) for p in layer.parents}
        keys = [self.network.keys[weight] for weight in layer.weights.values()]
        weights = Weights(self.engine).gather(first.store.values, keys)
        values |= {graph.weights[key]: array for key, array in weights.items()}
        values[graph.counter] = np.array(self._counter)
        # The running averages, which save nothing, may start from another layer's.
        needed = replace(graph, nodes=nodes).pruned(
            y for n in nodes if n.op.differentiable for y in n.outputs
        )
        return [
            (node.op, saved) for node, saved in evaluate(needed.nodes, values).items() if saved is not None
        ]

    def gates(self, layer: str | Layer) -> list[Any]:
        """For each layer and direction of a recurrent stack, its gates by name: (N, T, H) each."""
        gates = [saved.gates for _, saved in self.saved(layer) if hasattr(saved, "gates")]
        require(gates, f"{self.network.name(self.network.layer(layer))} is not a recurrent layer")
        return gates

    def statistics(self) -> Table:
        """The spread of each layer's output and, after ``backward``, of its error signal and gradients."""
        return statistics(self, self._last_backward)

    def first_nan(self, error_signals: Any = None) -> Culprit | None:
        """The first layer to make a NaN or an infinity, forward and then backward."""
        return first_nan(self.steps(error_signals))

    def __repr__(self) -> str:
        shapes = {name: y.shape for name, y in vars(self).get("outputs", {}).items()}
        return f"<Run with outputs {shapes} and loss {vars(self).get('loss')}>"

    def _seeds(self, error_signals: Any) -> dict[Layer | None, Any]:
        if error_signals is None:
            require(
                self.network.terms, "this model has no loss: give error signals, as in backward({name: dy})"
            )
            return {None: None}
        if not isinstance(error_signals, Mapping):
            require(len(self.network.outputs) == 1, "with several outputs, give error signals as {name: dy}")
            error_signals = {self.network.outputs[0]: error_signals}
        require(error_signals, "give the error signal of at least one layer")
        seeds: dict[Layer | None, Any] = {}
        for which, value in error_signals.items():
            layer = self.network.layer(which)
            name, (batch, *dims) = self.network.name(layer), self._first.schedule.lowered.results[layer].shape
            shape, dy = (*dims[: layer.batch_axis], batch, *dims[layer.batch_axis :]), as_array(name, value)
            require(dy.shape == shape, f"{name}: its error signal must have shape {shape}, got {dy.shape}")
            seeds[layer] = np.moveaxis(dy, layer.batch_axis, 0)
        return seeds

    def _execution(self, seeds: Mapping[Layer | None, Any]) -> Execution:
        first = self._first
        known = next((e for key, e in self._executions.items() if set(key) == set(seeds)), None)
        if known is None:
            request = first.schedule.request._replace(seeds=tuple(seeds))
            shapes = {name: x.shape for name, x in first.schedule.lowered.inputs.items()}
            with self.engine.lock:
                known = self.engine.borrow(self.engine.schedule(request, shapes), first.store)
            for target, source in zip(known.inputs.values(), first.inputs.values()):
                known.backend.replay(known.backend.copy(target, source))()
            known.prepare(self._counter)
            self._executions[request.seeds] = known
        return known

    def _upload(self, execution: Execution, seeds: Mapping[Layer | None, Any]) -> None:
        for layer, dy in seeds.items():
            if layer and (y := execution.graph.results[layer]) in execution.schedule.gradients:
                target = execution.array(execution.schedule.gradients[y])
                execution.backend.upload(target, execution.placement.select(y, dy))


def _hand_back(engine: Engine, executions: Mapping[Any, Execution]) -> None:
    """The next run of the same shapes can use this one's memory and bound kernels."""
    engine.spares.extend(executions.values())
