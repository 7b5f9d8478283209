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
from ...layers import Layer, LayerTerm, Network, ParallelStrategy, UnknownName, Weight
from ...layers.graph import blame
from ...layers.sources import as_dims
from ...layers.strategy import AXES, BEYOND_LBANN
from ...ops import Array
from ...ops.base import require
from ...parallel.layout import layer_axes
from ..contents import Names, supported
from . import weights
from .families import WRITERS
from .families.common import Native, nonzero
from .reader import LOSSES, OUTPUT_MARK, read
from .schema import POOL, STRATEGY, message
from .text import DIMS_COMMENT, Document
from .training import write_optimizer

MAX_INLINE = 2**20  # beyond this many values, text is too slow to read
#: The classes of layer that are written, at least with some settings.
WRITTEN = set(WRITERS) - {layers.Part, Native}


def write(
    path: Path,
    network: Network,
    values: Mapping[str, Array],
    frozen: Collection[str] = (),
    strategy: Any = None,
    optimizer: Any = None,
    trained: bool = True,
    input_dims: Mapping[str, Any] | None = None,
) -> str:
    """The text for ``path``. Unless ``trained``, weights get their initializers in place of ``values``."""
    supported(not network.precision and not network.int8, "LBANN has neither bfloat16 nor int8 arithmetic")
    proto, network = message("LbannPB"), _with_dims(network, input_dims) if input_dims else network
    out = Writer(path, network, proto.model, values, trained, frozen)
    for layer in layers.ancestry([*network.outputs, *network.loss_layers]):
        with blame(name := network.names[layer]):
            if isinstance(strategy, dict):
                own = strategy.get(name, layer.parallel_strategy)
            else:
                own = layer.parallel_strategy or _as_far_as_it_goes(strategy, layer)
            out.write(layer, own)
    for name in dict.fromkeys(map(network.name, network.outputs)):
        require(name + OUTPUT_MARK not in network.layers, f"the layer name {name + OUTPUT_MARK!r} is needed")
        proto.model.layer.add(name=name + OUTPUT_MARK, parents=[name], dummy={})
    for term in network.terms:
        out.write_term(term)
    out.drop_unread_constants()
    if optimizer:
        write_optimizer(proto, optimizer, network, out.trainable)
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


def _with_dims(network: Network, input_dims: Mapping[str, Any]) -> Network:
    """The same layers, names and weights, on inputs of these dims."""
    for name in input_dims.keys() - network.inputs.keys():
        raise UnknownName.among("input", name, network.inputs)
    shapes = {
        name: (1, *as_dims(input_dims.get(name, x.dims), what=f"input_dims[{name!r}]"))
        for name, x in network.inputs.items()
    }
    results = layers.lower(network, shapes, list(network.names)).results
    made: dict[Any, Any] = {None: None}
    for layer, name in network.names.items():
        if isinstance(layer, layers.Part):
            made[layer] = made[layer.operands[0]].parts[layer.suffix]
            continue
        settings = layer.settings()
        settings |= {"dims": results[layer].shape[1:]} if None in (settings.get("dims") or ()) else {}
        dtype = "int64" if name in network.inputs and layer.integer else layer.dtype
        options = {
            "name": name,
            "weights": layer,
            "dtype": dtype,
            "parallel_strategy": layer.parallel_strategy,
        }
        made[layer] = layer.rebuild([made[x] for x in layer.operands], settings, **options)
        made[layer].borrowed = layer.borrowed
    terms = [replace(x, layer=made[x.layer]) if isinstance(x, LayerTerm) else x for x in network.terms]
    return Network([made[x] for x in network.outputs], terms, network.dtype, uniform=network.uniform)


