"""A run for study: it keeps every layer's output and error signal, and changes nothing in the model."""

import heapq
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...layers import Layer, Node, ancestry
from ...ops import Array
from ...ops.base import require
from ...viz.style import Table
from ..compile.checks import evaluate
from ..compile.request import Request, as_array
from ..compile.stabilize import softmax_paths
from ..compile.steps import BACKWARD, FORWARD, Slot
from ..runtime.engine import Engine
from ..runtime.execution import Execution, outward
from ..runtime.weights import Weights
from .frames import SPREAD, Culprit, Frame, first_nan, spread


@dataclass
class Gradients:
    """Whole arrays: for each trainable weight by its key, and for each real-valued input by its name."""

    weights: dict[str, Array]
    inputs: dict[str, Array] = field(default_factory=dict)
    #: The running statistics that the batch leads to. ``apply_gradients`` sets them; {} leaves them alone.
    running: dict[str, Array] | None = None


class Run:
    """One batch in training mode, on a copy of the weights. Under several ranks, all call each method.

    Every array is copied on its way in and on its way out, so a run shares none with you.
    """

    #: The model's outputs by name, and its objective if it has one.
    outputs: dict[str, Array]
    loss: float | None

    def __init__(
        self, engine: Engine, batch: Any, step: Request | None = None, read: Any = Engine.read
    ) -> None:
        """Load the batch. ``forward`` or ``steps`` then runs it.

        With ``step``, only what its loss depends on is run. ``read`` makes arrays of the batch.
        """
        network, state = engine.network, engine.state
        self.engine, self.network, self._counter = engine, network, state.counter
        terms, outputs = (step.loss(network), step.loss_layers(network)) if step else (network.terms, ())
        seeds, frozen = (None,) if terms else network.outputs, (step or state).frozen
        self._outputs, layers = outputs or network.outputs, ancestry(outputs) if outputs else network.names
        self._terms = terms
        request = Request(tuple(layers), bool(terms), True, seeds, frozen, True, terms=step and step.terms)
        arrays = read(engine, request, batch)
        with state.lock:
            self._first = engine.borrow(engine.checked_schedule(request, arrays), state.store)
        self._first.load(arrays, self._counter)
        #: Kernels are planned for the gradients that they will be given, so other seeds need their own.
        self._executions = {frozenset(seeds): self._first}
        #: The execution that is ready for backward, which may ruin what forward saved.
        self._fresh: Execution | None = None
        self._last_backward: Execution | None = None
        # The next run of the same shapes can use this one's memory and bound kernels.
        weakref.finalize(self, engine.spares.extend, self._executions.values())

    def forward(self) -> "Run":
        self._first.replay(FORWARD)()
        self._collect(self._first)
        self._fresh = self._first
        return self

    def _collect(self, execution: Execution) -> None:
        self.outputs = {self.network.name(layer): execution.result(layer) for layer in self._outputs}
        objective = execution.graph.objective
        self.loss = execution.placement.totals([execution.total()])[0] if objective else None

    def backward(self, error_signals: Any = None) -> Gradients:
        """The gradients of the loss, or those that follow from error signals: ``{"scores": dy}``."""
        seeds = self._seeds(error_signals)
        execution = self._execution(seeds)
        if self._fresh is not execution:
            execution.replay(FORWARD)()
        self._seed(execution, seeds)
        execution.replay(BACKWARD)()
        graph, gather = execution.graph, execution.placement.gather_weight
        return Gradients(
            {key: gather(key, execution.gradient_part(graph.weights[key])) for key in graph.gradients},
            {name: self._arrived(x) for name, x in self.network.inputs.items() if not x.integer},
            {key: gather(key, execution.part(y)) for key, y in graph.updates.items()},
        )

    def steps(self, error_signals: Any = None) -> Iterator[Frame]:
        """Run again, pausing after each layer's forward pass and then after each one's backward pass."""
        seeds = self._seeds(error_signals) if self._terms or error_signals is not None else {}
        execution = self._execution(seeds) if seeds else self._first
        self._fresh = None
        inputs = map(self.network.layers.__getitem__, execution.graph.inputs)
        given = [self._frame(execution, FORWARD, layer, set()) for layer in inputs]
        place = {name: i for i, name in enumerate(self.network.layers)}  # as in the graph's picture
        yield from heapq.merge(given, self._frames(execution, FORWARD), key=lambda frame: place[frame.layer])
        self._collect(execution)
        if seeds:
            self._seed(execution, seeds)
            yield from self._frames(execution, BACKWARD)

    def activation(self, layer: str | Layer) -> Array:
        """A layer's output."""
        return self._first.result(self.network.layer(layer))

    def error_signal(self, layer: str | Layer) -> Array:
        """The gradient with respect to a layer's output, from the latest ``backward``."""
        layer, lowered = self.network.layer(layer), self._first.schedule.lowered
        total = self._arrived(layer)
        # A cross entropy's gradient goes round the probabilities of a softmax, so that share is found here.
        for _, *path in softmax_paths(lowered):
            if lowered.results[layer] in (inputs := [node.inputs[0] for node in path]):
                dy = self._arrived(self.network.layers[path[-1].layer])
                with np.errstate(all="ignore"):
                    for node in reversed(path[inputs.index(lowered.results[layer]) :]):
                        dy = node.op.backward(self._saved(self.network.layers[node.layer])[node], dy)[0]
                total += outward(layer, dy)
        return total

    def saved(self, layer: str | Layer) -> list[tuple[Any, Any]]:
        """Each op of a layer that saves something for backward, with what it saves: ``(op, saved)``.

        Fast kernels keep these in forms of their own, so the reference ops compute them again.
        """
        found = self._saved(self.network.layer(layer))
        return [(node.op, saved) for node, saved in found.items() if saved is not None]

    def gates(self, layer: str | Layer) -> list[Any]:
        """For each layer and direction of a recurrent stack, its gates by name: (N, T, H) each."""
        gates = [saved.gates for _, saved in self.saved(layer) if hasattr(saved, "gates")]
        require(gates, f"{self.network.name(self.network.layer(layer))} is not a recurrent layer")
        return gates

    def statistics(self) -> Table:
        """The spread of each layer's output and, after ``backward``, of its error signal and gradients."""
        rows, back = [], self._last_backward
        for name, layer in self.network.layers.items():
            rows.append((name, "output", *spread(self.activation(layer))))
            if back and ((dy := self.error_signal(layer)).any() or self._slot(back, layer)):
                rows.append((name, "error signal", *spread(dy)))
                rows += [
                    (name, f"gradient of {k}", *spread(x)) for k, x in self._gradients(back, layer).items()
                ]
        return Table(("layer", "tensor", *SPREAD), rows)

    def first_nan(self, error_signals: Any = None) -> Culprit | None:
        """The first layer to make a NaN or an infinity, forward and then backward."""
        return first_nan(self.steps(error_signals))

    def __repr__(self) -> str:
        shapes = {name: y.shape for name, y in vars(self).get("outputs", {}).items()}
        return f"<Run with outputs {shapes} and loss {vars(self).get('loss')}>"

    def _seeds(self, error_signals: Any) -> dict[Layer | None, Any]:
        if error_signals is None:
            require(self._terms, "this model has no loss: give error signals, as in backward({name: dy})")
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
            seeds[layer] = np.moveaxis(dy, layer.batch_axis, 0) if layer.batch_axis else dy
        return seeds

    def _execution(self, seeds: Mapping[Layer | None, Any]) -> Execution:
        """One for these seeds, with this run's weights and batch."""
        engine, first = self.engine, self._first
        if frozenset(seeds) not in self._executions:
            shapes = {name: x.shape for name, x in first.schedule.lowered.inputs.items()}
            with engine.state.lock:
                schedule = engine.schedule(first.schedule.request._replace(seeds=tuple(seeds)), shapes)
                execution = self._executions[frozenset(seeds)] = engine.borrow(schedule, first.store)
            for feed, source in zip(execution.inputs, first.inputs, strict=True):
                execution.upload(feed.slot, first.download(source.slot))
            execution.prepare(self._counter)
        return self._executions[frozenset(seeds)]

    def _seed(self, execution: Execution, seeds: Mapping[Layer | None, Any]) -> None:
        """Put this rank's part of each error signal where backward starts."""
        given = {layer: dy for layer, dy in seeds.items() if layer is not None}
        if given:
            named = {self.network.name(layer): dy for layer, dy in given.items()}
            execution.placement.agree("backward", named, self.engine.state)
        for layer, dy in given.items():
            if slot := self._slot(execution, layer):
                execution.upload(slot, execution.placement.select(execution.graph.results[layer], dy))
        self._fresh, self._last_backward = None, execution

    def _slot(self, execution: Execution, layer: Layer) -> Slot | None:
        return execution.schedule.gradients.get(execution.graph.results[layer])

    def _arrived(self, layer: Layer) -> Array:
        """What the latest backward pass has left in a layer's error signal."""
        if (execution := self._last_backward) is None:
            raise RuntimeError("there are no error signals before backward() has run")
        return execution.whole(layer, execution.gradient_part(execution.graph.results[layer]))

    def _gradients(self, execution: Execution, layer: Layer) -> dict[str, Array]:
        keys = [self.network.keys[weight] for weight in layer.weights.values()]
        trained = [key for key in keys if key in execution.graph.gradients]
        return Weights(self.engine).gather(execution.store.gradients, trained)

    def _saved(self, layer: Layer) -> dict[Node, Any]:
        graph, name = self._first.schedule.lowered, self.network.name(layer)
        nodes = [node for node in graph.nodes if node.layer == name]
        source = self._last_backward or self._first  # which has been through forward, even while stepping
        values = {graph.results[p]: np.moveaxis(source.result(p), p.batch_axis, 0) for p in layer.parents}
        keys = [self.network.keys[weight] for weight in layer.weights.values()]
        weights = Weights(self.engine).gather(source.store.values, keys)
        values |= {graph.weights[key]: array for key, array in weights.items()}
        values[graph.counter] = np.array(self._counter)
        # The running averages, which save nothing, may start from another layer's.
        needed = replace(graph, nodes=nodes).pruned(
            y for n in nodes if n.op.differentiable for y in n.outputs
        )
        return evaluate(needed.nodes, values)

    def _frames(self, execution: Execution, phase: str) -> Iterator[Frame]:
        """Make the calls of one phase, and pause after the last step of each layer."""
        steps = [pair for pair in zip(execution.schedule.steps, execution.calls) if pair[0].phase == phase]
        final = {step.layer: step for step, _ in steps if step.layer in self.network.layers}
        written: set[Slot] = set()
        for step, calls in steps:
            execution.backend.replay(calls)()
            written.update(step.writes)
            if final.get(step.layer) is step:
                yield self._frame(execution, phase, self.network.layers[step.layer], written)

    def _frame(self, execution: Execution, phase: str, layer: Layer, written: set[Slot]) -> Frame:
        network, name = self.network, self.network.name(layer)
        kernels = [task.kernel.label for task in execution.schedule.tasks if name in task.layers]
        inputs = {network.name(parent): execution.result(parent) for parent in layer.parents}
        frame = Frame(self, phase, name, list(dict.fromkeys(kernels)), inputs, execution.result(layer))
        if phase == BACKWARD:
            reached = [parent for parent in layer.parents if self._slot(execution, parent) in written]
            frame.error_signal = self.error_signal(layer)
            frame.input_gradients = {network.name(parent): self.error_signal(parent) for parent in reached}
            frame.weight_gradients = self._gradients(execution, layer)
        return frame
