"""A network, its weights and an optimizer as one LBANN prototext."""

import json
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from ... import layers
from ...layers import Layer, LayerTerm, Network, ParallelStrategy, Weight
from ...layers.graph import blame
from ...layers.strategy import AXES, BEYOND_LBANN
from ...ops import Array
from ...ops.base import require
from ...parallel.layout import layer_axes
from ...training import SGD, Adam
from ..contents import Names, supported
from . import weights
from .families import WRITERS
from .families.common import nonzero
from .reader import LOSSES, OUTPUT_MARK, read
from .schema import POOL, STRATEGY, message
from .text import DIMS_COMMENT, Document

MAX_INLINE = 2**20  # beyond this many values, text is too slow to read
#: The classes of layer that are written, at least with some settings.
WRITTEN = set(WRITERS) - {layers.Part}


def write(
    path: Path,
    network: Network,
    values: Mapping[str, Array],
    frozen: Collection[str] = (),
    strategy: Any = None,
    optimizer: Any = None,
    trained: bool = True,
) -> str:
    """The text for ``path``. Unless ``trained``, weights get their initializers in place of ``values``."""
    supported(not network.precision and not network.int8, "LBANN has neither bfloat16 nor int8 arithmetic")
    proto = message("LbannPB", optimizer=optimizer and _optimizer(optimizer))
    out = Writer(path, network, proto.model, values, trained)
    for layer in layers.ancestry([*network.outputs, *network.loss_layers]):
        with blame(network.names[layer]):
            name = network.names[layer]
            if isinstance(strategy, dict):
                own = strategy.get(name, layer.parallel_strategy)
            else:
                own = layer.parallel_strategy or _as_far_as_it_goes(strategy, layer)
            out.write(layer, name in frozen, own)
    for name in dict.fromkeys(map(network.name, network.outputs)):
        require(name + OUTPUT_MARK not in network.layers, f"the layer name {name + OUTPUT_MARK!r} is needed")
        proto.model.layer.add(name=name + OUTPUT_MARK, parents=[name], dummy={})
    for term in network.terms:
        out.write_term(term)
    dims = {name: layer.dims for name, layer in network.inputs.items()}
    try:
        read(Document(proto), dims, None)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise NotImplementedError(f"LBANN's layers cannot express this model: {error}") from error
    out.fill_weights()  # last, so that a refusal leaves no NumPy files behind
    text = text_format.MessageToString(
        proto, as_utf8=True, use_short_repeated_primitives=True, descriptor_pool=POOL
    )
    return f"{DIMS_COMMENT}{json.dumps(dims)}\n{text}"


def _optimizer(optimizer: Any) -> dict[str, Any]:
    supported(
        type(optimizer) in (SGD, Adam), f"LBANN's prototext has no optimizer {type(optimizer).__name__}"
    )
    supported(not callable(optimizer.learn_rate), "LBANN's optimizers take a number as their learn_rate")
    for name in ("weight_decay", "clip_norm"):
        supported(not getattr(optimizer, name), f"LBANN's optimizers have no {name}")
    if type(optimizer) is SGD:
        return {"sgd": {name: getattr(optimizer, name) for name in ("learn_rate", "momentum", "nesterov")}}
    if not optimizer.eps_before_correction:
        warnings.warn("LBANN's Adam adds eps before the bias correction", stacklevel=1)
    names = "learn_rate", "beta1", "beta2", "eps", "adamw_weight_decay"
    return {"adam": {name: getattr(optimizer, name) for name in names}}