class Writer:
    #: The layer of the network that is being written, and what it and the layers that stand for it share.
    name: str
    dtype: np.dtype
    sharded: bool

    def __init__(
        self,
        path: Path,
        network: Network,
        model: Any,
        values: Mapping[str, Array],
        trained: bool,
        frozen: Collection[str],
    ) -> None:
        self.path, self.network, self.model, self.trained, self.frozen = path, network, model, trained, frozen
        self.values = {network.weights[key]: array for key, array in values.items()}
        self.names, self.fields = Names(network.layers), Names(())
        self.written: dict[Layer, str] = {}
        #: The name of the object that holds each group of our weights; the keys in the trained ones.
        self.objects: dict[tuple[Weight, ...], str] = {}
        self.trainable: dict[str, tuple[str, ...]] = {}
        self.unfilled: list[tuple[Any, Layer, tuple[str, ...]]] = []

    def add(self, kind: str, *parents: str, **fields: Any) -> str:
        # LBANN drops an edge that is given twice, so a second one goes through an identity.
        distinct = [self.add("identity", x) if x in parents[:i] else x for i, x in enumerate(parents)]
        name = self.names.fresh(f"{self.name}_{kind.removesuffix('Operator').lower()}")
        common = {field: fields.pop(field, None) for field in ("hint_layer", "device_allocation")}
        if kind.endswith("Operator"):
            settings = message(kind, **fields)
            url = f"type.googleapis.com/{settings.DESCRIPTOR.full_name}"
            packed = {"type_url": url, "value": settings.SerializeToString()}
            kind, fields = "operator_layer", {"ops": [{"parameters": packed}]}
        self.model.layer.add(name=name, parents=distinct, **common, **{kind: fields})
        return name

    def write(self, layer: Layer, strategy: ParallelStrategy | None) -> None:
        self.name, self.dtype, first = (
            self.network.names[layer],
            self.network.dtype_of(layer),
            len(self.model.layer),
        )
        self.sharded = bool(strategy and strategy.zero_stage == 3)
        require(self.name.split() == [self.name], "LBANN's names cannot hold spaces")
        supported(not layer.batch_axis, "LBANN has no batch_axis")
        result = self.name_of(layer)
        if len(self.model.layer) == first:
            self.add("identity", result)
        added = self.model.layer[first:]
        added[-1].name = self.written[layer] = self.name
        for proto in added:
            if self.dtype == np.float64:
                proto.datatype = "DOUBLE"
            if self.name in self.frozen and (proto.weights or proto.HasField("identity_zero")):
                proto.freeze = True
            _place(proto, strategy, self.model)

    def name_of(self, layer: Layer) -> str:
        """It is written first if need be, as are the layers that a writer makes to stand for another."""
        if layer not in self.written:
            supported(type(layer) in WRITERS, f"LBANN has no layer {type(layer).__name__}")
            parents = [None if x is None else self.name_of(x) for x in layer.operands]
            first, result = len(self.model.layer), WRITERS[type(layer)](self, layer, *parents)
            if layer.weights and not isinstance(result, Layer):
                owner = next(x for x in reversed(self.model.layer[first:]) if not x.HasField("reshape"))
                owner.weights.extend(self._object(layer, keys) for keys in weights.objects(layer))
            self.written[layer] = self.name_of(result) if isinstance(result, Layer) else result
        return self.written[layer]

    def drop_unread_constants(self) -> None:
        """Numbers that became fields of an operator."""
        read = {name for proto in self.model.layer for name in (*proto.parents, proto.hint_layer)}
        read.update(term.layer for term in self.model.objective_function.layer_term)
        for index, proto in reversed(list(enumerate(self.model.layer))):
            if proto.HasField("constant") and proto.name not in read:
                del self.model.layer[index]

    def data_field(self, layer: Layer) -> str:
        readers = [x for x in self.network.names if isinstance(x, LOSSES) and x.operands[1] is layer]
        role = (
            "responses"
            if readers and isinstance(readers[0], layers.MeanSquaredError | layers.MeanAbsoluteError)
            else "labels"
        )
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
        # A writer may add constants of its own, which have no key.
        own = tuple(self.network.keys.get(w) or self.names.fresh(f"{self.name}_constant") for w in group)
        trained, *others = {weight.trainable and key not in self.frozen for weight, key in zip(group, own)}
        supported(
            not others and not apart, "in LBANN a scale and its bias are shared and trained only together"
        )
        name = self.objects[group] = "+".join(own)
        proto = self.model.weights.add(name=name, datatype="DOUBLE" if self.dtype == np.float64 else None)
        if trained:
            self.trainable[name] = own
        else:
            proto.optimizer.no_optimizer.SetInParent()
        if self.sharded:
            proto.sharded = True
        if group[0] not in self.values:
            self.values[group[0]] = group[0].initial(0, name).astype(self.dtype)
        self.unfilled.append((proto, layer, keys))
        return name

    def fill_weights(self) -> None:
        inline = sum(array.size for array in self.values.values()) <= MAX_INLINE
        for proto, layer, keys in self.unfilled:
            named = not self.trained and weights.named_initializer([layer.weights[key] for key in keys])
            proto.MergeFrom(type(proto)(initializer=named or self._values(layer, keys, inline)))

    def _values(self, layer: Layer, keys: tuple[str, ...], inline: bool) -> dict[str, Any]:
        group = [layer.weights[key] for key in keys]
        fortran = weights.by_columns(keys[0], self.transposed(layer))
        flat = np.concatenate([self.values[w].ravel("F" if fortran else "C") for w in group])
        if inline:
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
        if lacking := [
            name
            for name in strategy.given()
            if name in BEYOND_LBANN and (name, strategy.zero_stage) != ("zero_stage", 3)
        ]:
            warnings.warn(f"LBANN has no {' or '.join(lacking)}, so the file leaves that out", stacklevel=1)
