"""``Model``: a layer graph with weights, on a backend. It is a thin front over the packages below."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from .backend import Backend, get_backend
from .layers import Layer, Network
from .model_costs import Costs
from .ops import Array
from .ops.base import require, require_count
from .schedule import (
    Engine,
    Frame,
    Gradients,
    MemoryOptions,
    MemoryPlan,
    Placement,
    Run,
    Schedule,
    Weights,
)
from .schedule.compile.request import check_shapes
from .schedule.inspect.describe import boxes, describe, likely_shapes, profile, whose
from .schedule.inspect.stepper import stepper
from .training import SGD, History, Optimizer, loop
from .training.base import require_optimizer
from .training.batches import read_now
from .training.forms import read_arrays
from .training.prediction import predict
from .training.selection import frozen_after
from .training.step import apply_gradients, shown_request, train_step, training_request
from .viz.graph import plot_graph
from .viz.style import Table
from .viz.widgets import Explorer

Which = str | Layer  # a layer, or its name


class Model(Costs):
    """Everything that ``outputs`` (one layer or a list) and ``loss`` depend on.

    loss: a layer with one value per sample, a list of layers and terms, or {layer: scale}.
    backend: "auto", "reference", "numba", "onednn", "cudnn", or what ``get_backend`` made with options.
    seed: with a layer's name, it determines first weights and dropout masks. It also shuffles ``fit``.
    weights: values for some or all weights: a dict, or another model's ``weights``.
    precision: "bfloat16" rounds the factors of matrix products. Weights stay in ``dtype``.
    int8: the ranges that ``lb.quantize`` found, by layer. Those LSTMs compute in int8, and cannot train.
    comm, parallel_strategy: this rank's communicator, and how to split the layers that have no strategy.
        {layer: ParallelStrategy} gives some layers strategies, in place of their own.
    reduce_gradients: ``f(comm, {key: gradient}) -> {key: sum}`` replaces the allreduce of each bucket.
    micro_batches: a training step takes its samples in so many turns, for less memory and the same result.
    micro_batch_statistics: True lets a batch norm normalize each micro-batch by its own statistics.
    recompute: True keeps only some activations for backward, and computes the others again.
    reuse_memory: False gives every tensor memory of its own.
    uniform: True ignores the dtypes and backends that single layers were given.

    A batch is a dict or a tuple with an array for each input that is needed. A lone input needs no dict.
    """

    def __init__(
        self,
        outputs: Layer | Sequence[Layer],
        loss: Any = None,
        *,
        backend: str | Backend = "auto",
        dtype: Any = "float32",
        seed: int = 0,
        weights: Mapping[str, Any] | None = None,
        precision: str | None = None,
        int8: Mapping[str, Any] | None = None,
        comm: Any = None,
        parallel_strategy: Any = None,
        reduce_gradients: Callable[..., Mapping[str, Array]] | None = None,
        micro_batches: int = 1,
        micro_batch_statistics: bool = False,
        recompute: bool = False,
        reuse_memory: bool = True,
        uniform: bool = False,
    ) -> None:
        network = self.network = Network(outputs, loss, dtype, precision, uniform, int8)
        require(require_count("seed", seed, least=0) < 2**63, f"seed must be below 2**63, got {seed}")
        self.comm, self.parallel_strategy = comm, self._strategy(parallel_strategy)
        self._backend_given, self._reduce_gradients, made = backend, reduce_gradients, get_backend(backend)
        count = require_count("micro_batches", micro_batches)
        options = MemoryOptions(reuse_memory, count, micro_batch_statistics, recompute).under(
            self.parallel_strategy
        )
        self.engine = Engine(network, made, self._place(made, options), int(seed), options)
        #: What ``fit``, ``train_step`` and ``save`` use if given none. A model from a file has the file's.
        self.optimizer: Optimizer | None = None
        #: From a prototext: its metrics, for ``fit`` and ``evaluate``, and what it held that was passed over.
        self.metrics: dict[str, Layer] = {}
        self.skipped: list[str] = []
        #: That of the latest ``fit``, even if an error ended it.
        self.history = History()
        given = self.weights.matched({} if weights is None else weights)
        self.weights.update(given)
        for key, weight in network.weights.items():
            if key not in given:
                self.weights[key] = weight.initial(self.seed, key)

    def _place(self, backend: Backend, options: MemoryOptions) -> Placement:
        if self.comm is None:
            require(self.parallel_strategy is None, "parallel_strategy needs comm=, a rank's communicator")
            return Placement()
        from .parallel import place

        return place(
            self.network, self.comm, self.parallel_strategy, backend, self._reduce_gradients, options
        )

    # What it is

    @property
    def layers(self) -> Mapping[str, Layer]:
        """By name, parents first."""
        return MappingProxyType(self.network.layers)

    @property
    def inputs(self) -> Mapping[str, Layer]:
        """By name, in the order that the arrays of a tuple are taken in."""
        return MappingProxyType(self.network.inputs)

    def children(self, layer: Which) -> tuple[Layer, ...]:
        return self.network.children(self.network.layer(layer))

    @property
    def weights(self) -> Weights:
        """``weights[key]`` is a read-only snapshot. Assign to the key, or ``update``, to change it."""
        return Weights(self.engine)

    @weights.setter
    def weights(self, values: Mapping[str, Any]) -> None:
        self.weights.update(values)

    def gather_weights(self) -> dict[str, Array]:
        """Every weight, whole, however it is split. Every rank must call it."""
        with self.engine.state.lock:
            return self.weights.gather(self.engine.state.store.values, self.network.weights)

    def box(self, layer: Which, shape: Sequence[int]) -> tuple[slice, ...]:
        """The slices of an input of this whole ``shape`` that this rank reads. See ``lb.Local``."""
        (found,) = self._layers(layer)
        name, axis = self.network.name(found), found.batch_axis
        require(name in self.network.inputs, f"{name} is not an input")
        inner = (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])
        check_shapes(self.network.inputs, {name: inner})
        samples, *rest = self.engine.placement.box(name, inner)
        return (*rest[:axis], samples, *rest[axis:])

    @property
    def backend(self) -> Backend:
        return self.engine.backend

    @property
    def dtype(self) -> np.dtype:
        return self.network.dtype

    @property
    def seed(self) -> int:
        return self.engine.state.seed

    @property
    def frozen(self) -> frozenset[str]:
        return self.engine.state.frozen

    def freeze(self, *layers: Which | Iterable[Which]) -> None:
        """Stop training these layers, or weights by key. A frozen batch norm uses its running statistics."""
        self.engine.state.frozen = frozen_after(self.network, self.frozen, layers, freeze=True)

    def unfreeze(self, *layers: Which | Iterable[Which]) -> None:
        self.engine.state.frozen = frozen_after(self.network, self.frozen, layers, freeze=False)

    def copy(self, **changes: Any) -> "Model":
        """An independent model with the same weights, step count and momentum.

        It takes ``Model``'s keywords.
        """
        with self.engine.state.lock:
            ingredients = self._ingredients(changes)
        return _rebuild(*ingredients)

    def save(self, path: Any, optimizer: Any = None) -> None:
        """Write a checkpoint, from which ``lb.load`` resumes exactly. Every rank must call it.

        optimizer: one or a list; by default ``self.optimizer``; False for none.
        """
        from .formats import checkpoint

        checkpoint.save(self, path, self.optimizer if optimizer is None else optimizer or None)

    def _ingredients(self, changes: Mapping[str, Any]) -> tuple[Any, ...]:
        network, engine = self.network, self.engine
        keywords = {
            "outputs": network.outputs,
            "loss": network.terms,
            "backend": self._backend_given,
            "dtype": network.dtype,
            "seed": engine.state.seed,
            "weights": self.gather_weights(),
            "precision": network.precision,
            "int8": network.int8,
            "comm": self.comm,
            "parallel_strategy": None if changes.get("comm", self.comm) is None else self.parallel_strategy,
            "reduce_gradients": self._reduce_gradients,
            **engine.target.options._asdict(),
            "uniform": network.uniform,
        }
        state, same = engine.state, changes.keys().isdisjoint(("outputs", "loss", "weights"))
        progress = {"frozen": state.frozen, "step_count": state.step_count, "epoch_count": state.epoch_count}
        optimizers = state.optimizers.arrays(self.weights) if same else {}
        extras = {"optimizer": self.optimizer, "metrics": dict(self.metrics), "skipped": list(self.skipped)}
        return keywords | dict(changes), progress, optimizers, extras

    def __reduce__(self) -> tuple[Any, ...]:
        with self.engine.state.lock:
            return _rebuild, self._ingredients({})

    # Using it

    def predict(
        self, data: Any, outputs: Sequence[Which] | None = None, batch_size: int = 256
    ) -> dict[str, Array]:
        """The outputs in inference mode, by name, computed ``batch_size`` samples at a time."""
        layers = self.network.outputs if outputs is None else self._layers(outputs)
        return predict(self.engine, layers, data, require_count("batch_size", batch_size))

    def train_step(self, batch: Any, optimizer: Any = None, outputs: Sequence[Which] | None = None) -> Any:
        """Forward, backward and update. Returns the loss; with ``outputs``, (loss, {name: array})."""
        engine, layers = self.engine, () if outputs is None else self._layers(outputs)
        optimizer = require_optimizer(optimizer or self.optimizer)
        with engine.state.lock:
            request = training_request(engine, layers, optimizer)
            execution, loss = train_step(engine, request, read_now(engine, request, batch), optimizer)
            if outputs is None:
                return loss
            return loss, {self.network.name(layer): execution.result(layer) for layer in layers}

    def fit(
        self,
        data: Any,
        optimizer: Optimizer | None = None,
        epochs: int = 1,
        batch_size: int = 32,
        *,
        validation: Any = None,
        metrics: Any = (),
        shuffle: bool = True,
        augment: Callable[[dict[str, Array], np.random.Generator], Any] | None = None,
        prefetch: bool = True,
        on_epoch: Callable[[int, dict[str, float]], Any] | None = None,
        progress: bool = True,
    ) -> History:
        """Train on a data set, or on the batches of a loader. What is in memory is checked before any step.

        metrics: layers to average, their names, or "accuracy"; as a list or as {name: metric}.
        augment: ``f(sample, rng)`` returns the inputs that it changes, by name. It is not used in validation.
        prefetch: False reads in this thread, between the steps.
        on_epoch: called with the epoch's number, from 0, and its figures. Returning False stops training.
        """
        optimizer, self.history = require_optimizer(optimizer or self.optimizer), History()
        reading = {"validation": validation, "shuffle": shuffle, "augment": augment, "prefetch": prefetch}
        reporting = {"metrics": metrics, "on_epoch": on_epoch, "progress": progress}
        return loop.fit(
            self.engine, data, optimizer, epochs, batch_size, self.history, **reading, **reporting
        )

    def evaluate(self, data: Any, metrics: Any = (), batch_size: int = 256) -> dict[str, float]:
        """The loss and the metrics in inference mode, averaged over the samples."""
        return loop.evaluation(self.engine, data, loop.as_metrics(self.network, metrics), batch_size)()

    # Studying it

    def forward(self, batch: Any) -> Run:
        """A run in training mode that keeps everything, and changes nothing in the model."""
        return Run(self.engine, batch, read=read_now).forward()

    def apply_gradients(self, gradients: Gradients | Mapping[str, Any], optimizer: Optimizer) -> None:
        """Finish what ``forward`` and ``backward`` began. The three together equal ``train_step``.

        A plain dict will do for a model with no running statistics to move. Every rank must call it.
        """
        gradients = gradients if isinstance(gradients, Gradients) else Gradients(dict(gradients))
        apply_gradients(self.engine, gradients, require_optimizer(optimizer))

    def steps(self, batch: Any, error_signals: Any = None) -> Iterator[Frame]:
        """Advance a run one layer at a time, forward and then backward: ``next(steps)`` gives a ``Frame``."""
        return Run(self.engine, batch, read=read_now).steps(error_signals)

    def stepper(self, batch: Any, start: str | None = None) -> Explorer:
        """The same steps as pictures, with a slider in Jupyter. It begins at ``start``: "conv1, backward"."""
        return stepper(Run(self.engine, batch, read=read_now), start)

    def schedule(self, batch: Any = None, training: bool | None = None, optimizer: Any = None) -> Schedule:
        """What ``train_step`` or ``predict`` replays for a batch; by default, for one like the last.

        With an ``optimizer``, the steps of its update follow.
        """
        engine, request = self.engine, shown_request(self.engine, training, optimizer)
        with engine.state.lock:
            arrays = {} if batch is None else read_arrays(self.network, engine.inputs(request), batch)
            shapes = {name: x.shape for name, x in arrays.items()} or likely_shapes(engine, request)
            schedule = engine.schedule(request, shapes)
            if optimizer is None:
                return schedule
            return optimizer.extend(engine, schedule).then(engine.sharing(schedule.trainable))

    def describe(self, batch: Any = None, training: bool | None = None) -> Table:
        """Each layer with its dims and the kernels behind it, as text that Jupyter shows as a table."""
        return describe(self.engine, self.schedule(batch, training))

    def plot(self, batch: Any = None, training: bool | None = None) -> Any:
        """What ``describe`` says, as a figure of the graph."""
        return plot_graph(boxes(self.engine, self.schedule(batch, training).tasks), whose(self.engine))

    def memory_plan(self, batch: Any = None, training: bool | None = None) -> MemoryPlan:
        return self.schedule(batch, training).memory

    def profile(
        self, batch: Any, optimizer: Optimizer | None = None, training: bool | None = None, repeats: int = 9
    ) -> Table:
        """Each layer's forward, backward and update time, measured on a copy of the model."""
        engine, optimizer = self.copy().engine, require_optimizer(optimizer or SGD(0.0))
        request = shown_request(self.engine, training, optimizer)
        arrays = read_now(engine, request, batch)
        execution = engine.execute(request, arrays)
        update = partial(optimizer.rehearse, engine, execution) if request.seeds else None
        load = partial(execution.load, arrays, engine.state.counter)
        return profile(engine, execution, load, update, require_count("repeats", repeats))

    def _layers(self, which: Any) -> tuple[Layer, ...]:
        return tuple(map(self.network.layer, [which] if isinstance(which, Which) else which))

    def __repr__(self) -> str:
        outputs = ", ".join(map(self.network.name, self.network.outputs))
        return f"<Model of {len(self.layers)} layers to {outputs}, {self.dtype} on {self.backend.name}>"


def _rebuild(*ingredients: dict[str, Any]) -> Model:
    keywords, progress, optimizers, extras = ingredients
    model = Model(**keywords)
    vars(model).update(extras)
    vars(model.engine.state).update(progress)
    model.engine.state.optimizers.known.update(optimizers)
    return model
