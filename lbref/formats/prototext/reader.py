"""An LBANN model as layers, with its weights objects, objective, metrics and strategies."""

import inspect
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ... import layers
from ...layers import L2WeightRegularization, Layer, LayerTerm, Network, ParallelStrategy, UnknownName, Weight
from ...layers.losses import Paired
from ...layers.strategy import AXES
from ...ops.base import require
from ...parallel.layout import layer_axes
from ..contents import MAX_SIZE, MAX_VALUES, Contents, Names, reading, supported
from . import training, weights
from .families import READERS
from .families.common import like, words
from .families.learning import with_transposed_matrix
from .families.reductions import row_norms
from .schema import DATATYPE, PACKAGE, STRATEGY, chosen, message
from .text import Document
from .topology import Topology, by_name

#: Our export marks each of the model's outputs with a dummy child, whose name ends so.
OUTPUT_MARK = "_output"
#: The layers that can take their dims from a hint layer.
HINTED = words(
    "fully_connected reshape constant weights_layer tessellate scatter unpooling gaussian uniform bernoulli "
    "discrete_random"
)
#: Our losses have dims (), where LBANN's have (1,). These layers take either, and the others are given (1,).
TAKE_SCALARS = words("operator_layer identity split evaluation dummy stop_gradient sum weighted_sum hadamard")
LOSSES = Paired, layers.SoftmaxCrossEntropy, layers.CategoricalAccuracy


def read(document: Document, input_dims: Mapping[str, Any], outputs: Sequence[str] | None) -> Contents:
    training.check_callbacks(document)
    with document.refusing():
        reader = _Reader(document, input_dims)
    model, terms, metrics = document.proto.model, reader.layer_terms(), reader.metrics()
    scores = [term.layer for term in terms]
    results = (
        reader.outputs(scores, list(metrics.values()))
        if outputs is None
        else list(map(reader.layer, outputs))
    )
    network = Network(results, terms)
    for index, term in enumerate(model.objective_function.l2_weight_regularization):
        with reading(document.place("model/objective_function/l2_weight_regularization", index)):
            terms.append(
                L2WeightRegularization(term.scale_factor or 1, reader.penalized(network, term.weights))
            )
    network = Network(results, terms, reader.dtype)
    own = {
        name: x.optimizer for name, x in reader.objects.items() if chosen(x.optimizer, training.OPTIMIZERS)
    }
    with document.refusing():
        optimizer = training.Trainer(document, network, reader.keys(network), own).optimizer()
    turns = [f"{p.layers_1} {p.layers_2}" for _, p, _ in training.callbacks(document, "alternate_updates")]
    freezable = network.layers.keys() - " ".join(turns).split()
    frozen = [p.name for p in model.layer if p.freeze and p.name in freezable]
    return Contents(network, frozen, optimizer, metrics=metrics, skipped=document.skipped)


def _prediction(loss: Layer) -> Layer:
    """Files give the parents of a symmetric loss in either order."""
    learned = (x for x in loss.operands[:2] if any(y.weights for y in layers.ancestry([x])))
    symmetric = isinstance(loss, layers.MeanSquaredError | layers.MeanAbsoluteError)
    return next(learned, loss.operands[0]) if symmetric else loss.operands[0]