class Writer:
    #: The layer of ours that is being written.
    name: str

    def __init__(
        self, path: Path, network: Network, model: Any, values: Mapping[str, Array], trained: bool
    ) -> None:
        self.network, self.model, self.values, self.trained = network, model, values, trained
        self.names, self.fields = Names(network.layers), Names(())
        #: The name of the weights object that holds each group of our weights.
        self.objects: dict[tuple[Weight, ...], str] = {}
        self.unfilled: list[tuple[Any, Layer, tuple[str, ...]]] = []
        self.path, self.inline = path, sum(array.size for array in values.values()) <= MAX_INLINE

    def add(self, kind: str, *parents: str, **fields: Any) -> str:
        # LBANN drops an edge that is given twice, so a second one goes through an identity.
        distinct = [self.add("identity", x) if x in parents[:i] else x for i, x in enumerate(parents)]
        name = self.names.fresh(f"{self.name}_{kind}")
        self.model.layer.add(name=name, parents=distinct, **{kind: fields})
        return name

    def operator(self, name: str, *parents: str, **fields: Any) -> str:
        settings = message(f"{name}Operator", **fields)
        url = f"type.googleapis.com/{settings.DESCRIPTOR.full_name}"
        packed = {"type_url": url, "value": settings.SerializeToString()}
        return self.add("operator_layer", *parents, ops=[{"parameters": packed}])

    def write(self, layer: Layer, frozen: bool, strategy: ParallelStrategy | None) -> None:
        self.name, first = self.network.names[layer], len(self.model.layer)
        require(self.name.split() == [self.name], "LBANN's names cannot hold spaces")
        supported(type(layer) in WRITERS, f"LBANN has no layer {type(layer).__name__}")
        supported(not layer.batch_axis, "LBANN has no batch_axis")
        WRITERS[type(layer)](self, layer, *[x and self.network.names[x] for x in layer.operands])
        added = self.model.layer[first:]
        added[-1].name = self.name
        for proto in added:
            if self.network.dtype_of(layer) == np.float64:
                proto.datatype = "DOUBLE"
            _place(proto, strategy, self.model)
        if layer.weights:
            owner = next(proto for proto in reversed(added) if not proto.HasField("reshape"))
            owner.weights.extend(self._object(layer, keys) for keys in weights.objects(layer))
            if frozen:
                owner.freeze = True

    def data_field(self, layer: Layer) -> str:
        readers = [x for x in self.network.names if isinstance(x, LOSSES) and x.operands[1] is layer]
        role = "responses" if readers and isinstance(readers[0], layers.MeanSquaredError) else "labels"
        return self.fields.fresh(role if readers else "samples")

    def transposed(self, layer: Layer) -> bool:
        """A matrix that is tied to an embedding is stored as LBANN stores that."""
        matrix = layer.weights.get("matrix")
        return matrix is not None and any(x.weights.get("embeddings") is matrix for x in self.network.names)

    def _object(self, layer: Layer, keys: tuple[str, ...]) -> str:
        group = tuple(layer.weights[key] for key in keys)
        if group in self.objects:
            return self.objects[group]
        apart = any(weight in other for weight in group for other in self.objects)
        alike = len({weight.trainable for weight in group}) == 1
        supported(alike and not apart, "in LBANN a scale and its bias are shared and trained only together")
        name = self.objects[group] = "+".join(self.network.keys[weight] for weight in group)
        double = self.network.dtype_of(layer) == np.float64
        optimizer = None if group[0].trainable else {"no_optimizer": dict[str, Any]()}
        proto = self.model.weights.add(name=name, optimizer=optimizer, datatype="DOUBLE" if double else None)
        self.unfilled.append((proto, layer, keys))
        return name

    def fill_weights(self) -> None:
        for proto, layer, keys in self.unfilled:
            named = not self.trained and weights.named_initializer([layer.weights[key] for key in keys])
            proto.MergeFrom(type(proto)(initializer=named or self._values(layer, keys)))

    def _values(self, layer: Layer, keys: tuple[str, ...]) -> dict[str, Any]:
        group, fortran = (
            [layer.weights[key] for key in keys],
            weights.by_columns(keys[0], self.transposed(layer)),
        )
        flat = np.concatenate(
            [self.values[self.network.keys[w]].ravel("F" if fortran else "C") for w in group]
        )
        if self.inline:
            return {
                "value_initializer": {"values_d" if flat.dtype == np.float64 else "values": flat.tolist()}
            }
        return weights.as_file(
            flat.reshape(weights.matrix_shape(group, keys[0], fortran), order="F"), self.path
        )

    def write_term(self, term: Any) -> None:
        objective, scale = self.model.objective_function, nonzero(term.scale)
        if isinstance(term, LayerTerm):
            objective.layer_term.add(layer=self.network.names[term.layer], scale_factor=scale)
        elif penalized := {self.network.weights[key] for key in self.network.penalized(term)}:
            groups = [group for group in self.objects if penalized.intersection(group)]
            supported(
                all(map(penalized.issuperset, groups)), "in LBANN a scale and its bias have one penalty"
            )
            names = [self.objects[group] for group in groups] if len(groups) < len(self.objects) else []
            objective.l2_weight_regularization.add(scale_factor=scale, weights=names)


def _as_far_as_it_goes(default: ParallelStrategy | None, layer: Layer) -> ParallelStrategy | None:
    """LBANN has no default strategy, so each layer gets the part of ours that it can use."""
    if default is None:
        return None
    usable = layer_axes(layer)
    unused = {f"{axis}_{what}": 0 for axis in AXES if axis not in usable for what in ("groups", "splits")}
    unused |= {"sample_groups": 0, "sample_splits": 0}  # the ranks that are left over split samples anyway
    return replace(default, **unused, replications=default.replications * ("filter" in usable))  # type: ignore[arg-type]


def _place(proto: Any, strategy: ParallelStrategy | None, model: Any) -> None:
    if strategy == ParallelStrategy(replications=1) and proto.HasField("fully_connected"):
        proto.data_layout = "model_parallel"
    elif strategy:
        for name in STRATEGY:
            if count := getattr(strategy, name):
                setattr(proto.parallel_strategy, name, count)
        if strategy.sub_branch_tag:
            proto.parallel_strategy.grid_tag.value = strategy.sub_branch_tag
        if strategy.collective_join:
            model.subgraph_communication = "COLL"
        if strategy.sub_branch_resource_percentage:
            warnings.warn("LBANN's sub-grids are all of one size", stacklevel=1)
        if lacking := [name for name in strategy.given() if name in BEYOND_LBANN]:
            warnings.warn(f"LBANN has no {' or '.join(lacking)}, so the file leaves that out", stacklevel=1)
