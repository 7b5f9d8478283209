"""An export's note of the layers that it came from, so that importing it gives exactly those again.

Operators alone would lose what only matters in training, such as a StopGradient, and some layers become
operators that have no layers. The note is ignored once anything but the weights' values has been edited.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx

from ...layers import Network, Part, ancestry
from ..contents import Contents, reading, weight_of
from ..records import LAYERS, Decoder, layer_record, rebuild_layers
from .node import Scope
from .origins import metadata

KEY = "lbref.layers"


def describe(
    model: onnx.ModelProto, network: Network, stored: Mapping[str, str], frozen: Collection[str]
) -> bool:
    """Add the note, unless a layer is of the user's own class. ``stored`` has each weight's initializer."""
    layers = [layer for layer in ancestry(network.outputs) if not isinstance(layer, Part)]
    if not all(type(layer) in LAYERS.values() for layer in layers):
        return False
    arrays: dict[str, Any] = {}
    records = [layer_record(network, layer, arrays) | {"parallel_strategy": None} for layer in layers]
    note = {
        "layers": [x | {"dtype": x["dtype"] if x["dtype"] == "int64" else None} for x in records],
        "weights": {key: [name, network.weights[key].trainable] for key, name in stored.items()},
        "frozen": sorted(frozen),
        "arrays": {key: [x.dtype.name, x.shape, x.ravel().tolist()] for key, x in arrays.items()},
    }
    text = json.dumps(note)
    model.metadata_props.add(key=KEY, value=text)
    model.metadata_props.add(key=f"{KEY}.sha256", value=_digest(model.graph, text, set(stored.values())))
    return True


def described(model: onnx.ModelProto, scope: Scope, input_dims: Mapping[str, Any]) -> Contents | None:
    """The network in the note, if there is one that still holds."""
    notes, chosen = metadata(model), scope.parameters.chosen
    if KEY not in notes:
        return None
    with reading(f"the metadata {KEY}"):
        note, tensors = json.loads(notes[KEY]), {tensor.name: tensor for tensor in model.graph.initializer}
        names = {name for name, _ in note["weights"].values()}
        if notes.get(f"{KEY}.sha256") != _digest(model.graph, notes[KEY], names):
            return None
        weights = {
            key: weight_of(scope.array(tensors[name]), trained if chosen is None else name in chosen)
            for key, (name, trained) in note["weights"].items()
        }
        for record in note["layers"]:
            if record["name"] in input_dims:
                record["settings"]["dims"] = list(input_dims[record["name"]])
        arrays = {
            key: np.array(x, kind).reshape(shape) for key, (kind, shape, x) in note.get("arrays", {}).items()
        }
        made = rebuild_layers(note["layers"], weights, Decoder(arrays, ()))
        outputs = [made[y.name] for y in model.graph.output]
        return Contents(Network(outputs, dtype=scope.dtype), note["frozen"])


def _digest(graph: onnx.GraphProto, text: str, weights: Collection[str]) -> str:
    constants = [tensor for tensor in graph.initializer if tensor.name not in weights]
    digest = hashlib.sha256(text.encode())
    for part in (*graph.node, *graph.input, *graph.output, *constants):
        digest.update(part.SerializeToString())
    return digest.hexdigest()