class _Reader(Topology):
    def __init__(self, document: Document, input_dims: Mapping[str, Any]) -> None:
        super().__init__(document)
        self.document, self.model = document, document.proto.model
        self.objects, self.object_places = by_name(document, "weights")
        self.names = Names(self.protos)
        for name, proto in self.protos.items():
            with document.noting(self.places[name]):
                datatype, reader = DATATYPE[proto.datatype], proto.slice.get_slice_points_from_reader
                supported(datatype in DATATYPE[:3], f"datatype {datatype}")
                supported(not reader and not proto.num_neurons_from_data_reader, "sizes from the data reader")
        self.input_dims = {**document.input_dims, **input_dims}
        inputs = [name for name, kind in self.kinds.items() if kind == "input"]
        for name in set(input_dims) - {*inputs, *[self.protos[name].input.data_field for name in inputs]}:
            raise UnknownName.among("input", name, inputs)
        doubles = all(DATATYPE[self.protos[name].datatype] == "DOUBLE" for name in inputs)
        self.dtype = "float64" if inputs and doubles else "float32"
        self.made: dict[str, Layer] = {}
        #: What a slice gives to each of its children.
        self.pieces: dict[tuple[str, str], Layer] = {}
        #: For each weights object in use. Those that a layer makes for itself go by its name and their keys.
        self.held: dict[Any, weights.Held] = {}
        self.size, self.finished = 0, set[int]()
        self.readers: dict[str, Any] = READERS | {
            "input": self._input,
            "slice": self._slice,
            "rowwise_weights_norms": self._norms,
        }
        idle = {name for name in inputs if self._dims(name) is None and self.is_idle(name)}
        for name in self.order():
            known = self.kinds[name] in {*self.readers, "operator_layer"}
            # Without a parent, there are no dims to go on from.
            if known and name not in idle and all(x in self.made for x in self.needs(name)):
                with document.noting(self.places[name]):
                    self._make(name)

    def needs(self, name: str) -> list[str]:
        own, needs = self.protos[name].weights, super().needs(name)
        if self.kinds[name] == "rowwise_weights_norms":  # another layer must give its weights a shape
            users = (
                x
                for x, p in self.protos.items()
                if self.kinds[x] != self.kinds[name] and set(own) & set(p.weights)
            )
            needs += [x for x in [next(users, None)] if x and not needs]
        return needs

    def _make(self, name: str) -> None:
        proto, kind = self.protos[name], self.kinds[name]
        parents = [
            self.pieces[parent, name] if (parent, name) in self.pieces else self.made[parent]
            for parent in self.parents[name]
        ]
        parents = parents if kind in TAKE_SCALARS else [like(x, x.dims or (1,)) for x in parents]
        dtype = "float64" if DATATYPE[proto.datatype] == "DOUBLE" else "float32"
        options: dict[str, Any] = {"name": name, "dtype": None if dtype == self.dtype else dtype}
        if proto.hint_layer and kind in HINTED:
            options["hint_layer"] = like(hint := self.made[proto.hint_layer], hint.dims or (1,))
        if kind == "local_response_normalization":
            options["device"] = proto.device_allocation
        settings = getattr(proto, kind)
        if kind == "operator_layer":
            one = len(settings.ops) == 1 and settings.ops[0].HasField("parameters")
            require(one, "it must have exactly one operator")
            packed = settings.ops[0].parameters
            packed.Unpack(settings := message(kind := packed.TypeName().removeprefix(f"{PACKAGE}.")))
        try:
            inspect.signature(self.readers[kind]).bind(proto, options, *parents)
        except TypeError:
            raise ValueError(f"{name}: a layer of type {kind} cannot have {len(parents)} parents") from None
        layer = self.readers[kind](settings, options, *parents)
        self.size += sum(prod(weight.shape) for weight in layer.weights.values())
        require(self.size <= MAX_VALUES, f"{name}: the model is too large, with over {MAX_VALUES:,} weights")
        if kind != "rowwise_weights_norms":
            layer = self._attach(proto, layer, getattr(settings, "transpose", False))
        # A layer that is made of several of ours gives them its dtype, and the last one its name.
        if layer.name != name:
            layer = layers.Identity(layer, name=name) if layer.name or id(layer) in self.finished else layer
            layer.name = name
        for part in layers.ancestry([layer], self.finished):
            self.finished.add(id(part))
            part.dtype = np.dtype(dtype) if options["dtype"] and kind != "input" else None
        require(
            all((size or 0) <= MAX_SIZE for size in layer.dims), f"{name}: dims {layer.dims} are too large"
        )
        layer.parallel_strategy = self._strategy(proto, layer)
        self.made[name] = layer

    def _dims(self, name: str) -> Any:
        return self.input_dims.get(name, self.input_dims.get(self.protos[name].input.data_field))

    def _input(self, p: Any, options: dict[str, Any]) -> Layer:
        dims = self._dims(name := options["name"])
        require(
            dims is not None, f"LBANN takes dims from its data reader: give input_dims={{{name!r}: (...)}}"
        )
        return layers.Input(dims, "int64" if self.holds_indices(name) else None, name=name)

    def _slice(self, p: Any, options: dict[str, Any], x: Layer) -> Layer:
        """One layer of ours for each child."""
        name, points = options["name"], p.slice_points
        children = list(self.children[name]) or [""]
        require(
            len(points) == len(children) + 1, f"{name}: {len(children)} children need one more slice_points"
        )
        require(min(points) >= 0, f"{name}: slice_points must not be negative")
        for i, child in enumerate(children):
            own = options | {"name": self.names.fresh(f"{name}_{i}")} if i else options
            self.pieces[name, child] = piece = layers.Slice(x, p.axis, points[i], points[i + 1], **own)
            self.finished.add(id(piece))
        return self.pieces[name, children[0]]

    def _norms(self, p: Any, options: dict[str, Any]) -> Layer:
        names = self.protos[options["name"]].weights
        require(len(names) == 1 and names[0] in self.held, "it needs one weights object, of another layer")
        (weight, *others), fortran = self.held[names[0]]
        supported(len(weight.shape) == 2 and not others, "rowwise_weights_norms of anything but a matrix")
        return row_norms(weight, fortran)

    def _strategy(self, proto: Any, layer: Layer) -> ParallelStrategy | None:
        given, layouts = proto.parallel_strategy, ("", "data_parallel", "model_parallel")
        require(proto.data_layout in layouts, f"data_layout must be one of {layouts[1:]}")
        settings = {name: getattr(given, name) for name in STRATEGY if getattr(given, name)}
        asked = {axis for axis in AXES if settings.get(f"{axis}_groups", 0) > 1}
        if given.procs_per_replica or (
            asked and not asked <= layer_axes(layer)
        ):  # LBANN splits it by sample too
            self.document.skipped.append(f"the parallel_strategy of {proto.name}")
            settings = {}
        if proto.data_layout == "model_parallel" and type(layer) is layers.FullyConnected:
            settings = settings or {"replications": 1}
        if (tag := proto.grid_tag.value or given.grid_tag.value) > 0:
            settings["sub_branch_tag"] = tag
        if self.model.subgraph_communication and isinstance(layer, layers.Sum | layers.Concatenation):
            settings["collective_join"] = True
        if any(name in self.objects and self.objects[name].sharded for name in proto.weights):
            settings["zero_stage"] = 3
        return ParallelStrategy(**settings) if settings else None

    def _attach(self, proto: Any, layer: Layer, transpose: Any) -> Layer:
        """The layer, with the named weights objects in place of its default weights."""
        groups = weights.objects(layer) if layer.name == proto.name else []  # or else it is a parent
        transpose, tied = getattr(transpose, "value", transpose), False
        for name in set(proto.weights) - self.objects.keys():
            raise ValueError(f"weights has {name!r}, which is no weights object")
        self.document.skipped += [
            f"the spare weights {x} of {proto.name}" for x in proto.weights[len(groups) :]
        ]
        for name, keys in zip(
            [*proto.weights, *[(proto.name, keys) for keys in groups[len(proto.weights) :]]], groups
        ):
            own = weights.Held([layer.weights[key] for key in keys], weights.by_columns(keys[0], transpose))
            if name in self.held:
                layer.borrowed.update(keys)
            else:
                self.held[name] = self._started(name, layer, keys[0], own) if name in self.objects else own
            shared = self.held[name]
            flipped = keys == ("matrix",) and shared.fortran != own.fortran
            shapes = [w.shape[::-1] if flipped else w.shape for w in own.weights]
            same = (flipped or shared.fortran == own.fortran) and shapes == [w.shape for w in shared.weights]
            supported(same, f"{proto.name} shares {name!r} in another shape")
            layer.weights.update(zip(keys, shared.weights))
            tied |= flipped
        return with_transposed_matrix(layer) if tied else layer

    def _started(self, name: str, layer: Layer, key: str, own: weights.Held) -> weights.Held:
        files = self.document.places.get("model/weights")
        folder = files[list(self.objects).index(name)][0].parent if files else Path()
        with reading(f"weights {name!r} at {self.object_places[name]}"):
            started = weights.unpack(self.objects[name], own.weights, key, own.fortran, folder)
        return own._replace(
            weights=list(map(layer.padded, started)) if isinstance(layer, layers.Embedding) else started
        )

    def keys(self, network: Network) -> dict[Any, tuple[str, ...]]:
        """The keys that each weights object has in ``network``."""
        held: dict[Any, Sequence[Weight]] = {name: self.held[name].weights for name in self.held}
        return dict.fromkeys(self.objects, ()) | {
            name: tuple(network.keys[w] for w in own if w in network.keys) for name, own in held.items()
        }

    def layer(self, name: str) -> Layer:
        if name not in self.made:
            raise UnknownName.among("layer", name, self.made)
        return self.made[name]

    def score(self, name: str) -> Layer:
        """LBANN evaluates a layer by adding up its entries."""
        layer = self.layer(name)
        return layer if set(layer.dims) <= {1} else layers.Reduction(layer)

    def layer_terms(self) -> list[Any]:
        terms = []
        for index, term in enumerate(self.model.objective_function.layer_term):
            with reading(self.document.place("model/objective_function/layer_term", index)):
                terms.append(LayerTerm(self.score(term.layer), term.scale_factor or 1))
        return terms

    def penalized(self, network: Network, names: Sequence[str]) -> tuple[str, ...] | None:
        """With no names, LBANN's penalty covers every weights object, even those that are not trained."""
        objects = self.keys(network)
        for name in set(names) - self.objects.keys():
            raise ValueError(f"weights has {name!r}, which is no weights object")
        keys = tuple(key for name in names or objects for key in objects[name])
        return None if sorted(keys) == sorted(network.trainable()) else keys

    def metrics(self) -> dict[str, Layer]:
        metrics = {}
        for index, metric in enumerate(self.model.metric):
            if metric.HasField("layer_metric"):
                with reading(self.document.place("model/metric", index)):
                    given = metric.layer_metric
                    layer = self.score(given.layer)
                    metrics[given.name or given.layer] = (
                        layers.Scale(layer, 100) if given.unit == "%" else layer
                    )
        return metrics

    def outputs(self, terms: list[Layer], metrics: list[Layer]) -> list[Layer]:
        """LBANN's models have none. They are what the losses judge, and whatever nothing else reads."""
        dummies = [self.made[x] for x, kind in self.kinds.items() if kind == "dummy" and x in self.made]
        if marked := [x.operands[0] for x in dummies if x.name == f"{x.operands[0].name}{OUTPUT_MARK}"]:
            return marked
        scoring = dict.fromkeys(layers.ancestry([*terms, *metrics]))
        judged = [_prediction(layer) for layer in scoring if isinstance(layer, LOSSES)]
        ends = [self.made[name] for name in self.protos if name in self.made and not self.children[name]]
        unread = [
            x for x in ends if x not in scoring and x not in dummies and not isinstance(x, layers.Input)
        ]
        found = [*judged, *[_prediction(x) if isinstance(x, LOSSES) else x for x in unread]] or ends
        # A metric can only be computed if the model has all its weights.
        reached = set(layers.ancestry([*found, *terms]))
        apart = [x for x in metrics if any(y.weights and y not in reached for y in layers.ancestry([x]))]
        return list(dict.fromkeys([*found, *apart]))
